"""Finds which of a module's softmaxes are attention maps, and their batch, head, query and key axes.

The module runs on a few copies of one prompt, whose tokens are cut into an early part and a late part. The gradient of
the early outputs reaches only the rows of early queries, which identifies the query axis. When the late tokens are
replaced, the gradient in those rows changes only in the columns of late keys, which identifies the key axis. If the
outputs mix the tokens, as after pooling, the same evidence is taken from which attention scores change.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import extract_stack
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fasticl.errors import UserCodeError
from fasticl.inspection.inspect_module import perturb
from fasticl.interception.attention_maps import Axes, Softmax, Softmaxes
from fasticl.interception.calls import split_penalty
from fasticl.models.sequence import SequenceModel
from fasticl.process import seeded
from fasticl.stacking.attributes import Attributes, restore
from fasticl.usercode.tracebacks import user_code_location

_COPIES = 3  # copies of the prompt in a batch. Only the middle copy is changed, and only its outputs are read
# Each attempt is a factor that scales every softmax, and the smallest relative change that counts. The first attempt
# is exact for a causal module. The second scales the maps down, so that they hardly mix the tokens.
_ATTEMPTS = ((1.0, 1e-4), (1e-4, 1e-2))
_ROUNDING_MARGIN = 16  # in multiples of a gradient's rounding error: the smallest change that is clearly resolved
_AXES_CACHE: WeakKeyDictionary[nn.Module, dict[int, list[Axes | None]]] = WeakKeyDictionary()  # by the number of tokens


class UnknownAxesError(UserCodeError):
    """A softmax may be attention, but cannot be read as [batch, heads, queries, keys]."""


def _unknown_axes_error(module: nn.Module, cause: str) -> UnknownAxesError:
    return UnknownAxesError(f"The heads of {type(module).__name__} cannot be found: {cause}.")


class _Pass(Softmaxes):
    """Runs one forward pass, and records its softmaxes and their gradients.

    `early` and `late` hold the gradients of the outputs before and after `cut`, as [rows, columns] for each softmax.
    Every softmax is multiplied by `scale`, except the one with the number `silenced`, which is zeroed.
    """

    def __init__(self, module: nn.Module, inputs: Tensor, cut: int, scale: float = 1, silenced: int = -1) -> None:
        super().__init__(len(inputs))
        self._scale, self._silenced, self._handles = scale, silenced, list[Tensor]()
        self.seen: list[Softmax] = []  # in these, `weights` is a boolean mask of the positive weights
        try:
            with seeded(0), torch.enable_grad():
                with self:
                    outputs, _ = split_penalty(module(inputs.clone()))
                self.early, self.late = self._gradients(outputs[1, :cut]), self._gradients(outputs[1, cut:])
        except Exception as error:  # if the module also fails without gradients, the trace reports that error
            cause = f"its gradients cannot be taken in eval mode ({str(error).partition('. ')[0]})"
            raise _unknown_axes_error(module, cause) from error
        self.outputs = outputs.detach()

    def on_softmax(self, softmax: Softmax) -> Tensor:
        scale = 0 if len(self.seen) == self._silenced else self._scale
        scores, unmasked = softmax.scores.detach().clone(), softmax.weights > 0
        line = user_code_location(extract_stack())
        self.seen.append(softmax._replace(scores=scores, weights=unmasked, line=line))
        # Adding zeros that require a gradient gives the gradient at the weights, even if the scores need none.
        self._handles.append(softmax.weights.new_zeros(()).expand_as(unmasked).requires_grad_())
        return scale * softmax.weights + self._handles[-1]

    def _gradients(self, read: Tensor) -> list[Tensor]:
        """Return the gradient of a random projection of the outputs `read` with respect to each softmax."""
        found = self._handles
        if self._handles and read.requires_grad:
            direction = torch.randn_like(read)
            found = list(torch.autograd.grad(read, self._handles, direction, retain_graph=True, materialize_grads=True))
        return [softmax.rows(gradient).nan_to_num(0) for softmax, gradient in zip(self.seen, found)]


class _SoftmaxEvidence(NamedTuple):
    """What replacing the late tokens revealed about the entries and rows of one softmax."""

    informative: Tensor  # [rows, columns]: whether the entry gives any evidence
    moves: Tensor  # [rows, columns]: whether the entry changes when the late tokens are replaced
    is_early: Tensor  # [rows]: whether the row belongs to an early query
    is_middle: Tensor  # [rows]: whether the row is known to belong to the middle copy
    is_pooled: bool  # whether the outputs mix the tokens, so that the evidence comes from the scores
    is_rounded_away: bool = False  # whether it comes from the scores because half precision hides the gradient's change

    def late_keys(self, rows: Tensor) -> Tensor:
        """Return which columns are late keys, judged by `rows`. A key that all early queries mask counts as late."""
        early = rows[self.is_early[rows]]
        informative, moves = self.informative[early], self.moves[early]
        return self.informative[rows].any(0) & (2 * (informative & ~moves).sum(0) <= informative.sum(0))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _exceeds(change: Tensor, values: Tensor, tolerance: float) -> Tensor:
    """Return where `change` is more than `tolerance` times the largest magnitude in its row of `values`."""
    return change.abs() > tolerance * values.abs().amax(1, keepdim=True)


def _half_precision_rounding(gradient: Tensor) -> float:
    """Return the relative rounding error of a gradient that has passed through bf16 or fp16, and otherwise 0.

    This is read from the values, because a float32 softmax also gets a rounded gradient under autocast.
    """
    rounding = 0.0
    for dtype in (torch.bfloat16, torch.float16):
        if gradient.any() and torch.equal(gradient.to(dtype).float(), gradient):
            info, largest = torch.finfo(dtype), float(gradient.abs().max())
            rounding = max(rounding, info.eps, info.eps * info.tiny / largest)  # subnormal numbers have fewer digits
    return rounding


class _AxisSearch:
    """Finds the axes of each of a module's softmaxes, for prompts of one length."""

    def __init__(self, module: nn.Module, prompt: Tensor) -> None:
        self.module, self.tokens = module, len(prompt)
        # The cut is coprime to the length, so that it is never the edge of a block in blockwise attention.
        self.cut = next((cut for cut in range(self.tokens // 2, 0, -1) if math.gcd(cut, self.tokens) == 1), 0)
        kinds, kind = prompt.unique(dim=0, return_inverse=True)
        replacements = kinds[(kind + len(kinds) // 2) % len(kinds)] if len(kinds) > 1 else (prompt == 0).to(prompt)
        self.inputs, self.changed = (torch.stack([prompt] * _COPIES) for _ in range(2))
        self.changed[1, self.cut :] = replacements[self.cut :]
        self._passes: dict[float, tuple[_Pass, _Pass]] = {}
        self.smaller_batch = _Pass(module, self.inputs[1:], self.cut).seen  # shows which axis grows with the batch

    def passes(self, scale: float) -> tuple[_Pass, _Pass]:
        """Return the pass on the original prompt, and the pass with its late tokens replaced."""
        if scale not in self._passes:
            before, after = (_Pass(self.module, inputs, self.cut, scale) for inputs in (self.inputs, self.changed))
            if not len(before.seen) == len(after.seen) == len(self.smaller_batch):
                raise _unknown_axes_error(self.module, "the number of its softmaxes depends on the batch")
            self._passes[scale] = before, after
        return self._passes[scale]

    def axes(self, number: int) -> Axes | None:
        """Return the axes of the softmax with this number, or None if it is not an attention map."""
        seen = self.passes(1.0)[0].seen
        if any(following.renormalises for following in seen[number + 1 :][:1]) or self._is_unused(number):
            return None
        softmax = seen[number]
        is_short = softmax.weights.shape[softmax.axis] < self.tokens - 1
        is_rounded_away = False
        for scale, tolerance in _ATTEMPTS:
            if (evidence := self._evidence(number, scale, tolerance)) is None:
                return None
            is_rounded_away |= evidence.is_rounded_away and scale == 1
            batch_stride = self._batch_stride(number, evidence.is_middle)
            rows = torch.arange(len(evidence.informative), device=self.inputs.device)
            rows = rows if batch_stride is None else rows.view(-1, _COPIES, batch_stride)[:, 1].flatten()
            keys = evidence.late_keys(rows)
            queries = self._queries(evidence, rows, int(keys.sum()))
            # A causal mask opens more keys to later queries. A router opens as many experts to every token.
            stays = not evidence.moves[rows[evidence.is_early[rows]]].any()
            is_router = queries is not None and stays and len(softmax.rows(softmax.weights).sum(1).unique()) == 1
            if evidence.is_pooled and not softmax.is_attention and (is_short or is_router):
                return None
            if queries is not None and self._are_in_order(keys):
                return Axes(queries[0], batch_stride, self._span(queries[1]), self._span(keys), softmax.axis)
        if softmax.is_attention:
            return Axes.in_order(len(rows), softmax.weights.shape[-2], batch_stride)
        if is_rounded_away:
            raise _unknown_axes_error(
                self.module,
                f"its softmax{softmax.line} gets a half-precision gradient, whose rounding hides whether it weights "
                "tokens. Compute the softmax and its product with the values in float32",
            )
        raise _unknown_axes_error(
            self.module,
            f"no axes of its softmax{softmax.line} can be traced to queries and keys that each run through all the "
            "tokens in order. Attention that is written with scaled_dot_product_attention can be read",
        )

    def _is_unused(self, number: int) -> bool:
        """Return whether no output depends on this softmax.

        A softmax whose result is detached later on has no gradient either, so it is zeroed to see if the outputs
        change.
        """
        first = self.passes(1.0)[0]
        if first.early[number].any() or first.late[number].any():
            return False
        return torch.equal(first.outputs, _Pass(self.module, self.inputs, self.cut, silenced=number).outputs)

    def _evidence(self, number: int, scale: float, tolerance: float) -> _SoftmaxEvidence | None:
        """Collect the evidence about one softmax, or return None if it does not weight tokens.

        That is so, as for a router, if the values that it weights for the early outputs do not come from other tokens.
        """
        before, after = self.passes(scale)
        softmax, early, late = before.seen[number], before.early[number], before.late[number]
        if early.shape != after.early[number].shape:  # the softmax runs only on the tokens that a router has chosen
            return None
        size, scores = early.abs() + late.abs(), softmax.rows(softmax.scores)
        informative, reaches = size > 0, early.abs() > tolerance * size
        moves, unmasked = _exceeds(after.early[number] - early, size, tolerance), softmax.rows(softmax.weights) > 0
        changes = unmasked & _exceeds(
            softmax.rows(after.seen[number].scores) - scores, scores.where(unmasked, 0), tolerance
        )
        late_change = after.late[number] - late
        arrives = changes.any() or _exceeds(late_change, size, tolerance).any()
        # In half precision, an early gradient that stays the same proves nothing unless the late gradient moves by far
        # more than rounding could hide. A gradient that has nearly underflowed proves nothing at all. In both cases
        # the evidence comes from the scores instead.
        resolution = _ROUNDING_MARGIN * _half_precision_rounding(torch.cat([early, late]))
        is_resolved = not resolution or moves.any() or late_change.abs().max() > resolution * early.abs().max()
        is_rounded_away = resolution >= 1 or not is_resolved
        if arrives and reaches.any() and not moves.any() and not is_rounded_away:
            return None
        if not is_rounded_away and 0.05 * informative.sum() < reaches.sum() < 0.9 * informative.sum():
            is_early = 4 * reaches.sum(1) > 3 * informative.sum(1)
            is_used = (informative | moves)[is_early].any(0)  # an expert that only late tokens choose is no late key
            return _SoftmaxEvidence((informative | moves) & is_used, moves, is_early, informative.any(1), False)
        unmasked &= changes.any(0)  # a sink's score never changes
        is_early = 2 * self.tokens * (unmasked & ~changes).sum(1) > self.cut * unmasked.sum(1)
        return _SoftmaxEvidence(unmasked, changes, is_early, informative.any(1) | changes.any(1), True, is_rounded_away)

    def _batch_stride(self, number: int, is_middle: Tensor) -> int | None:
        """Return the stride of the batch axis in rows, or None if the softmax has no batch axis.

        The batch lies in the axis that grows with the batch size. If that axis is merged with others, the right stride
        is the one that puts all the rows of `is_middle` in the middle copy.
        """
        softmax = self.passes(1.0)[0].seen[number]
        sizes, smaller_sizes = (
            each.weights.movedim(each.axis, -1).shape[:-1] for each in (softmax, self.smaller_batch[number])
        )
        if softmax.weights.shape == self.smaller_batch[number].weights.shape:
            return None
        strides = [
            sizes[axis + 1 :].numel() * inner
            for axis, (size, smaller) in enumerate(zip(sizes, smaller_sizes))
            if size * (_COPIES - 1) == smaller * _COPIES
            for inner in _divisors(size // _COPIES)
        ]
        strides = [stride for stride in strides if (is_middle.nonzero() // stride % _COPIES == 1).all()]
        if len(strides) != 1:
            raise _unknown_axes_error(
                self.module, f"its softmax{softmax.line} does not keep the sequences of a batch apart"
            )
        return strides[0]

    def _queries(self, evidence: _SoftmaxEvidence, rows: Tensor, late_keys: int) -> tuple[Tensor, Tensor] | None:
        """Arrange one sequence's rows as [heads, queries] with the early queries first, or return None if impossible.

        The result is the row indices, and a mask of the late queries. A module may make several queries from each
        token, and then it has as many late queries as late keys.
        """
        informative, is_early = evidence.informative.any(1)[rows], evidence.is_early[rows]
        longest = max(self.tokens, evidence.informative.shape[1])
        for length in (length for length in _divisors(len(rows)) if self.tokens <= length <= longest):
            for stride in _divisors(len(rows) // length):
                by_head = torch.arange(len(rows), device=rows.device).view(-1, length, stride).mT.flatten(0, 1)
                share = (is_early & informative)[by_head].sum(0) / informative[by_head].sum(
                    0
                )  # NaN where no row counts
                is_late = (share < 0.2).cummax(0).values
                is_split = (share > 0.8).any() and not share.where(is_late, 1 - share).ge(0.2).any()
                if is_split and is_late.sum() == max(late_keys, self.tokens - self.cut):
                    return by_head, is_late
        return None

    def _are_in_order(self, is_late: Tensor) -> bool:
        """Return whether the keys run through the tokens in order. They may omit one token, or be shifted by one."""
        keys, late = len(is_late), self.tokens - self.cut
        is_enough = (late if keys > self.tokens else late / 2) <= is_late.sum() <= late * max(keys // self.tokens, 1)
        return bool(keys >= self.tokens - 1 and is_enough and not is_late[: max(self.cut - 1, 1)].any())

    def _span(self, is_late: Tensor) -> slice:
        """Return the slice of an axis that holds the prompt's tokens, or all of it if they do not map one to one."""
        start = int(is_late.nonzero()[0]) - self.cut
        fits = is_late.sum() == self.tokens - self.cut and 0 <= start <= len(is_late) - self.tokens
        return slice(start, start + self.tokens) if fits else slice(None)


@contextmanager
def _perturbed(module: nn.Module) -> Iterator[None]:
    """Perturb the module's weights temporarily, and restore its weights and attributes afterwards."""
    weights = [value.detach() for value in module.parameters() if value.is_floating_point()]
    originals, attributes = [value.clone() for value in weights], Attributes.of(module)
    try:
        perturb(weights)
        yield
    finally:
        for value, original in zip(weights, originals):
            value.copy_(original)
        restore(module, attributes.changed_since(Attributes.of(module)), weights[0].device if weights else "cpu")


def axes_of(module: nn.Module, inputs: Tensor) -> list[Axes | None] | None:
    """Return the `axes` argument of `Maps` for prompts as long as `inputs`, or None for a built-in model.

    The result holds for any batch size, and is cached for each module and length.
    """
    if isinstance(module, SequenceModel):
        return None
    found = _AXES_CACHE.setdefault(module, {})
    if inputs.shape[1] not in found:
        with _perturbed(module):
            search = _AxisSearch(module, inputs[0].detach())
            found[inputs.shape[1]] = [search.axes(number) for number in range(len(search.smaller_batch))]
    return found[inputs.shape[1]]
