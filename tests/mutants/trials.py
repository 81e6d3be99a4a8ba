"""Running tests, or the chaos run, on a copy of the project, and judging how they ended."""

import atexit
import compileall
import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from subprocess import TimeoutExpired
from typing import NamedTuple

from tests.harness.history import History
from tests.harness.processes import ROOT, Process

from .mutant import PRODUCT, Chaos, product_sources

CAUGHT, SURVIVED, CRASHED, TIMED_OUT = "caught", "survived", "crashed", "timed out"

#: In seconds: for one wait in a test, and for one test or chaos run.
PATIENCE, LONGEST = 20, 300

#: Signs that the mutant is not a working program with a fault, so that any test would have failed.
BROKEN = re.compile(
    r".*(SyntaxError|NameError|UnboundLocalError|ImportError|ModuleNotFoundError|The worker exited"
    r"|user_script|Error compiling script).*"
)


class Verdict(NamedTuple):
    kind: str
    why: str = ""


@cache
def _snapshot():
    """Taken once, so that the project may be edited during a long run."""
    root = Path(tempfile.mkdtemp(prefix="mutants-"))
    atexit.register(shutil.rmtree, root)
    for folder in (*PRODUCT, "tests", "examples", "docs"):
        shutil.copytree(ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__", "_build"))
    for file in ("setup.cfg", "README.rst"):
        shutil.copy(ROOT / file, root)
    compileall.compile_dir(root, quiet=2)
    return root


@contextlib.contextmanager
def copy_of_project(mutant=None):
    with tempfile.TemporaryDirectory(prefix="mutant-") as name:
        root = shutil.copytree(_snapshot(), Path(name).resolve(), dirs_exist_ok=True)
        for path, text in (mutant.planted(product_sources(root)) if mutant else {}).items():
            (root / path).write_text(text)
        yield root


def _run(root, words, seconds, **env):
    """The exit code, or None if it took too long, and the output."""
    (root / "tmp").mkdir(exist_ok=True)
    env |= {"PYTHONPATH": str(root), "TEST_PATIENCE": str(PATIENCE), "TMPDIR": str(root / "tmp")}
    process = Process([sys.executable, "-m", *words], root / "output", env, cwd=root)
    try:
        return process.popen.wait(seconds), process.log()
    except TimeoutExpired:
        return None, process.log()
    finally:
        process.kill()


def _pytest(root, tests, *options):
    reports, files = History(root / "reports"), sorted({node_id.partition("::")[0] for node_id, _ in tests})
    # Other plugins take longer to import than most of these tests take to run.
    plugins = ["--disable-plugin-autoload", "-p", "timeout", "-p", "tests.mutants.plugin"]
    words = ["pytest", "-q", "-m", "", *plugins, *options, *files]
    env = {"MUTANT_TESTS": json.dumps(tests), "MUTANT_REPORT": os.fspath(reports.path)}
    return *_run(root, words, LONGEST * len(tests), **env), reports


def _chaos(root, chaos):
    return _run(root, ["tests.chaos", "--quick", *chaos.options], LONGEST)


def _last_line(output):
    return output.strip().rpartition("\n")[2]


def _described(report):
    return f"{report.test}: {report.message.splitlines()[0]}"


def failures_without_a_fault(mutants):
    """Why a mutant's tests prove nothing, for each whose tests do not pass on the product as it is."""
    problems, tests = {}, sorted({test for mutant in mutants for test in mutant.tests()})
    if tests:
        with copy_of_project() as root:
            _, output, reports = _pytest(root, tests)
            passed = {tuple(test) for report in reports("passed", when="call") for test in report.named_as}
            problems |= {test: f"{test} did not run: {_last_line(output)}" for test in set(tests) - passed}
            problems |= {tuple(test): _described(report) for report in reports("failed") for test in report.named_as}
    for options in {mutant.caught_by.options for mutant in mutants if isinstance(mutant.caught_by, Chaos)}:
        with copy_of_project() as root:
            code, output = _chaos(root, Chaos("", options))
        if code != 0:
            problems[options] = " ".join(output.split())
    return {
        mutant.name: problems[check]
        for mutant in mutants
        for check in mutant.tests() or [mutant.caught_by.options]
        if check in problems
    }


def trial(mutant):
    with copy_of_project(mutant) as root:
        if isinstance(mutant.caught_by, Chaos):
            return judge_chaos(mutant, *_chaos(root, mutant.caught_by))
        return judge_tests(mutant, *_pytest(root, mutant.tests(), "-x"))


def judge_tests(mutant, code, output, reports):
    if code is None:
        return Verdict(TIMED_OUT, "pytest did not end")
    if not reports("failed"):
        return Verdict(SURVIVED) if code == 0 else Verdict(CRASHED, (BROKEN.search(output) or [_last_line(output)])[0])
    failure = reports("failed")[0]
    # The workers' logs are printed as the test is torn down.
    said = "\n".join(f"{each.message}\n{each.output}" for each in reports(test=failure.test))
    if broken := BROKEN.search(said):
        return Verdict(CRASHED, broken[0])
    if failure.when == "setup":
        return Verdict(CRASHED, _described(failure))
    gave_up = failure.error in ("TimeoutError", "TimeoutExpired")
    if "pytest-timeout" in failure.message or (gave_up and not mutant.stalls):
        return Verdict(TIMED_OUT, _described(failure))
    return Verdict(CAUGHT, _described(failure))


def judge_chaos(mutant, code, output):
    if code is None:
        return Verdict(TIMED_OUT, "the chaos run did not end")
    if BROKEN.search(output) or not re.search(r"^\d+ passed, \d+ failed$", output, re.MULTILINE):
        return Verdict(CRASHED, _last_line(output))
    findings = dict(re.findall(r"^  (\S[^:\n]*): \d+\n +(.*)", output, re.MULTILINE))
    if mutant.caught_by.finding in findings:
        return Verdict(CAUGHT, f"chaos: {mutant.caught_by.finding}: {findings[mutant.caught_by.finding]}")
    return Verdict(SURVIVED, f"chaos found only: {', '.join(findings)}" if findings else "")
