"""The paper presets' models match what the papers train: transformers' GPT2Model between two linear layers."""

import math

import pytest
import torch
from torch import nn

import fasticl
from fasticl.backends.choose import fresh_stack
from fasticl.backends.stack import Engine

NAMES = {
    "blocks": "gpt.h", "position": "gpt.wpe.weight", "attention_norm": "ln_1", "qkv": "attn.c_attn",
    "mix": "attn.c_proj", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj", "norm": "gpt.ln_f",
}  # fmt: skip


def gpt2_for(cell):
    import transformers

    layout, sizes = cell.layout, dict(n_embd=cell["width"], n_layer=cell["layers"], n_head=cell["heads"])
    config = transformers.GPT2Config(n_positions=layout.tokens, vocab_size=1, bos_token_id=0, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    ends = dict(embed=nn.Linear(layout.features, cell["width"]), readout=nn.Linear(cell["width"], layout.outputs))
    return nn.ModuleDict(ends | dict(gpt=transformers.GPT2Model(config))).eval().requires_grad_(False)


def matching_parameter(theirs, name):
    """Returns GPT-2's parameter for one of fasticl's names. GPT-2 stores a block's matrices transposed."""
    parameter = theirs.get_parameter(".".join(NAMES.get(part, part) for part in name.split(".")))
    return parameter.T if name.startswith("blocks") and parameter.ndim == 2 else parameter


@pytest.mark.parametrize("task", ["hcg", "garg"])
def test_each_tensor_is_initialised_with_the_same_standard_deviation_as_in_gpt2(task):
    (cell,) = fasticl.Grid(task, preset="paper").cells
    theirs, weights = gpt2_for(cell), cell.model.views(cell.model.initial(0))
    assert len(weights) == len(list(theirs.parameters())) - 1  # GPT-2's token embedding is never used
    for name, ours in weights.items():
        other = matching_parameter(theirs, name)
        assert ours.shape == other.shape
        if ours.numel() > 1:  # the ratio of two sample standard deviations has a standard error of about 1/√n
            assert ours.std().item() == pytest.approx(other.std().item(), rel=4 / math.sqrt(ours.numel())), name
            assert abs(ours.mean() - other.mean()) <= 6 * other.std() / math.sqrt(ours.numel()), name
        else:
            assert 0 < ours.abs() < cell["width"] ** -0.5


@pytest.mark.parametrize(("task", "backend"), [("hcg", "reference"), ("hcg", "cpu"), ("garg", "reference")])
def test_the_same_weights_give_the_same_outputs_as_gpt2(task, backend):
    (cell,) = fasticl.Grid(task, preset="paper", batch=2, init_scale=0.1).cells  # so that GELU is nonlinear
    theirs, stack = gpt2_for(cell), fresh_stack(Engine(backend), [cell])
    for name, values in cell.model.views(stack.state(0).params).items():
        matching_parameter(theirs, name).copy_(values)
    inputs = cell.task.draw(fasticl.Random(0, 3, range(1), 2)).inputs
    vectors = nn.functional.one_hot(inputs, cell.layout.features).float() if cell.layout.symbols else inputs
    expected = theirs["readout"](theirs["gpt"](inputs_embeds=theirs["embed"](vectors)).last_hidden_state)
    ours = stack.predict(0, inputs)
    assert (ours - expected[:, cell.layout.read]).norm() < 1e-4 * ours.norm()  # ReLU would give over 0.1
