"""Watching scripts go by, at redis-py's connections: it counts them, weighs them, and can lose a reply."""

from contextlib import contextmanager
from unittest import mock

import redis


class Wire:
    def __init__(self, server):
        self._server, self._awaiting = server, set()
        self.calls = self.replies_to_lose = 0
        #: While it is false, no reply is lost.
        self.lossy = False
        #: The most commands that one script has run, once ``weigh`` has been called.
        self.heaviest, self._commands = 0, None

    def weigh(self):
        """Nothing else may be using the server."""
        self._commands = self._server.commands_run()

    def _on_reply(self):
        if self._commands is not None:
            before, self._commands = self._commands, self._server.commands_run()
            self.heaviest = max(self.heaviest, self._commands - before)
        if self.lossy and self.replies_to_lose:
            self.replies_to_lose -= 1
            self.lossy = False
            raise redis.ConnectionError("The reply was lost.")

    @contextmanager
    def tapped(self):
        send, read = redis.Connection.send_packed_command, redis.Connection.read_response

        def sending(connection, command, *args, **kwargs):
            send(connection, command, *args, **kwargs)
            if b"\nEVAL" in command[0][:20]:
                self.calls += 1
                self._awaiting.add(connection)

        def reading(connection, *args, **kwargs):
            is_script = connection in self._awaiting
            self._awaiting.discard(connection)
            reply = read(connection, *args, **kwargs)
            if is_script:
                self._on_reply()
            return reply

        with mock.patch.multiple(redis.Connection, send_packed_command=sending, read_response=reading):
            yield self
