"""Reads and writes one cell's file: its weights, optimiser state, training losses and evaluation results.

The file is in the safetensors format. Both its arrays and its metadata are protected by checksums.
"""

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
FIXED = "fixed."  # the prefix of each array of a user-defined model's state dict that is not in `params`
# The ways in which a finished model may not have converged.
CONVERGENCE_FLAGS = ("at_chance", "no_context", "still_falling")
_ALWAYS_WRITTEN = ("layout", "parameters", "step")  # other fields are left out where they are empty
_ALWAYS_CHECKED_BYTES = 1 << 20  # a file up to this size is always read and verified in full


class DamagedFileError(Exception):
    """A cell's file is truncated, fails a checksum, or belongs to another cell."""


@dataclass
class Record:
    """The metadata of a cell's file. The names of the fields are keys in that file, so they must not change."""

    id: str
    layout: list[Any]  # the task's `Layout`, with its `reads` stored as [start, stop, step]
    parameters: list[tuple[str, list[int]]]  # names and shapes, in the order of the flat buffer
    step: int = 0
    state: str = "training"  # then "done" or "diverged"
    backend: str = ""  # each backend that has trained the cell, with its precision: "triton bf16, cpu fp32"
    # One entry for each evaluation, with its "step", "version", "tables" and "scores". The entry of the last step
    # also has the convergence flags, under "marks".
    tests: list[dict[str, Any]] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)  # from the last evaluation
    snapshots: list[int] = field(default_factory=list)  # the steps at which snapshots have been written
    fallback: str = ""  # why the cell was trained on a slower backend, if it was
    # The extra state of a user-defined model. See `fasticl.stacking.extra_state.ExtraState`.
    shared: dict[str, str] = field(default_factory=dict)
    module_seed: int = 0
    changed: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    updates: dict[str, int] = field(default_factory=dict)
    untouched: str = ""  # the name of the file in untouched/ that holds the model's large frozen tensors
    other_weights: int = 0  # the number of trained weights that are outside the flat buffer, because they are not fp32
    optimiser: dict[str, Any] = field(default_factory=dict)  # the state of a user's optimiser, stored like `attributes`

    @property
    def buffer_size(self) -> int:
        """The number of weights in the flat buffer."""
        return sum(math.prod(shape) for _, shape in self.parameters)

    @property
    def progress(self) -> tuple[bool, int]:
        """A sort key that is greater for a cell whose training has got further."""
        return self.state != "training", self.step

    @property
    def size(self) -> int:
        """The number of trained weights."""
        return self.buffer_size + self.other_weights

    @property
    def backends(self) -> str:
        """The backends that have trained the cell, in order, such as "triton+cpu"."""
        return "+".join(dict.fromkeys(self.backend.replace(",", "").split()[0::2]))

    @property
    def precision(self) -> str:
        """The precisions in which the cell has been trained, such as "bf16+fp32"."""
        return "+".join(sorted(set(self.backend.replace(",", "").split()[1::2])))

    def evaluations_of(self, version: str) -> list[dict[str, Any]]:
        """Returns the evaluations that were made by this version of the task's evaluation code."""
        return [evaluation for evaluation in self.tests if evaluation.get("version", "") == version]


def recent_loss(losses: NDArray[Any]) -> float:
    """Returns the mean of the last 20 training losses, or NaN if there are none."""
    return float(losses[-20:].mean(dtype=float)) if len(losses) else math.nan


def named_pieces(record: Record, flat: NDArray[Any]) -> Arrays:
    """Splits a flat buffer (the array `params`, `mean` or `square`) into one view for each parameter."""
    ends = itertools.accumulate(math.prod(shape) for _, shape in record.parameters)
    return {
        name: flat[end - math.prod(shape) : end].reshape(shape) for (name, shape), end in zip(record.parameters, ends)
    }


def with_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Returns the arrays whose names start with `prefix`, with the prefix removed."""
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
    """Returns the offset of the arrays in a safetensors file, which follow an 8-byte length and a JSON header."""
    return 8 + int.from_bytes(data[:8], "little")


def read_cell(path: Path, cell_id: str, whole: bool = True) -> tuple[Record, Arrays] | None:
    """Reads and verifies a cell's file, or returns None if there is no such file.

    With `whole=False`, the arrays of a large file are neither read nor verified, and are returned empty.
    """
    size = 0

    def read(file: BinaryIO) -> bytes:
        nonlocal size
        size = os.fstat(file.fileno()).st_size
        if whole or size <= _ALWAYS_CHECKED_BYTES:
            return file.read()
        start = file.read(8)
        return start + file.read(min(_header_end(start), size) - 8)

    try:
        data = read_with_retry(path, read)  # not mmap: on NFS, replacing a mapped file causes SIGBUS
        checked = whole or size <= _ALWAYS_CHECKED_BYTES
        arrays = safetensors.numpy.load(data) if checked else {}
        header = json.loads(data[8 : _header_end(data)])
        metadata = header.pop("__metadata__")["fasticl"]
        if size != _header_end(data) + max((array["data_offsets"][1] for array in header.values()), default=0):
            raise ValueError("it is not as long as its header says")
        if int(metadata[:8], 16) != zlib.crc32(metadata[8:].encode()):
            raise ValueError("its record fails its checksum")
        fields = json.loads(metadata[8:])
        if fields.pop("checksum") != _checksum(arrays) and checked:
            raise ValueError("its weights fail their checksum")
        if fields["id"] != cell_id:
            raise ValueError("it holds another cell")
        return Record(**fields), arrays
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:  # an unreadable file may be intact, so its cell must not be trained again
        raise cannot_read(path, error) from None
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFileError(f"{path} is damaged ({error})") from error
