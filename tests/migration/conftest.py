import pytest

from .dumps import OLD
from .release import Release, check_out


@pytest.fixture(scope="session")
def released_code(tmp_path_factory):
    return check_out(tmp_path_factory.mktemp("release"))


@pytest.fixture
def both(make_fleet, released_code, cleanup):
    """Makes a fleet, and the previous release on the same Redis. Each test has to end with ``finish``."""

    def make(**config):
        fleet = make_fleet(tenancy_lease=3, **config)
        return fleet, cleanup(Release(released_code, fleet))

    return make


def finish(fleet):
    """Closes format 1, and checks that only its marker is left."""
    assert fleet.tenancy.finish_upgrade()
    assert fleet.redis.client.keys(f"{OLD}*") == [f"{OLD}meta".encode()]
