"""Pairs a user-defined class with its source, whether it was named as file.py:Name or passed in from Python.

A run folder stores that source, so that it can load the class later, and digests of it, to detect a change.
"""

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
from fasticl.usercode.gpu_names import NAMES_A_GPU, may_use_a_gpu
from fasticl.usercode.load import load_class, namespaces, try_class
from fasticl.usercode.source import VALUES_SUFFIX, Source, parse, read_source
from fasticl.usercode.tracebacks import is_installed, user_classes, user_methods
from fasticl.usercode.values import assignments

_TRAINING_METHODS = ("sample", "loss", "draw", "layout")
# A fingerprint covers the whole training set, so `datasets` may change as long as that set stays the same.
_EVALUATION_METHODS = (
    "tests", "test_on", "test_metrics", "test_baselines", "scores", "early_and_late", "measure", "datasets", "generate"
)  # fmt: skip
_COPY_ADVICE = "Put the class and what it needs in a file of its own, which does nothing else when it is imported"


@dataclass(frozen=True, eq=False)
class UserCode:
    """A user-defined class, its source, and digests of the parts of the source that it uses."""

    cls: type
    source: Source
    training: str  # a digest of the source that training uses
    testing: str  # a digest of the source that training and evaluation use
    is_excerpt: bool = False  # whether `source` has only the parts of a script or a notebook that the class uses
    # The globals that each file has in this program, which may have changed them. None if there are none to compare.
    live: dict[str, dict[str, Any]] | None = None
    excerpt_error: Exception | None = None  # why no excerpt could be written
    # For a class from a notebook: `training` and `testing` as earlier releases computed them, from its cells alone.
    notebook_digests: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if may_use_a_gpu(self.source):
            NAMES_A_GPU.add(self.cls)

    def __reduce__(self) -> Any:
        """Pickles the source files, because a worker on another machine may not have them."""
        if self.is_excerpt:
            return UserCode, (self.cls, self.source, self.training, self.testing, True)
        return from_source, (self.stored.source, self.cls.__name__)

    @cached_property
    def stored(self) -> "UserCode":
        """The copy of the code that a run folder stores, with the class that results from loading that copy afresh.

        If no working copy can be made, it raises. For a script, or a class that can never be copied, it warns instead.
        """
        name, problem = self.cls.__name__, self.excerpt_error
        try:
            if self.live is not None:
                return self._with_live_values(self.live)
        except UserCodeError as error:
            problem = error
        if problem is None:
            return self
        # A script's statements can replace its excerpt. A class with no source, or a local class, may have no copy.
        is_script = self.live is None and not self.notebook_digests
        if not (is_script or isinstance(problem, NoTextError) or "<locals>" in self.cls.__qualname__):
            raise UserCodeError(f"A run folder's copy of {name} would not run: {problem}\n{_COPY_ADVICE}.") from problem
        warnings.warn(
            f"The folder's copy of {name} is unchecked, and may not run: {problem}\n{_COPY_ADVICE}.", stacklevel=1
        )
        return self

    def _with_live_values(self, live: dict[str, dict[str, Any]]) -> "UserCode":
        """Returns a copy whose source also assigns the values that this program has changed in its modules."""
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
    """Returns the pieces of source that training uses, and those that training and evaluation use together."""
    classes = [base.__name__ for base in user_classes(cls)]
    if not hasattr(cls, "test_metrics"):  # a model, of which everything counts
        whole = reachable.reached(trees, classes, None)
        return whole, whole
    probes = tuple(name for name in dir(cls) if name.startswith("probe_"))
    return (
        reachable.reached(trees, classes, _TRAINING_METHODS),
        reachable.reached(trees, classes, _TRAINING_METHODS + _EVALUATION_METHODS + probes),
    )


def _digests(cls: type, source: Source) -> tuple[str, str]:
    """Returns `UserCode.training` and `UserCode.testing`."""
    training, testing = _reached(cls, source.trees())
    return reachable.digest(training), reachable.digest(testing)


def from_source(source: Source, name: str) -> UserCode:
    """Runs the source, and returns its class `name`. The caller must have checked that the source is trusted."""
    cls = load_class(source, name)
    return UserCode(cls, source, *_digests(cls, source))


def from_file(spec: str) -> UserCode:
    """Loads the class that the user has named as 'file.py:Name'."""
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for dynamic imports of neighbouring files
    source = read_source(path.parent, path.name)
    cls = load_class(source, name)
    live = namespaces(cls, source)
    is_shared = any(not module["__name__"].startswith("_user_") for module in live.values())
    digests = _digests(cls, read_source(path.parent, path.name, with_main=True))
    return UserCode(cls, source, *digests, live=live if is_shared else None)


def from_class(cls: type) -> UserCode:
    """Finds the source of a class that is already in memory.

    A script or a notebook must not be run again, so only an excerpt with the parts that the class uses is kept.
    """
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
    """Finds the source of a class that was defined in a notebook.

    Notebook cells can run in any order, so the digests cover the definitions that are in use, sorted.
    """
    texts, entry = [], f"{cls.__name__}.py"
    for file in dict.fromkeys(method.__code__.co_filename for method in user_methods(cls)):
        with suppress(UserCodeError):
            parse(text := "".join(linecache.getlines(file)).encode(), Path(file))
            texts.append(text)
    cells, excerpt = Source(Path.cwd(), entry, {entry: b"\n".join(texts)}), Excerpt(cls.__module__)
    digests = _digests(cls, cells)
    code = UserCode(cls, _reached_statements(cls, cells), *digests, is_excerpt=True, notebook_digests=digests)
    code = _with_excerpt(code, excerpt, cells.root)
    if code.excerpt_error:
        return code
    files = code.source.files | {code.source.entry: "\n".join(sorted(excerpt.definitions)).encode()}
    training, testing = _digests(cls, Source(cells.root, code.source.entry, files))
    return dataclasses.replace(code, training=training, testing=testing)


def _reached_statements(cls: type, source: Source) -> Source:
    """Returns the top-level statements that the class uses, which are stored if no excerpt can be written.

    These statements may have side effects, so fasticl never runs them to check the copy.
    """
    pieces = _reached(cls, source.trees())[1]
    statements = dict.fromkeys(piece.statement for piece in pieces if piece.file == source.entry)
    files = {piece.file: source.files[piece.file] for piece in pieces}
    files[source.entry] = "".join(f"{ast.unparse(statement)}\n" for statement in statements).encode()
    return Source(source.root, source.entry, files)


def _with_excerpt(code: UserCode, excerpt: Excerpt, folder: Path) -> UserCode:
    """Returns `code` with an excerpt as its source, or with `excerpt_error` set if none can be written."""
    cls, root = code.cls, code.source.root
    try:
        excerpt.bind(cls.__name__, cls)
        source = read_source(root, (folder.relative_to(root) / f"{cls.__name__}_excerpt.py").as_posix(), excerpt.text())
    except Exception as error:  # pickling a user's value may raise anything
        return dataclasses.replace(code, excerpt_error=error)
    if excerpt.has_gpu_tensor:
        NAMES_A_GPU.add(cls)
    return dataclasses.replace(code, source=source, live=namespaces(cls, source) | {source.entry: excerpt.bound})
