"""Puts a Redis on loopback at a distance."""

import asyncio
import multiprocessing
import select
import selectors
import socket


class DelayProxy:
    """Holds each reply back for the whole round trip, which to a client is the same as half of it each way.

    It parses nothing and has a process of its own, so a round trip costs every client the same. It does not limit
    bandwidth, and opening a connection is free.
    """

    def __init__(self, port, milliseconds):
        context = multiprocessing.get_context("spawn")
        self._round_trips = context.RawValue("q")
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.url = f"redis://127.0.0.1:{listener.getsockname()[1]}/0"
            arguments = (listener, port, milliseconds / 1000, self._round_trips)
            self._process = context.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()

    @property
    def round_trips(self):
        """So far, over all connections. Commands that are sent without waiting for a reply count as one."""
        return self._round_trips.value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()


class _ExactSelector(selectors.DefaultSelector):
    def select(self, timeout=None):
        # epoll rounds a timeout up to a whole millisecond, which would make 2 ms nearly 3.
        if timeout:
            select.select([self], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class _Client(asyncio.Protocol):
    def __init__(self, port, delay, round_trips):
        self.port, self.delay, self.round_trips = port, delay, round_trips
        self.loop, self.awaits_reply = asyncio.get_running_loop(), False
        self.redis = None

    def connection_made(self, transport):
        self.transport = transport
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        transport.pause_reading()
        self.connecting = self.loop.create_task(self.connect())

    async def connect(self):
        try:
            self.redis, _ = await self.loop.create_connection(lambda: _Redis(self), "127.0.0.1", self.port)
        except OSError:
            self.transport.close()
        else:
            self.transport.resume_reading()

    def data_received(self, request):
        self.round_trips.value += not self.awaits_reply
        self.awaits_reply = True
        self.redis.write(request)

    def deliver(self, reply):
        self.awaits_reply = False
        if not self.transport.is_closing():
            self.transport.write(reply)

    def connection_lost(self, error):
        if self.redis:
            self.redis.close()


class _Redis(asyncio.Protocol):
    def __init__(self, client):
        self.client = client

    def data_received(self, reply):
        self.client.loop.call_later(self.client.delay, self.client.deliver, reply)

    def connection_lost(self, error):
        self.client.loop.call_later(self.client.delay, self.client.transport.close)


def _serve(listener, *arguments):
    loop = asyncio.SelectorEventLoop(_ExactSelector())
    server = loop.run_until_complete(loop.create_server(lambda: _Client(*arguments), sock=listener, backlog=1024))
    loop.run_until_complete(server.serve_forever())
