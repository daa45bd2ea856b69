"""The interface of a task. The built-in tasks and a user's own are written against the same one."""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

from fasticl.errors import UserCodeError
from fasticl.tasks.prompts import Layout, Prompts, fault_in_shapes, fault_in_values, layout_of, position_losses
from fasticl.tasks.random import Random
from fasticl.tasks.scoring import Tally, standard_metrics
from fasticl.usercode import blaming, place
from fasticl_kernels.philox import Stream

Table = dict[str, list[Any]]  # column by column
_COLUMNS = ("test", "position", "step", "seed", "model", "loss", "loss_se", "accuracy", "error")


class Probe(NamedTuple):
    """What a test needs of one trained model."""

    predict: Callable[[Tensor], Tensor]  # packed inputs to [count, reads, outputs]
    seed: int
    prompts: int
    source: type[Random]
    device: torch.device

    def random(self) -> Random:
        """The same numbers for every test, and for every cell of one seed."""
        return self.source(self.seed, Stream.TEST, range(1), self.prompts, device=self.device)

    def chunks(self, layout: Layout) -> Iterator[Random]:
        """The same, in parts that fit in memory."""
        for first in range(0, self.prompts, layout.test_chunk):
            count = min(layout.test_chunk, self.prompts - first)
            yield self.source(self.seed, Stream.TEST, range(1), count, device=self.device, first=first)


class Findings(NamedTuple):
    """A test's tables, of which one is 'results', and the scores that phases and boundaries are read from."""

    tables: dict[str, Table]
    scores: dict[str, float]


class TableForm(NamedTuple):
    """What a task's results look like."""

    key: str = "test"  # the column that names a row
    value: str = "loss"
    by_step: bool = False  # whether results keep the tests made during training
    criteria: tuple[tuple[str, float], ...] = ()  # boundaries besides the first phase's: a score and its level


class FusedSampler(NamedTuple):
    """A sampler that runs inside a GPU's step: `draw(seeds, step, *tensors)` gives inputs, targets and mask."""

    tensors: tuple[Tensor, ...]  # each with the model axis first
    draw: Callable[..., tuple[Tensor, Tensor, Tensor | None]]


def _counted(losses: Tensor, mask: Tensor | None) -> Tensor:
    return torch.ones_like(losses, dtype=torch.bool) if mask is None else mask > 0


