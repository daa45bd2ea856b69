"""Finds which of a module's softmaxes weigh tokens, and where their sequences, heads, queries and keys lie.

A few copies of one prompt are cut into early and late tokens. The gradient of the early outputs reaches only the rows
of early queries. In those rows it changes, when the late tokens are replaced, only in the columns of late keys. Where
the outputs do not keep the tokens apart, the same is read from the scores that change.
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
from fasticl.models.sequence import SequenceModel
from fasticl.process import seeded
from fasticl.stacking.attributes import Attributes, restore
from fasticl.usercode.tracebacks import user_code_location

_COPIES = 3  # of the prompt. The middle one is changed and read
# What every softmax is scaled by, and the least relative change that counts. The first pair is exact for a causal
# module. The second keeps a module's other maps from mixing its tokens.
_ATTEMPTS = ((1.0, 1e-4), (1e-4, 1e-2))
_FOUND: WeakKeyDictionary[nn.Module, dict[int, list[Axes | None]]] = WeakKeyDictionary()  # by the number of tokens


class UnknownAxesError(UserCodeError):
    """A softmax may be attention, but cannot be read as [batch, heads, queries, keys]."""


def _unknown(module: nn.Module, cause: str) -> UnknownAxesError:
    return UnknownAxesError(f"The heads of {type(module).__name__} cannot be found: {cause}.")


class _Pass(Softmaxes):
    """One forward pass, with the gradients of its early and late outputs with respect to each softmax."""

    def __init__(self, module: nn.Module, inputs: Tensor, cut: int, scale: float = 1, silenced: int = -1) -> None:
        super().__init__(len(inputs))
        self._scale, self._silenced, self._handles = scale, silenced, list[Tensor]()
        self.seen: list[Softmax] = []  # each with only whether its weights are above zero
        try:
            with seeded(0), torch.enable_grad():
                with self:
                    outputs = module(inputs.clone())
                self.early, self.late = self._gradients(outputs[1, :cut]), self._gradients(outputs[1, cut:])
        except Exception as error:  # if it fails without gradients too, the trace itself will say so
            cause = f"its gradients cannot be taken in eval mode ({str(error).partition('. ')[0]})"
            raise _unknown(module, cause) from error
        self.outputs = outputs.detach()

    def saw(self, softmax: Softmax) -> Tensor:
        scale = 0 if len(self.seen) == self._silenced else self._scale
        scores, unmasked, line = (
            softmax.scores.detach().clone(),
            softmax.weights > 0,
            user_code_location(extract_stack()),
        )
        self.seen.append(softmax._replace(scores=scores, weights=unmasked, line=line))
        self._handles.append(softmax.weights.new_zeros(()).expand_as(unmasked).requires_grad_())
        return scale * softmax.weights + self._handles[-1]

    def _gradients(self, read: Tensor) -> list[Tensor]:
        found = self._handles
        if self._handles and read.requires_grad:
            direction = torch.randn_like(read)
            found = list(torch.autograd.grad(read, self._handles, direction, retain_graph=True, materialize_grads=True))
        return [softmax.rows(gradient).nan_to_num(0) for softmax, gradient in zip(self.seen, found)]


class _SoftmaxEvidence(NamedTuple):
    """About a softmax's entries, [rows, columns], and its rows."""

    counts: Tensor  # whether anything can be learned from the entry
    moves: Tensor  # when the late tokens are replaced
    is_early: Tensor  # [rows]
    is_ours: Tensor  # [rows]: whether it is known to belong to the middle copy
    is_pooled: bool  # whether the outputs mix the tokens, so that it comes from the scores

    def late_keys(self, rows: Tensor) -> Tensor:
        """[columns], judged by these rows. A key that every early query has masked is late."""
        early = rows[self.is_early[rows]]
        counts, moves = self.counts[early], self.moves[early]
        return self.counts[rows].any(0) & (2 * (counts & ~moves).sum(0) <= counts.sum(0))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _exceeds(change: Tensor, values: Tensor, least: float) -> Tensor:
    return change.abs() > least * values.abs().amax(1, keepdim=True)


