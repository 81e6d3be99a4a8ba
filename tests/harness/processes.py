import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]

#: How many seconds a test waits for what should take a moment. It is spent only by a test that fails.
PATIENCE = float(os.environ.get("TEST_PATIENCE", "90"))


def free_port():
    """From below the ephemeral range, so that no client takes it before its server, or a restart, binds it."""
    while True:
        port = random.SystemRandom().randrange(10_000, 22_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def until(condition, what="the condition", timeout=PATIENCE, pause=0.01):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what} after {timeout} s.")
        time.sleep(pause)
    return value


class Process:
    """A program in a process group of its own, with its output in a file."""

    def __init__(self, command, log, env=None, cwd=ROOT):
        self.command, self.log_path, self.cwd = [str(word) for word in command], Path(log), cwd
        self.env = {**os.environ, "C_FORCE_ROOT": "1", "PYTHONUNBUFFERED": "1", **(env or {})}
        self.start()

    def start(self):
        with self.log_path.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.env,
                cwd=self.cwd,
                start_new_session=True,
            )

    @property
    def pid(self):
        return self.popen.pid

    @property
    def alive(self):
        return self.popen.poll() is None

    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, text, timeout=PATIENCE):
        until(lambda: text in self.log() or not self.alive, f"{text!r} in {self.log_path}", timeout)
        if text not in self.log():
            raise RuntimeError(f"{self.command} exited:\n{self.log()}")

    def children(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True) if self.alive else []
        return []

    def signal(self, number, *, family=False):
        for process in self.children() if family else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        self.popen.send_signal(number)

    def stop(self, timeout=PATIENCE):
        self.signal(signal.SIGTERM)
        return self.popen.wait(timeout)

    def kill(self):
        children = self.children()
        self.popen.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self.popen.wait()


def celery_command(app, *words):
    return [sys.executable, "-m", "celery", "-A", app, *words]
