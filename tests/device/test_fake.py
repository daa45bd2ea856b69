"""The fake device is as strict as CUDA, and exists only in the worker."""

import pytest
import torch
from torch import nn

from tests.device.fake import NAME
from tests.device.worker import in_worker


@in_worker
def test_a_cpu_tensor_is_accepted_only_as_a_scalar_as_an_index_or_in_a_copy():
    here, there = torch.arange(3.0), torch.arange(3.0, device=NAME)
    assert (there * torch.tensor(2.0))[torch.tensor([2, 0])].tolist() == [4, 0]
    assert torch.zeros(3).copy_(there).tolist() == torch.zeros(3, device=NAME).copy_(here).tolist() == [0, 1, 2]
    for mix in (torch.add, torch.dot, lambda a, b: torch.cat([a, b]), lambda a, b: a[b.long()], torch.Tensor.add_):
        with pytest.raises(RuntimeError, match="same device"):
            mix(here, there)
    with pytest.raises(TypeError, match="to numpy"):
        there.numpy()


@in_worker
def test_a_moved_module_keeps_its_parameters_and_computes_the_same_gradients():
    for module in (nn.LSTM(3, 2), nn.GRU(3, 2)):
        inputs, weight = torch.randn(4, 1, 3), module.weight_hh_l0
        weight.register_hook(lambda grad: 2 * grad)
        weight.note = "kept"
        (expected,) = torch.autograd.grad(module(inputs)[0].sum(), weight)
        module.to(NAME)(inputs.to(NAME))[0].sum().backward()
        assert (weight.device.type, weight.note) == (NAME, "kept") and weight is module.weight_hh_l0
        torch.testing.assert_close(weight.grad.cpu(), expected)


def test_the_device_is_unknown_to_other_tests():
    with pytest.raises(RuntimeError, match="device string"):
        torch.device(NAME)
