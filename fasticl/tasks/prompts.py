"""A batch of prompts, its shape (`Layout`), the training loss, and the checks on what a task's `sample` returns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fasticl.tasks.random import Random

MAX_ONE_HOT = 256  # a vocabulary up to this size is handled as one-hot vectors, and a larger one by indexing
_FIXES_FOR_NEGATIVE = {
    "inputs": "Count tokens from 0",
    "targets": "To leave some out of the loss, give them a weight of 0, as in mask=targets >= 0",
}


class Prompts(NamedTuple):
    """A batch of prompts with their targets, as `Task.sample` returns it.

    In the shapes below, `count` is the number of prompts, and `reads` is the number of positions at which the model
    makes a prediction.

    Args:
        inputs: Floats of shape [count, tokens, features], or integers of shape [count, tokens] that are below
            `vocabulary`.
        targets: For squared error, floats of shape [count, reads] or [count, reads, outputs]. For cross-entropy,
            integers of shape [count, reads] that are below `classes`.
        read: The positions at which the model predicts, which by default are all of them. It is a slice, or integers of
            shape [count, reads] if the positions differ between prompts.
        mask: The weight of each read position in the training loss and in evaluation, of shape [count, reads]. A target
            with weight 0 may have any value. By default every weight is 1.
        vocabulary: The number of symbols, which integer inputs require.
        classes: The number of classes of integer targets. The default is `vocabulary`.
        prefix: The number of leading tokens that each group of `queries` consecutive training prompts shares, together
            with the targets at those tokens. A backend may then compute the prefix once for the group. See
            `Random.per_prefix`.
        queries: The number of consecutive training prompts that share a prefix.
        extras: Further tensors by name, each with one row for each prompt, such as the weights that produced the
            labels. They reach the task's loss, metrics, baselines and probes, and never the model.

    Example:
        Two prompts of three symbols each, whose target at the last position is the first symbol:

        >>> import torch
        >>> tokens = torch.tensor([[3, 1, 0], [2, 2, 1]])
        >>> prompts = fasticl.Prompts(tokens, tokens[:, :1], read=slice(-1, None), vocabulary=4)
        >>> prompts.targets.tolist()
        [[3], [2]]
    """

    inputs: Tensor
    targets: Tensor
    read: slice | Tensor = slice(None)
    mask: Tensor | None = None
    vocabulary: int | None = None
    classes: int | None = None
    prefix: int = 0
    queries: int = 1
    extras: dict[str, Tensor] = {}  # noqa: RUF012

    @property
    def packed(self) -> Tensor:
        """The inputs as a backend takes them. If `read` is a tensor, its positions are appended as extra tokens."""
        if isinstance(self.read, slice):
            return self.inputs
        positions = self.read.to(self.inputs.dtype)
        if self.inputs.is_floating_point():
            positions = positions[..., None].expand(-1, -1, self.inputs.shape[2])
        return torch.cat([self.inputs, positions], dim=1)


def map_tensors(function: Callable[..., Tensor], *batches: Prompts) -> Prompts:
    """Applies a function to each tensor of a batch, or to the corresponding tensors of several batches."""

    def mapped(*fields: Any) -> Any:
        if isinstance(fields[0], dict):
            return {name: function(*(extras[name] for extras in fields)) for name in fields[0]}
        return function(*fields) if isinstance(fields[0], Tensor) else fields[0]

    return Prompts._make(map(mapped, *batches))


def read_positions(prompts: Prompts) -> Tensor:
    """Returns the index of the token at each read position, as [count, reads]."""
    if isinstance(prompts.read, Tensor):
        return prompts.read
    count, tokens = prompts.inputs.shape[:2]
    return torch.arange(tokens, device=prompts.inputs.device)[prompts.read].expand(count, -1)


def last_positions(prompts: Prompts) -> Tensor:
    """Returns the index of each prompt's last token whose prediction has a non-zero weight, or -1 if it has none."""
    positions = read_positions(prompts)
    return (positions if prompts.mask is None else positions.where(prompts.mask > 0, -1)).amax(1)


