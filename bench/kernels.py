"""Times each Triton kernel against its fastest alternatives, its "peers", at the papers' shapes. It needs a GPU."""

import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from fasticl_kernels import blocks, layers
from fasticl_kernels.examples import DIFFERENTIABLE, OPS, Shape, example
from fasticl_kernels.philox import Dropout
from fasticl_kernels.sphere import band_points

CAP = Shape(
    models=16, batch=128, length=99, width=128, heads=8, hidden=512, dropout=0.1, parameters=2_000_000, dim=10,
    examples=50,
)  # fmt: skip
HCG = CAP._replace(batch=16, length=307, heads=2, dropout=0, channels=256, states=16, inputs=5, rows=16, examples=5)
CASES = [
    *((name, CAP) for name in ("cap_batch", "attention", "norm_linear", "linear_residual", "norm_mlp", "adamw")),
    ("flat_blocks", CAP._replace(layers=2)),
    *((name, HCG) for name in ("hcg_batch", "attention", "causal_conv", "selective_scan")),
]
LOADER = "scipy behind a DataLoader"

Function = Callable[..., Any]


def _drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Apply PyTorch's dropout. The reference implementation's Philox in int64 would slow a peer down unfairly."""
    return x if dropout is None else functional.dropout(x, dropout.rate)


def _attention(qkv: Tensor, heads: int, dropout: Dropout | None) -> Tensor:
    q, k, v = (third.flatten(0, 1).unflatten(-1, (heads, -1)).transpose(1, 2) for third in qkv.chunk(3, dim=-1))
    out = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout.rate if dropout else 0, is_causal=True)
    return out.transpose(1, 2).reshape(*qkv.shape[:3], -1)


def _linear_residual(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, dropout: Dropout | None) -> Tensor:
    return residual + _drop((x.flatten(1, 2) @ weight.mT + bias[:, None]).view_as(residual), dropout)


def _norm_mlp(
    x: Tensor, gain: Tensor, shift: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
    dropout: Dropout | None, activation: str,
) -> Tensor:  # fmt: skip
    hidden = layers.norm_linear_reference(x, gain, shift, up, up_bias)
    hidden = functional.gelu(hidden, approximate="tanh") if activation == "gelu" else hidden.relu()
    return _linear_residual(hidden, down, down_bias, x, dropout)


def _cap_on_device(
    seeds: Tensor, step: Tensor, tables: Tensor, pools: Tensor, noise_std: Tensor, batch: int, examples: int, dim: int
) -> tuple[Tensor, Tensor]:
    """Draw a batch of the cap task on the device, with fresh tasks from PyTorch's generator."""
    models, normal = len(seeds), partial(torch.randn, device=seeds.device)
    uniform = torch.rand(models, batch, device=seeds.device).clamp(1e-7, 1 - 1e-7)
    w, x = band_points(tables, uniform, normal(models, batch, dim - 1)), normal(models, batch, examples, dim)
    y = (x * w[:, :, None]).sum(-1) + noise_std[:, None, None] * normal(models, batch, examples)
    return torch.stack([x, functional.pad(y[..., None], (0, dim - 1))], dim=3).flatten(2, 3)[:, :, :-1], y


class _CapPrompts(Dataset[tuple[np.ndarray, np.ndarray]]):
    """Draws one prompt at a time from a 60 degree cap, by inverting the Beta distribution of (1 - cos) / 2."""

    def __init__(self, count: int, examples: int, dim: int) -> None:
        self.count, self.examples, self.dim = count, examples, dim
        self.random, self.beta = np.random.default_rng(0), stats.beta((dim - 1) / 2, (dim - 1) / 2)
        self.mass = self.beta.cdf(0.25)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        cos, around = 1 - 2 * self.beta.ppf(self.mass * self.random.random()), self.random.normal(size=self.dim - 1)
        w = np.append(cos, math.sqrt(1 - cos**2) * around / np.linalg.norm(around))
        tokens = np.zeros((2 * self.examples, self.dim), np.float32)
        tokens[0::2] = self.random.normal(size=(self.examples, self.dim))
        tokens[1::2, 0] = tokens[0::2] @ w
        return tokens[:-1], tokens[1::2, 0]


