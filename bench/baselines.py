"""Training steps in plain PyTorch, as baselines for the benchmarks: a loop, and vmap under torch.compile.

They compute the same gradient as fasticl, and take the same step of AdamW or Muon, at the cell's peak learning rate.
They train on one batch that is drawn in advance.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.torch_models import Network, Weights
from bench.workloads import prompts_of, shared_prefix
from fasticl.backends.cpu.shared_prefix import joined
from fasticl.grid.cell import Cell
from fasticl.tasks.prompts import position_losses
from fasticl_kernels.newton_schulz import LR_SCALE, orthogonalise_reference


class FixedBatch(NamedTuple):
    """The batch that a baseline trains on."""

    inputs: Tensor
    targets: Tensor
    shares: Tensor  # each target's weight in the loss; they sum to 1


def batch_of(cell: Cell, device: str, join: bool = True) -> FixedBatch:
    """Return a batch of the cell's prompts. With `join`, those that share a prefix are joined into one sequence."""
    prompts = prompts_of(cell)
    if join and (sharing := shared_prefix(cell)):
        prompts = joined(prompts, cell.layout, sharing)
    mask = torch.ones(prompts.targets.shape[:2]) if prompts.mask is None else prompts.mask.float()
    return FixedBatch(*(tensor.contiguous().to(device) for tensor in (*prompts[:2], mask / mask.sum())))


def initial_weights(cell: Cell, models: int, device: str = "cpu") -> Weights:
    """Return fasticl's initial weights for the seeds 0 to `models` - 1, each as [models, ...]."""
    flat = torch.stack([cell.model.initial(seed) for seed in range(models)]).to(device)
    return {name: view.clone(memory_format=torch.contiguous_format) for name, view in cell.model.views(flat).items()}


def muon_groups(cell: Cell) -> list[list[str]]:
    """Return the names of the matrices that Muon updates, grouped by their shape up to transposition."""
    groups = defaultdict(list)
    for name in cell.model.info.hidden if cell["optimiser"] == "muon" else ():
        groups[tuple(sorted(cell.model.shapes[name]))].append(name)
    return list(groups.values())


