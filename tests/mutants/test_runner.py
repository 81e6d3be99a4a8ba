"""A mutant that does no harm, breaks everything or hangs must not count as caught."""

from types import SimpleNamespace

import pytest

from tests.harness.history import History, record
from tests.mutants.mutant import Chaos, Mutant, Stale
from tests.mutants.trials import failures_without_a_fault, judge_chaos, judge_tests, trial

QUICK_TEST = "test_text_is_made_safe_to_show"
ANCHOR = "def printable("


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("def printable(text): return text\ndef unused(", "caught"),
        (ANCHOR, "survived"),
        ("def (", "crashed"),
        ("def printable(text): return missing\ndef unused(", "crashed"),
    ],
)
def test_a_trial_tells_a_caught_fault_from_a_crash(code, verdict):
    assert trial(Mutant("sample", {ANCHOR: code}, QUICK_TEST)).kind == verdict


def test_a_test_that_does_not_pass_unmutated_proves_nothing():
    mutants = [Mutant("sound", {}, QUICK_TEST), Mutant("no such case", {}, f"{QUICK_TEST}[missing]")]
    assert list(failures_without_a_fault(mutants)) == ["no such case"]


@pytest.mark.parametrize(
    ("error", "message", "stalls", "verdict"),
    [
        ("TimeoutError", "Gave up waiting", False, "timed out"),
        ("TimeoutError", "Gave up waiting", True, "caught"),
        ("Failed", "Timeout (>300.0s) from pytest-timeout.", True, "timed out"),
        ("StoreUnavailable", "user_script:9: attempt to index a nil value", True, "crashed"),
    ],
)
def test_giving_up_counts_only_for_a_fault_that_stalls(tmp_path, error, message, stalls, verdict):
    reports = History(tmp_path / "reports")
    record(reports.path, "failed", test="test", when="call", error=error, message=message, output="")
    assert judge_tests(SimpleNamespace(stalls=stalls), 1, "", reports).kind == verdict


@pytest.mark.parametrize(
    ("output", "verdict"),
    [
        ("FAILED\n  over a cap: 2\n    exports\n0 passed, 1 failed\n", "caught"),
        ("FAILED\n  stalled: 2\n    exports\n0 passed, 1 failed\n", "survived"),
        ("Traceback (most recent call last):\nKeyError\n", "crashed"),
    ],
)
def test_the_chaos_run_must_report_the_fault_itself(output, verdict):
    assert judge_chaos(Mutant("sample", {}, Chaos("over a cap")), 1, output).kind == verdict


def test_a_piece_of_code_is_found_once_whatever_its_spacing():
    mutant = Mutant("sample", {"a + b": "a"}, QUICK_TEST)
    assert mutant.planted({"one": "x = (a\n    + b)", "two": "a - b"}) == {"one": "x = (a)"}
    for sources in ({"one": "a"}, {"one": "a + b", "two": "a + b"}):
        with pytest.raises(Stale):
            mutant.planted(sources)
