"""Builds C++ at first use, and caches it by source, shape, compiler and CPU features."""

import ctypes
import errno
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_dir

from fasticl_kernels import scratch

SOURCES = Path(__file__).parent
# No -ffast-math: it deletes the NaN checks that find a diverged model.
_FLAGS = ("-std=gnu++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math",
          "-ffp-contract=fast", "-fopenmp-simd", "-fno-strict-aliasing", "-fno-exceptions", "-w")  # fmt: skip
# MinGW's GCC does not align vectors on the stack, and ctypes would not find its own DLLs.
_MINGW_FLAGS = ("-Wa,-muse-unaligned-vector-move", "-static")
_READING = ("-I", str(SOURCES), "-x", "c++", "-")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_WORDS = ("No space left on device", "quota exceeded", "File too large", "File size limit exceeded")
_PROBE = "#include <system.h>\nEXPORT void probe() { now(), yield(); }\n"
_LOCK_SECONDS = 120  # longer than a build: the holder may be a suspended job


class BuildError(RuntimeError):
    """The CPU kernels cannot be built here. The message is one line, with the fix and no full stop."""


def _run(command: list[str], source: str, **variables: str) -> subprocess.CompletedProcess[str]:
    english = {"LC_ALL": "C"}  # its messages are searched for words
    env = os.environ | english | {"ZIG_GLOBAL_CACHE_DIR": str(cache_folder() / "zig")} | variables
    return subprocess.run(command, input=source, env=env, capture_output=True, encoding="utf-8", errors="replace")


def _first_error(result: subprocess.CompletedProcess[str]) -> str:
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def _usual_compilers() -> list[list[str]]:
    """On Windows, zig is installed with fasticl. Its bare clang is used: `zig c++` would first build a C library."""
    zig = importlib.util.find_spec("ziglang")
    program = shutil.which("zig", path=Path(zig.origin).parent) if zig and zig.origin else None
    if sys.platform == "win32":
        return [[program, "clang"]] if program else []
    return [["c++"], ["g++"], ["clang++"], *([[program, "c++"]] if program else [])]


def _words(command: str) -> list[str]:
    """A program's path may have spaces, and on Windows backslashes."""
    return [command] if shutil.which(command) else shlex.split(command.replace(os.sep, "/"))


@cache
def _toolchain(chosen: str, flags: str | None) -> tuple[list[str], str]:
    """The first that works: macOS has a `c++` even where no compiler is installed."""
    cause = f"CXX is '{chosen}', which was not found" if chosen else "pip install ziglang, or install g++ or clang++"
    failure = f"no C++ compiler ({cause})"
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    native = ["-march=native -mprefer-vector-width=512"] if x86 else ["-mcpu=native", ""]
    for compiler in [_words(chosen)] if chosen.strip() else _usual_compilers():
        for target in (native if flags is None else [flags]) if shutil.which(compiler[0]) else ():
            command = [*compiler, *_FLAGS, *shlex.split(target)]
            # The predefined macros name the compiler's version and every CPU feature that it will use.
            probe = _run([*command, "-dM", "-E", *_READING], _PROBE)
            if probe.returncode == 0:
                is_mingw = "__MINGW64__" in probe.stdout and "__clang__" not in probe.stdout
                return [*command, *(_MINGW_FLAGS if is_mingw else ())], "\n".join(sorted(probe.stdout.splitlines()))
            failure = (
                f"the C++ compiler '{compiler[0]}' does not work ({_first_error(probe)}); set CXX to another, "
                "or pip install ziglang"
            )
    raise BuildError(failure)


def toolchain() -> tuple[list[str], str]:
    """The compile command and its fingerprint. CXX picks the compiler; FASTICL_CXXFLAGS replaces -march=native."""
    return _toolchain(os.environ.get("CXX", ""), os.environ.get("FASTICL_CXXFLAGS"))


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fasticl-")


