"""Faults that matter on a GPU but that the interpreter hides: stray addresses, races and 32-bit offset overflow.

Each kernel runs on one model as if it were near the end of a huge stack, which is never allocated. The programs get
the ids that they would have there, and each pointer is moved back to where that stack would begin. Every address is
checked before it is used.
"""

import numpy as np
import pytest
import torch

from fasticl_kernels.checks import errors, tolerance
from fasticl_kernels.examples import OPS, Shape, example

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
interpreter = pytest.importorskip("triton.runtime.interpreter")
ONE_MODEL = Shape(models=1, batch=2, length=35, channels=20, rows=17)


class AccessLog:
    """Records, for one launch, which program wrote and which program read each element of its tensors."""

    def __init__(self, tensors, programs, far):
        self.models_before = (2**31 - 1) // programs - 1 if far else 0
        self.first_program = self.models_before * programs
        self.tensors = [(t, np.full(t.numel(), -1), np.full(t.numel(), -1)) for t in tensors]
        self.program = 0

    def touch(self, pointers, mask, writing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].astype(np.int64)
        if addresses.size == 0:
            return
        for tensor, writer, reader in self.tensors:
            element = (addresses - tensor.data_ptr()) // tensor.element_size()
            if element.min() >= 0 and element.max() < tensor.numel():
                assert np.isin(writer[element], (-1, self.program)).all(), "another program wrote here"
                if writing:
                    assert np.isin(reader[element], (-1, self.program)).all(), "another program read here"
                    assert len(np.unique(element)) == len(element), "two lanes of one store collide"
                (writer if writing else reader)[element] = self.program
                return
        raise AssertionError("an address lies outside every tensor")


@pytest.fixture
def access_logs(device, monkeypatch):
    if device != "cpu":
        pytest.skip("instruments the interpreter")
    seen, builder = [], interpreter.interpreter_builder
    run, convert = interpreter.GridExecutor.__call__, interpreter._implicit_cvt
    load, store = builder.create_masked_load, builder.create_masked_store

    def logged_run(executor, *arguments, **constants):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        seen.append(AccessLog(tensors, executor.grid[0], far=executor.fn.__name__ != "_random_words"))
        run(executor, *arguments, **constants)
        written = [writer >= 0 for _, writer, _ in seen[-1].tensors if (writer >= 0).any()]
        # Muon writes only the matrices in the flat buffer.
        assert executor.fn.__name__ == "_muon" or all(map(np.all, written)), "an output element was not written"

    def moved_back(value):
        converted = convert(value)
        if isinstance(value, torch.Tensor) and value.ndim:
            each = max(value.nbytes, value.stride(0) * value.element_size())  # it may be a part of a flat buffer
            converted.handle.data[...] = (value.data_ptr() - seen[-1].models_before * each) % 2**64
        return converted

    def start_program(x, y, z):
        seen[-1].program, builder.grid_idx = x, (seen[-1].first_program + x, y, z)

    def logged_load(pointers, mask, *rest, **options):
        seen[-1].touch(pointers, mask, writing=False)
        return load(pointers, mask, *rest, **options)

    def logged_store(pointers, value, mask, *rest, **options):
        seen[-1].touch(pointers, mask, writing=True)
        return store(pointers, value, mask, *rest, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", logged_run)
    monkeypatch.setattr(interpreter, "_implicit_cvt", moved_back)
    monkeypatch.setattr(builder, "set_grid_idx", start_program)
    monkeypatch.setattr(builder, "create_masked_load", logged_load)
    monkeypatch.setattr(builder, "create_masked_store", logged_store)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", OPS)
def test_a_model_at_the_end_of_a_huge_stack_accesses_only_its_own_elements(access_logs, name, dtype):
    shape = ONE_MODEL._replace(length=5) if name == "selective_scan" else ONE_MODEL
    assert max(errors(name, example(name, shape, dtype, "cpu"))) <= tolerance(name, dtype)

    assert access_logs
    for log in access_logs if name != "random_words" else []:  # which has no model axis
        assert log.models_before * shape.batch > 65_535
        assert log.models_before * max(tensor.numel() for tensor, _, _ in log.tensors) > 2**31


def test_the_access_log_catches_a_32_bit_offset(access_logs):
    @triton.jit
    def careless(out_ptr):
        tl.store(out_ptr + tl.program_id(0) * 8 + tl.arange(0, 8), 1.0)

    with pytest.raises(Exception, match="outside every tensor"):
        careless[(2,)](torch.zeros(1, 16))
