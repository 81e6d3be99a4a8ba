"""A fault, and how to plant it."""

import re
from dataclasses import dataclass

from tests.harness.catalog import all_tests
from tests.harness.processes import ROOT

PRODUCT = ("celery_tenancy", "lua_scripts")


class Stale(Exception):
    """The code or the test that a mutant names has changed."""


@dataclass(frozen=True)
class Chaos:
    """A quick chaos run with these options, which must report this kind of finding."""

    finding: str
    options: tuple[str, ...] = ("--setup", "single", "--faults", "none")


@dataclass(frozen=True)
class Mutant:
    name: str
    #: Pieces of code, each with what takes its place. A piece occurs once in the product, spacing aside.
    changes: dict[str, str]
    #: A test's name, with part of its parameters' id if only some matter: "test_canvases[redis]".
    caught_by: str | tuple[str, ...] | Chaos
    #: The fault is that something never happens, so a test that gives up waiting for it has caught it.
    stalls: bool = False

    def planted(self, sources):
        """The new text of each file that it changes. ``sources`` has the product's text by path."""
        changed = {}
        for old, new in self.changes.items():
            pattern, texts = re.compile(r"\s+".join(map(re.escape, old.split()))), sources | changed
            places = [(path, found) for path, text in texts.items() for found in pattern.finditer(text)]
            if len(places) != 1:
                raise Stale(f"{old!r} occurs {len(places)} times in the product.")
            ((path, found),) = places
            changed[path] = texts[path][: found.start()] + new + texts[path][found.end() :]
        return changed

    def tests(self):
        """The node id of each of its tests, and the part of the parameters' id."""
        if isinstance(self.caught_by, Chaos):
            return []
        return [_located(each) for each in ([self.caught_by] if isinstance(self.caught_by, str) else self.caught_by)]


def _located(test):
    name, _, case = test.removesuffix("]").partition("[")
    found = [node_id for node_id in all_tests() if name in (node_id, node_id.partition("::")[2])]
    if len(found) != 1:
        raise Stale(f"{len(found)} tests are called {name}.")
    return found[0], case


def product_sources(root):
    paths = (path for folder in PRODUCT for path in sorted((root / folder).rglob("*")))
    return {path.relative_to(root): path.read_text() for path in paths if path.suffix in (".py", ".lua")}


def stale_ones(mutants):
    """What is wrong with each mutant that can no longer be planted, or whose tests are gone."""
    sources, problems = product_sources(ROOT), {}
    for mutant in mutants:
        try:
            mutant.planted(sources)
            mutant.tests()
        except Stale as error:
            problems[mutant.name] = str(error)
    return problems
