"""Checks which shapes the Triton kernels support, and whether they match their references on a given device."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasticl_kernels.blocks import unpack
from fasticl_kernels.cases import Case
from fasticl_kernels.examples import DIFFERENTIABLE, OPS, Shape, example
from fasticl_kernels.validate import MAX_HEAD_SIZE, MAX_WIDTH


class Check(NamedTuple):
    """The result of comparing one op with its reference implementation.

    `error` is the largest relative error over all outputs, gradients and models.
    """

    name: str
    error: float
    tolerance: float
    ok: bool


def unsupported(width: int, heads: int) -> str | None:
    """Returns the reason why the kernels cannot run a transformer of this shape, or None if they can."""
    if not 1 <= width <= MAX_WIDTH:
        return f"the Triton kernels take widths from 1 to {MAX_WIDTH}, not {width}"
    if heads < 1 or width % heads:
        return f"width {width} does not split into {heads} heads"
    if width // heads > MAX_HEAD_SIZE:
        return f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}, not {width // heads}"
    return None


def check_kernels(
    device: torch.device | str, dtype: torch.dtype, names: Iterable[str] | None = None, shape: Shape | None = None
) -> list[Check]:
    """Compares ops with their reference implementations on random arguments.

    Args:
        device: The device to run on. The CPU needs TRITON_INTERPRET=1.
        dtype: The dtype of the matrices and activations.
        names: The ops to check, from `examples.OPS`. The default is all of them.
        shape: The sizes of the arguments. The default is a small shape.

    Returns:
        One `Check` for each op.

    Raises:
        ValueError: If a name is not an op, or an op does not support the shape, dtype or device.
    """
    return [check(case, device) for case in cases_at(dtype, names, shape)]


def cases_at(dtype: torch.dtype, names: Iterable[str] | None = None, shape: Shape | None = None) -> list[Case]:
    short = {"selective_scan": Shape(length=9)}  # its reference implementation is a slow Python loop
    return [Case(name, shape or short.get(name, Shape()), dtype) for name in (OPS if names is None else names)]


def check(case: Case, device: torch.device | str) -> Check:
    """Compares one op with its reference implementation.

    The op runs twice. If the two results differ in any bit, the kernel has a race, and the error is infinite.
    """
    name, arguments = case.name, example(*case, device)
    first, second = (results(name, OPS[name][0], arguments) for _ in range(2))
    worst = max(_errors(name, arguments, first)) if all(map(torch.equal, first, second)) else math.inf
    return Check(name, worst, tolerance(name, case.dtype), worst <= tolerance(name, case.dtype))


def dry_run(case: Case) -> None:
    """Runs a case on meta tensors, where its launches and tile choices can be recorded but nothing is computed."""
    results(case.name, OPS[case.name][0], example(*case, "meta"))


def tolerance(name: str, dtype: torch.dtype) -> float:
    """Returns the largest relative error that rounding can explain.

    In 16 bits, an op rounds a value at most four times, by at most eps / 2 each time, and a whole block rounds it twice
    as often. In fp32, the error comes mainly from long sums and from the GPU's approximate exp and division, at a few
    eps each. TF32 would exceed the fp32 tolerance 30 times over.
    """
    if name in ("hcg_batch", "random_words"):
        return 0.0
    if dtype == torch.float32 or name in ("adamw", "cap_batch", "orthogonalise", "muon"):
        return 1e-5
    return (4 if name == "flat_blocks" else 2) * torch.finfo(dtype).eps


def errors(name: str, arguments: Sequence[Any]) -> list[float]:
    """Returns the relative error of each tensor in an op's `results`, in the worst model. NaN counts as infinite."""
    return _errors(name, arguments, results(name, OPS[name][0], arguments))


def _errors(name: str, arguments: Sequence[Any], op_results: list[Tensor]) -> list[float]:
    # The samplers are defined in fp32. The other references run in fp64, which PyTorch's TF32 settings do not affect.
    precise = [value.double() if _is_float(value) and name != "cap_batch" else value for value in arguments]
    worst = []
    for actual, expected in zip(op_results, results(name, OPS[name][1], precise), strict=True):
        if actual.shape != expected.shape:
            return [math.inf]
        difference, scale = (t.double().reshape(len(t), -1).norm(dim=1) for t in (actual - expected, expected))
        worst.append(torch.where(difference == 0, 0, difference / scale).nan_to_num(math.inf, math.inf).max().item())
    return worst


def results(name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Runs `function`, which is op `name` or its reference, and returns everything that it computes.

    The list holds the outputs, followed by the gradients or the updated optimiser state.
    """
    arguments = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
    if name == "adamw":
        params, exp_avg, exp_avg_sq = (arguments[index].clone() for index in (0, 2, 3))
        return [function(params, arguments[1], exp_avg, exp_avg_sq, *arguments[4:]), params, exp_avg, exp_avg_sq]
    if name == "muon":
        params = arguments[0].clone()
        function(params, *arguments[1:])
        return [params - arguments[0]]
    if name not in DIFFERENTIABLE:
        out = function(*arguments)
        return [out] if isinstance(out, Tensor) else list(out)

    leaves = [value.requires_grad_() for value in arguments if _is_float(value)]
    with torch.enable_grad():
        out = function(*arguments)
        # Multiples of 1/16 are exact in every dtype. Every model gets the same output gradient.
        grad_out = torch.randint(-32, 33, out.shape[1:], generator=torch.Generator().manual_seed(1)) / 16
        computed = [out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out).expand_as(out).contiguous())]
    if name == "flat_blocks":  # the whole buffer's norm would hide the error of a small parameter
        computed += [
            grad for block in unpack(computed[2], arguments[8], out.shape[3], arguments[2]) for grad in block.values()
        ]
    return computed


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
