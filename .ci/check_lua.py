"""Runs luacheck on the scripts as Redis gets them, with their includes expanded."""

import subprocess
import sys
import tempfile
from pathlib import Path

from celery_tenancy.store.scripts import FOLDER, script

with tempfile.TemporaryDirectory() as folder:
    for path in FOLDER.glob("*.lua"):
        Path(folder, path.name).write_bytes(script(path.stem).source)
    sys.exit(subprocess.run(["luacheck", "--quiet", folder]).returncode)
