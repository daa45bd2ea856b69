"""Reads a user's file and the local files that it imports, as bytes, without running them."""

import ast
import hashlib
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from fasticl.errors import UserCodeError
from fasticl.usercode.tracebacks import is_installed

MAX_FILE_BYTES = 1 << 24
VALUES_SUFFIX = ".values"  # FILE.py.values holds assignments that run after FILE.py. See values.py


@dataclass(frozen=True, eq=False)
class Source:
    """The files that make up a user-defined class's code."""

    root: Path
    entry: str  # the file that defines the class
    files: dict[str, bytes]  # by their paths relative to `root`

    @property
    def path(self) -> Path:
        return self.root / self.entry

    @cached_property
    def digest(self) -> str:
        """A digest of the files' names and contents, which does not depend on `root`."""
        return hashlib.sha256(repr((self.entry, sorted(self.files.items()))).encode()).hexdigest()[:32]

    def trees(self) -> dict[str, ast.Module]:
        """Returns the AST of each Python file, starting with the entry."""
        names = [self.entry, *sorted(name for name in self.files if name.endswith(".py"))]
        return {name: parse(self.files[name], self.root / name) for name in names}


@lru_cache(maxsize=64)
def parse(text: bytes, path: Path) -> ast.Module:
    try:
        return ast.parse(text, str(path))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or 1
        raise UserCodeError(f"{path}:{line}: SyntaxError: {getattr(error, 'msg', error)}") from None


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size <= MAX_FILE_BYTES and path.is_file():
            return path.read_bytes()
    except OSError as error:
        raise UserCodeError(
            f"Cannot read {path}: {error.strerror}. Write the path and class as file.py:Name."
        ) from None
    raise UserCodeError(f"{path} is not a file of at most {MAX_FILE_BYTES >> 20} MB. Name a Python file.")


def _without_main(tree: ast.Module, is_entry: bool) -> ast.Module:
    """Removes the code that runs only when the file is a script.

    That is the body of `if __name__ == "__main__"`, and the entry file's undecorated functions that nothing else names.
    """
    guards = ("__name__ == '__main__'", "'__main__' == __name__")
    is_main = {node: isinstance(node, ast.If) and ast.unparse(node.test) in guards for node in tree.body}
    body = [kept for node in tree.body for kept in (node.orelse if is_main[node] else [node])]  # type: ignore[attr-defined]
    named = {node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)}
    unused = [node for node in body if isinstance(node, ast.FunctionDef) and node.name not in named and is_entry]
    return ast.Module([node for node in body if node not in unused or node.decorator_list], [])


def _imported_modules(tree: ast.Module, file: str) -> Iterator[list[str]]:
    """Yields the parts of each dotted name that an import anywhere in the file may refer to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = list(PurePosixPath(file).parts[: -node.level]) if node.level else []
            package += node.module.split(".") if node.module else []
            yield from ([*package, alias.name] for alias in node.names)


def _installed(name: str) -> bool:
    """Whether a top-level module belongs to Python, to fasticl or to an installed package."""
    if name in sys.stdlib_module_names or name.startswith("fasticl"):
        return True
    spec = PathFinder.find_spec(name, site.getsitepackages())
    return spec is not None and spec.origin is not None


def read_source(root: Path, entry: str, text: bytes | None = None, *, with_main: bool = False) -> Source:
    """Reads the entry file, and every file under `root` that it imports, directly or indirectly.

    An installed package takes precedence over a local file of the same name. `with_main` also follows the imports of
    code that runs only in a script.

    If `text` is given, it replaces the entry file. Such an excerpt lacks its script's changes to `sys.path`, so the
    user's folders on `sys.path` are searched too.
    """
    others = [] if text is None else [Path(folder) for folder in sys.path if not is_installed(f"{folder}/")]
    roots = [root, *(folder for folder in others if not any(folder.glob("*.dist-info")))]
    files, paths = {}, [(root, entry)]
    for folder, name in paths:  # grows as imports are found
        files[name] = _read(folder / name) if text is None or name != entry else text
        tree = parse(files[name], root / name)
        for module in _imported_modules(tree if with_main else _without_main(tree, name == entry), name):
            stems = ["/".join(module[: depth + 1]) for depth in range(len(module))]
            for file in (file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")):
                homes = [home for home in roots if (home / file).is_file()]
                if homes and all(file != known for _, known in paths) and not _installed(module[0]):
                    paths.append((homes[0], file))
    return Source(root, entry, files)


def read_copy(root: Path, entry: str) -> Source:
    """Reads a run folder's copy of the code.

    It includes every file in `root`, so that a file that was added beside trusted ones changes the digest.
    """
    paths = [path for path in root.rglob("*") if not path.is_dir() and path.parent.name != "__pycache__"]
    files = {path.relative_to(root).as_posix(): _read(path) for path in [root / entry, *paths]}
    return Source(root, entry, files)
