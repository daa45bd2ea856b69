"""Complete Mamba mixers agree with mamba_ssm. tests/kernels/gpu compares the two ops with its reference functions."""

import torch

from fasticl.backends.cpu.cpu_stack import shape_of
from fasticl_kernels.cpu.model import Kernel
from tests.helpers import tiny
from tests.mamba_oracle import load_mamba


def test_weights_load_in_both_directions_and_every_backend_agrees_with_mamba_ssm():
    (cell,) = tiny("cap", "mamba", block="bare").cells
    module = cell.model.module()
    torch.manual_seed(0)
    theirs = [load_mamba().Mamba(6, d_state=3, d_conv=3, use_fast_path=False) for _ in range(2)]
    module.blocks[0].mixer.load_state_dict(theirs[0].state_dict(), strict=True)
    theirs[1].load_state_dict(module.blocks[1].mixer.state_dict(), strict=True)

    x = 3 * torch.randn(5, 7, 3)
    expected = module.readout(theirs[1](theirs[0](module.embed(x))))[:, ::2].detach()
    parameters = cell.model.parameters
    flat = torch.cat([module.get_parameter(p.name).detach().flatten() for p in parameters])
    stacked = cell.model.stacked("cpu")(cell.model.views(flat[None]), x[None], None).outputs[0]
    signal = (expected - module.readout.bias).norm()
    for ours in (module(x)[:, ::2], stacked, Kernel(shape_of(cell)).predict(flat, x)):
        assert (ours - expected).norm() < 1e-4 * signal


def test_mamba2_loads_the_weights_of_mamba_ssm_and_agrees_with_its_recurrence():
    (cell,) = tiny("cap", "mamba2", width=6, state=3, conv=3, heads=4).cells
    ours = cell.model.module().blocks[0].mixer
    torch.manual_seed(0)
    theirs = load_mamba().Mamba2(6, d_state=3, d_conv=3, headdim=3, dt_min=0.1, dt_max=1, A_init_range=(0.1, 2))
    theirs.norm.weight.data.normal_(), theirs.D.data.normal_()
    ours.load_state_dict(theirs.state_dict(), strict=True)

    x, states = 3 * torch.randn(5, 7, 6), theirs.allocate_inference_cache(5, 7)
    with torch.no_grad():
        expected = torch.cat([theirs.step(token, *states)[0] for token in x.split(1, dim=1)], dim=1)
    assert (ours(x) - expected).norm() < 1e-5 * expected.norm()