class _AxisSearch:
    def __init__(self, module: nn.Module, prompt: Tensor) -> None:
        self.module, self.tokens = module, len(prompt)
        # No block of tokens that a module may attend within ends at this cut.
        self.cut = next((cut for cut in range(self.tokens // 2, 0, -1) if math.gcd(cut, self.tokens) == 1), 0)
        kinds, kind = prompt.unique(dim=0, return_inverse=True)
        others = kinds[(kind + len(kinds) // 2) % len(kinds)] if len(kinds) > 1 else (prompt == 0).to(prompt)
        self.inputs, self.changed = (torch.stack([prompt] * _COPIES) for _ in range(2))
        self.changed[1, self.cut :] = others[self.cut :]
        self._passes: dict[float, tuple[_Pass, _Pass]] = {}
        self.fewer = _Pass(module, self.inputs[1:], self.cut).seen

    def passes(self, scale: float) -> tuple[_Pass, _Pass]:
        """On the prompt as it is, and with its late tokens replaced."""
        if scale not in self._passes:
            before, after = (_Pass(self.module, inputs, self.cut, scale) for inputs in (self.inputs, self.changed))
            if not len(before.seen) == len(after.seen) == len(self.fewer):
                raise _unknown(self.module, "the number of its softmaxes depends on the batch")
            self._passes[scale] = before, after
        return self._passes[scale]

    def axes(self, number: int) -> Axes | None:
        """Of the softmax with this number. None if it is no map of attention."""
        seen = self.passes(1.0)[0].seen
        if any(following.renormalises for following in seen[number + 1 :][:1]) or self._is_unused(number):
            return None
        softmax = seen[number]
        is_short = softmax.weights.shape[softmax.axis] < self.tokens - 1
        for scale, least in _ATTEMPTS:
            if (evidence := self._evidence(number, scale, least)) is None:
                return None
            batch_stride = self._batch_stride(number, evidence.is_ours)
            rows = torch.arange(len(evidence.counts), device=self.inputs.device)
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
        raise _unknown(
            self.module,
            f"no axes of its softmax{softmax.line} can be traced to queries and keys that each run through all the "
            "tokens in order. Attention that is written with scaled_dot_product_attention can be read",
        )

    def _is_unused(self, number: int) -> bool:
        """One that is detached has no gradient either, so it is silenced to see."""
        first = self.passes(1.0)[0]
        if first.early[number].any() or first.late[number].any():
            return False
        return torch.equal(first.outputs, _Pass(self.module, self.inputs, self.cut, silenced=number).outputs)

    def _evidence(self, number: int, scale: float, least: float) -> _SoftmaxEvidence | None:
        """None if what the softmax weighs for the early outputs does not come from other tokens."""
        before, after = self.passes(scale)
        softmax, early, late = before.seen[number], before.early[number], before.late[number]
        if early.shape != after.early[number].shape:  # it is taken over the tokens that a router has chosen
            return None
        size, scores = early.abs() + late.abs(), softmax.rows(softmax.scores)
        counts, reaches = size > 0, early.abs() > least * size
        moves, unmasked = _exceeds(after.early[number] - early, size, least), softmax.rows(softmax.weights) > 0
        changes = unmasked & _exceeds(
            softmax.rows(after.seen[number].scores) - scores, scores.where(unmasked, 0), least
        )
        arrives = changes.any() or _exceeds(after.late[number] - late, size, least).any()
        if arrives and reaches.any() and not moves.any():
            return None
        if 0.05 * counts.sum() < reaches.sum() < 0.9 * counts.sum():
            is_early = 4 * reaches.sum(1) > 3 * counts.sum(1)
            is_used = (counts | moves)[is_early].any(0)  # an expert that only late tokens choose is no late key
            return _SoftmaxEvidence((counts | moves) & is_used, moves, is_early, counts.any(1), False)
        unmasked &= changes.any(0)  # a sink's score never changes
        is_early = 2 * self.tokens * (unmasked & ~changes).sum(1) > self.cut * unmasked.sum(1)
        return _SoftmaxEvidence(unmasked, changes, is_early, counts.any(1) | changes.any(1), True)

    def _batch_stride(self, number: int, is_ours: Tensor) -> int | None:
        """The batch is in the axis that grows with it, at the place that puts all our rows in the middle copy."""
        softmax = self.passes(1.0)[0].seen[number]
        sizes, fewer = (each.weights.movedim(each.axis, -1).shape[:-1] for each in (softmax, self.fewer[number]))
        if softmax.weights.shape == self.fewer[number].weights.shape:
            return None
        strides = [
            sizes[axis + 1 :].numel() * inner
            for axis, (size, smaller) in enumerate(zip(sizes, fewer))
            if size * (_COPIES - 1) == smaller * _COPIES
            for inner in _divisors(size // _COPIES)
        ]
        strides = [stride for stride in strides if (is_ours.nonzero() // stride % _COPIES == 1).all()]
        if len(strides) != 1:
            raise _unknown(self.module, f"its softmax{softmax.line} does not keep the sequences of a batch apart")
        return strides[0]

    def _queries(self, evidence: _SoftmaxEvidence, rows: Tensor, late_keys: int) -> tuple[Tensor, Tensor] | None:
        """One sequence's rows as [heads, queries], such that the early queries come first; and which are late.

        A module may make several queries of each token, and then it has as many late queries as late keys.
        """
        counts, is_early = evidence.counts.any(1)[rows], evidence.is_early[rows]
        longest = max(self.tokens, evidence.counts.shape[1])
        for length in (length for length in _divisors(len(rows)) if self.tokens <= length <= longest):
            for stride in _divisors(len(rows) // length):
                by_head = torch.arange(len(rows), device=rows.device).view(-1, length, stride).mT.flatten(0, 1)
                share = (is_early & counts)[by_head].sum(0) / counts[by_head].sum(0)  # NaN where no row counts
                is_late = (share < 0.2).cummax(0).values
                is_split = (share > 0.8).any() and not share.where(is_late, 1 - share).ge(0.2).any()
                if is_split and is_late.sum() == max(late_keys, self.tokens - self.cut):
                    return by_head, is_late
        return None

    def _are_in_order(self, is_late: Tensor) -> bool:
        """Of keys. A module may leave one out, such as the last, or shift them by one."""
        keys, late = len(is_late), self.tokens - self.cut
        is_enough = (late if keys > self.tokens else late / 2) <= is_late.sum() <= late * max(keys // self.tokens, 1)
        return bool(keys >= self.tokens - 1 and is_enough and not is_late[: max(self.cut - 1, 1)].any())

    def _span(self, is_late: Tensor) -> slice:
        """The part of an axis that is the prompt's tokens, if there is one for each. Otherwise, all of it."""
        start = int(is_late.nonzero()[0]) - self.cut
        fits = is_late.sum() == self.tokens - self.cut and 0 <= start <= len(is_late) - self.tokens
        return slice(start, start + self.tokens) if fits else slice(None)


@contextmanager
def _perturbed(module: nn.Module) -> Iterator[None]:
    """Afterwards, the module is as it was."""
    weights = [value.detach() for value in module.parameters() if value.is_floating_point()]
    kept, attributes = [value.clone() for value in weights], Attributes.of(module)
    try:
        perturb(weights)
        yield
    finally:
        for value, original in zip(weights, kept):
            value.copy_(original)
        restore(module, attributes.changed_since(Attributes.of(module)), weights[0].device if weights else "cpu")


def axes_of(module: nn.Module, inputs: Tensor) -> list[Axes | None] | None:
    """For `Maps`, on any number of prompts as long as these. A built-in model needs none."""
    if isinstance(module, SequenceModel):
        return None
    found = _FOUND.setdefault(module, {})
    if inputs.shape[1] not in found:
        with _perturbed(module):
            search = _AxisSearch(module, inputs[0].detach())
            found[inputs.shape[1]] = [search.axes(number) for number in range(len(search.fewer))]
    return found[inputs.shape[1]]
