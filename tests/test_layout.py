"""The rules of the code's layout that the import contracts cannot express."""

import ast
from collections import defaultdict

from tests.helpers import ROOT


def test_no_class_name_is_defined_twice():
    files = defaultdict(list)
    for path in (ROOT / "fasticl").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(path.name)
    assert files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
