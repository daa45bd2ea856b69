"""Finds the text from which a function or a class in memory was made: in a file, or in one of a notebook's cells."""

import ast
import linecache
import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from fasticl.errors import UserCodeError
from fasticl.usercode.source import parse
from fasticl.usercode.tracebacks import is_installed, user_methods


class NoTextError(Exception):
    """The code was typed at a bare prompt, or made by other code."""


def own_methods(cls: type) -> list[FunctionType]:
    """Those that stand in the class's own body."""
    written = [method for method in user_methods(cls, static=True) if not is_installed(method.__code__.co_filename)]
    return [method for method in written if method.__code__.co_qualname.startswith(f"{cls.__qualname__}.")]


def _nodes_in(text: str) -> list[Any]:
    """IPython hands the body of a cell such as %%time to its magic as a string."""
    nodes: list[Any] = []
    with suppress(UserCodeError):
        for node in ast.walk(parse(text.encode(), Path())):
            is_magic = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "run_cell_magic"
            nodes += _nodes_in(getattr(node.args[-1], "value", "")) if is_magic else [node]  # type: ignore[attr-defined]
    return nodes


def _candidates(name: str, file: str) -> list[Any]:
    """The definitions of that name in the file, or else in all cells, with the latest first."""
    cells = [entry[2] for entry in list(linecache.cache.values()) if len(entry) == 4 and entry[1] is None]
    texts = map("".join, [own] if (own := linecache.getlines(file)) else cells)
    nodes = [node for text in texts if name.strip("<>") in text for node in _nodes_in(text)]
    definitions = [node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda)]
    if found := [node for node in definitions if getattr(node, "name", "<lambda>") == name]:
        return found[::-1]
    raise NoTextError(f"Python has no text for {name}")


def _holds(node: Any, code: CodeType) -> tuple[bool, int]:
    """Whether the code's last instruction lies in the node, and how closely. Lambdas may share a line."""
    end = max((line or 0, column or 0) for _, line, _, column in code.co_positions())
    is_inside = (node.lineno, node.col_offset) <= end <= (node.end_lineno, node.end_col_offset)
    return is_inside, is_inside and node.col_offset


def function_node(function: FunctionType) -> Any:
    code = function.__code__
    return max(_candidates(code.co_name, code.co_filename), key=lambda node: _holds(node, code))


def class_node(cls: type) -> Any:
    """A class with no methods has no line to go by, so the definition whose constants fit best is taken."""
    if codes := [method.__code__ for method in own_methods(cls)]:
        return max(_candidates(cls.__name__, codes[0].co_filename), key=lambda node: _holds(node, codes[0]))

    def fitting(node: ast.ClassDef) -> int:
        lines = [ast.unparse(member) for member in node.body]
        return sum(line.endswith(f"= {vars(cls).get(line.split()[0].rstrip(':'))!r}") for line in lines)

    return max(_candidates(cls.__name__, getattr(sys.modules.get(cls.__module__), "__file__", "")), key=fitting)
