import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from .processes import PATIENCE, free_port, until


def program(name):
    """Debian keeps the server's programs off PATH."""
    found = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None)
    if not found:
        raise RuntimeError(f"These tests need PostgreSQL, and {name} was not found.")
    return str(found)


class Postgres:
    def __init__(self):
        # It refuses to run as root, and another user cannot enter pytest's folders.
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="postgres-")), free_port()
        options = {"cwd": self.folder}
        if os.getuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            options.update(user=nobody.pw_uid, group=nobody.pw_gid, extra_groups=[])
        initdb = [program("initdb"), "-D", "data", "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        server = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self.folder / "server.log").open("wb") as log:
            self.popen = subprocess.Popen(server, stdout=log, stderr=log, **options)
        until(self._answers, "PostgreSQL to start", pause=0.05)

    def connect(self):
        return psycopg.connect(host="127.0.0.1", port=self.port, user="tests", dbname="postgres", autocommit=True)

    def _answers(self):
        if self.popen.poll() is not None:
            raise RuntimeError(f"PostgreSQL exited:\n{(self.folder / 'server.log').read_text()}")
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def new_database(self, name):
        """The environment variables that lead to it."""
        with self.connect() as connection:
            connection.execute(f'CREATE DATABASE "{name}"')
        return {"PGHOST": "127.0.0.1", "PGPORT": str(self.port), "PGUSER": "tests", "PGDATABASE": name}

    def kill(self):
        self.popen.send_signal(signal.SIGQUIT)
        self.popen.wait(PATIENCE)
        shutil.rmtree(self.folder)
