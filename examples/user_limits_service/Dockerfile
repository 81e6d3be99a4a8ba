# Untested: the project's tests run without Docker. The build context is the repository's root.
FROM python:3.13-slim
COPY . /src
RUN pip install --no-cache-dir "/src[examples]" && useradd service && install -d -o service /data
USER service
ENV HOST=0.0.0.0 PORT=8000 LOG_FILE=/data/completed.log
CMD ["python", "/src/examples/user_limits_service/run.py"]
