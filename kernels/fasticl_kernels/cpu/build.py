"""Compiles C++ at first use, and caches the library by source, model shape, compiler and CPU features."""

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
# MinGW's GCC does not align vectors on the stack. Linking is static because ctypes would not find MinGW's DLLs.
_MINGW_FLAGS = ("-Wa,-muse-unaligned-vector-move", "-static")
_STDIN_FLAGS = ("-I", str(SOURCES), "-x", "c++", "-")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_FULL_PHRASES = ("No space left on device", "quota exceeded", "File too large", "File size limit exceeded")
_TRIAL_SOURCE = "#include <system.h>\nEXPORT void trial() { now(), yield(); }\n"
_LOCK_SECONDS = 120  # longer than any build; there is a limit because the lock's holder may be a suspended job


class BuildError(RuntimeError):
    """The CPU kernels cannot be built on this machine. The message is one line with the fix, and no full stop."""


def _run(command: list[str], source: str, **variables: str) -> subprocess.CompletedProcess[str]:
    english = {"LC_ALL": "C"}  # the compiler's messages are searched for English phrases
    env = os.environ | english | {"ZIG_GLOBAL_CACHE_DIR": str(cache_folder() / "zig")} | variables
    return subprocess.run(command, input=source, env=env, capture_output=True, encoding="utf-8", errors="replace")


def _first_error(result: subprocess.CompletedProcess[str]) -> str:
    lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def _usual_compilers() -> list[list[str]]:
    """Returns the compiler commands to try when CXX is not set.

    On Windows, zig is installed with fasticl. It is called as `zig clang`, because `zig c++` would first build a C
    library.
    """
    zig = importlib.util.find_spec("ziglang")
    program = shutil.which("zig", path=Path(zig.origin).parent) if zig and zig.origin else None
    if sys.platform == "win32":
        return [[program, "clang"]] if program else []
    return [["c++"], ["g++"], ["clang++"], *([[program, "c++"]] if program else [])]


def _split_command(command: str) -> list[str]:
    """Splits a command into arguments, allowing for a program path with spaces or Windows backslashes."""
    return [command] if shutil.which(command) else shlex.split(command.replace(os.sep, "/"))


@cache
def _toolchain(chosen: str, flags: str | None) -> tuple[list[str], str]:
    """Returns the command and fingerprint of the first compiler that works.

    Each candidate is run, because macOS has a `c++` program even when no compiler is installed.
    """
    cause = f"CXX is '{chosen}', which was not found" if chosen else "pip install ziglang, or install g++ or clang++"
    failure = f"no C++ compiler ({cause})"
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    native = ["-march=native -mprefer-vector-width=512"] if x86 else ["-mcpu=native", ""]
    for compiler in [_split_command(chosen)] if chosen.strip() else _usual_compilers():
        for target in (native if flags is None else [flags]) if shutil.which(compiler[0]) else ():
            command = [*compiler, *_FLAGS, *shlex.split(target)]
            # The predefined macros name the compiler's version and every CPU feature that it will use.
            trial = _run([*command, "-dM", "-E", *_STDIN_FLAGS], _TRIAL_SOURCE)
            if trial.returncode == 0:
                is_mingw = "__MINGW64__" in trial.stdout and "__clang__" not in trial.stdout
                return [*command, *(_MINGW_FLAGS if is_mingw else ())], "\n".join(sorted(trial.stdout.splitlines()))
            failure = (
                f"the C++ compiler '{compiler[0]}' does not work ({_first_error(trial)}); set CXX to another, "
                "or pip install ziglang"
            )
    raise BuildError(failure)


def toolchain() -> tuple[list[str], str]:
    """Returns the compile command and a fingerprint of the compiler and the CPU features.

    CXX selects the compiler, and FASTICL_CXXFLAGS replaces -march=native.
    """
    return _toolchain(os.environ.get("CXX", ""), os.environ.get("FASTICL_CXXFLAGS"))


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fasticl-")


def cache_folder() -> Path:
    """Returns FASTICL_CACHE or the user's cache folder. If it is not writable, returns a temporary folder."""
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


def _is_intact(library: Path) -> bool:
    """Returns whether a cached library matches its checksum. Loading a truncated one would crash the process.

    The checksum is in a separate file, because macOS signs the library.
    """
    recorded = library.with_suffix(".sha256")
    return library.exists() and recorded.exists() and recorded.read_bytes() == _checksum(library)


