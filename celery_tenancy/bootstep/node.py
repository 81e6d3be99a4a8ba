"""One worker's part in the fleet: it makes the other parts, starts them and stops them. It outlives reconnections.

Threads, and the state that each owns:

- The loop: the dispatcher, the sources, the launcher, the children and the broker's channel. It is Celery's event
  loop, or a thread of ours where Celery has none.
- The lease: its own connection to Redis, the watchdog and preemption. It never waits for a thread or the broker.
- The housekeeper: results, signals, changes of policy, timings, and reports while the loop cannot make them.
- Adoption: messages on their way from the broker to Redis.
- The broker watch, on the solo pool: the broker's channel, while a task has the loop.
- The listeners, for Redis's notices, for revokes and, where tasks run in this process, for aborts. They own nothing.

The ledger is the one thing that they share. All else passes between them through deques.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state
from kombu.exceptions import OperationalError

from ..app.connections import check_server, open_store
from ..app.extension import extension_of
from ..broker_backlog.source import BrokerSource
from ..control.commands import Commands
from ..control.endings import Endings
from ..control.results import Results
from ..migration.upgrade import Upgrade
from ..model.errors import ConfigurationError, FormatError
from ..model.outcomes import Cancelled
from ..model.text import counted
from ..store import controls, reports, work
from ..store.policy import Policy
from ..store.removal import id_mark
from ..store.work import Registration, Renewal
from ..surfaces.doctor import LONGEST_DEPLOY
from ..tasks import abort_channel
from ..tasks.abort import REVOKED, SHUTDOWN, TERMINATED, OpenSignals
from ..tasks.base import own_tasks
from ..worker import listeners
from ..worker.adoption import Adoption
from ..worker.attempts import Ledger
from ..worker.claims import RedisSource
from ..worker.dispatcher import Dispatcher
from ..worker.housekeeper import Housekeeper
from ..worker.intake import Intake
from ..worker.launcher import Launcher, marks_of
from ..worker.lease import Lease
from ..worker.preemption import Preemption
from ..worker.routine import RETRY_SECONDS, Routine
from ..worker.tier_refresh import TierRefresh
from ..worker.timings import TimingReporter
from ..worker.watchdog import Watchdog

logger = logging.getLogger(__name__)

#: How often the fleet's policies are compared.
LEASES_A_COMPARISON = 5


def _is_cold_shutdown() -> bool:
    # It holds True or an exit code, which may be 0.
    return state.should_terminate is not None and state.should_terminate is not False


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
        self._compare_at = 0.0
        self._warned: set[str] = set()
        self._closed = threading.Event()
        self._server_checked = self._check_server()

        for task in tasks.values() if backlog.in_broker else ():
            task._tenancy.require_redis_backlog()
        policy = Policy.of(
            settings, [task._tenancy for task in tasks.values()], celery_rates=not consumer.disable_rate_limits
        )
        worker = self.worker = Registration(secrets.token_hex(6), consumer.hostname, policy, extension.backlog_name)
        worker.strict_order = extension.queues.strict_order
        dispatcher = self.dispatcher = Dispatcher(consumer)
        ledger = self.ledger = Ledger(worker.id, consumer.pool, dispatcher.release)
        results = Results(app, self._send_event)
        endings = Endings(app, store, self._queues, results, settings.lease)
        housekeeper = self.housekeeper = Housekeeper(results, endings, worker, tasks)
        intake = self.intake = Intake(consumer, self._queues, dispatcher, by_weight=backlog.in_broker)
        if dispatcher.children:
            ledger.on_last_report = dispatcher.children.expect_exit
        own_store = open_store(settings, extension.broker)
        watchdog = Watchdog(own_store, worker, ledger, dispatcher, settings.lease / 2, housekeeper.announce)
        self.lease = Lease(own_store, worker, ledger, watchdog, settings.lease, self._on_renewal)
        # Some of the running tasks may have turned out long. A renewal has those start to pay.
        dispatcher.ahead.on_unstarted = self.lease.routine.poke
        self._preemption, self._timings = Preemption(own_store, ledger), TimingReporter(store, ledger)
        self.upgrade = Upgrade(app, settings.lease)
        self.upgrading = Routine("The upgrade", self.upgrade.step)
        launcher = self._launcher = Launcher(consumer, dispatcher, housekeeper.conclude)
        parts: dict[str, Any] = {
            "dispatcher": dispatcher,
            "ledger": ledger,
            "launcher": launcher,
            "housekeeper": housekeeper,
        }
        self.claims = RedisSource(consumer, store, worker, **parts, register=self.lease.routine.poke)
        self.claims.on_preemptible = self._preemption.on_start
        dispatcher.sources.append(self.claims)
        self.tier_refresh = TierRefresh(store, extension.tiers)
        self.broker = BrokerSource(backlog, settings, worker, **parts, intake=intake) if backlog.in_broker else None
        self.adoption = self.broker.adoption if self.broker else Adoption(backlog, intake, housekeeper)
        if self.broker:
            dispatcher.sources.append(self.broker)
            self.claims.settled_elsewhere = self.broker.will_settle
        self.notice_handlers: dict[str, Callable[..., object]] = {
            "work": self.claims.wake,
            "revoke": self._on_revoke_notice,
            "preempt": ledger.preempt,
            "announce": housekeeper.look_for_announcements,
            "changed": self._on_change,
            "subscribed": self._on_subscribed,
        }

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
        parts = (
            self.lease,
            self.adoption,
            self.housekeeper,
            self._preemption,
            self._timings,
            self.dispatcher.broker_watch,
        )
        return self.dispatcher.pump, self.dispatcher.flusher, self.upgrading, *(part.routine for part in parts)

    def start(self, *, threads: bool = True) -> None:
        """Called for each connection to the broker. Without ``threads``, the caller steps the ``routines``."""
        self.intake.forget_channels()
        self.follow_queues()
        if not self._opened:
            self._opened = True
            if not self._server_checked:
                self._check_server()
            with contextlib.suppress(OperationalError):
                self.register()
                # A backlog that can be moved in a moment starts in just its order.
                self.upgrade.catch_up(seconds=2)
            if threads:
                self._start_threads()
        self.dispatcher.active = not self.shutting_down
        self.claims.wake()

    def _start_threads(self) -> None:
        """Only once the pool has forked its first children."""
        consumer, app = self._consumer, self._consumer.app
        if threading.current_thread() is threading.main_thread():
            # Each full collection would walk all that the project has imported, and stall the loop for as long.
            gc.collect()
            gc.freeze()
        if not self.dispatcher.has_children:
            abort_channel.listen(self.ledger.channel)
        self.tier_refresh.start()
        self.lease.routine.start_thread(self._preemption.routine, native=True)
        self.housekeeper.routine.start_thread(self.dispatcher.flusher, self._timings.routine, self.upgrading)
        self.adoption.routine.start_thread()
        if self.dispatcher.runs_inline:
            self.dispatcher.broker_watch.routine.start_thread()
        if not consumer.hub:
            self.dispatcher.pump.start_thread()
        listening = [partial(listeners.hear_notices, self._store, self.worker.id, self.notice_handlers)]
        if app.conf.worker_enable_remote_control and consumer.conninfo.supports_exchange_type("fanout"):
            listening.append(partial(listeners.overhear_revokes, app, consumer.hostname, self.on_revoke))
        for listen in listening:
            threading.Thread(target=listen, args=(self._closed,), name=listen.func.__name__, daemon=True).start()

    def register(self) -> None:
        """Before the first message of a queue, which would lose its place if Redis did not know that we serve it."""
        self._on_renewal(work.renew(self._store, self.worker, lease=self._lease_seconds))

    def follow_queues(self) -> None:
        served = self._queues.served(self._consumer.task_consumer.queues)
        self.worker.queues = list(dict.fromkeys([*served, *map(self._queues.base, served)]))
        self.intake.follow(served)
        self.housekeeper.look_for_announcements(*self.worker.queues)
        self.lease.routine.poke()

    def _send_event(self, **event: Any) -> None:
        def send() -> None:
            if self._consumer.event_dispatcher and not self._closed.is_set():
                self._consumer.event_dispatcher.send(**event)

        self.dispatcher.call_soon(send)

    def _on_change(self) -> None:
        """An operator may have paused what was claimed ahead, or freed what a limit sent back."""
        self.dispatcher.ahead.give_back()
        self.dispatcher.wake()
        if self.broker:
            self.broker.reconsider()

    def _on_revoke_notice(self, ticket: str) -> None:
        if not self.ledger.held.get(ticket):
            # It may have been claimed ahead, and the child that would get it may not be there yet to hear of this.
            self.dispatcher.ahead.give_back()
            self.dispatcher.wake()
        self.ledger.abort([ticket], REVOKED)

    def on_revoke(self, marks: list[str], signum: int | None = None) -> None:
        """Redis may be away, so the tasks that run here are told at once. ``signum`` comes with ``terminate``."""
        named, pool_can_kill = set(marks), self.dispatcher.has_children or self._consumer.pool.is_green
        self._launcher.overhear(marks)
        for attempt in self.ledger.running():
            request = attempt.request
            if named.intersection(marks_of(request)):
                if signum and request.task._tenancy.is_async and not pool_can_kill:
                    attempt.termination = Cancelled(True, signum)
                    self.ledger.abort([attempt.grant.ticket], TERMINATED)
                self.ledger.abort([attempt.grant.ticket], REVOKED)
        self.housekeeper.add(partial(Commands(self._consumer.app).revoke, marks))

    def on_message(self, message: Any, body: Any, *_: object) -> None:
        """The strategy of our tasks."""
        task_id = (body or message.headers).get("id")
        if state.revoked and task_id in state.revoked:
            # Redis may never have heard of it: the revoke came from --statedb, or from another worker at start-up.
            self.on_revoke([id_mark(task_id)])
            self.housekeeper.add(partial(self.dispatcher.call_soon, partial(self.adoption.on_message, message, body)))
        else:
            self.adoption.on_message(message, body)

    def _on_subscribed(self) -> None:
        """Notices may have been missed."""
        self.lease.routine.poke()
        self.housekeeper.look_for_announcements(*self.worker.queues)

    def _on_renewal(self, renewal: Renewal) -> None:
        if renewal.version_to_apply:
            self.housekeeper.add(partial(controls.apply_policy, self._store, renewal.version_to_apply))
        self.housekeeper.announce(renewal.announcements)
        if time.monotonic() >= self._compare_at:
            self._compare_at = time.monotonic() + LEASES_A_COMPARISON * self._lease_seconds
            self.housekeeper.add(self._warn_of_disagreements)
        # Nothing depends on this: it only bounds the delay if a wake-up went to a worker that then froze.
        self.claims.wake()

    def _warn_of_disagreements(self) -> None:
        for found in reports.disagreements(self._store):
            if (
                found.seconds > LONGEST_DEPLOY
                and self.worker.hostname in found.hosts
                and str(found) not in self._warned
            ):
                self._warned.add(str(found))
                logger.warning("%s, and have for over an hour. Finish the deploy.", found)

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

    def _report(self) -> None:
        """A warm shutdown waits for Redis as it waits for a task: what it cannot report would count as a death."""
        for tries in itertools.count():
            try:
                return self.dispatcher.flush()
            except OperationalError as error:
                if self.broker or not self.ledger.unsettled or _is_cold_shutdown():
                    raise
                if not tries:
                    owed = counted(len(self.ledger.unsettled), "task")
                    logger.warning("Waiting to report %s. A cold shutdown (SIGQUIT) ends the wait. %s", owed, error)
            time.sleep(RETRY_SECONDS)

    def _leave(self) -> None:
        self.tier_refresh.stop()
        dispatcher = self.dispatcher
        for routine in self.routines:
            if routine is not self.lease.routine:
                routine.stop()
        dispatcher.finish_call()
        for attempt in self.ledger.running():
            attempt.cut_short()
        try:
            self._report()
            self._timings.report()
            self.lease.routine.stop()
            # This gives back whatever the worker still holds, with no delivery spent.
            while not work.renew(self._store, self.worker, lease=0).wait:
                pass
            self.housekeeper.finish()
        except (OperationalError, FormatError) as error:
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
