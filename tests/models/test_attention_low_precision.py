"""An attention map whose gradient is rounded to half precision is found or refused, and never skipped."""

import pytest
import torch
from torch import nn

from fasticl.inspection.attention_axes import UnknownAxesError
from fasticl.inspection.tracing import trace_module
from tests.models.test_attention_axes import VOCABULARY, WIDTH, Layer, Net, Router, assert_as_by_hand, drawn

HALF_DTYPES = [torch.float16, torch.bfloat16]
ROUNDING = r"softmax, at .*\.py:\d+ gets a half-precision gradient, whose rounding hides whether it weights tokens"


class Faint(nn.Module):
    """Makes all tokens nearly equal, as several attention layers with no residual connection do."""

    def __init__(self, contrast):
        super().__init__()
        self.contrast = contrast
        self.register_buffer("common", torch.randn(WIDTH))

    def forward(self, x):
        return self.common + self.contrast * x


class HalfRouter(Router):
    def __init__(self, experts, dtype):
        super().__init__(experts)
        self.dtype = dtype

    def forward(self, x):
        shares = self.gate(x).to(self.dtype).softmax(-1).float()
        return (shares[..., None] * self.experts(x).unflatten(2, (-1, WIDTH))).sum(2)


def test_a_map_that_rounding_hides_is_refused_with_that_cause_and_is_found_in_float32():
    torch.manual_seed(1507)
    module, inputs = drawn(1507)
    layers = [block for block in module.blocks if isinstance(block, Layer)]
    assert (inputs.shape[1], len(layers), module.residual, layers[-1].dtype) == (2, 3, False, torch.float16)
    with pytest.raises(UnknownAxesError, match=ROUNDING):
        list(trace_module(module, inputs).attention)

    layers[-1].dtype = torch.float32
    assert_as_by_hand(module, inputs)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_map_over_nearly_equal_tokens_is_never_skipped(dtype):
    for seed in range(30):
        torch.manual_seed(seed)
        module = Net(Faint(torch.finfo(dtype).eps / 4), Layer(dtype=dtype), residual=False)
        try:
            assert_as_by_hand(module, torch.randint(VOCABULARY, (2, 2)))
        except UnknownAxesError:
            continue


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_a_half_precision_router_is_not_taken_for_an_attention_map(dtype):
    for seed in range(10):
        torch.manual_seed(seed)
        assert_as_by_hand(Net(Layer(dtype=dtype), HalfRouter(4, dtype)), torch.randint(VOCABULARY, (2, 4)))


class Quiet(nn.Module):
    """Scales the hidden state down, so that the gradients before it are subnormal numbers in float16."""

    def forward(self, x):
        return 3e-6 * x


def test_maps_whose_gradients_nearly_underflow_are_found():
    refusals = 0
    for seed in range(20):
        torch.manual_seed(seed)
        module = Net(*(Layer(dtype=torch.float16) for _ in range(3)), Quiet(), residual=False)
        try:
            assert_as_by_hand(module, torch.randint(VOCABULARY, (2, 2)))
        except UnknownAxesError:
            refusals += 1
    assert refusals <= 2