def _disk_full_error(folder: Path) -> BuildError:
    return BuildError(
        f"no room on the disk to build the CPU kernels in {folder}; free some space, or set FASTICL_CACHE to a folder "
        "on another disk"
    )


def _zig_link(command: tuple[str, ...], code: Path, built: Path) -> list[str]:
    """Returns zig's link command. Linking as C++ would first spend a minute building an unused C++ library."""
    if command[1] == "c++":
        return [command[0], "cc", *command[2:], str(code), "-o", str(built)]
    system = Path(os.environ["SYSTEMROOT"], "System32")
    libraries = [str(system / f"{name}.dll") for name in ("ucrtbase", "kernel32", "ntdll")]
    options = ["-lldmingw", "-dll", "-noentry", "-alternatename:___chkstk_ms=__chkstk"]
    return [command[0], "lld-link", *options, f"-out:{built}", str(code), *libraries]


def _compile(source: str, command: tuple[str, ...], built: Path) -> subprocess.CompletedProcess[str]:
    """Runs the compiler. Its temporary files go next to the output, so that they can be cleaned up after a kill."""
    run = partial(_run, source=source, TMPDIR=str(built.parent))
    if Path(command[0]).stem != "zig":
        return run([*command, *_STDIN_FLAGS, "-o", str(built)])
    code = built.with_suffix(".o")
    result = run([*command, "-g0", "-c", *_STDIN_FLAGS, "-o", str(code)])
    return result if result.returncode else run(_zig_link(command, code, built))


def _build(source: str, command: tuple[str, ...], library: Path) -> None:
    build_folder = scratch.temporary_path(library)
    build_folder.mkdir()
    try:
        built = build_folder / library.name
        result = _compile(source, command, built)
        if result.returncode and any(phrase in result.stderr for phrase in _DISK_FULL_PHRASES):
            raise _disk_full_error(library.parent)
        if result.returncode:
            raise BuildError(
                f"'{command[0]}' could not build the CPU kernels ({_first_error(result)}). "
                "Set CXX to another compiler, or use --backend reference"
            )
        library.with_suffix(".sha256").write_bytes(_checksum(built))
        built.replace(library)
    finally:
        shutil.rmtree(build_folder, ignore_errors=True)


@cache
def _load(source: str, command: tuple[str, ...], fingerprint: str) -> ctypes.CDLL:
    key = hashlib.sha256("\0".join([source, *command, fingerprint, _sources_digest()]).encode()).hexdigest()[:24]
    folder = cache_folder()
    library = folder / f"{key}.so"
    try:
        scratch.remove_abandoned(folder.glob(scratch.PATTERN))
        with ExitStack() as held:
            # The lock lets one process build while the others wait. If locking fails, each process builds the library,
            # which is slower but safe.
            with suppress(OSError):
                held.enter_context(FileLock(folder / f"{key}.lock", timeout=_LOCK_SECONDS, fallback_to_soft=False))
            if not _is_intact(library):
                _build(source, command, library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise _disk_full_error(folder) from error
        raise BuildError(f"the kernel cache {folder} cannot be used ({error}); set FASTICL_CACHE") from error


def load(source: str) -> ctypes.CDLL:
    """Compiles `source`, or finds it in the cache, and loads the library.

    `source` may include the files of this folder. It must use angle brackets, because GCC would look for a quoted name
    in the user's working directory first.
    """
    command, fingerprint = toolchain()
    return _load(source, tuple(command), fingerprint)


def check() -> None:
    """Raises a BuildError unless a small library that makes system calls can be built and loaded."""
    load(_TRIAL_SOURCE)


def call(function: "ctypes._NamedFuncPointer", *arguments: object) -> int:
    """Calls a kernel with the GIL released. Integers are passed as int64, floats as double, tensors as pointers."""

    def convert(argument: object) -> object:
        if isinstance(argument, int):
            return ctypes.c_int64(argument)
        if isinstance(argument, float):
            return ctypes.c_double(argument)
        return ctypes.c_void_p(argument.data_ptr()) if hasattr(argument, "data_ptr") else argument

    function.restype = ctypes.c_int64
    return int(function(*map(convert, arguments)))
