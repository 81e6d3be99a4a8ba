import re
import subprocess
import sys

import pytest

from tests.harness.processes import ROOT

CALLS = "tests/typing/calls.py"


@pytest.mark.typing
@pytest.mark.parametrize(
    "checker", [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]], ids=lambda it: it[0]
)
def test_a_type_checker_finds_each_wrong_call(checker):
    output = subprocess.run([sys.executable, "-m", *checker, CALLS], cwd=ROOT, capture_output=True, text=True).stdout
    lines = (ROOT / CALLS).read_text().splitlines()
    wrong = {number for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"calls\.py:(\d+)\S* (?:- )?error", output))) == wrong, output
