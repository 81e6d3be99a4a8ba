"""Three tasks that hear revoke and shutdown.

celery -A examples.aborting worker
python -m examples.aborting          # starts a slow server, asks it, and revokes the request
"""

import hashlib
import http.client
import os
import socket
import socketserver
import threading

from celery import Celery

from celery_tenancy import AbortableTask

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")
app = Celery("aborting", broker=REDIS_URL, backend=REDIS_URL)


@app.task(base=AbortableTask, bind=True, name="mine")
def mine(self, zeros):
    """A CPU-bound loop. The check reads an attribute, so it can go in the innermost loop."""
    signal, nonce = self.abort_signal, 0
    while not hashlib.sha256(b"%d" % nonce).hexdigest().startswith("0" * zeros):
        signal.raise_if_aborted()
        nonce += 1
    return nonce


@app.task(base=AbortableTask, bind=True, name="fetch")
def fetch(self, host, port):
    """A slow request. Shutting its socket down ends the wait for the response."""
    connection = http.client.HTTPConnection(host, port, timeout=600)
    connection.request("GET", "/")
    link = connection.sock
    self.abort_signal.add_callback(lambda: link.shutdown(socket.SHUT_RDWR))
    try:
        return connection.getresponse().read().decode()
    finally:
        connection.close()
        # If the signal cut the request off, that is the cause, and not the error that followed.
        self.abort_signal.raise_if_aborted()


@app.task(base=AbortableTask, bind=True, name="export")
def export(self, path, pages, seconds_a_page=0.1):
    """An export that survives a deploy, or a crash, with each page written once."""
    done, size = self.last_checkpoint or (0, 0)
    with open(path, "ab", buffering=0) as file:
        file.truncate(size)
        for page in range(done, pages):
            self.abort_signal.wait(seconds_a_page)  # stands for fetching the page
            size += file.write(b"page %d\n" % page)
            self.checkpoint((page + 1, size))
    return pages


def revoke_a_slow_request():
    asked, hung_up = threading.Event(), threading.Event()

    class NeverAnswers(socketserver.StreamRequestHandler):
        def handle(self):
            asked.set()
            self.rfile.read()
            hung_up.set()

    with socketserver.TCPServer(("127.0.0.1", 0), NeverAnswers) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = fetch.delay(*server.server_address)
        asked.wait()
        result.revoke()
        hung_up.wait()
        result.get(propagate=False)
        print("The request was cut off, and the task is", result.state)


if __name__ == "__main__":
    revoke_a_slow_request()
