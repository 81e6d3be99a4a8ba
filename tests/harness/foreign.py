import subprocess
import sys
import textwrap


def run_without_package(fleet, code):
    """Runs ``code`` with an ``app`` on the fleet's broker, in a process that has only Celery."""
    config = {key: value for key, value in fleet.config.items() if key.startswith(("broker", "task", "control"))}
    script = f"import sys, celery\napp = celery.Celery()\napp.conf.update({config!r})\n{textwrap.dedent(code)}"
    subprocess.run([sys.executable, "-c", f"{script}\nassert 'celery_tenancy' not in sys.modules"], check=True)
