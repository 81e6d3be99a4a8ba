"""The servers that a run stands on. ``store`` is the Redis that holds the package's keys at this moment."""

import contextlib
import json
import time

import psutil

from tests.harness.processes import until
from tests.harness.proxy import LossyProxy
from tests.harness.servers import RedisCluster, RedisServer, replicated

from .limits import LEASE, MAX_COUNTDOWN

# Each write reaches the file before its reply, so a killed Redis loses none, however slow the disk.
DURABLE = ("--appendonly", "yes", "--appendfsync", "no")
KEY = "{tenancy}"


class Setup:
    #: Whether the results are in the store too, and share its faults.
    holds_results = True
    #: The longest that a task may be put off after its limits have opened.
    longest_deferral = 0

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack

    def _own(self, server):
        self._stack.callback(server.kill)
        return server

    def before_kill(self, fleet, worker):
        pass

    def lost_messages(self, app, killed_at):
        """Has the broker deliver again what a killed worker had not acknowledged, and returns the task ids."""
        return []


class Single(Setup):
    """One Redis is broker, result backend and store. The store's calls go through a proxy that can lose replies."""

    def __init__(self, folder, stack):
        super().__init__(folder, stack)
        self.store = self._own(RedisServer(folder, *DURABLE))
        self.proxy = self._own(LossyProxy(self.store))
        url = self.store.url
        self.config = {"broker_url": url, "result_backend": url, "tenancy_redis_url": self.proxy.url}


class Broker(Single):
    """The broker backlog. The broker is a second Redis, which no fault strikes: what it loses is not the package's."""

    longest_deferral = MAX_COUNTDOWN

    def __init__(self, folder, stack):
        super().__init__(folder, stack)
        self.broker = self._own(RedisServer(folder))
        self.config.update(
            broker_url=self.broker.url,
            tenancy_backlog="broker",
            tenancy_max_countdown=MAX_COUNTDOWN,
            task_acks_late=True,
            task_reject_on_worker_lost=True,
        )

    def before_kill(self, fleet, worker):
        """kombu loses a message that it has popped from Redis and not yet noted, so the worker first stops popping."""
        client, control = self.broker.client, fleet.app.control
        control.broadcast("stop_popping", destination=[worker.hostname], reply=True, timeout=30)
        own = {f"127.0.0.1:{each.laddr.port}" for each in psutil.Process(worker.pid).net_connections()}
        for each in client.client_list():
            if each["addr"] in own and each["cmd"] == "brpop":
                client.client_unblock(each["id"])
        # Its loop has been round once more by the second answer.
        for _ in range(2):
            control.ping([worker.hostname], timeout=30)

    def lost_messages(self, app, killed_at):
        """Stands in for the visibility timeout. Live workers have passed on their own messages by then."""
        time.sleep(2 * MAX_COUNTDOWN)
        with app.connection_for_write() as connection:
            qos, client, ids = connection.default_channel.qos, self.broker.client, []
            for tag in client.zrangebyscore(qos.unacked_index_key, 0, killed_at):
                if packed := client.hget(qos.unacked_key, tag):
                    ids.append(json.loads(packed)[0]["headers"]["id"])
                    qos.restore_by_tag(tag.decode())
        return ids


class Replicated(Setup):
    def cut_off_replica(self):
        """Returns a time up to which the replica has every write."""
        kept = self.replicate()
        self.store.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
        self.store.client.execute_command("CLIENT", "KILL", "TYPE", "replica")
        return kept

    def replicate(self):
        """Returns a time up to which the replica has every write."""

        def acknowledged():
            began, pipe = time.time(), self.store.client.pipeline(transaction=False)
            return pipe.set(f"{KEY}-marker", began, ex=60).execute_command("WAIT", 1, 1000).execute()[-1] and began

        return until(acknowledged, "the replica", timeout=60)


class Sentinel(Replicated):
    """A primary and its replica are broker, result backend and store."""

    def __init__(self, folder, stack):
        super().__init__(folder, stack)
        *self._servers, self._sentinel = map(self._own, replicated(folder))
        self.store = self._servers[0]
        url, options = f"sentinel://127.0.0.1:{self._sentinel.port}/0", {"master_name": self._sentinel.SERVICE}
        self.config = {"broker_url": url, "broker_transport_options": options}
        self.config.update(result_backend=url, result_backend_transport_options=options)
        # As by default, the store gives up on a silent primary within a lease, and the broker never does.
        self.config.update(tenancy_redis_url=url, tenancy_redis_options={**options, "socket_timeout": LEASE / 2})
        # Or a task that is storing its result would really be running for two minutes.
        self.config.update(redis_socket_timeout=LEASE / 2, redis_socket_connect_timeout=LEASE / 2)

    def wait_for_replica(self):
        self._sentinel.wait_for_replica()

    def fail_over(self):
        self.store = self._sentinel.fail_over(self._servers)

    def wait_for_replacement(self):
        self.store = self._sentinel.wait_for_replacement(self.store, self._servers)

    def rejoin(self, old):
        old.crash()
        self._sentinel.rejoin(old, self.store)


class Cluster(Replicated):
    """The store is a Redis Cluster, beside a plain Redis as broker and result backend."""

    holds_results = False

    def __init__(self, folder, stack):
        super().__init__(folder, stack)
        self.cluster, url = self._own(RedisCluster(folder)), self._own(RedisServer(folder)).url
        # A worker that starts while one node is frozen can find the cluster only through another.
        nodes = ";".join(node.url for node in self.cluster.nodes)
        self.config = {"broker_url": url, "result_backend": url, "tenancy_redis_url": nodes}
        self.config["tenancy_backlog"] = "redis"
        self.store = self.cluster.owner(KEY)

    def wait_for_replica(self):
        self.cluster.wait_healthy()

    def fail_over(self):
        self.store = self.cluster.fail_over(KEY)

    @contextlib.contextmanager
    def migrating(self):
        with self.cluster.migrating(KEY) as move:
            yield move
        self.store = self.cluster.owner(KEY)

    def wait_for_replacement(self):
        self.store = self.cluster.wait_for_replacement(self.store)

    def rejoin(self, old):
        old.crash()
        self.cluster.revive(old)


SETUPS = {"single": Single, "sentinel": Sentinel, "broker": Broker, "cluster": Cluster}
