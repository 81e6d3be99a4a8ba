"""Each row of the table of patches, left out in turn."""

from celery_tenancy.patches.table import PATCHES
from tests.mutants.mutant import Mutant
from tests.patches.rows import covering_tests, row_name

MUTANTS = [
    Mutant(
        f"row: {row_name(patch)} is left out",
        {"for patch in PATCHES:": f"for patch in PATCHES[:{index}] + PATCHES[{index + 1}:]:"},
        tuple(covering_tests()[row_name(patch)]),
        stalls=True,
    )
    for index, patch in enumerate(PATCHES)
    # tests/patches fails for a row that has no test.
    if row_name(patch) in covering_tests()
]
