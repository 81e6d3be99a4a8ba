"""Which set-up and which faults a seed gets."""

from .faults import FAULTS
from .setups import SETUPS

#: Set-ups and faults that the package does not pass yet. They run only when named. Delete a name to switch it on.
NOT_BY_DEFAULT = {
    "cluster",
    "lose_all_replies",
    "unplanned_failover",
}

QUICK_FAULTS = ("kill_worker", "sigterm", "lose_replies", "restart_redis", "flush_scripts")


def fits(fault, setup):
    return setup in FAULTS[fault][1]


def default_setups(faults=()):
    """Those that all of ``faults`` fit."""
    fitting = [setup for setup in SETUPS if all(fits(fault, setup) for fault in faults)]
    return [setup for setup in fitting if setup not in NOT_BY_DEFAULT] or fitting


def default_faults(setup, quick=False):
    return [
        fault for fault in (QUICK_FAULTS if quick else FAULTS) if fault not in NOT_BY_DEFAULT and fits(fault, setup)
    ]
