"""Finds the parts of a user's source that a class uses, and computes their digest.

Training and evaluation have separate digests, so a user can change the evaluation code and keep the trained cells.
"""

import ast
import copy
import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These attributes of a task are not settings, even if they have a type annotation.
_NOT_SETTINGS = {"axes", "phases", "otherwise", "threshold", "higher_is_better", "may_look_ahead", "learns_in_context"}


@dataclass(eq=False)
class Piece:
    """A unit of source that is either used or not: a top-level statement, one import, or a class's header or member."""

    file: str
    node: ast.AST
    statement: ast.stmt  # the whole statement or class that the piece belongs to
    names: set[str]  # the names that it defines
    by_attribute: bool = False  # whether it is reached only as `something.name`

    def __post_init__(self) -> None:
        nodes = list(ast.walk(self.node))
        self.attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        self.attributes |= {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
        self.variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
        if isinstance(self.node, ast.FunctionDef) and not any(isinstance(node, ast.Global) for node in nodes):
            self.variables -= {node.arg for node in nodes if isinstance(node, ast.arg)}
            self.variables -= {
                node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            }

    def uses(self, other: "Piece") -> bool:
        """Whether this piece refers to a name that `other` defines.

        It compares only names, so it may report a use that is not one. The class's fingerprint catches uses that it
        misses.
        """
        if other.by_attribute:
            return bool(other.names & self.attributes)
        if other.file == self.file:
            return bool(other.names & self.variables) or "*" in other.names
        is_import = isinstance(other.node, ast.Import | ast.ImportFrom)
        return bool(other.names & (self.attributes if is_import else self.attributes | self.variables))


def _defined_names(node: ast.AST) -> set[str]:
    """Returns the names that a statement defines, or assigns into as in `table[key] = value`."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return {name for child in ast.iter_child_nodes(node) for name in _defined_names(child)}


def _class_pieces(file: str, node: ast.ClassDef, is_task: bool) -> Iterator[Piece]:
    """Splits a class into pieces.

    Using the class's name uses all of them, except for a task's methods and constants, which count only where they are
    named as attributes.
    """
    header = ast.Tuple([ast.Constant(node.name), *node.bases, *node.decorator_list], ast.Load())
    yield Piece(file, header, node, {node.name})
    for member in node.body:
        names = _defined_names(member)
        is_setting = isinstance(member, ast.AnnAssign) and not names & _NOT_SETTINGS
        if is_task and not is_setting and not any(name.startswith("__") for name in names):
            yield Piece(file, member, node, names, by_attribute=True)
        elif names:
            yield Piece(file, member, node, {node.name})


def _pieces(file: str, tree: ast.Module, classes: Collection[str], is_task: bool) -> Iterator[Piece]:
    """Splits a file into pieces. The `classes` are found at any depth, such as inside a script's main function."""
    for statement in tree.body:
        inside = [node for node in ast.walk(statement) if isinstance(node, ast.ClassDef) and node.name in classes]
        if inside:
            yield from (piece for node in inside for piece in _class_pieces(file, node, is_task))
        elif isinstance(statement, ast.ClassDef):
            yield from _class_pieces(file, statement, is_task=False)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                yield Piece(file, single, statement, _defined_names(alias))
        else:
            yield Piece(file, statement, statement, _defined_names(statement))


def reached(trees: dict[str, ast.Module], classes: Collection[str], methods: Collection[str] | None) -> list[Piece]:
    """Returns the pieces that `classes` use, directly or indirectly, in the order of the source.

    For a task, `methods` are the methods to start from. For a model it is None, and the whole class counts.
    """
    pieces = [piece for file, tree in trees.items() for piece in _pieces(file, tree, classes, methods is not None)]
    entry = next(iter(trees), None)
    found = [piece for piece in pieces if piece.names & {*(methods or () if piece.by_attribute else classes)}]
    unused = set(pieces) - set(found)
    for piece in found:  # grows as uses are found
        into_entry = piece.file == entry  # an import cannot reach the variables of the script that imports it
        used = {
            other for other in unused if (into_entry or other.by_attribute or other.file != entry) and piece.uses(other)
        }
        found += used
        unused -= used
    return [piece for piece in pieces if piece not in unused]


def digest(pieces: list[Piece]) -> str:
    """Returns a digest of the pieces, which ignores comments and formatting."""
    texts = dict.fromkeys(ast.unparse(piece.node) for piece in pieces)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]
