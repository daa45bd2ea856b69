"""One cell's file: its weights, optimiser state, loss curve and test results, under checksums."""

import itertools
import json
import math
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fasticl.store.files import atomic_write, cannot_read, read_with_retry

Arrays = dict[str, NDArray[Any]]
FIXED = "fixed."  # begins the name of each array of a user's model's state dict that is not among the `params`
CONVERGENCE_FLAGS = (
    "at_chance",
    "no_context",
    "still_falling",
)  # the ways in which a finished model may not have converged
_ALWAYS_WRITTEN = ("layout", "parameters", "step")  # other fields are left out where they are empty
_ALWAYS_CHECKED_BYTES = 1 << 20


class DamagedFileError(Exception):
    """A cell's file that is not what was written."""


@dataclass
class Record:
    """All of a cell's file but its arrays."""

    id: str
    layout: list[Any]  # tokens, [start, stop, step] of the reads, features, symbols, outputs, classes
    parameters: list[tuple[str, list[int]]]  # names and shapes, in the order of the flat buffer
    step: int = 0
    state: str = "training"  # then "done" or "diverged"
    backend: str = ""  # each back end that has trained it, with its precision: "triton bf16, cpu fp32"
    tests: list[dict[str, Any]] = field(default_factory=list)  # each has a step, tables, scores and a version
    scores: dict[str, float] = field(default_factory=dict)  # of the last test
    snapshots: list[int] = field(default_factory=list)  # the steps of those that it has written
    fallback: str = ""  # why it took a slower path
    # The rest of a user's module. See `fasticl.stacking.extra_state.ExtraState`.
    shared: dict[str, str] = field(default_factory=dict)
    module_seed: int = 0
    changed: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    updates: dict[str, int] = field(default_factory=dict)
    untouched: str = ""  # the file with its large tensors that training has left as they were
    other_weights: int = 0  # that train, and are not fp32

    @property
    def buffer_size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.parameters)

    @property
    def progress(self) -> tuple[bool, int]:
        """Greater for a cell that is further on."""
        return self.state != "training", self.step

    @property
    def size(self) -> int:
        return self.buffer_size + self.other_weights

    @property
    def backends(self) -> str:
        return "+".join(dict.fromkeys(self.backend.replace(",", "").split()[0::2]))

    @property
    def precision(self) -> str:
        return "+".join(sorted(set(self.backend.replace(",", "").split()[1::2])))

    def tests_of(self, version: str) -> list[dict[str, Any]]:
        """Those that this version of the task's tests made."""
        return [test for test in self.tests if test.get("version", "") == version]


def named_pieces(record: Record, flat: NDArray[Any]) -> Arrays:
    """Of `params`, `mean` or `square`."""
    ends = itertools.accumulate(math.prod(shape) for _, shape in record.parameters)
    return {
        name: flat[end - math.prod(shape) : end].reshape(shape) for (name, shape), end in zip(record.parameters, ends)
    }


def with_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(f"{name}{arrays[name].dtype}".encode(), checksum))
    return checksum


def write_cell(path: Path, record: Record, arrays: Arrays) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    fields = {name: value for name, value in vars(record).items() if value or name in _ALWAYS_WRITTEN}
    text = json.dumps({**fields, "checksum": _checksum(arrays)}, separators=(",", ":"))
    atomic_write(path, safetensors.numpy.save(arrays, {"fasticl": f"{zlib.crc32(text.encode()):08x}{text}"}))


def _header_end(data: bytes) -> int:
    """A safetensors file is the length of its header in 8 bytes, the header in JSON, and the arrays."""
    return 8 + int.from_bytes(data[:8], "little")


def read_cell(path: Path, cell_id: str, whole: bool = True) -> tuple[Record, Arrays] | None:
    """None if there is no such file. Unless `whole`, the arrays of a large file are neither read nor checked."""
    size = 0

    def read(file: BinaryIO) -> bytes:
        nonlocal size
        size = os.fstat(file.fileno()).st_size
        if whole or size <= _ALWAYS_CHECKED_BYTES:
            return file.read()
        start = file.read(8)
        return start + file.read(min(_header_end(start), size) - 8)

    try:
        data = read_with_retry(path, read)  # never mapped: on NFS, a mapped file that is replaced ends in SIGBUS
        checked = whole or size <= _ALWAYS_CHECKED_BYTES
        arrays = safetensors.numpy.load(data) if checked else {}
        header = json.loads(data[8 : _header_end(data)])
        sealed = header.pop("__metadata__")["fasticl"]
        if size != _header_end(data) + max((array["data_offsets"][1] for array in header.values()), default=0):
            raise ValueError("it is not as long as its header says")
        if int(sealed[:8], 16) != zlib.crc32(sealed[8:].encode()):
            raise ValueError("its record fails its checksum")
        fields = json.loads(sealed[8:])
        if fields.pop("checksum") != _checksum(arrays) and checked:
            raise ValueError("its weights fail their checksum")
        if fields["id"] != cell_id:
            raise ValueError("it holds another cell")
        return Record(**fields), arrays
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:  # what cannot be read may well be sound, so it must not be trained again
        raise cannot_read(path, error) from None
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from error
