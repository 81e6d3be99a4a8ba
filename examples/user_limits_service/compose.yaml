# Untested: the project's tests run without Docker.
services:
  redis:
    image: redis:8
    command: redis-server --appendonly yes
    volumes: ["redis:/data"]
  service:
    build:
      context: ../..
      dockerfile: examples/user_limits_service/Dockerfile
    environment:
      REDIS_URL: redis://redis:6379/0
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["log:/data"]
    depends_on: [redis]
    stop_grace_period: 30s
volumes:
  redis:
  log:
