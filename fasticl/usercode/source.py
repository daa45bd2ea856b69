"""A user's file with its local imports, as bytes. Reading them runs nothing."""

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

_LARGEST_FILE_BYTES = 1 << 24


@dataclass(frozen=True, eq=False)
class Source:
    root: Path
    entry: str  # the file that defines the class
    files: dict[str, bytes]  # by their paths from the root

    @property
    def path(self) -> Path:
        return self.root / self.entry

    @cached_property
    def digest(self) -> str:
        """Changes with any byte or name, and not with where the files lie."""
        return hashlib.sha256(repr((self.entry, sorted(self.files.items()))).encode()).hexdigest()[:32]

    def trees(self) -> dict[str, ast.Module]:
        """Each Python file, parsed. The entry comes first."""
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
        if path.stat().st_size <= _LARGEST_FILE_BYTES and path.is_file():
            return path.read_bytes()
    except OSError as error:
        raise UserCodeError(
            f"Cannot read {path}: {error.strerror}. Write the path and class as file.py:Name."
        ) from None
    raise UserCodeError(f"{path} is not a file of at most {_LARGEST_FILE_BYTES >> 20} MB. Name a Python file.")


def _imported_modules(tree: ast.Module, file: str) -> Iterator[list[str]]:
    """The dotted names that a file's imports may stand for, anywhere in it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = list(PurePosixPath(file).parts[: -node.level]) if node.level else []
            package += node.module.split(".") if node.module else []
            yield from ([*package, alias.name] for alias in node.names)


def _installed(name: str) -> bool:
    if name in sys.stdlib_module_names or name.startswith("fasticl"):
        return True
    spec = PathFinder.find_spec(name, site.getsitepackages())
    return spec is not None and spec.origin is not None


def read_source(root: Path, entry: str) -> Source:
    """The entry, and the files under the root that it imports, directly or not. An installed package comes first."""
    files, names = {}, [entry]
    for name in names:  # grows as imports are found
        files[name] = _read(root / name)
        for module in _imported_modules(parse(files[name], root / name), name):
            stems = ["/".join(module[: depth + 1]) for depth in range(len(module))]
            candidates = [file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py")]
            local = [file for file in candidates if file not in names and (root / file).is_file()]
            if local and not _installed(module[0]):
                names += local
    return Source(root, entry, files)


def read_copy(root: Path, entry: str) -> Source:
    """A run folder's copy. Every file in it counts, so that none can be slipped in beside trusted ones."""
    paths = [path for path in root.rglob("*") if not path.is_dir() and path.parent.name != "__pycache__"]
    files = {path.relative_to(root).as_posix(): _read(path) for path in [root / entry, *paths]}
    return Source(root, entry, files)
