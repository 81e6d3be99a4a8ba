from tests.mutants.faults import all_mutants
from tests.mutants.mutant import stale_ones


def test_each_mutant_still_applies_and_its_tests_exist():
    assert stale_ones(all_mutants()) == {}


def test_names_tell_the_mutants_apart():
    names = [mutant.name for mutant in all_mutants()]
    assert len(set(names)) == len(names)
