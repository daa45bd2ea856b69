"""The hand-written Mamba kernel against autograd in fp64, where its layout and its exponentials are at their limits."""

import pytest
import torch

import fasticl
from fasticl.backends.cpu.cpu_stack import shape_of
from fasticl.backends.cpu.shared_prefix import joined, sharing_of
from fasticl.tasks.prompts import mean_loss, position_losses
from fasticl_kernels.cpu.model import Kernel
from fasticl_kernels.philox import Stream
from tests.helpers import tiny


@pytest.mark.parametrize("saturated", [False, True])
def test_two_shared_prefixes_give_the_gradients_of_the_separate_prompts(saturated):
    (cell,) = tiny("hcg", "mamba", queries=3, batch=6, conv=16, state=9, prefix_weight=0.3).cells
    prompts = cell.task.draw(fasticl.Random(0, Stream.TRAIN, range(1), 6))
    params = cell.model.initial(0) + 0.2 * torch.randn(cell.model.size, generator=torch.Generator().manual_seed(0))
    if saturated:  # in a few channels, an exponential overflows or underflows
        weights = {name.split(".", 2)[-1]: weight for name, weight in cell.model.views(params).items()}
        weights["mixer.conv1d.bias"][0] = -1e6
        weights["mixer.conv1d.bias"][1] = -150
        weights["mixer.dt_proj.bias"][2:5] = torch.tensor([-1e6, -150, 100])
        weights["mixer.A_log"][5:8] = torch.tensor([[-30], [10], [30]])
    sharing = sharing_of(prompts, 6)
    kernel, shared = Kernel(shape_of(cell, sharing)), joined(prompts, cell.layout, sharing)
    assert kernel.shape.half_filled
    kernel.gradients(params * torch.nan, *shared[:2], shared.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *shared[:2], shared.mask)

    module = cell.model.module().double()
    module.load_state_dict(cell.model.views(params))
    expected = mean_loss(position_losses(module(prompts.inputs)[:, prompts.read], prompts.targets), prompts.mask)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, ours in cell.model.views(grads).items():
        theirs = module.get_parameter(name).grad
        assert (ours - theirs).norm() <= 5e-5 * theirs.norm() + 1e-7 * grads.norm(), name
