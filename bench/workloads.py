"""The presets that the benchmarks time, and the arithmetic that one training step of each needs."""

import math
from typing import Any

import fasticl
from fasticl.backends.cpu.shared_prefix import Sharing, sharing_of
from fasticl.grid.cell import Cell
from fasticl.tasks.prompts import Prompts
from fasticl_kernels.philox import Stream

WORKLOADS = {  # each is a task, a model and a preset
    "cap-laptop": ("cap", "transformer", "laptop"),
    "hcg-laptop": ("hcg", "transformer", "laptop"),
    "cap-small": ("cap", "transformer", "small"),
    "hcg-small": ("hcg", "transformer", "small"),
    "cap-paper": ("cap", "transformer", "paper"),
    "hcg-paper": ("hcg", "transformer", "paper"),
    "mamba-laptop": ("hcg", "mamba", "laptop"),
    "mamba-small": ("hcg", "mamba", "small"),
    "mamba-paper": ("hcg", "mamba", "paper"),
    "lstm-laptop": ("hcg", "lstm", "laptop"),
    "garg-small": ("garg", "transformer", "small"),
    "raventos-small": ("raventos", "transformer", "small"),
    "bursty-laptop": ("bursty", "transformer", "laptop"),
    "bursty-small": ("bursty", "transformer", "small"),
    "markov-laptop": ("markov", "transformer", "laptop"),
    "markov-small": ("markov", "transformer", "small"),
    "markov-paper": ("markov", "transformer", "paper"),
}
WITH_BASELINES = [name for name, (task, _, _) in WORKLOADS.items() if task in ("cap", "hcg")]


def cell_of(workload: str, **settings: Any) -> Cell:
    """Return the cell that a workload's preset trains, with any `settings` in place of the preset's."""
    task, model, preset = WORKLOADS[workload]
    return fasticl.Grid(task, model=model, preset=preset, **settings).cells[0]


def prompts_of(cell: Cell) -> Prompts:
    """Return one batch of the cell's training prompts."""
    return cell.task.draw(fasticl.Random(0, Stream.TRAIN, range(1), cell["batch"]))


def shared_prefix(cell: Cell) -> Sharing | None:
    """Return how the cell's prompts share a prefix that needs computing only once, or None if they do not.

    With dropout, each prompt masks its copy of a prefix differently.
    """
    return None if cell.settings.get("dropout") else sharing_of(prompts_of(cell), cell["batch"])


def flops(cell: Cell) -> float:
    """Count the floating-point operations of one model-step on `cpu`.

    Each multiply-add of a matrix product or of the scan counts as two. The count leaves out what is never computed
    (attention above the diagonal, the last layer's unread positions, and all but one copy of a shared prefix), what is
    not useful work (the look-up of token ids and the recomputed scan), and all norms, exponentials and the optimiser.

    There is one exception. Mamba's first projection is counted for every token, as the model defines it, although the
    kernel replaces it by a look-up table if the inputs are token ids.
    """
    layout, D, layers, sharing = cell.layout, cell["width"], cell["layers"], shared_prefix(cell)
    # How many times a step computes each position of a prompt.
    copies = [cell["batch"] // (sharing.queries if sharing and t < sharing.prefix else 1) for t in range(layout.tokens)]
    tokens, reads = sum(copies), sum(copies[layout.read])
    if cell["model"] == "transformer":
        per_query = (2 + 2 * cell["mlp_ratio"]) * D * D
        keys = [count * (t + 1) for t, count in enumerate(copies)]
        pairs = (layers - 1) * sum(keys) + sum(keys[layout.read])
        body = layers * tokens * 2 * D * D + ((layers - 1) * tokens + reads) * per_query + 2 * D * pairs
    elif cell["model"] == "mamba":
        E, N = cell["expand"] * D, cell["state"]
        body = layers * tokens * E * (3 * D + cell["conv"] + 2 * math.ceil(D / 16) + 2 * N + 2 * N)
    else:
        body = layers * tokens * 8 * D * D
    embedding = 0 if layout.symbols else 2 * tokens * layout.features * D  # forward, and the weights' gradient
    return 2.0 * (3 * (body + reads * D * layout.outputs) + embedding)
