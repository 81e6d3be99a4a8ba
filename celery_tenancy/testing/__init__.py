"""Running an app's tasks under the real scheduler, with no worker process, on a clock that the test moves.

It is a pytest plugin too, which may have been imported before pytest loads it: PYTEST_DONT_REWRITE
"""

from importlib.util import find_spec

from .fleet import Fleet, TaskRun

__all__ = ["Fleet", "TaskRun"]

if find_spec("pytest"):
    from .plugin import tenancy_fleet as tenancy_fleet
