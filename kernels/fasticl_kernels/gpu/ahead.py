"""Compiling a recorded launch for a card that need not be present, and reading what the compiler made of it."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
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
    options, *specialised = kernel._pack_args(backend, launch.constants, *bound)
    binary = triton.compile(ASTSource(kernel, *specialised), target, options.__dict__)

    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(binary.asm["cubin"])
        usage = _report(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
        spilled = 0
        if _number(r"STACK:(\d+)", usage):  # spills, or only the scratch array of sin and cos: ptxas can tell
            ptx.write_text(binary.asm["ptx"])
            arch = f"--gpu-name=sm_{capability}{'a' * (capability >= 90)}"
            log = _report(get_ptxas(capability).path, "-lineinfo", "-v", arch, ptx, "-o", cubin)
            spilled = _number(r"(\d+) bytes spill stores", log)
    return Compiled(_number(r"REG:(\d+)", usage), spilled, binary.metadata.shared, binary.asm["ptx"])


def _report(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def _number(pattern: str, report: str) -> int:
    return int(re.findall(pattern, report)[0])