class BaselineOptimiser:
    """The cell's optimiser: fused AdamW, and Muon for the hidden matrices if the cell uses it.

    `torch.optim.Muon` works in bf16, and on one matrix at a time. This works in fp32, as fasticl does, and
    orthogonalises all the matrices of one shape together. The weights may have a leading axis of models.
    """

    def __init__(self, cell: Cell, weights: Weights, device: str) -> None:
        self.lr, self.beta1, self.weight_decay = cell["lr"], cell["beta1"], cell["weight_decay"]
        groups = muon_groups(cell)
        self.groups = [[weights[name] for name in group] for group in groups]
        self.momenta = [torch.zeros_like(torch.stack(self._tall(group))) for group in self.groups]
        others = [weight for name, weight in weights.items() if not any(name in group for group in groups)]
        self.adamw = torch.optim.AdamW(
            others, self.lr, (self.beta1, cell["beta2"]), cell["eps"], self.weight_decay, fused=True,
            capturable=device == "cuda",
        )  # fmt: skip

    @staticmethod
    def _tall(matrices: list[Tensor]) -> list[Tensor]:
        return [matrix.mT if matrix.shape[-2] < matrix.shape[-1] else matrix for matrix in matrices]

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights from their `grad`, which has been clipped."""
        self.adamw.step()
        for group, momentum in zip(self.groups, self.momenta):
            grads = torch.stack(self._tall([weight.grad for weight in group]))  # type: ignore[misc]
            nesterov = momentum.lerp_(grads, 1 - self.beta1).lerp(grads, 1 - self.beta1)
            directions = orthogonalise_reference(nesterov.view(1, -1, *grads.shape[-2:])).view_as(grads)
            size = self.lr * LR_SCALE * math.sqrt(grads.shape[-2])
            torch._foreach_mul_(group, 1 - self.lr * self.weight_decay)
            torch._foreach_add_(self._tall(group), directions.unbind(), alpha=-size)


def _in_bf16(device: str) -> bool:
    return device == "cuda"


def _captured(step: Callable[[], int], device: str) -> Callable[[], int]:
    """Return the step as the replay of a CUDA graph on a GPU, and unchanged on a CPU."""
    if device != "cuda":
        return step
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            models = step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(keep: object = step) -> int:  # the graph holds the addresses of the step's tensors
        graph.replay()
        return models

    return replay


class PlainLoop:
    """Trains one model, with eager PyTorch. If `make` is given, it constructs the module to train."""

    def __init__(self, cell: Cell, device: str, make: Callable[[], nn.Module] | None = None) -> None:
        self.device, self.clip, self.batch = device, cell["clip"], batch_of(cell, device, join=not make)
        self.forward: Callable[[Tensor], Tensor]
        if make:
            module, read = make().to(device), cell.layout.read
            self.weights: Weights = dict(module.named_parameters())
            self.forward = lambda inputs: module(inputs)[:, read]
        else:
            self.weights = {name: nn.Parameter(value[0]) for name, value in initial_weights(cell, 1, device).items()}
            self.forward = partial(Network(cell, device, stacked=False), self.weights)
        self.optimiser = BaselineOptimiser(cell, self.weights, device)

    def loss(self) -> Tensor:
        inputs, targets, shares = self.batch
        with torch.autocast(self.device, torch.bfloat16, enabled=_in_bf16(self.device), cache_enabled=False):
            outputs = self.forward(inputs).float()
        if targets.is_floating_point():
            return (position_losses(outputs, targets) * shares).sum()
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none") @ shares.flatten()

    def step(self) -> int:
        """Take one training step, and return 1, the model-steps taken."""
        for weight in self.weights.values():
            weight.grad = None
        self.loss().backward()
        if self.clip:
            nn.utils.clip_grad_norm_(self.weights.values(), self.clip, foreach=True)
        self.optimiser.step()
        return 1


class CompiledVmap:
    """Trains a stack. The gradients and the per-model clipping run under vmap, compiled as one graph.

    `make` is as in `PlainLoop`.
    """

    def __init__(self, cell: Cell, device: str, models: int, make: Callable[[], nn.Module] | None = None) -> None:
        self.models, self.clip, self.in_bf16 = models, cell["clip"], _in_bf16(device)
        self.batch = [tensor.expand(models, *tensor.shape).contiguous() for tensor in batch_of(cell, device, not make)]
        self.forward: Callable[[Weights, Tensor], Tensor]
        if make:
            modules, read = [make().to(device) for _ in range(models)], cell.layout.read
            self.weights = {name: value.detach() for name, value in torch.func.stack_module_state(modules)[0].items()}

            def forward(weights: Weights, inputs: Tensor) -> Tensor:
                with sdpa_kernel(SDPBackend.MATH):  # vmap has no rule for the CPU's fused attention
                    return torch.func.functional_call(modules[0], weights, (inputs,))[:, read]

            self.forward = forward
        else:
            self.weights, self.forward = initial_weights(cell, models, device), Network(cell, device, stacked=True)
        self.optimiser = BaselineOptimiser(cell, self.weights, device)
        self.compiled = torch.compile(self._stacked_gradients, fullgraph=True, dynamic=False)

    def loss(self, weights: Weights, inputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        """Return one model's loss."""
        if self.in_bf16:
            weights = {name: value.bfloat16() for name, value in weights.items()}
            inputs = inputs.bfloat16() if inputs.is_floating_point() else inputs
        return (position_losses(self.forward(weights, inputs).float(), targets) * shares).sum()

    def _gradients(self, weights: Weights, *batch: Tensor) -> list[Tensor]:
        grads = list(torch.func.grad(self.loss)(weights, *batch).values())
        if not self.clip:
            return grads
        scale = (self.clip / (torch.stack([grad.square().sum() for grad in grads]).sum().sqrt() + 1e-6)).clamp(max=1)
        return [grad * scale for grad in grads]

    def _stacked_gradients(self, weights: Weights, *batch: Tensor) -> list[Tensor]:
        return [grad.contiguous() for grad in torch.vmap(self._gradients, randomness="different")(weights, *batch)]

    def step(self) -> int:
        """Take one training step, and return the model-steps taken."""
        for weight, grad in zip(self.weights.values(), self.compiled(self.weights, *self.batch)):
            weight.grad = grad
        self.optimiser.step()
        return self.models


def plain_loop(cell: Cell, device: str, make: Callable[[], nn.Module] | None = None) -> Callable[[], int]:
    """Return the step of a `PlainLoop`, ready to time."""
    return _captured(PlainLoop(cell, device, make).step, device)


def compiled_vmap(
    cell: Cell, device: str, models: int, make: Callable[[], nn.Module] | None = None
) -> Callable[[], int]:
    """Return the step of a `CompiledVmap`, ready to time."""
    return _captured(CompiledVmap(cell, device, models, make).step, device)