def cache_folder() -> Path:
    """FASTICL_CACHE, else the user's cache; where that is read-only, a folder that lasts as long as the process."""
    folder = Path(os.environ.get("FASTICL_CACHE") or user_cache_dir("fasticl"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(_private_folder().name)
    return folder


@cache
def _sources_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _whole(library: Path) -> bool:
    """Loading a cut-off library would crash the process. Its checksum lies beside it, since macOS signs the file."""
    recorded = library.with_suffix(".sha256")
    return library.exists() and recorded.exists() and recorded.read_bytes() == _checksum(library)


def _no_room(folder: Path) -> BuildError:
    return BuildError(
        f"no room on the disk to build the CPU kernels in {folder}; free some space, or set FASTICL_CACHE to a folder "
        "on another disk"
    )


def _zig_link(command: tuple[str, ...], code: Path, built: Path) -> list[str]:
    """To link as C++, zig would first spend a minute building a library that the kernels do not use."""
    if command[1] == "c++":
        return [command[0], "cc", *command[2:], str(code), "-o", str(built)]
    system = Path(os.environ["SYSTEMROOT"], "System32")
    libraries = [str(system / f"{name}.dll") for name in ("ucrtbase", "kernel32", "ntdll")]
    options = ["-lldmingw", "-dll", "-noentry", "-alternatename:___chkstk_ms=__chkstk"]
    return [command[0], "lld-link", *options, f"-out:{built}", str(code), *libraries]


def _compile(source: str, command: tuple[str, ...], built: Path) -> subprocess.CompletedProcess[str]:
    """The compiler's own temporary files go beside the result, where they are found after a kill."""
    run = partial(_run, source=source, TMPDIR=str(built.parent))
    if Path(command[0]).stem != "zig":
        return run([*command, *_READING, "-o", str(built)])
    code = built.with_suffix(".o")
    result = run([*command, "-g0", "-c", *_READING, "-o", str(code)])
    return result if result.returncode else run(_zig_link(command, code, built))


def _build(source: str, command: tuple[str, ...], library: Path) -> None:
    workshop = scratch.beside(library)
    workshop.mkdir()
    try:
        built = workshop / library.name
        result = _compile(source, command, built)
        if result.returncode and any(words in result.stderr for words in _FULL_WORDS):
            raise _no_room(library.parent)
        if result.returncode:
            raise BuildError(
                f"'{command[0]}' could not build the CPU kernels ({_first_error(result)}). "
                "Set CXX to another compiler, or use --backend reference"
            )
        library.with_suffix(".sha256").write_bytes(_checksum(built))
        built.replace(library)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


@cache
def _load(source: str, command: tuple[str, ...], fingerprint: str) -> ctypes.CDLL:
    key = hashlib.sha256("\0".join([source, *command, fingerprint, _sources_digest()]).encode()).hexdigest()[:24]
    folder = cache_folder()
    library = folder / f"{key}.so"
    try:
        scratch.remove_abandoned(folder.glob(scratch.PATTERN))
        with ExitStack() as held:
            # Of several processes that start at once, one builds. With no lock each does, which is slower but safe.
            with suppress(OSError):
                held.enter_context(FileLock(folder / f"{key}.lock", timeout=_LOCK_SECONDS, fallback_to_soft=False))
            if not _whole(library):
                _build(source, command, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        if error.errno in _FULL:
            raise _no_room(folder) from error
        raise BuildError(f"the kernel cache {folder} cannot be used ({error}); set FASTICL_CACHE") from error


def load(source: str) -> ctypes.CDLL:
    """The library built from `source`, which may include the files of this folder.

    It names them in angle brackets: GCC would look for a name in quotes in the user's working directory first.
    """
    command, fingerprint = toolchain()
    return _load(source, tuple(command), fingerprint)


def check() -> None:
    """Raises a BuildError unless a small library that calls the system can be built and loaded."""
    load(_PROBE)


def call(function: "ctypes._NamedFuncPointer", *arguments: object) -> int:
    """Calls a kernel, without the GIL. Integers go as int64, floats as double, tensors as their address."""

    def convert(argument: object) -> object:
        if isinstance(argument, int):
            return ctypes.c_int64(argument)
        if isinstance(argument, float):
            return ctypes.c_double(argument)
        return ctypes.c_void_p(argument.data_ptr()) if hasattr(argument, "data_ptr") else argument

    function.restype = ctypes.c_int64
    return int(function(*map(convert, arguments)))
