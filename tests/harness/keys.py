import re

# Keys that may outlive all work: they are few, or expire.
LASTING = re.compile(r"meta|counters|policy|policies|policy_texts|leases|workers|limiters|held:.*|idle:.*|slots:.*")
OPERATORS = re.compile(r"controls|busiest|marked_queues")


def stray_keys(client, prefix="{tenancy}:1:"):
    names = [key.decode().removeprefix(prefix) for key in client.scan_iter(prefix + "*", count=1000)]
    allowed = [LASTING, OPERATORS] if "controls" in names else [LASTING]
    strays = [name for name in names if not any(each.fullmatch(name) for each in allowed)]
    strays += [name for name in names if name.startswith("held:") and client.hlen(prefix + name) > 1]
    return [name for name in strays if client.ttl(prefix + name) == -1]
