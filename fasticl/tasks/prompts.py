"""A batch of prompts: its form, its loss, and what can be wrong with one."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fasticl.tasks.random import Random

MAX_ONE_HOT = 256  # up to here a token is a row of zeros and a one, and past it an index
_FIXES_FOR_NEGATIVE = {
    "inputs": "Count tokens from 0",
    "targets": "To leave some out of the loss, give them a weight of 0, as in mask=targets >= 0",
}


class Prompts(NamedTuple):
    """A batch of prompts, and what the model should say at the positions that `read` picks.

    inputs      float [count, tokens, features], or integer [count, tokens] below `vocabulary`
    targets     float [count, reads] or [count, reads, outputs], for squared error;
                or integer [count, reads] below `classes` (by default `vocabulary`), for cross-entropy
    read        a slice; or integer [count, reads], where the positions differ between prompts
    mask        [count, reads]: each position's weight, in the loss and in tests. A target of weight 0 may be anything
    prefix      with `queries`: in training, each run of `queries` prompts has the same first `prefix` tokens, and the
                same targets at them (see `rng.per_prefix`). A back end may then work those out once
    """

    inputs: Tensor
    targets: Tensor
    read: slice | Tensor = slice(None)
    mask: Tensor | None = None
    vocabulary: int | None = None
    classes: int | None = None
    prefix: int = 0
    queries: int = 1

    @property
    def packed(self) -> Tensor:
        """The inputs as a back end takes them. Positions that differ between prompts follow as further tokens."""
        if isinstance(self.read, slice):
            return self.inputs
        positions = self.read.to(self.inputs.dtype)
        if self.inputs.is_floating_point():
            positions = positions[..., None].expand(-1, -1, self.inputs.shape[2])
        return torch.cat([self.inputs, positions], dim=1)


class Layout(NamedTuple):
    """The shape of a task, as a model sees it."""

    tokens: int
    reads: range
    features: int  # or the vocabulary
    symbols: bool
    outputs: int
    classes: bool
    picks: bool = False  # each prompt has its own positions to read, and `reads` only counts them

    @property
    def packed(self) -> tuple[int, range, int, bool, int, bool]:
        """As the kernels see it."""
        return self.tokens + len(self.reads) if self.picks else self.tokens, *self[1:6]  # type: ignore[return-value]

    @property
    def io_shape(self) -> tuple[int, bool, int, bool]:
        """Of a token and of an output, whatever the length."""
        return self.features, self.symbols, self.outputs, self.classes

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and the positions, if it `picks`."""
        positions = packed[:, self.tokens :]
        return packed[:, : self.tokens], positions if self.symbols else positions[..., 0].long()

    @property
    def read(self) -> slice:
        return slice(self.reads.start, self.reads.stop, self.reads.step)

    @property
    def numbers(self) -> int:
        """In one prompt and its outputs."""
        return self.tokens * (1 if self.symbols else self.features) + len(self.reads) * self.outputs

    @property
    def test_chunk(self) -> int:
        """How many prompts a test makes at a time."""
        return max(min((1 << 23) // self.numbers, 4096), 16)

    def random_inputs(self, count: int, generator: torch.Generator) -> Tensor:
        """Packed, for trying a model out."""
        if self.symbols:
            inputs = torch.randint(self.features, (count, self.tokens), generator=generator)
        else:
            inputs = torch.randn(count, self.tokens, self.features, generator=generator)
        read = torch.randint(self.tokens, (count, len(self.reads)), generator=generator) if self.picks else self.read
        return Prompts(inputs, inputs, read).packed


def position_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """[..., reads] from outputs [..., reads, outputs]: cross-entropy for integer targets, else squared error."""
    if targets.is_floating_point():
        return (outputs - targets.view_as(outputs)).square().mean(-1)
    if outputs.shape[-1] > MAX_ONE_HOT:
        return -outputs.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    chosen = targets[..., None] == torch.arange(outputs.shape[-1], device=outputs.device)
    return -torch.where(chosen, outputs.log_softmax(-1), 0).sum(-1)  # no gather: its gradient needs atomics


def mean_loss(outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Tensor:
    """What training lowers: the weighted mean over the prompts and the reads, which are the mask's last two axes."""
    losses = position_losses(outputs, targets)
    if mask is None:
        return losses.mean((-2, -1))
    return (losses.where(mask != 0, 0) * mask).sum((-2, -1)) / mask.sum((-2, -1)).clamp(min=1e-30)


def zero_masked_targets(prompts: Prompts) -> Prompts:
    """With 0 for each target of weight 0 that no model could give, such as the class -100 or NaN."""
    targets, mask = prompts.targets, prompts.mask
    if mask is None:
        return prompts
    is_valid = (
        targets.isfinite()
        if targets.is_floating_point()
        else targets.clamp(0, layout_of(prompts).outputs - 1) == targets
    )
    is_asked = (mask != 0).to(targets.device)
    return prompts._replace(
        targets=targets.where(is_valid | (is_asked[..., None] if targets.ndim > 2 else is_asked), 0)
    )


def layout_of(prompts: Prompts) -> Layout:
    inputs, targets = prompts[:2]
    symbols, classes = not inputs.is_floating_point(), not targets.is_floating_point()
    outputs = (prompts.classes or prompts.vocabulary) if classes else math.prod(targets.shape[2:])
    features = prompts.vocabulary if symbols else inputs.shape[2]
    read = prompts.read
    reads = range(inputs.shape[1])[read] if isinstance(read, slice) else range(read.shape[1])
    sizes = int(features or 0), symbols, int(outputs or 0), classes
    return Layout(inputs.shape[1], reads, *sizes, picks=isinstance(read, Tensor))


def fault_in_shapes(prompts: Any, count: int) -> str | None:
    if not isinstance(prompts, Prompts):
        return f"must return fasticl.Prompts(inputs, targets), not {type(prompts).__name__}"
    inputs, targets, read, mask = prompts[:4]
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor) and isinstance(mask, Tensor | None)):
        return "must give inputs, targets and mask as torch tensors"
    if inputs.ndim != 2 + inputs.is_floating_point() or len(inputs) != count or not inputs.numel():
        wanted = f"float [{count}, tokens, features] or integer [{count}, tokens]"
        return (
            f"gave {inputs.dtype} inputs of shape {list(inputs.shape)}, but rng.count is {count}: they must be {wanted}"
        )
    if isinstance(read, Tensor):
        if read.dtype not in (torch.int32, torch.int64) or read.ndim != 2 or len(read) != count or not read.numel():
            return f"gave {read.dtype} positions of shape {list(read.shape)}: they must be integer [{count}, reads]"
    elif not isinstance(read, slice) or (read.step is not None and read.step < 1) or not range(inputs.shape[1])[read]:
        return f"gave read={read}, which must be a rising slice that picks some of the {inputs.shape[1]} tokens"
    layout = layout_of(prompts)
    wanted_shape = (count, len(layout.reads))
    if targets.shape[:2] != wanted_shape or targets.ndim > 3 - layout.classes or not targets.numel():
        return (
            f"gave targets of shape {list(targets.shape)}, but read picks {len(layout.reads)} of {layout.tokens} "
            f"tokens: they must be {list(wanted_shape)}"
        )
    if mask is not None and mask.shape != wanted_shape:
        return f"gave a mask of shape {list(mask.shape)}: it must be {list(wanted_shape)}"
    prefix, queries = prompts.prefix, prompts.queries
    if not (isinstance(prefix, int) and isinstance(queries, int) and 0 <= prefix < layout.tokens and queries >= 1):
        return f"gave prefix={prefix}, queries={queries}: they must be from 0 to {layout.tokens - 1}, and 1 or more"
    return None


def fault_in_sharing(prompts: Prompts, rng: Random) -> str | None:
    if prompts.queries == 1 or not rng.training:
        return None
    shared = {"tokens": prompts.inputs[:, : prompts.prefix]}
    if isinstance(prompts.read, slice):
        shared["targets"] = prompts.targets[:, : sum(token < prompts.prefix for token in layout_of(prompts).reads)]
    for name, values in shared.items():
        if not torch.equal(values, rng.per_prefix(values, prompts.queries)):
            return (
                f"gave prefix={prompts.prefix}, but {prompts.queries} prompts in a row have different {name} there. "
                "Pass all that decides them through rng.per_prefix(values, queries), or shorten the prefix"
            )
    return None


def fault_in_values(prompts: Prompts) -> str | None:
    """Under vmap, in those of any of its members."""
    layout = layout_of(prompts)
    prompts = tree_map_only(Tensor, torch.func.debug_unwrap, prompts)
    read = prompts.read
    if isinstance(read, Tensor) and (read.min() < 0 or read.max() >= layout.tokens):
        return f"gave positions from {int(read.min())} to {int(read.max())}, outside 0 to {layout.tokens - 1}"
    if prompts.mask is not None and not prompts.mask.float().sum().isfinite():
        return "gave a mask that holds NaN or infinity. A prompt with nothing to answer needs weights of 0, not 0 / 0"
    if prompts.mask is not None and prompts.mask.min() < 0:
        return "gave a mask with negative weights"
    for name, tensor, limit, field in (
        ("inputs", prompts.inputs, layout.features, "vocabulary"),
        ("targets", prompts.targets, layout.outputs, "classes"),
    ):
        if tensor.is_floating_point():
            if not tensor.sum().isfinite():
                return f"gave {name} that hold NaN or infinity"
        elif not limit:
            return f"gave integer {name}, which need Prompts(..., {field}=K)"
        elif tensor.min() < 0 or tensor.max() >= limit:
            fix = f"Raise {field}" if tensor.min() >= 0 else _FIXES_FOR_NEGATIVE[name]
            return f"gave {name} from {int(tensor.min())} to {int(tensor.max())}, outside 0 to {limit - 1}. {fix}"
    return None
