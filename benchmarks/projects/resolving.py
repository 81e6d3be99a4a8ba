"""The package's tasks, with a resolver that on workers is slow or down. ``config["resolver"]`` says which."""

import time

from tests.harness.fleet import configured_app
from tests.harness.history import record

from . import ours


def make_app(config):
    def resolver(tenant):
        if "resolver" not in config:
            raise ConnectionError("The sender has no answer, so that the workers have to ask about everyone at once.")
        record(config["history"], "asked", tenant=tenant)
        if config["resolver"] == "slow":
            time.sleep(0.05)
        if config["resolver"] == "down":
            raise ConnectionError("The database is down.")
        return "free"

    return ours.make_app({**config, "tenancy_tier_resolver": None if config.get("resolver") == "none" else resolver})


app = configured_app(make_app)