def _cap_from_loader(shape: Shape) -> Function:
    loader = DataLoader(_CapPrompts(shape.models * shape.batch, shape.examples, shape.dim), batch_size=shape.batch)
    return lambda seeds, *_: tuple(torch.stack(part).to(seeds.device) for part in zip(*loader))


def _installed(module: str, name: str) -> Function | None:
    """Return a function from the `mamba` extra, or None if its package or CUDA extension is missing."""
    try:
        return getattr(importlib.import_module(module), name)
    except ImportError:
        return None


def _as_channels(x: Tensor) -> Tensor:
    """Reshape [M, B, T, E] to [B, M * E, T]. Mamba's kernels take one model, so a stack becomes one wide model."""
    return x.permute(1, 0, 3, 2).flatten(1, 2)


def _as_stack(x: Tensor, models: int) -> Tensor:
    return x.unflatten(1, (models, -1)).permute(1, 0, 3, 2)


def _mamba_conv(conv: Function, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _as_stack(conv(_as_channels(x), weight.flatten(0, 1), bias.flatten(), activation="silu"), len(x))


def _mamba_scan(
    scan: Function, u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    """Run mamba-ssm's scan in one launch, with each model as a group of channels that has its own B and C."""
    B, C = (x.permute(1, 0, 3, 2) for x in (B, C))
    wide = _as_channels(u), _as_channels(dt), A.flatten(0, 1), B, C, D.flatten(), _as_channels(z), dt_bias.flatten()
    return _as_stack(scan(*wide, True), len(u))


def _parallel_scan(
    u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor, dt_bias: Tensor
) -> Tensor:
    """Compute the selective scan in plain PyTorch, with no loop over tokens. This peer needs no mamba-ssm."""
    dt = functional.softplus(dt + dt_bias[:, None, None])
    states = _linear_recurrence((dt[..., None] * A[:, None, None]).exp(), (dt * u)[..., None] * B[:, :, :, None])
    return (((states * C[:, :, :, None]).sum(-1) + D[:, None, None] * u) * functional.silu(z)).to(u.dtype)


def _linear_recurrence(decay: Tensor, added: Tensor) -> Tensor:
    """Compute `state[t] = decay[t] * state[t - 1] + added[t]` on [M, B, T, E, N].

    Each level of the recursion halves T, so the work is linear and takes log T rounds.
    """
    length = decay.shape[2]
    if length == 1:
        return added
    pairs = (functional.pad(x, (0, 0, 0, 0, 0, length % 2)).unflatten(2, (-1, 2)).unbind(3) for x in (decay, added))
    (even_decay, odd_decay), (even_added, odd_added) = pairs
    odd = _linear_recurrence(odd_decay * even_decay, odd_decay * even_added + odd_added)
    even = even_decay * functional.pad(odd[:, :, :-1], (0, 0, 0, 0, 1, 0)) + even_added
    return torch.stack([even, odd], dim=3).flatten(2, 3)[:, :, :length]


def _blocks(
    x: Tensor, heads: int, hidden: int, activation: str, dtype: torch.dtype, map_dropout: Dropout | None,
    dropout: Dropout | None, flat: Tensor, span: blocks.Span,
) -> Tensor:  # fmt: skip
    for block in blocks.unpack(flat, span, x.shape[3], hidden):
        pieces = (piece.to(dtype) if piece.ndim == 3 else piece for piece in block.values())
        gain, shift, qkv, qkv_bias, mix, mix_bias, mlp_gain, mlp_shift, up, up_bias, down, down_bias = pieces
        attended = _attention(layers.norm_linear_reference(x, gain, shift, qkv, qkv_bias), heads, map_dropout)
        x = _linear_residual(attended, mix, mix_bias, x, dropout)
        x = _norm_mlp(x, mlp_gain, mlp_shift, up, up_bias, down, down_bias, dropout, activation)
    return x


def peers(name: str, shape: Shape, compiler: Function) -> Iterator[tuple[str, Function]]:
    """Yield the name and function of each of an op's peers. Each function takes the same arguments as the op."""
    if name == "attention":
        yield "scaled_dot_product_attention", _attention
    elif name == "cap_batch":
        yield LOADER, _cap_from_loader(shape)
        yield "torch.compile, on the device", compiler(_cap_on_device)
    elif name == "hcg_batch":
        yield "torch.compile, on the device", compiler(OPS[name][1])
    elif name == "causal_conv":
        yield "torch.compile", compiler(OPS[name][1])
        if conv := _installed("causal_conv1d", "causal_conv1d_fn"):
            yield "causal-conv1d", partial(_mamba_conv, conv)
    elif name == "selective_scan":
        yield "torch.compile of a parallel scan", compiler(_parallel_scan)
        if scan := _installed("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"):
            yield "mamba-ssm", partial(_mamba_scan, scan)
    else:
        plain: dict[str, Function] = dict(linear_residual=_linear_residual, norm_mlp=_norm_mlp, flat_blocks=_blocks)
        yield "torch.compile", compiler(plain.get(name, OPS[name][1]))


def _work(name: str, function: Function, arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """Return a function that calls the op once, and runs its backward pass if it has one."""
    if name not in DIFFERENTIABLE:
        return lambda: function(*arguments)
    leaves = [value.requires_grad_() for value in arguments if isinstance(value, Tensor)]
    grad = torch.randn_like(function(*arguments))
    return lambda: torch.autograd.grad(function(*arguments), leaves, grad)


def _milliseconds(work: Callable[[], Any], on_gpu: bool, calls: int) -> float:
    """Return the median time of a call over three rounds, after one untimed call.

    A round has `calls` calls on the GPU, and otherwise one.
    """
    work()
    rounds = []
    for _ in range(3):
        if on_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # The GPU waits for this many cycles while the host queues the calls, so the host's time is not counted.
            torch.cuda._sleep(100_000_000)  # noqa: SLF001
            start.record()
            for _ in range(calls):
                work()
            end.record()
            end.synchronize()
            rounds.append(start.elapsed_time(end) / calls)
        else:
            began = time.perf_counter()
            work()
            rounds.append(1000 * (time.perf_counter() - began))
    return statistics.median(rounds)


def compare(name: str, shape: Shape, dtype: torch.dtype, device: str, compiler: Function) -> list[dict[str, Any]]:
    """Return one row for each of an op's peers. Times cover the whole stack, forward and backward."""
    arguments = example(name, shape, dtype, device)
    ours = _milliseconds(_work(name, OPS[name][0], arguments), device == "cuda", calls=10)
    size = f"P={shape.parameters}" if name == "adamw" else f"B={shape.batch} T={shape.length}"
    found = []
    for peer, function in peers(name, shape, compiler):
        theirs = _milliseconds(_work(name, function, arguments), device == "cuda" and peer != LOADER, calls=5)
        found.append({
            "kernel": name, "shape": f"M={shape.models} {size}", "ms": ours, "peer": peer, "peer_ms": theirs,
            "speedup": theirs / ours,
        })  # fmt: skip
    return found


def rows() -> list[dict[str, Any]]:
    """Run every comparison in bf16, and return the rows. Without a GPU, the list is empty."""
    if not torch.cuda.is_available():
        return []
    compiler = partial(torch.compile, fullgraph=True, dynamic=False)
    return [row for name, shape in CASES for row in compare(name, shape, torch.bfloat16, "cuda", compiler)]


def table(found: list[dict[str, Any]]) -> str:
    """Format the rows as a Markdown table."""
    line = "| {kernel} | {shape} | {ms:.3f} | {peer} | {peer_ms:.3f} | {speedup:.1f}x |"
    head = ["| Kernel | Shape | ms | Peer | Peer's ms | Speed-up |", "|---|---|--:|---|--:|--:|"]
    return "\n".join(head + [line.format(**row) for row in found])


def main() -> None:
    if not torch.cuda.is_available():
        print("No CUDA GPU here, so no kernel was timed.")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, forward and backward\n")
    print(table(rows()))


if __name__ == "__main__":
    main()
