"""POST /task with {"user_id": "123"}. Each user gets 1 task a second and 20 a minute; the excess waits."""

import json
import os
from datetime import datetime, timezone

from celery import Celery
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route

from celery_tenancy import InvalidTask, RateLimit, RateLimitedTask, StoreUnavailable

app = Celery("service", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
LOG_FILE = os.environ.get("LOG_FILE", "completed.log")


@app.task(base=RateLimitedTask, limits=[RateLimit(["1/s", "20/m"], by="user_id")])
def task(user_id):
    # One appended line is one write, so the workers' lines never mix.
    with open(LOG_FILE, "a") as log:
        log.write(json.dumps({"user_id": user_id, "completed_at": datetime.now(timezone.utc).isoformat()}) + "\n")


async def submit(request):
    try:
        user_id = (await request.json())["user_id"]
    except (ValueError, KeyError, TypeError):
        return JSONResponse({"error": 'Send JSON such as {"user_id": "123"}.'}, 400)
    try:
        result = await run_in_threadpool(task.delay, user_id)
    except InvalidTask as error:
        return JSONResponse({"error": str(error)}, 400)
    except StoreUnavailable:
        return JSONResponse({"error": "The queue is unavailable."}, 503, {"Retry-After": "5"})
    return JSONResponse({"task_id": result.id}, 202)


web = Starlette(routes=[Route("/task", submit, methods=["POST"])])