def first_and_last_quarter(losses: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Means over the positions that count in losses [count, reads], for the prompts that have two or more."""
    counts = _counted(losses, mask)
    rank, total = counts.cumsum(1), counts.sum(1, keepdim=True)
    quarter, usable = (total // 4).clamp(min=1), total[:, 0] > 1
    early, late = (
        losses.where(counts & part, 0).sum(1) / quarter[:, 0] for part in (rank <= quarter, rank > total - quarter)
    )
    return early[usable], late[usable]


def weights(prompts: Prompts, row: int) -> list[str]:
    """For `spell`: a note on each read whose weight in the loss is not 1."""
    mask = [1] * prompts.targets.shape[1] if prompts.mask is None else prompts.mask[row].tolist()
    return ["" if weight == 1 else f"  (weight {weight:g})" if weight else "  (not in the loss)" for weight in mask]


@dataclass_transform(kw_only_default=True)
class Task:
    """Subclass this and write `sample`. Each annotated field with a default becomes a setting that can be swept.

    For a phase diagram, set `phases`: a cell is in the first phase whose score is below `threshold`, and
    `otherwise` if there is none. Scores are the losses of `tests`, unless you override `scores`; and
    TEST_COLUMN for each column of the results, with TEST_error for 1 less the accuracy.
    """

    axes: ClassVar[tuple[str, ...]] = ()  # in every table, swept or not
    phases: ClassVar[dict[str, str]] = {}  # phase -> score
    otherwise: ClassVar[str] = "neither"
    threshold: ClassVar[float] = 0.01
    test_on: ClassVar[str] = "last"  # position that counts, or "all" of them
    table_form: ClassVar[TableForm] = TableForm()  # for the built-in tasks

    def __init_subclass__(cls) -> None:
        # A user who annotates these does not mean them as settings.
        fixed = ("axes", "phases", "otherwise", "threshold")
        cls.__annotations__ = {name: kind for name, kind in inspect.get_annotations(cls).items() if name not in fixed}
        dataclass(cls, unsafe_hash=True, kw_only=True)

    def sample(self, rng: Random) -> Prompts:
        """`rng.count` prompts, with all their randomness from `rng`."""
        raise UserCodeError(f"{type(self).__name__} needs a method sample(self, rng) that returns fasticl.Prompts.")

    def tests(self) -> "dict[str, Task]":
        """The tasks to test on, by name."""
        return {"train": self}

    def test_metrics(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """More to measure, by name, from outputs [count, reads, outputs]. Each is [count, reads] or [count]."""
        return {}

    def test_baselines(self, prompts: Prompts) -> dict[str, Tensor]:
        """Other predictors, by name. Each gives what a model would: values or logits, [count, reads, outputs]."""
        return {}

    def scores(self, losses: dict[str, float]) -> dict[str, float]:
        """The numbers that `phases` names, from each test's loss."""
        return losses

    def replace(self, **settings: Any) -> Any:
        """This task with some settings changed."""
        return dataclasses.replace(self, **settings)  # type: ignore[type-var]

    def layout(self) -> Layout:
        """Found by sampling, which also finds most faults of a user's task before any training."""
        first, again = (self.draw(Random(0, Stream.TRAIN, range(1), 5)) for _ in range(2))
        if not (torch.equal(first.inputs, again.inputs) and torch.equal(first.targets, again.targets)):
            raise self._fault("gave different prompts for the same rng. Take all randomness from rng, none from torch")
        layout = layout_of(first)
        with blaming(type(self), "tests"):
            tests = self.tests()
            if not isinstance(tests, dict) or not tests or not all(isinstance(test, Task) for test in tests.values()):
                raise self._fault("must return a dict of names and tasks, like {'train': self}", "tests")
            derived = []
            for name, test in tests.items():
                prompts = test.draw(Random(0, Stream.TEST, range(1), 3), layout)
                columns = test.measure(prompts, torch.zeros(3, len(layout.reads), layout.outputs))
                derived += [f"{name}_{column}" for column in (*columns, *(["error"] if layout.classes else []))]
            scores = self.scores(dict.fromkeys(tests, 1.0))
        for score in set(scores) & {"seed", "model", "phase", *vars(self)}:
            raise self._fault(f"names a test '{score}', which is also a setting or a column. Rename it", "tests")
        for score in set(self.phases.values()) - {*scores, *derived}:
            raise UserCodeError(
                f"{type(self).__name__}.phases names '{score}', but the scores are: {', '.join([*scores, *derived])}."
            )
        return layout

    def _fault(self, what: str, method: str = "sample") -> UserCodeError:
        return UserCodeError(f"{place(type(self), method)} {what}.")

    def draw(self, rng: Random, layout: Layout | None = None) -> Prompts:
        """`sample`, checked, in the types that the kernels take."""
        with blaming(type(self), "sample"), torch.device(rng.device) if rng.device.type != "cpu" else torch.no_grad():
            prompts = self.sample(rng)
        built_in = type(self).__module__.startswith("fasticl.")  # its values are held by tests, not read at every step
        if fault := fault_in_shapes(prompts, rng.count) or (None if built_in else fault_in_values(prompts)):
            raise self._fault(fault)
        if layout is not None and layout_of(prompts) != layout:
            raise self._fault(
                f"changed shape, from {layout} to {layout_of(prompts)}. Pad, and use mask, to keep one shape"
            )
        inputs, targets = (
            (tensor.float() if tensor.is_floating_point() else tensor.long()).to(rng.device).contiguous()
            for tensor in prompts[:2]
        )
        mask = None if prompts.mask is None else prompts.mask.float().to(rng.device).contiguous()
        read = prompts.read if isinstance(prompts.read, slice) else prompts.read.long().to(rng.device)
        return prompts._replace(inputs=inputs, targets=targets, read=read, mask=mask)

    def measure(self, prompts: Prompts, outputs: Tensor) -> dict[str, Tensor]:
        """Every column of the results, before it is averaged. A baseline's are named COLUMN_BASELINE."""

        def of(predicted: Tensor) -> dict[str, Tensor]:
            with blaming(type(self), "test_metrics"):
                own = dict(self.test_metrics(prompts, predicted))
            for name, values in own.items():
                if name in (*_COLUMNS, *vars(self)):
                    raise self._fault(f"names a metric '{name}', which is already a column. Rename it", "test_metrics")
                if getattr(values, "shape", None) not in (outputs.shape[:1], outputs.shape[:2]):
                    wanted = f"[count, reads] = {list(outputs.shape[:2])}, or [count]"
                    raise self._fault(f"must give '{name}' as a tensor {wanted}", "test_metrics")
            return standard_metrics(prompts, predicted) | {name: values.float() for name, values in own.items()}

        found = of(outputs)
        with blaming(type(self), "test_baselines"):
            baselines = dict(self.test_baselines(prompts))
        for baseline, predicted in baselines.items():
            if not isinstance(predicted, Tensor) or predicted.numel() != outputs.numel() or baseline == "se":
                wanted = f"[count, reads, outputs] = {list(outputs.shape)}"
                raise self._fault(
                    f"must give '{baseline}' as a tensor {wanted}, and not name it 'se'", "test_baselines"
                )
            found |= {f"{name}_{baseline}": values for name, values in of(predicted.float().view_as(outputs)).items()}
        return found

    def evaluate(self, probe: Probe) -> Findings:
        """Tests one model."""
        results: Table = defaultdict(list)
        positions: Table = defaultdict(list)
        with blaming(type(self), "tests"):
            tests = self.tests()
        layout = layout_of(self.draw(Random(0, Stream.TEST, range(1), 1)))
        for name, test in tests.items():
            tally = Tally(self.test_on)
            for rng in probe.chunks(layout):
                prompts = test.draw(rng)
                tally.add(test.measure(prompts, probe.predict(prompts.packed)), prompts.mask)
            if results and list(results) != ["test", *tally.result()]:
                raise self._fault("must give the same metrics and baselines for every test", "tests")
            for column, value in {"test": str(name), **tally.result()}.items():
                results[column].append(value)
            curve = tally.by_position()
            for column, values in {"test": [str(name)] * len(curve["position"]), **curve}.items():
                positions[column] += values
        with blaming(type(self), "scores"):
            scores = self.scores(dict(zip(tests, results["loss"])))
            tables = {"results": dict(results), "positions": dict(positions)}
            return Findings(tables, {str(name): float(score) for name, score in scores.items()})

    def early_and_late(self, probe: Probe) -> tuple[Tensor, Tensor]:
        """For prompts like the training ones, each one's loss with little context and with much."""
        prompts = self.draw(probe.random())
        outputs = probe.predict(prompts.packed)
        losses = position_losses(outputs, prompts.targets)
        early, late = first_and_last_quarter(losses, prompts.mask)
        if len(late):
            return early, late
        counts = _counted(losses, prompts.mask)
        blind = position_losses(torch.zeros_like(outputs), prompts.targets)  # one position has no earlier one
        return blind[counts], losses[counts]

    def check_seed(self, seed: int) -> None:
        """Raises SettingsError if the task cannot be made with this seed."""

    def sampler_key(self) -> Hashable:
        """Tasks of one layout with equal keys can share a fused sampler."""
        return None

    @classmethod
    def fused_sampler(cls, tasks: Sequence[Any], seeds: Sequence[int], batch: int) -> FusedSampler | None:
        """For a task that brings its own. Without one, a GPU draws many steps ahead with `sample`."""
        return None

    def spell(self, prompts: Prompts, row: int) -> str:
        """One prompt as a person reads it."""

        def text(value: Tensor) -> str:
            numbers = [f"{x:+.3f}" if isinstance(x, float) else str(x) for x in value.flatten().tolist()]
            return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"

        reads = layout_of(prompts).reads if isinstance(prompts.read, slice) else prompts.read[row].tolist()
        answers = {
            t: f"  ->  {text(target)}{note}"
            for t, target, note in zip(reads, prompts.targets[row], weights(prompts, row))
        }
        return "\n".join(f"{t:4}  {text(token)}{answers.get(t, '')}" for t, token in enumerate(prompts.inputs[row]))
