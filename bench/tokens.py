"""Compares the guidance task's C++ sampler with a per-sample Python loader, in prompts per second on one core."""

import random
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from bench.machine import describe_machine, markdown, with_spread
from bench.speed import cell_of, throughput
from fasticl.backends.choose import make_stack
from fasticl.backends.stack import Engine
from fasticl_kernels import hcg_tokens as hcg


class PythonPrompts(IterableDataset):
    """Builds one prompt at a time from Python lists. Each hypothesis's row of tokens is prepared in advance."""

    def __init__(self, task: Any) -> None:
        self.task, X = task, task.inputs
        self.classes = task.training_classes(0).tolist()
        self.rows = [[X + hcg.PAD] * 2 + self.pairs(hypothesis, range(X)) for hypothesis in range(2**X)]

    def pairs(self, hypothesis: int, inputs: Any) -> list[int]:
        """Return the tokens that list a hypothesis's label for each of the inputs."""
        X = self.task.inputs
        tokens = [token for x in inputs for token in (x, X + (hypothesis >> x & 1), X + hcg.COMMA)]
        tokens[-1] = X + hcg.ARROW
        return tokens

    def __iter__(self) -> Iterator[Tensor]:
        X, size = self.task.inputs, len(self.classes[0])
        indices = range(X + hcg.INDEX, X + hcg.INDEX + size)
        while True:
            members, names = random.sample(random.choice(self.classes), size), random.sample(indices, size)
            truth, prompt = random.randrange(size), []
            for hypothesis, name in zip(members, names):
                prompt += [*self.rows[hypothesis], name]
            examples = self.pairs(members[truth], random.choices(range(X), k=self.task.examples))
            yield torch.tensor([*prompt, *[X + hcg.PAD] * 4, *examples, names[truth]])


def compare(workload: str) -> list[str]:
    cell = cell_of(workload)
    stack, loader = make_stack(Engine("cpu"), cell, 1), iter(DataLoader(PythonPrompts(cell.task), cell["batch"]))
    methods = (lambda: len(stack.draw(cell, range(stack.block)).inputs), lambda: len(next(loader)))
    native, python = zip(*[[throughput(method, 0.5) for method in methods] for _ in range(6)][1:])
    ratio = statistics.median(native) / statistics.median(python)
    return [f"{workload} ({cell.layout.tokens + 1} tokens)", with_spread(native), with_spread(python), f"{ratio:.0f}x"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"{describe_machine()}; prompts per second on one core, as the trainer receives them\n")
    print(markdown(["Prompt", "fasticl", "Python loader", "Ratio"], [compare("hcg-laptop"), compare("hcg-paper")]))
