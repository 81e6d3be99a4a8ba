import pytest

from tests.harness.processes import ROOT

from .differences import BACKLOGS, EVERYWHERE
from .observations import BROKE
from .sides import covers, describe, differing, play_all, unexplained
from .table import SCENARIOS

INTENDED = list(dict.fromkeys([*EVERYWHERE, *(each for scenario in SCENARIOS for each in scenario.differs)]))


def faults_of(observed, scenario):
    if BROKE in str(outcome := observed["plain"][scenario.name]["outcome"]):
        yield f"On plain Celery: {outcome}"
    for backlog in scenario.backlogs:
        if pairs := unexplained(observed, scenario, backlog):
            yield f"It differs on the {backlog} backlog:{describe(pairs)}"
        pairs = differing(observed, scenario, backlog)
        if "outcome" in pairs and pairs["outcome"][1] != scenario.here:
            yield f"Its outcome on the {backlog} backlog is {pairs['outcome'][1]!r}, not {scenario.here!r}."
        aspects = [aspect for aspect in pairs if not any(covers(each, backlog, aspect) for each in EVERYWHERE)]
        for difference in scenario.differs:
            if backlog in difference.backlogs and not any(covers(difference, backlog, each) for each in aspects):
                yield f"It no longer shows this on the {backlog} backlog: {difference.row}"


# One test, since pytest-xdist would play the table once in each of its processes.
@pytest.mark.timeout(600)
def test_both_backlogs_differ_from_plain_celery_only_where_the_table_says(tmp_path):
    observed = play_all(tmp_path, SCENARIOS)
    assert len(observed["plain"]) == len(SCENARIOS), "Two scenarios have one name."
    faults = [f"{each.name}: {fault}" for each in SCENARIOS for fault in faults_of(observed, each)]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize("difference", INTENDED, ids=lambda each: each.row[:40])
def test_each_intended_difference_is_a_row_of_the_manual(difference):
    page = (ROOT / "docs/moving.rst").read_text()
    both, _, rest = page.partition("On the Redis backlog:")
    redis, _, broker = rest.partition("On the broker backlog:")
    tables = both + {BACKLOGS: "", ("redis",): redis, ("broker",): broker}[difference.backlogs]
    in_celery = [" ".join(row.partition("\n     - ")[0].split()) for row in tables.split("\n   * - ")[1:]]
    assert any(difference.row in each for each in in_celery)
