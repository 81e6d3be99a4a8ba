"""One worker's part in the fleet: it makes the other parts, starts them and stops them. It outlives reconnections."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import secrets
import threading
from functools import partial
from typing import Any

from kombu.exceptions import OperationalError

from ..app.connections import check_server, open_store
from ..app.extension import extension_of
from ..broker_backlog.source import BrokerSource
from ..control.commands import Commands
from ..control.results import Results
from ..model.errors import ConfigurationError
from ..store import controls, reports, work
from ..store.policy import Policy
from ..store.work import Registration, Renewal
from ..tasks import abort_channel
from ..tasks.abort import REVOKED, SHUTDOWN, OpenSignals
from ..tasks.base import own_tasks
from ..worker import listeners
from ..worker.adoption import Adoption
from ..worker.attempts import Ledger
from ..worker.claims import RedisSource
from ..worker.dispatcher import Dispatcher
from ..worker.housekeeper import Housekeeper
from ..worker.intake import Intake
from ..worker.launcher import Launcher
from ..worker.lease import Lease
from ..worker.routine import Routine

logger = logging.getLogger(__name__)


class Node:
    def __init__(self, consumer: Any) -> None:
        if consumer.pool.is_green and "gevent" not in type(consumer.pool).__module__:
            raise ConfigurationError("The eventlet pool is not supported. Use prefork, threads, gevent or solo.")
        app, extension, tasks = consumer.app, extension_of(consumer.app), own_tasks(consumer.app)
        settings, store, backlog = extension.settings, extension.store, extension.backlog
        self._consumer, self._store, self._queues, self._lease_seconds = (
            consumer,
            store,
            extension.queues,
            settings.lease,
        )
        self.shutting_down = self._opened = False
        self._closed = threading.Event()
        self._server_checked = self._check_server()

        policy = Policy.of(
            settings, [task._tenancy for task in tasks.values()], celery_rates=not consumer.disable_rate_limits
        )
        worker = self.worker = Registration(secrets.token_hex(6), consumer.hostname, policy, extension.backlog_name)
        dispatcher = self.dispatcher = Dispatcher(consumer)
        ledger = self.ledger = Ledger(worker.id, consumer.pool, dispatcher.release)
        housekeeper = self.housekeeper = Housekeeper(
            Results(app, store, self._queues, settings.lease, self._send_event), worker, tasks
        )
        intake = self.intake = Intake(consumer, self._queues, dispatcher, by_weight=backlog.in_broker)
        self.lease = Lease(open_store(settings, extension.broker), worker, ledger, settings.lease, self._on_renewal)
        launcher = Launcher(consumer, dispatcher, housekeeper.conclude)
        parts: dict[str, Any] = {
            "dispatcher": dispatcher,
            "ledger": ledger,
            "launcher": launcher,
            "housekeeper": housekeeper,
        }
        self.claims = RedisSource(consumer, store, worker, **parts, register=self.lease.routine.poke)
        dispatcher.sources.append(self.claims)
        self.broker = BrokerSource(backlog, settings, worker, **parts, intake=intake) if backlog.in_broker else None
        self.adoption = self.broker.adoption if self.broker else Adoption(backlog, intake, housekeeper)
        if self.broker:
            dispatcher.sources.append(self.broker)
            self.claims.settled_elsewhere = self.broker.will_settle

    def _check_server(self) -> bool:
        """Returns False if Redis cannot be asked yet."""
        try:
            check_server(reports.server(self._store), self._store.address)
        except OperationalError as error:
            logger.warning("%s", error)
            return False
        return True

    @property
    def routines(self) -> tuple[Routine, ...]:
        dispatcher = self.dispatcher
        return self.lease.routine, dispatcher.pump, dispatcher.flusher, self.adoption.routine, self.housekeeper.routine

    def start(self, *, threads: bool = True) -> None:
        """Called for each connection to the broker. Without ``threads``, the caller steps the ``routines``."""
        self.intake.forget_channels()
        self.follow_queues()
        if not self._opened:
            self._opened = True
            if not self._server_checked:
                self._check_server()
            with contextlib.suppress(OperationalError):
                self._on_renewal(work.renew(self._store, self.worker, lease=self._lease_seconds))
            if threads:
                self._start_threads()
        self.dispatcher.active = not self.shutting_down
        self.claims.wake()

    def _start_threads(self) -> None:
        """Only once the pool has forked its first children."""
        consumer, app = self._consumer, self._consumer.app
        abort_channel.listen(self.ledger.channel)
        self.lease.routine.start_thread(native=True)
        for routine in (self.dispatcher.flusher, self.adoption.routine, self.housekeeper.routine):
            routine.start_thread()
        if not consumer.hub:
            self.dispatcher.pump.start_thread()
        listening = [partial(listeners.hear_notices, self._store, self.worker.id, self.on_notice)]
        if app.conf.worker_enable_remote_control and consumer.conninfo.supports_exchange_type("fanout"):
            listening.append(partial(listeners.overhear_revokes, app, consumer.hostname, self._on_revoke))
        for listen in listening:
            threading.Thread(target=listen, args=(self._closed,), name=listen.func.__name__, daemon=True).start()

    def follow_queues(self) -> None:
        served = [queue.name for queue in self._consumer.task_consumer.queues]
        self.worker.queues = list(dict.fromkeys([*served, *map(self._queues.base, served)]))
        self.intake.follow(served)
        self.lease.routine.poke()

    def _send_event(self, **event: Any) -> None:
        def send() -> None:
            if self._consumer.event_dispatcher and not self._closed.is_set():
                self._consumer.event_dispatcher.send(**event)

        self.dispatcher.call_soon(send)

    def _on_revoke(self, marks: list[str]) -> None:
        self.housekeeper.add(partial(Commands(self._consumer.app).revoke, marks))

    def on_notice(self, notice: str) -> None:
        kind, _, ticket = notice.partition(" ")
        if kind == "revoke":
            self.ledger.abort([ticket], REVOKED)
        elif kind == "work":
            self.claims.wake()
        elif kind == "changed" and self.broker:
            self.broker.reconsider()
        elif kind == "subscribed":
            self.lease.routine.poke()

    def _on_renewal(self, renewal: Renewal) -> None:
        if renewal.version_to_apply:
            self.housekeeper.add(partial(controls.apply_policy, self._store, renewal.version_to_apply))
        self.housekeeper.announce(renewal.announcements)
        # Nothing depends on this: it only bounds the delay if a wake-up went to a worker that then froze.
        self.claims.wake()

    def begin_shutdown(self, **_: object) -> None:
        """Runs in a signal handler, so it must not talk to Redis."""
        self.shutting_down, self.dispatcher.active = True, False
        for attempt in self.ledger.running():
            attempt.abort_reason = attempt.abort_reason or SHUTDOWN
        self.ledger.abort([OpenSignals.EVERY], SHUTDOWN)
        self.dispatcher.wake()

    def stop(self) -> None:
        """The connection to the broker is ending."""
        dispatcher = self.dispatcher
        dispatcher.active = False
        dispatcher.call_soon(dispatcher.finish_call)
        dispatcher.forget_ordinary()
        self.intake.stop()
        if self.broker:
            dispatcher.call_soon(self.broker.give_back)
        if self._consumer.hub:
            dispatcher.run_calls()
        dispatcher.wake()

    def close(self) -> None:
        if self._closed.is_set() or not self._opened:
            return
        if any(attempt.request.worker_pid == os.getpid() for attempt in self.ledger.running()):
            # Python waits for a thread pool's tasks at exit. They keep their lease until then.
            atexit.register(self._leave)
        else:
            self._leave()

    def _leave(self) -> None:
        dispatcher = self.dispatcher
        for routine in (dispatcher.pump, dispatcher.flusher, self.adoption.routine, self.housekeeper.routine):
            routine.stop()
        dispatcher.finish_call()
        for attempt in self.ledger.running():
            attempt.cut_short()
        try:
            dispatcher.flush()
            self.lease.routine.stop()
            # This gives back whatever the worker still holds, with no delivery spent.
            while not work.renew(self._store, self.worker, lease=0).wait:
                pass
            self.housekeeper.owes_results = True
            self.housekeeper.work()
        except OperationalError as error:
            logger.warning("What this worker held comes back when its lease runs out. %s", error)
            if self.broker:
                self.broker.return_aborted()
        finally:
            self.lease.routine.stop()
            dispatcher.run_calls()
            self.intake.close()
            if self.broker:
                self.broker.side.close()
            self._closed.set()
