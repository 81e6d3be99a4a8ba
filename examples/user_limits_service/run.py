"""Runs two web replicas and two workers, and replaces any that dies: python run.py"""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

listener = socket.create_server((os.environ.get("HOST", "127.0.0.1"), int(os.environ.get("PORT", 8000))))
commands = [["uvicorn", "service:web", "--fd", str(listener.fileno())]] * 2
commands += [["celery", "-A", "service", "worker", "-P", "threads", "-n", f"{name}@%h"] for name in ("one", "two")]
environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}


def start(command):
    return subprocess.Popen([sys.executable, "-m", *command], env=environment, pass_fds=[listener.fileno()])


stopping = threading.Event()
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda *_: stopping.set())

processes = [start(command) for command in commands]
while not stopping.wait(0.5):
    processes = [
        each if each.poll() is None else start(command) for each, command in zip(processes, commands, strict=True)
    ]

# The replicas finish their requests and the workers their tasks. What still waits is in Redis.
for process in processes:
    process.terminate()
for process in processes:
    process.wait()
