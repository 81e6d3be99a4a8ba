"""The suite's test functions, read from the source without importing it."""

import ast
from functools import cache

from .processes import ROOT


@cache
def all_tests():
    """Each test function's syntax tree, by its node id."""
    return {
        f"{path.relative_to(ROOT)}::{node.name}": node
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    }


def marked(name):
    """Yields the node id, arguments and keywords of each ``@pytest.mark.name(...)``."""
    for node_id, function in all_tests().items():
        for mark in function.decorator_list:
            if isinstance(mark, ast.Call) and ast.unparse(mark.func) == f"pytest.mark.{name}":
                keywords = {each.arg: ast.literal_eval(each.value) for each in mark.keywords}
                yield node_id, [ast.literal_eval(each) for each in mark.args], keywords