class Layout(NamedTuple):
    """The shape of a task's prompts and outputs, which is all that a model needs to know about the task."""

    tokens: int
    reads: range  # the positions at which the model predicts
    features: int  # the size of a token, or of the vocabulary if `symbols`
    symbols: bool  # whether the inputs are integers
    outputs: int  # the size of a target, or the number of classes if `classes`
    classes: bool  # whether the targets are integers
    picks: bool = False  # whether each prompt has its own read positions, in which case `reads` only counts them

    def describe(self) -> str:
        """Describes the shape in words, for an error message."""
        inputs = f"from a vocabulary of {self.features}" if self.symbols else f"of size {self.features}"
        targets = f"in {self.outputs} classes" if self.classes else f"of size {self.outputs}"
        start, step = self.reads.start, self.reads.step
        where = "that differ between prompts" if self.picks else f"from {start} in steps of {step}"
        return f"{self.tokens} tokens {inputs} ({len(self.reads)} targets {targets}, at positions {where})"

    @property
    def packed(self) -> tuple[int, range, int, bool, int, bool]:
        """The layout as the kernels take it, where the number of tokens includes any appended read positions."""
        return self.tokens + len(self.reads) if self.picks else self.tokens, *self[1:6]  # type: ignore[return-value]

    @property
    def io_shape(self) -> tuple[int, bool, int, bool]:
        """The size and type of one token and of one output, which do not depend on the prompt's length."""
        return self.features, self.symbols, self.outputs, self.classes

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Splits `Prompts.packed` into the inputs and the read positions. It applies only if `picks` is true."""
        positions = packed[:, self.tokens :]
        return packed[:, : self.tokens], positions if self.symbols else positions[..., 0].long()

    @property
    def read(self) -> slice:
        return slice(self.reads.start, self.reads.stop, self.reads.step)

    @property
    def numbers(self) -> int:
        """The number of scalars in one prompt and its outputs."""
        return self.tokens * (1 if self.symbols else self.features) + len(self.reads) * self.outputs

    @property
    def test_chunk(self) -> int:
        """The number of prompts that an evaluation draws at a time."""
        return max(min((1 << 23) // self.numbers, 4096), 16)

    def random_inputs(self, count: int, generator: torch.Generator) -> Tensor:
        """Returns random packed inputs of this layout, for a trial call of a model."""
        if self.symbols:
            inputs = torch.randint(self.features, (count, self.tokens), generator=generator)
        else:
            inputs = torch.randn(count, self.tokens, self.features, generator=generator)
        read = torch.randint(self.tokens, (count, len(self.reads)), generator=generator) if self.picks else self.read
        return Prompts(inputs, inputs, read).packed


def position_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    """Returns the loss [..., reads] of outputs [..., reads, outputs].

    The loss is the cross-entropy for integer targets, and otherwise the mean squared error.
    """
    if targets.is_floating_point():
        return (outputs - targets.view_as(outputs)).square().mean(-1)
    if outputs.shape[-1] > MAX_ONE_HOT:
        return -outputs.log_softmax(-1).gather(-1, targets[..., None])[..., 0]
    chosen = targets[..., None] == torch.arange(outputs.shape[-1], device=outputs.device)
    return -torch.where(chosen, outputs.log_softmax(-1), 0).sum(-1)  # no gather: its gradient needs atomics


def mean_loss(losses: Tensor, mask: Tensor | None) -> Tensor:
    """Returns the training loss: the weighted mean over prompts and reads, which are the last two axes."""
    if mask is None:
        return losses.mean((-2, -1))
    return (losses.where(mask != 0, 0) * mask).sum((-2, -1)) / mask.sum((-2, -1)).clamp(min=1e-30)


def zero_masked_targets(prompts: Prompts) -> Prompts:
    """Replaces with 0 each target that has weight 0 and an invalid value, such as the class -100 or NaN."""
    targets, mask = prompts.targets, prompts.mask
    if mask is None:
        return prompts
    is_valid = (
        targets.isfinite()
        if targets.is_floating_point()
        else targets.clamp(0, layout_of(prompts).outputs - 1) == targets
    )
    has_weight = (mask != 0).to(targets.device)
    return prompts._replace(
        targets=targets.where(is_valid | (has_weight[..., None] if targets.ndim > 2 else has_weight), 0)
    )


def standardised(prompts: Prompts, device: torch.device) -> Prompts:
    """Converts the prompts to the dtypes that the backends take, on a device. An extra may stay boolean."""

    def converted(tensor: Tensor) -> Tensor:
        return (tensor.float() if tensor.is_floating_point() else tensor.long()).to(device).contiguous()

    extras = {
        name: values.to(device) if values.dtype == torch.bool else converted(values)
        for name, values in prompts.extras.items()
    }
    mask = None if prompts.mask is None else prompts.mask.float()
    return map_tensors(converted, prompts._replace(mask=mask, extras={}))._replace(extras=extras)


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
    """Describes the first wrong type or shape in what `sample` returned, or returns None if there is none.

    Like the other `fault_in_` functions, it returns the rest of a sentence whose subject is the method.
    """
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
        return f"gave read={read}, but it must be a forward slice that picks some of the {inputs.shape[1]} tokens"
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
    return _fault_in_extras(prompts.extras, count)


def _fault_in_extras(extras: Any, count: int) -> str | None:
    if not isinstance(extras, dict) or not all(isinstance(name, str) for name in extras):
        return "must give extras as a dict of names and tensors"
    for name, values in extras.items():
        if not isinstance(values, Tensor) or values.shape[:1] != (count,) or values.is_complex():
            return f"must give the extra '{name}' as a real tensor with one row for each of the {count} prompts"
    return None


def fault_in_sharing(prompts: Prompts, rng: Random) -> str | None:
    """Describes how training prompts fail to share the prefix that they declare, or returns None if they do."""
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
    """Describes the first invalid value in the prompts, or returns None. Under vmap, it checks the whole batch."""
    layout = layout_of(prompts)
    prompts = tree_map_only(Tensor, torch.func.debug_unwrap, prompts)
    read = prompts.read
    if isinstance(read, Tensor) and (read.min() < 0 or read.max() >= layout.tokens):
        return f"gave positions from {int(read.min())} to {int(read.max())}, outside 0 to {layout.tokens - 1}"
    if prompts.mask is not None and not prompts.mask.float().sum().isfinite():
        return "gave a mask that holds NaN or infinity. A prompt with no target needs weights of 0, not 0 / 0"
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
