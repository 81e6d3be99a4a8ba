"""What may be left in Redis once all work is over: records that are few, or that the store sweeps by itself."""

import re

from celery_tenancy.store.keys import key_prefix

LASTING = re.compile(
    r"meta|work|counters|queues|groups|policies|policy:.*|leases|workers|limiters|idle:.*|slots:.*|controls"
    r"|finished|lapses|lingering|busiest|usage_names|timings|actions"
)
OF_FAILURES = re.compile(r"(failed|droppable|failed_groups|failed_ids|failed_bytes|body)(:.*)?", re.DOTALL)
# In `meta`: the clock and the fleet. Each other field must be in the index of what lapses.
LASTING_FIELD = re.compile(
    rb"maxmemory|failed_bytes|format|store|offset|stopped_at|retention|renewed|steady|version|applied|applying|changed_at|tier_round|[qrpw].*",
    re.DOTALL,
)


def _stray_fields(client, prefix):
    lapsing, lingering = (set(client.zrange(prefix + name, 0, -1)) for name in ("lapses", "lingering"))
    # An operator's setting counts as half a task.
    listed = dict(client.zrange(prefix + "busiest", 0, -1, withscores=True))
    kept = lingering | {tenant for tenant, score in listed.items() if score == -0.5}
    strays = [b"busiest " + tenant for tenant, score in listed.items() if score != -0.5]
    for field in client.hkeys(prefix + "meta"):
        if not (field in lapsing or LASTING_FIELD.fullmatch(field)):
            strays.append(b"meta " + field)
    has_finished = client.exists(prefix + "finished")
    failed = set(client.zrange(prefix + "failed", 0, -1))
    for field in client.hkeys(prefix + "work"):
        kind, name = field[:1], field[1:]
        if kind in b"ebm" and name in failed:
            continue
        if not {b"d": has_finished, b"t": name in kept, b"f": name.partition(b"\0")[2] in kept}.get(kind):
            strays.append(b"work " + field)
    return [stray.decode() for stray in strays], {field[1:].decode() for field in lapsing if field.startswith(b"@")}


def stray_keys(client, prefix=None):
    prefix = prefix or key_prefix("tenancy")
    fields, lapsing_keys = _stray_fields(client, prefix)
    names = [key.decode().removeprefix(prefix) for key in client.scan_iter(prefix + "*", count=1000)]
    if failed := client.zrange(prefix + "failed", 0, -1):
        checkpoints = {f"checkpoint:{job.decode()}" for job in failed}
        names = [name for name in names if not OF_FAILURES.fullmatch(name) and name not in checkpoints]
    strays = [name for name in names if not LASTING.fullmatch(name) and name not in lapsing_keys]
    return [name for name in strays if client.ttl(prefix + name) == -1] + fields
