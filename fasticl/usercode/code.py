"""A user's class together with its text, whether it was named as file.py:Name or passed in from Python."""

import ast
import linecache
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fasticl.errors import UserCodeError
from fasticl.usercode import reach
from fasticl.usercode.blame import user_classes, user_methods
from fasticl.usercode.load import load_class
from fasticl.usercode.source import Source, parse, read_source

_TRAINING_METHODS = ("sample", "draw", "layout")
_TESTING_METHODS = ("tests", "test_on", "test_metrics", "test_baselines", "scores", "early_and_late", "measure")


@dataclass(frozen=True, eq=False)
class UserCode:
    cls: type
    source: Source
    training: str  # a digest of the text that training reaches
    testing: str  # the same with the tests
    is_excerpt: bool = False  # whether `source` is only what the class reaches of a script or a notebook

    def __reduce__(self) -> Any:
        """A worker on another machine is sent the files."""
        if self.is_excerpt:
            return UserCode, (self.cls, self.source, self.training, self.testing, True)
        return from_source, (self.source, self.cls.__name__)


def _reached(cls: type, trees: dict[str, ast.Module]) -> tuple[list[reach.Piece], list[reach.Piece]]:
    """What training reaches, and what training and the tests do."""
    classes = [base.__name__ for base in user_classes(cls)]
    if not hasattr(cls, "test_metrics"):
        whole = reach.reached(trees, classes, None)
        return whole, whole
    probes = tuple(name for name in dir(cls) if name.startswith("probe_"))
    return (
        reach.reached(trees, classes, _TRAINING_METHODS),
        reach.reached(trees, classes, _TRAINING_METHODS + _TESTING_METHODS + probes),
    )


def _with_source(cls: type, source: Source) -> UserCode:
    training, testing = _reached(cls, source.trees())
    return UserCode(cls, source, reach.digest(training), reach.digest(testing))


def from_source(source: Source, name: str) -> UserCode:
    """Runs the source."""
    return _with_source(load_class(source, name), source)


def from_file(spec: str) -> UserCode:
    """From 'file.py:Name', which the user has given."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for neighbours that it imports in a way that its text does not show
    return from_source(read_source(path.parent, path.name), name)


def from_class(cls: type) -> UserCode:
    """A script or a notebook must not be run again, so of one of those only what the class reaches is kept."""
    file = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    if not (file.suffix == ".py" and file.is_file()):
        return _with_excerpt(cls, Source(Path(), f"{cls.__name__}.py", {f"{cls.__name__}.py": _notebook_cells(cls)}))
    packages = cls.__module__.count(".") + (file.name == "__init__.py")
    root = file.resolve().parents[min(packages, len(file.resolve().parents) - 1)]
    source = read_source(root, file.resolve().relative_to(root).as_posix())
    importable = cls.__module__ != "__main__" and cls.__qualname__ == cls.__name__
    return _with_source(cls, source) if importable else _with_excerpt(cls, source)


def _notebook_cells(cls: type) -> bytes:
    """The text of the cells that define its methods. At a bare prompt there is none."""
    cells = []
    for file in dict.fromkeys(method.__code__.co_filename for method in user_methods(cls)):
        text = "".join(linecache.getlines(file)).encode()
        with suppress(UserCodeError):
            parse(text, Path(file))
            cells.append(text)
    return b"\n".join(cells)


def _with_excerpt(cls: type, source: Source) -> UserCode:
    training, testing = _reached(cls, source.trees())
    statements = dict.fromkeys(piece.statement for piece in testing if piece.file == source.entry)
    files = {piece.file: source.files[piece.file] for piece in testing}
    files[source.entry] = "".join(f"{ast.unparse(statement)}\n" for statement in statements).encode()
    excerpt = Source(source.root, source.entry, files)
    return UserCode(cls, excerpt, reach.digest(training), reach.digest(testing), is_excerpt=True)
