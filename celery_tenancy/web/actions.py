"""The routes that change something: asking first, doing it, and showing how far it has come."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import chain
from typing import Any

from flask import Blueprint, Response, current_app, redirect, render_template, request, url_for
from werkzeug.exceptions import Forbidden, NotFound

from ..model.text import counted
from .inputs import back
from .operations import JOBS, SWITCHES, Job
from .problems import explain
from .visitor import Visitor, visitor

logger = logging.getLogger(__name__)
actions = Blueprint("actions", __name__)

#: In seconds.
PROGRESS_EVERY = 0.5


@actions.before_request
def refuse_readers() -> None:
    if not visitor().access.write:
        raise Forbidden("You may look, but not change anything.")


def _job(name: str) -> Job:
    if name not in JOBS:
        raise NotFound("There is no such action.")
    return JOBS[name](visitor())


@actions.get("/confirm/<name>")
def confirm(name: str) -> str:
    job = _job(name)
    target = f"{url_for('.act', name=name)}?{request.query_string.decode()}"
    return render_template("confirm.html", job=job, count=job.count(), target=target)


@dataclass
class Run:
    job: Job
    who: Visitor
    done: int = 0
    outcome: str = ""
    failed: bool = False

    def advance(self, count: int) -> None:
        self.done += count

    def execute(self) -> None:
        try:
            self.outcome = f"{self.job.past} {counted(self.job.run(self.advance), self.job.noun)}."
        except Exception as error:
            # The page is already on its way, and its visitor may have left.
            logger.exception("An action of the dashboard stopped.")
            self.failed, self.outcome = True, f"It stopped, and may be partly done. {explain(error, self.who).text}"

    def start(self) -> Iterator[int]:
        """It goes on to its end even if nobody reads the steps."""
        thread = ThreadPoolExecutor(1, "tenancy-dashboard")
        future = thread.submit(self.execute)
        thread.shutdown(wait=False)
        return (self.done for _ in iter(lambda: bool(wait([future], PROGRESS_EVERY).done), True))


@actions.post("/do/<name>")
def act(name: str) -> Any:
    if name in SWITCHES:
        SWITCHES[name].run(visitor().fleet)
        return redirect(back(done=name), 303)
    job = _job(name)
    total, run = job.count(), Run(job, visitor())
    # Progress is streamed in the reply, so it does not matter which process the next request reaches.
    head, tail = render_template("progress.html", job=job, total=total).split("<!-- steps -->")
    # The steps need no request context, as a server may read each on another thread.
    steps = current_app.jinja_env.get_template("steps.html").generate(
        total=total, run=run, onward=back(), steps=run.start()
    )
    return Response(chain([head], filter(None, steps), [tail]), headers={"X-Accel-Buffering": "no"})
