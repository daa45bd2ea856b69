"""Compiles a recorded launch ahead of time, without a GPU, and reports the resources that the kernel uses."""

import re
import subprocess
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from fasticl_kernels import internals
from fasticl_kernels.gpu.launch import Launch

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most one program may use, by compute capability


class Compiled(NamedTuple):
    """A kernel's resource use on one GPU architecture.

    Registers and spills are per thread, and shared memory is per program.
    """

    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def compile_launch(launch: Launch, capability: int) -> Compiled:
    """Compiles the kernel as a real launch on sm_`capability` would. This does not work under TRITON_INTERPRET=1.

    The arguments are specialised by Triton's own binder, because their alignment decides which loads are vectorised and
    pipelined, and so affects register and shared memory use.
    """
    try:
        source, target, options = _specialised(launch, capability)
    except internals.CHANGED as error:
        raise RuntimeError(
            f"Triton {triton.__version__} cannot compile a kernel ahead of time in the way that Triton 3.6 to 3.8 do "
            f"({error}). Install one of those for this report. Training does not need it."
        ) from error

    def build(force: bool) -> tuple[Any, str]:
        with triton.knobs.nvidia.scope(), triton.knobs.compilation.scope(), redirect_stdout(StringIO()) as log:
            triton.knobs.nvidia.dump_ptxas_log, triton.knobs.compilation.always_compile = True, force
            return triton.compile(source, target, options.__dict__), log.getvalue()

    binary, log = build(force=False)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilled = 0
    # Stack use is either spills or the scratch array of sin(). Only the ptxas log tells which, and it is not cached.
    if _number(r"STACK:(\d+)", usage):
        spilled = _number(r"(\d+) bytes spill stores", log or build(force=True)[1])
    return Compiled(_number(r"REG:(\d+)", usage), spilled, binary.metadata.shared, binary.asm["ptx"])


def _specialised(launch: Launch, capability: int) -> tuple[Any, Any, Any]:
    """Returns the source, target and options that a real launch would pass to Triton's compiler."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import MockTensor, create_function_from_signature

    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    arguments = (MockTensor(value) if isinstance(value, torch.dtype) else value for value in launch.arguments)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **launch.constants)
    options, *specialised = kernel._pack_args(backend, launch.constants, *bound)  # noqa: SLF001
    return ASTSource(kernel, *specialised), target, options


def _number(pattern: str, report: str) -> int:
    return int(re.findall(pattern, report)[0])
