"""One worker's part in the fleet. It holds the other parts together, and outlives reconnections."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kombu import serialization
from kombu.exceptions import OperationalError

from ... import signals
from ...rules.errors import ConfigurationError
from ...store import reports
from ...store.policy import Policy
from ...store.work import News, Renewal
from .. import inbox, private
from ..abort import SHUTDOWN
from ..endings import conclude
from ..filing import JOB
from ..runtime import runtime_of
from ..tasks import AbortableTask
from . import listeners
from .adoption import Adoption, upgrade_to_protocol_2
from .clerk import Clerk
from .dispatcher import Dispatcher
from .from_broker import BrokerSource
from .from_redis import RedisSource
from .holding import Delivery
from .intake import Intake
from .lease import Lease
from .ledger import Ledger
from .runs import Launcher, Run

logger = logging.getLogger(__name__)


class Node:
    def __init__(self, consumer: Any) -> None:
        self.consumer, self.app = consumer, consumer.app
        self.runtime = runtime_of(self.app)
        if consumer.pool.is_green and "gevent" not in type(consumer.pool).__module__:
            raise ConfigurationError("The eventlet pool is not supported. Use prefork, threads, gevent or solo.")
        self.id = secrets.token_hex(6)
        self.accept = serialization.prepare_accept_content(self.app.conf.accept_content)
        self.tasks = {name: task for name, task in self.app.tasks.items() if isinstance(task, AbortableTask)}
        for task in self.tasks.values():
            if self.runtime.in_broker and task.max_deliveries not in (1, AbortableTask.max_deliveries):
                raise ConfigurationError(
                    f"{task.name}: max_deliveries needs the Redis backlog. In the broker's, acks_late decides."
                )
            if self.runtime.in_broker and task.max_deliveries == 1 and task.acks_late:
                raise ConfigurationError(f"{task.name}: in the broker backlog, max_deliveries=1 needs acks_late=False.")
        limited = not consumer.disable_rate_limits
        rates = {task.plan: task.declared_rate if limited else None for task in self.tasks.values()}
        self.policy = Policy.of(self.runtime.settings, rates)
        self.launchers: dict[str, Launcher] = {}
        self.queues: list[str] = []
        self.shutting_down = self.closed = self._opened = False
        self._server_checked = self._check_server()

        self._channel = inbox.new_channel()
        os.environ[inbox.CHANNEL_VARIABLE] = f"{self._channel} {os.getpid()}"
        self.ledger = Ledger()
        self.dispatcher = Dispatcher(consumer)
        self.intake, self.adoption = Intake(self), Adoption(self)
        self.clerk, self.lease = Clerk(self), Lease(self)
        self.redis_source, self.broker_source = RedisSource(self), BrokerSource(self)
        self.dispatcher.sources += [self.redis_source, self.broker_source]

    def _check_server(self) -> bool:
        """Returns False if Redis cannot be asked yet."""
        try:
            self.runtime.check_server(reports.server(self.runtime.link))
        except OperationalError as error:
            logger.warning("%s", error)
            return False
        return True

    def open(self) -> None:
        """Starts the threads, once the pool has forked its first children."""
        if self._opened:
            return
        self._opened = True
        if not self._server_checked:
            self._check_server()
        inbox.inbox.listen(self._channel)
        with contextlib.suppress(OperationalError):
            self.on_renewal(self.lease.renew(self.runtime.link, self.runtime.settings.lease))
        self.lease.chore.start_thread(native=True)
        for chore in (self.dispatcher.flusher, self.adoption.chore, self.clerk.chore):
            chore.start_thread()
        if not self.consumer.hub:
            self.dispatcher.pump.start_thread()
        listeners.start(self)

    def follow_queues(self) -> None:
        self.queues = sorted(queue.name for queue in self.consumer.task_consumer.queues)
        self.intake.follow(self.queues)
        self.lease.chore.poke()

    def on_message(self, message: Any, body: Any, *_: object) -> None:
        """The strategy of our tasks. Celery reports a message that cannot be decoded."""
        if body is not None or isinstance(message.payload, dict):
            upgrade_to_protocol_2(message)
        delivery = Delivery(message, self.intake.queue_of(message), message.headers.get(JOB))
        if delivery.job and self.runtime.in_broker:
            self.broker_source.receive(delivery)
        else:
            self.adoption.add(delivery)

    def launch(self, run: Run) -> None:
        self.ledger.held[run.grant.ticket] = run
        if not self.dispatcher.active:
            run.stop("returned")
            return
        try:
            self.launchers[run.request.type].launch(run)
        except Exception as error:
            # Such as arguments that cannot be pickled for the child. The other claims must still start.
            self.fail(run.request.message, error)
            run.stop("failed")

    def on_death(self, run: Run, info: Any) -> None:
        request = run.request
        if JOB not in request.message.headers:
            logger.error("The process that ran %s[%s] died: %r", request.name, request.id, info.exception)
            run.stop("died")
            return
        # In the broker backlog, Celery's acks_late decides what follows.
        with contextlib.suppress(MemoryError):
            request.on_failure(info)
        run.end("died" if request.task.acks_late and request.task.reject_on_worker_lost else "failed")

    def fail(self, message: Any, error: Exception, then: Callable[[], None] | None = None) -> None:
        """Fails one task that cannot be run, and blocks no other."""
        self.clerk.add(partial(conclude, self.app, message.headers["task"], message.headers["id"], message, error))
        if then:
            self.clerk.add(then)

    def send_event(self, **event: Any) -> None:
        def send() -> None:
            if self.consumer.event_dispatcher and not self.closed:
                self.consumer.event_dispatcher.send(**event)

        self.dispatcher.call_soon(send)

    def abort(self, runs: Sequence[Run], reason: str) -> None:
        self.abort_tickets([run.grant.ticket for run in runs], reason)

    def abort_tickets(self, tickets: Sequence[str], reason: str) -> None:
        """Safe on any thread, and in a signal handler."""
        for run in filter(None, map(self.ledger.held.get, tickets)):
            run.abort_reason = reason
        if tickets:
            pids = [os.getpid(), *private.child_pids(self.consumer.pool)]
            inbox.post(self._channel, pids, reason, [f"{self.id}/{ticket}" for ticket in tickets])

    def tell(self, news: News) -> None:
        if news.holds and signals.task_rate_limited.receivers:
            for name, tenant, limit, group, wait in news.holds:
                held = {"tenant": tenant or None, "limit": limit or None, "group": group or None}
                self.clerk.add(
                    partial(signals.task_rate_limited.send, self.tasks.get(name), **held, countdown=wait / 1000)
                )
        for queue, task_id in news.pauses:
            self.clerk.add(partial(_announce_pause, queue, task_id))
        if news.has_endings:
            self.clerk.has_endings = True
            self.clerk.chore.poke()

    def on_renewal(self, renewal: Renewal) -> None:
        if renewal.version_to_apply:
            self.clerk.version_to_apply = renewal.version_to_apply
            self.clerk.chore.poke()
        self.tell(renewal.news)
        # Nothing depends on this: it only bounds the delay if a wake-up went to a worker that then froze.
        self.redis_source.rouse()

    def begin_shutdown(self, **_: object) -> None:
        """Runs in a signal handler, so it must not talk to Redis."""
        self.shutting_down, self.dispatcher.active = True, False
        for run in self.ledger.running():
            run.abort_reason = run.abort_reason or SHUTDOWN
        self.abort_tickets([inbox.Inbox.EVERY], SHUTDOWN)
        self.dispatcher.wake()

    def close(self) -> None:
        if self.closed or not self._opened:
            return
        if any(run.request.worker_pid == os.getpid() for run in self.ledger.running()):
            # Python waits for a thread pool's tasks at exit. They keep their lease until then.
            atexit.register(self._leave)
        else:
            self._leave()

    def _leave(self) -> None:
        dispatcher = self.dispatcher
        for chore in (dispatcher.pump, dispatcher.flusher, self.adoption.chore, self.clerk.chore):
            chore.stop()
        dispatcher.land()
        for run in self.ledger.running():
            run.cut_short()
        try:
            dispatcher.flush()
            self.lease.leave()
            self.clerk.has_endings = True
            self.clerk.work()
        except OperationalError as error:
            logger.warning("What this worker held comes back when its lease runs out. %s", error)
            self._return_to_broker()
        finally:
            self.lease.chore.stop()
            dispatcher.run_calls()
            self.intake.close()
            self.closed = True

    def _return_to_broker(self) -> None:
        """An aborted task of the broker backlog may be acknowledged already, so no lease would bring it back."""
        self.ledger.write_off()
        try:
            self.broker_source.flush()
        except OperationalError as error:
            logger.error("The broker did not take back the tasks that this worker stopped. %s", error)


def _announce_pause(queue: str, task_id: str) -> None:
    logger.error("The queue %r is paused, because task %s failed.", queue, task_id)
    signals.queue_paused.send(queue, queue=queue, task_id=task_id)
