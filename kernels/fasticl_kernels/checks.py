"""Which shapes the Triton kernels take, and whether they agree with their definitions on this device."""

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
    """One op against its definition. `error` is the worst relative error of any output or gradient of any model."""

    name: str
    error: float
    tolerance: float
    ok: bool


def unsupported(width: int, heads: int) -> str | None:
    """Why the kernels cannot run a transformer of this shape, or None if they can."""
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
    """Check the ops in `names` (by default all) at one shape (by default a small one)."""
    return [check(case, device) for case in cases_at(dtype, names, shape)]


def cases_at(dtype: torch.dtype, names: Iterable[str] | None = None, shape: Shape | None = None) -> list[Case]:
    short = {"selective_scan": Shape(length=9)}  # its definition is a Python loop
    return [Case(name, shape or short.get(name, Shape()), dtype) for name in (OPS if names is None else names)]


def check(case: Case, device: torch.device | str) -> Check:
    """Run an op twice on random arguments. Results that differ in any bit show a race: an infinite error."""
    name, arguments = case.name, example(*case, device)
    found, again = (results(name, OPS[name][0], arguments) for _ in range(2))
    worst = max(_errors(name, arguments, found)) if all(map(torch.equal, found, again)) else math.inf
    return Check(name, worst, tolerance(name, case.dtype), worst <= tolerance(name, case.dtype))


def tolerance(name: str, dtype: torch.dtype) -> float:
    """The largest relative error that rounding explains.

    In 16 bits a value is rounded at most four times on its way through an op, by at most eps / 2 each time, and twice
    as often through a whole block. In fp32 the long sums and the card's approximate exp and division dominate, at a
    few eps each; TF32 would be 30 times over.
    """
    if name in ("hcg_batch", "random_words"):
        return 0.0
    if dtype == torch.float32 or name in ("adamw", "cap_batch", "orthogonalise", "muon"):
        return 1e-5
    return (4 if name == "flat_blocks" else 2) * torch.finfo(dtype).eps


def errors(name: str, arguments: Sequence[Any]) -> list[float]:
    """The relative error of each of an op's `results`, for the model where it is worst. A NaN counts as infinite."""
    return _errors(name, arguments, results(name, OPS[name][0], arguments))


def _errors(name: str, arguments: Sequence[Any], ours: list[Tensor]) -> list[float]:
    # The samplers are defined in fp32. The rest are judged in fp64, which no TF32 setting can blur.
    precise = [value.double() if _is_float(value) and name != "cap_batch" else value for value in arguments]
    worst = []
    for found, wanted in zip(ours, results(name, OPS[name][1], precise), strict=True):
        if found.shape != wanted.shape:
            return [math.inf]
        difference, size = (t.double().reshape(len(t), -1).norm(dim=1) for t in (found - wanted, wanted))
        worst.append(torch.where(difference == 0, 0, difference / size).nan_to_num(math.inf, math.inf).max().item())
    return worst


def results(name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Everything that op `name`, or its definition, computes: outputs, then each gradient or the updated state."""
    arguments = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
    if name == "adamw":
        params, mean, square = (arguments[place].clone() for place in (0, 2, 3))
        return [function(params, arguments[1], mean, square, *arguments[4:]), params, mean, square]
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
        # Sixteenths are exact in every dtype, and each model gets the same ones.
        pattern = torch.randint(-32, 33, out.shape[1:], generator=torch.Generator().manual_seed(1)) / 16
        found = [out.detach(), *torch.autograd.grad(out, leaves, pattern.to(out).expand_as(out).contiguous())]
    if name == "flat_blocks":  # in the whole buffer's norm, a small parameter's error would hide
        found += [own for block in unpack(found[2], arguments[8], out.shape[3], arguments[2]) for own in block.values()]
    return found


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
