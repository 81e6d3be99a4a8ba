"""A newcomer can follow a task from ``delay()`` to its end in a few files."""

import sys
import threading
from collections import defaultdict
from pathlib import Path

import celery_tenancy

PACKAGE = f"{Path(celery_tenancy.__file__).parent}/"
MOST_FILES = 23


def profiler(on_call):
    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            on_call(frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_code.co_name)

    return profile


def note_files(project):
    """In every thread and child of a worker, once the gate "warm" is open."""
    profile = profiler(lambda file, name: project.is_open("warm") and project.note("call", file=file, name=name))
    threading.setprofile(profile)
    sys.setprofile(profile)


def add_task(project):
    @project.task(name="empty", base=celery_tenancy.TenantTask)
    def empty():
        pass


def test_a_tasks_way_touches_few_files_and_none_of_the_broker_backlog(make_fleet):
    # The lease is so long that no renewal falls within the test.
    fleet, files = make_fleet(extend=f"{__name__}:add_task", tenancy_lease=3000), defaultdict(set)
    fleet.worker(pool="prefork", size=1, extend=[f"{__name__}:add_task", f"{__name__}:note_files"])
    for _ in range(3):
        fleet.wait_status(fleet.empty.apply_async(tenant="acme"), "COMPLETED")
    fleet.open("warm")
    with celery_tenancy.tenant_context("acme"):
        sys.setprofile(profiler(lambda file, name: files[file].add(name)))
        try:
            result = fleet.empty.delay()
        finally:
            sys.setprofile(None)
    fleet.wait_status(result, "COMPLETED")
    for event in fleet.history("call"):
        files[event.file].add(event.name)

    way = "\n".join(f"{file}: {', '.join(sorted(names))}" for file, names in sorted(files.items()))
    folders = {name.partition("/")[0] for name in files}
    assert folders >= {"sending", "store", "worker", "tasks"}
    assert "broker_backlog" not in folders, way
    assert len(files) <= MOST_FILES, way
