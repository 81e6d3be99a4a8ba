"""Which set-up and which faults a seed gets."""

from .faults import FAULTS
from .setups import SETUPS

QUICK_FAULTS = ("kill_worker", "sigterm", "lose_replies", "restart_redis", "flush_scripts")


def fits(fault, setup):
    return setup in FAULTS[fault][1]


def default_setups(faults=()):
    """Those that all of ``faults`` fit."""
    return [setup for setup in SETUPS if all(fits(fault, setup) for fault in faults)]


def default_faults(setup, quick=False):
    return [fault for fault in (QUICK_FAULTS if quick else FAULTS) if fits(fault, setup)]
