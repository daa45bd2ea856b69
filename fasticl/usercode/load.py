"""Runs the bytes of a `Source` as private modules, so that two projects, or two versions of one, never mix."""

import builtins
import importlib
import io
import sys
import uuid
import warnings
from contextlib import redirect_stdout
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from fasticl.errors import UserCodeError
from fasticl.process import in_float32, seeded
from fasticl.settings.setting import suggest
from fasticl.usercode.gpu_names import cpu_for_gpu, may_use_a_gpu
from fasticl.usercode.source import VALUES_SUFFIX, Source
from fasticl.usercode.tracebacks import explain

IN_TRIAL = ContextVar("IN_TRIAL", default=False)  # True while `try_class` loads a copy of the user's code


class _Importer:
    """An import finder and loader for a source's files.

    It loads them under a package with a unique name, and redirects their imports of each other to that package.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.is_isolated = source, IN_TRIAL.get()
        self.package = f"_user_{uuid.uuid4().hex}"
        self.files = {self._module_name(file): file for file in source.files if file.endswith(".py")}
        self.entry = self._module_name(source.entry)
        self.files[self.entry] = source.entry

    def _module_name(self, file: str) -> str:
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        return ".".join([self.package, *(part.replace(".", "_") for part in parts)])

    def _is_package(self, name: str) -> bool:
        return any(module.startswith(f"{name}.") for module in self.files)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package or not (name in self.files or self._is_package(name)):
            return None
        is_package = self._is_package(name) or self.files[name].endswith("/__init__.py")
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := self.files.get(module.__name__):
            path = str(self.source.root / file)
            vars(module).update(__file__=path, __builtins__=vars(builtins) | {"__import__": self._import})
            for part in (part for part in (file, file + VALUES_SUFFIX) if part in self.source.files):
                exec(compile(self.source.files[part], str(self.source.root / part), "exec"), vars(module))

    def _is_private(self, name: str) -> bool:
        """Whether an import of `name` is redirected to the private package.

        A module that the user's program has already imported is shared with that program instead, so that values that
        the program has set in it apply.
        """
        file = None if self.is_isolated else getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() in (self.source.root / f"{name}.py", self.source.root / name / "__init__.py"):
            return False
        local = f"{self.package}.{name}"
        return self._is_package(local) or (local in self.files and (local != self.entry or len(self.files) > 1))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or not self._is_private(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self.package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]


def load_class(source: Source, name: str) -> type:
    """Runs the source and returns its class `name`. The caller must have checked that the source is trusted."""
    importer = _Importer(source)
    sys.meta_path.insert(0, importer)  # never removed, because functions may import when they are called
    try:
        with in_float32(), cpu_for_gpu(may_use_a_gpu(source)):
            module = importlib.import_module(importer.entry)
    except (Exception, SystemExit) as error:
        raise explain(error, {str(source.root / file) for file in source.files}, str(source.path)) from error
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        raise UserCodeError(
            f"{source.path} has no class '{name}'. {suggest(name, classes) if classes else 'Define it.'}"
        )
    return classes[name]


def try_class(source: Source, name: str) -> type:
    """Loads the class as another user would, without sharing any of this program's modules.

    Its printed output and its warnings are discarded.
    """
    token = IN_TRIAL.set(True)
    try:
        # The seed is one that no script would use, so random numbers that a file draws on import differ from the
        # program's, and are detected. The seeding lock is not held, since the file may wait for threads that need it.
        with (
            seeded(0x5EED_C0DE, locked=False),
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            return load_class(source, name)
    finally:
        IN_TRIAL.reset(token)


def namespaces(cls: type, source: Source) -> dict[str, dict[str, Any]]:
    """Returns the globals of each of the source's loaded modules by file, whether they are private or shared."""
    package = cls.__module__.partition(".")[0]
    names = {file: file.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for file in source.files}
    modules = {file: sys.modules.get(f"{package}.{name}", sys.modules.get(name)) for file, name in names.items()}
    modules[source.entry] = sys.modules.get(cls.__module__)
    return {file: vars(module) for file, module in modules.items() if module}
