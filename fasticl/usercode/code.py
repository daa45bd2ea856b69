"""A user's class together with its text, whether it was named as file.py:Name or passed in from Python."""

import ast
import dataclasses
import linecache
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fasticl.errors import UserCodeError
from fasticl.usercode import reachable
from fasticl.usercode.definitions import NoTextError
from fasticl.usercode.excerpt import Excerpt
from fasticl.usercode.load import load_class, namespaces, try_class
from fasticl.usercode.source import VALUES_SUFFIX, Source, parse, read_source
from fasticl.usercode.tracebacks import is_installed, user_classes, user_methods
from fasticl.usercode.values import assignments

_TRAINING_METHODS = ("sample", "draw", "layout")
_TESTING_METHODS = ("tests", "test_on", "test_metrics", "test_baselines", "scores", "early_and_late", "measure")
_FIX = "Put the class and what it needs in a file of its own, which does nothing else when it is imported"


@dataclass(frozen=True, eq=False)
class UserCode:
    cls: type
    source: Source
    training: str  # a digest of the text that training reaches
    testing: str  # the same with the tests
    is_excerpt: bool = False  # whether `source` is only what the class uses of a script or a notebook
    live: dict[str, dict[str, Any]] | None = None  # the globals of each file, unless running `source` made them all
    obstacle: Exception | None = None  # why no excerpt could be written
    of_cells: tuple[str, ...] = ()  # the digests of a notebook's cells alone, which earlier releases stored

    def __reduce__(self) -> Any:
        """A worker on another machine is sent the files."""
        if self.is_excerpt:
            return UserCode, (self.cls, self.source, self.training, self.testing, True)
        return from_source, (self.stored.source, self.cls.__name__)

    @cached_property
    def stored(self) -> "UserCode":
        """The copy that a run folder keeps, with the class that it gives in a fresh namespace."""
        name, obstacle = self.cls.__name__, self.obstacle
        try:
            if self.live is not None:
                return self._with_live_values(self.live)
        except UserCodeError as error:
            obstacle = error
        if obstacle is None:
            return self
        # A script's own statements can stand in for an excerpt, and some classes can never have a copy.
        is_script = self.live is None and not self.of_cells
        if not (is_script or isinstance(obstacle, NoTextError) or "<locals>" in self.cls.__qualname__):
            raise UserCodeError(f"A run folder's copy of {name} would not run: {obstacle}\n{_FIX}.") from obstacle
        warnings.warn(f"The folder's copy of {name} is untried, and may not run: {obstacle}\n{_FIX}.", stacklevel=1)
        return self

    def _with_live_values(self, live: dict[str, dict[str, Any]]) -> "UserCode":
        source, cls = self.source, try_class(self.source, self.cls.__name__)
        nodes = [piece.node for piece in _reached(self.cls, source.trees())[1]]
        nodes = [
            getattr(node, "value", None) or node for node in nodes if not isinstance(node, ast.Import | ast.ImportFrom)
        ]
        used = "\n".join([*map(ast.unparse, nodes), *dir(self.cls)])
        modules = namespaces(cls, source)
        texts = {file: assignments(live.get(file, {}), loaded, used) for file, loaded in modules.items()}
        if values := {file + VALUES_SUFFIX: text for file, text in texts.items() if text}:
            source = Source(source.root, source.entry, source.files | values)
            cls = try_class(source, cls.__name__)
        return dataclasses.replace(self, cls=cls, source=source, live=None)


def _reached(cls: type, trees: dict[str, ast.Module]) -> tuple[list[reachable.Piece], list[reachable.Piece]]:
    """What training reaches, and what training and the tests do."""
    classes = [base.__name__ for base in user_classes(cls)]
    if not hasattr(cls, "test_metrics"):
        whole = reachable.reached(trees, classes, None)
        return whole, whole
    probes = tuple(name for name in dir(cls) if name.startswith("probe_"))
    return (
        reachable.reached(trees, classes, _TRAINING_METHODS),
        reachable.reached(trees, classes, _TRAINING_METHODS + _TESTING_METHODS + probes),
    )


