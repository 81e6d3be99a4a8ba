import contextlib
import socket
import threading

from .processes import free_port


class LossyProxy:
    """Stands before a test's own Redis, and loses replies that Redis has already acted on."""

    def __init__(self, server):
        self.target, self.port = server.port, free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        #: Called with each request. If it returns true, the reply is lost with its connection.
        self.loses = lambda request: False
        self.lost = 0
        self._refusing, self._clients = False, set()
        self._listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_next(self, marker, times=1):
        goal = self.lost + times
        self.loses = lambda request: marker in request and self.lost < goal

    def refuse(self):
        """Until ``admit``, Redis is away for whoever comes through the proxy."""
        self._refusing = True
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def admit(self):
        self._refusing = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._clients.add(client)
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = threading.Event()
            threading.Thread(target=self._reply, args=(server, client, doomed), daemon=True).start()
            while not self._refusing and (request := client.recv(1 << 20)):
                if self.loses(request):
                    doomed.set()
                server.sendall(request)
            server.shutdown(socket.SHUT_RDWR)
        self._clients.discard(client)

    def _reply(self, server, client, doomed):
        with contextlib.suppress(OSError):
            while reply := server.recv(1 << 20):
                if doomed.is_set() and not reply.startswith(b"-NOSCRIPT"):
                    self.lost += 1
                    break
                client.sendall(reply)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)

    def kill(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
