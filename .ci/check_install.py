"""Runs a tenant's task on the installed package. Run it from an empty folder, outside the checkout."""

import socket
import subprocess
import sys
from pathlib import Path

PROJECT = """
from celery import Celery
from celery_tenancy import TenantTask

app = Celery(broker="redis+socket://{socket}", backend="redis+socket://{socket}")
app.conf.tenancy_tiers = {{"free": {{"rate_limit": "10/s"}}}}

@app.task(base=TenantTask, bind=True, tenant_key="account")
def whose(self, account):
    return f"{{self.tenant.id}} {{self.tenant.tier}}"
"""

address = Path("redis.sock").resolve()
Path("project.py").write_text(PROJECT.format(socket=address))
celery = [sys.executable, "-m", "celery", "-q", "-A", "project"]
processes = [subprocess.Popen(["redis-server", "--port", "0", "--unixsocket", address], stdout=subprocess.DEVNULL)]
try:
    with socket.socket(socket.AF_UNIX) as probe:
        while probe.connect_ex(str(address)):
            assert processes[0].poll() is None, "Redis did not start."
    processes.append(subprocess.Popen([*celery, "worker", "-P", "solo", "--without-mingle"]))
    send = "import project; print(project.whose.delay('acme').get(60))"
    assert subprocess.check_output([sys.executable, "-c", send], text=True) == "acme free\n"
    assert "celery" in subprocess.check_output([*celery, "tenancy", "status"], text=True)
    print("The installed package ran a tenant's task.")
finally:
    for process in reversed(processes):
        process.terminate()
        process.wait()