def _digests(cls: type, source: Source) -> tuple[str, str]:
    training, testing = _reached(cls, source.trees())
    return reachable.digest(training), reachable.digest(testing)


def from_source(source: Source, name: str) -> UserCode:
    """Runs the source."""
    cls = load_class(source, name)
    return UserCode(cls, source, *_digests(cls, source))


def from_file(spec: str) -> UserCode:
    """From 'file.py:Name', which the user has given."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for neighbours that it imports in a way that its text does not show
    source = read_source(path.parent, path.name)
    cls = load_class(source, name)
    live = namespaces(cls, source)
    is_shared = any(not module["__name__"].startswith("_user_") for module in live.values())
    digests = _digests(cls, read_source(path.parent, path.name, with_main=True))
    return UserCode(cls, source, *digests, live=live if is_shared else None)


def from_class(cls: type) -> UserCode:
    """A script or a notebook must not be run again, so of one of those only what the class uses is kept."""
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    file = Path(module.get("__file__") or "").resolve()
    if not (file.suffix == ".py" and file.is_file()):
        return _from_notebook(cls)
    packages = cls.__module__.count(".") + (file.name == "__init__.py")
    root = file.parents[min(packages, len(file.parents) - 1)]
    whole = read_source(root, file.relative_to(root).as_posix(), with_main=True)
    running = [frame.f_globals for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>"]
    is_script = cls.__module__ == "__main__" or any(scope is module for scope in running)
    is_importable = not is_script and cls.__qualname__ in module
    if is_importable and not is_installed(str(file)):
        source = read_source(root, whole.entry)
        return UserCode(cls, source, *_digests(cls, whole), live=namespaces(cls, source))
    code = UserCode(cls, _reached_statements(cls, whole), *_digests(cls, whole), is_excerpt=True)
    return _with_excerpt(code, Excerpt("" if is_importable else cls.__module__), root if is_importable else file.parent)


def _from_notebook(cls: type) -> UserCode:
    """Its cells have no order, so the digests are of the definitions that are in use, sorted."""
    texts, entry = [], f"{cls.__name__}.py"
    for file in dict.fromkeys(method.__code__.co_filename for method in user_methods(cls)):
        with suppress(UserCodeError):
            parse(text := "".join(linecache.getlines(file)).encode(), Path(file))
            texts.append(text)
    cells, excerpt = Source(Path.cwd(), entry, {entry: b"\n".join(texts)}), Excerpt(cls.__module__)
    of_cells = _digests(cls, cells)
    code = UserCode(cls, _reached_statements(cls, cells), *of_cells, is_excerpt=True, of_cells=of_cells)
    code = _with_excerpt(code, excerpt, cells.root)
    if code.obstacle:
        return code
    files = code.source.files | {code.source.entry: "\n".join(sorted(excerpt.definitions)).encode()}
    training, testing = _digests(cls, Source(cells.root, code.source.entry, files))
    return dataclasses.replace(code, training=training, testing=testing)


def _reached_statements(cls: type, source: Source) -> Source:
    """What is kept where no excerpt can be written. The statements may do anything, so they are never tried."""
    pieces = _reached(cls, source.trees())[1]
    statements = dict.fromkeys(piece.statement for piece in pieces if piece.file == source.entry)
    files = {piece.file: source.files[piece.file] for piece in pieces}
    files[source.entry] = "".join(f"{ast.unparse(statement)}\n" for statement in statements).encode()
    return Source(source.root, source.entry, files)


def _with_excerpt(code: UserCode, excerpt: Excerpt, folder: Path) -> UserCode:
    cls, root = code.cls, code.source.root
    try:
        excerpt.bind(cls.__name__, cls)
        source = read_source(root, (folder.relative_to(root) / f"{cls.__name__}_excerpt.py").as_posix(), excerpt.text())
    except Exception as error:  # pickling a user's value may raise anything
        return dataclasses.replace(code, obstacle=error)
    return dataclasses.replace(code, source=source, live=namespaces(cls, source) | {source.entry: excerpt.bound})
