"""Compiling a recorded launch for a card that need not be present, and reading what the compiler made of it."""

import re
import subprocess
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import MockTensor, create_function_from_signature

from fasticl_kernels.gpu.launch import Launch

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # the most one program may use, by compute capability


class Compiled(NamedTuple):
    """A kernel's needs on one kind of card. Registers and spills are per thread, shared memory is per program."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def compile_launch(launch: Launch, capability: int) -> Compiled:
    """Compile as a real launch would on sm_`capability`. Not possible under TRITON_INTERPRET=1.

    Triton's own binder specialises the arguments: alignment decides which loads are vectorised and pipelined, and so
    the registers and shared memory.
    """
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    arguments = (MockTensor(value) if isinstance(value, torch.dtype) else value for value in launch.arguments)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **launch.constants)
    options, *specialised = kernel._pack_args(  # noqa: SLF001
        backend, launch.constants, *bound
    )
    source = ASTSource(kernel, *specialised)

    def build(again: bool) -> tuple[Any, str]:
        with triton.knobs.nvidia.scope(), triton.knobs.compilation.scope(), redirect_stdout(StringIO()) as log:
            triton.knobs.nvidia.dump_ptxas_log, triton.knobs.compilation.always_compile = True, again
            return triton.compile(source, target, options.__dict__), log.getvalue()

    binary, log = build(again=False)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilled = 0
    if _number(r"STACK:(\d+)", usage):  # spills, or only sin's scratch array. The log tells, but is not cached.
        spilled = _number(r"(\d+) bytes spill stores", log or build(again=True)[1])
    return Compiled(_number(r"REG:(\d+)", usage), spilled, binary.metadata.shared, binary.asm["ptx"])


def _number(pattern: str, report: str) -> int:
    return int(re.findall(pattern, report)[0])
