"""A pytest plugin that runs every call of a CPU kernel under qemu, so that the usual tests check an AArch64 build.

A call's tensors are laid out in a file, which the emulated program maps at a known address.
"""

import ctypes
import struct
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch

from fasticl_kernels.cpu import build

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
BASE, INTEGERS, REALS = 0x2000_0000_0000, 20, 2
# Reals and integers go in separate registers, so one signature serves every function.
CALLER = f"""
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int main(int, char** words) {{
    int file = open(words[1], O_RDWR);
    long* n = (long*)mmap((void*){BASE}, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    double* x = (double*)(n + {INTEGERS});
    auto function = (long (*)(...))dlsym(dlopen(words[2], RTLD_NOW), words[3]);
    n[0] = function({", ".join(f"n[{i}]" for i in range(INTEGERS))}, x[0], x[1]);
}}
"""  # noqa: E501
_folder, _sizes = tempfile.TemporaryDirectory(), {}


@cache
def caller():
    path = Path(_folder.name, "caller")
    subprocess.run([COMPILER, "-x", "c++", "-", "-o", path], input=CALLER, text=True, check=True)
    return path


def emulate(library, name, *arguments):
    image, places = bytearray(256), []

    def put(data):
        image.extend(bytes(-len(image) % 64) + data)
        return BASE + len(image) - len(data)

    def moved(address):
        if not address:
            return 0
        there = put(ctypes.string_at(address, _sizes[address]))
        places.append((address, there - BASE, _sizes[address]))
        return there

    def as_integer(argument):
        if isinstance(argument, ctypes.c_int64 | ctypes.c_void_p):
            return argument.value if isinstance(argument, ctypes.c_int64) else moved(argument.value)
        copy = type(argument._obj).from_buffer_copy(argument._obj)  # a structure, by reference
        for field in (field for field, kind in copy._fields_ if kind is ctypes.c_void_p):
            setattr(copy, field, moved(getattr(copy, field)))
        return put(bytes(copy))

    reals = [argument.value for argument in arguments if isinstance(argument, ctypes.c_double)]
    integers = [as_integer(argument) for argument in arguments if not isinstance(argument, ctypes.c_double)]
    struct.pack_into(f"{len(integers)}q", image, 0, *integers)
    struct.pack_into(f"{len(reals)}d", image, 8 * INTEGERS, *reals)
    with tempfile.NamedTemporaryFile(dir=_folder.name) as file:
        Path(file.name).write_bytes(image)
        subprocess.run([*EMULATOR, caller(), file.name, library, name], check=True)
        image = Path(file.name).read_bytes()
    for address, start, size in places:
        ctypes.memmove(address, image[start : start + size], size)
    return struct.unpack_from("q", image)[0]


class Library:
    def __init__(self, path):
        self.path = path

    def __getattr__(self, name):
        return partial(emulate, self.path, name)


def pytest_configure():
    data_ptr = torch.Tensor.data_ptr

    def noted(tensor):
        _sizes[data_ptr(tensor)] = tensor.numel() * tensor.element_size()
        return data_ptr(tensor)

    torch.Tensor.data_ptr = noted
    build.ctypes = SimpleNamespace(**vars(ctypes) | {"CDLL": Library})
