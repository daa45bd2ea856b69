"""Every op with its reference implementation, and random arguments for the self-check, tests and benchmarks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl_kernels import adamw, attention, blocks, cap, hcg, layers, muon, random, ssm
from fasticl_kernels.philox import Dropout, Stream
from fasticl_kernels.sphere import band_table

OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {  # (op, reference implementation)
    "attention": (attention.attention, attention.attention_reference),
    "norm_linear": (layers.norm_linear, layers.norm_linear_reference),
    "linear_residual": (layers.linear_residual, layers.linear_residual_reference),
    "norm_mlp": (layers.norm_mlp, layers.norm_mlp_reference),
    "dropout": (layers.dropout, layers.dropout_reference),
    "flat_blocks": (blocks.flat_blocks, blocks.flat_blocks_reference),
    "orthogonalise": (muon.orthogonalise, muon.orthogonalise_reference),
    "muon": (muon.muon, muon.muon_reference),
    "adamw": (adamw.adamw, adamw.adamw_reference),
    "causal_conv": (ssm.causal_conv, ssm.causal_conv_reference),
    "selective_scan": (ssm.selective_scan, ssm.selective_scan_reference),
    "cap_batch": (cap.cap_batch, cap.cap_batch_reference),
    "hcg_batch": (hcg.hcg_batch, hcg.hcg_batch_reference),
    "random_words": (random.random_words, random.random_words_reference),
}
DIFFERENTIABLE = (
    "attention",
    "norm_linear",
    "linear_residual",
    "norm_mlp",
    "dropout",
    "flat_blocks",
    "causal_conv",
    "selective_scan",
)


class Shape(NamedTuple):
    """The sizes of an example. Each op uses only the fields that apply to it.

    The defaults are small, and deliberately not multiples of a tile size.
    """

    models: int = 2
    batch: int = 2
    length: int = 37
    width: int = 24
    heads: int = 2
    hidden: int = 40
    dropout: float = 0.25
    bias: bool = True
    parameters: int = 5000
    channels: int = 12  # Mamba's E, N and W
    states: int = 5
    taps: int = 4
    dim: int = 5  # of a regression task
    examples: int = 7
    inputs: int = 4  # HCG's X and L
    rows: int = 6
    prefix: bool = True
    activation: str = "relu"
    layers: int = 1
    drops: tuple[bool, bool] = (True, True)  # dropout on (attention probabilities, residual branches)
    only_decay: bool = False  # whether `adamw` is given an `only_decay` mask


def example(name: str, shape: Shape, dtype: torch.dtype, device: torch.device | str) -> tuple[Any, ...]:
    """Returns random arguments for op `name`, with matrices and activations in `dtype`.

    The values are the same on every device.
    """
    M, B, T, D, F = shape.models, shape.batch, shape.length, shape.width, shape.hidden
    E, N = shape.channels, shape.states
    device = torch.device(device)
    generator, source = torch.Generator().manual_seed(0), "meta" if device.type == "meta" else "cpu"

    def normal(*size: int, mean: float = 0, std: float = 1) -> Tensor:
        return (torch.randn(size, generator=generator, device=source) * std + mean).to(device)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return normal(M, outputs, inputs, std=1 / math.sqrt(inputs)).to(dtype)

    def bias(size: int) -> Tensor | None:
        return normal(M, size, std=0.5) if shape.bias else None

    def stream_and_norm() -> tuple[Tensor, Tensor, Tensor]:
        return normal(M, B, T, D, mean=0.5, std=2), normal(M, D, mean=1, std=0.2), normal(M, D, std=0.2)

    def per_model(*values: Any) -> Tensor:
        return torch.tensor([values[model % len(values)] for model in range(M)], device=device)

    seeds, step = 2**31 - 1 - 977 * torch.arange(M, device=device), torch.tensor(3, device=device)
    dropout = Dropout(shape.dropout, seeds, step, site=1) if shape.dropout else None
    hyper = per_model((0.1, 0.001, 1e-8, 0.01, 1.0), (0.2, 0.05, 1e-3, 0.3, 0.0), (0.1, 0.01, 1e-8, 0.0, 1e6))
    lr = per_model(0.1, 0.03)
    match name:
        case "attention":
            return normal(M, B, T, 3 * D).to(dtype), shape.heads, dropout
        case "norm_linear":
            return *stream_and_norm(), matrix(3 * D, D), bias(3 * D)
        case "linear_residual":
            return normal(M, B, T, D).to(dtype), matrix(D, D), bias(D), normal(M, B, T, D), dropout
        case "norm_mlp":
            x, gain, shift, up, up_bias = _away_from_zero(*stream_and_norm(), matrix(F, D).float(), bias(F))
            return x, gain, shift, up.to(dtype), up_bias, matrix(D, F), bias(D), dropout, shape.activation
        case "dropout":
            return normal(M, B, T, D).to(dtype), dropout
        case "flat_blocks":
            shape = _within_blocks(shape, dtype)
            weights = [normal(M, 3), *(_block_weights(shape, normal) for _ in range(shape.layers)), normal(M, 2)]
            x, span = normal(M, B, shape.length, shape.width, mean=0.5, std=2), blocks.Span(3, shape.layers, shape.bias)
            dropouts = [
                dropout._replace(site=site) if dropout and on else None for site, on in enumerate(shape.drops, 1)
            ]
            return x, shape.heads, F, shape.activation, dtype, *dropouts, torch.cat(weights, dim=1), span
        case "orthogonalise":
            return (normal(M, 2, F, min(D, muon.MAX_SHORT_SIDE)),)
        case "muon":
            short = min(D, muon.MAX_SHORT_SIDE)
            matrices = per_model([(3, F, short), (5 + F * short, short, F), (5 + 2 * F * short, 1, 2)])
            params, grads, exp_avg = (normal(M, 9 + 2 * F * short, std=0.1) for _ in range(3))
            return params, grads, exp_avg, hyper, lr, per_model(4.0, 0.5), matrices, short
        case "adamw":
            params, grads, exp_avg, root = (normal(M, shape.parameters) for _ in range(4))
            only_decay = [(normal(M, shape.parameters) > 0).to(torch.uint8)] if shape.only_decay else []
            return params, grads, exp_avg, root.square(), hyper, lr, step, *only_decay
        case "causal_conv":
            return normal(M, B, T, E).to(dtype), normal(M, E, shape.taps, std=0.5), normal(M, E)
        case "selective_scan":
            u, dt, z, b, c = (normal(M, B, T, size).to(dtype) for size in (E, E, E, N, N))
            return u, dt, -normal(M, E, N).exp(), b, c, normal(M, E), z, normal(M, E, mean=-2, std=2)
        case "cap_batch":
            bands = torch.stack([band_table(shape.dim, *band) for band in ((0.0, 60.0), (175.0, 180.0), (0.0, 180.0))])
            tables = bands[torch.arange(M) % 3].to(device)
            return seeds, step, tables, per_model(0, 5, 2**31), per_model(0.5, 0.0), B, shape.examples, shape.dim
        case "hcg_batch":
            return seeds, step, _hcg_tables(shape, device), B, shape.examples, shape.prefix
        case "random_words":
            index = torch.arange(M * B, device=device)
            return 2**31 - 1, Stream.TEST, 1, index * 1_000_003 % 2**32, index // 2, T
    raise ValueError(f"There is no op called {name!r}. The ops are: {', '.join(OPS)}.")


def _within_blocks(shape: Shape, dtype: torch.dtype) -> Shape:
    """Returns `shape` if `flat_blocks` supports it, and otherwise resets its length, width and heads to defaults."""
    if blocks.takes(shape.length, shape.width, shape.heads, dtype):
        return shape
    return shape._replace(length=Shape().length, width=Shape().width, heads=Shape().heads)


def _block_weights(shape: Shape, normal: Callable[..., Tensor]) -> Tensor:
    """Returns one block's packed parameters, [M, S].

    With ReLU, each hidden unit is always on or always off. `_away_from_zero` explains why.
    """
    pieces = {}
    for name, size in blocks.shapes(shape.width, shape.hidden, shape.bias).items():
        mean, std = float(name.endswith("norm.weight")), size[1] ** -0.5 if len(size) == 2 else 0.2
        pieces[name] = normal(shape.models, math.prod(size), mean=mean, std=std)
    if shape.activation == "relu":
        pieces["up.weight"], pieces["up.bias"] = pieces["up.weight"] / 4, 2 * pieces["up.bias"].sign()
    return torch.cat(list(pieces.values()), dim=1)


def _away_from_zero(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Adjusts the arguments so that every pre-activation is an odd multiple of 1/1024, in any dtype.

    ReLU's gradient jumps at zero, so a single pre-activation rounded across zero would swamp the errors that a check
    looks for. Each row of x becomes a permutation of one list of small integers, with its own mean and scale. The layer
    norm's outputs are then multiples of 1/8 and the weights are multiples of 1/64, and the first column adds an odd
    multiple of 1/1024.
    """
    integers = (torch.arange(x.shape[3]) - (x.shape[3] - 1) / 2).fmod(3).trunc()  # symmetric, so their mean is 0
    rows = integers.to(x.device)[x.argsort(-1)] * (1 + x[..., :1].abs()) + x[..., -1:]
    gain, shift, up = (
        (8 * gain).round() / 8 * integers.square().mean().sqrt(),
        (8 * shift).round() / 8,
        (64 * up).round() / 64,
    )
    gain[:, 0], shift[:, 0], up[:, :, 0] = 0, 1 / 8, up[:, :, 0].clamp(-1, 1) + 1 / 128
    return rows, gain, shift, up, None if up_bias is None else (64 * up_bias).round() / 64


def _hcg_tables(shape: Shape, device: torch.device) -> hcg.HcgTables:
    """Returns five random classes for each model, some with fewer hypotheses than rows.

    The models differ in their loss mask, and in whether their examples are i.i.d. or Opt-T.
    """
    generator, model = torch.Generator().manual_seed(0), torch.arange(shape.models)
    classes, teaching = torch.randint(2**shape.inputs, (2, shape.models, 5, shape.rows), generator=generator)
    sizes = torch.tensor([shape.rows, 1, shape.rows, (shape.rows + 1) // 2, shape.rows])
    classes[:, torch.arange(shape.rows) >= sizes[:, None]] = -1
    teaching[:, 1] = 0
    thresholds = torch.randint(2**32, (shape.models, shape.inputs), generator=generator).sort().values
    thresholds[:, -1] = 2**32
    tables = classes, teaching, 5 - model % 2, thresholds, (model + model // 4) % 2, (model + 1) % 4
    return hcg.HcgTables(*(table.to(device) for table in tables))
