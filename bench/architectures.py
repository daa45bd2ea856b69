"""Compares compiled modules with a plain PyTorch loop and with vmap under torch.compile, on one core.

All three run the same module, with the laptop preset's batch size, AdamW and clipping. The baselines are given a
finished batch, whereas fasticl generates its data.

The rows transformer, mamba, lstm and gru compare each hand-written kernel with the same module compiled. Those that
start with small- do so at the `small` guidance preset, with its batch size and its shared prefix.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import click
import torch

import fasticl
from bench import baselines, library_models
from bench.machine import describe_machine, figure, markdown
from bench.speed import Step, fasticl_step, keep_freed_memory, throughput
from fasticl.backends.choose import choose
from fasticl.backends.cpu import cpu_stack
from fasticl.grid.cell import Cell

_MY_MODELS = Path(__file__).parents[1] / "docs/examples/my_models.py"
_LIBRARIES = {
    "GPT2Model": library_models.Gpt2,
    "LlamaModel": library_models.Llama,
    "MambaModel": library_models.Mamba,
    "x-transformers": library_models.XTransformer,
    "nn.TransformerEncoder": library_models.Encoder,
}
_WIDE = dict(width=64, examples=50)
_HAND_WRITTEN: dict[str, dict[str, Any]] = {
    **{name: dict(model=name) for name in cpu_stack.MODELS},
    **{f"small-{name}": dict(task="hcg", preset="small", model=name) for name in cpu_stack.MODELS},
}
# For each row: its settings, and those of the built-in model whose hand-written kernels it is compared with, if any.
ROWS: dict[str, tuple[dict[str, Any], dict[str, Any] | None]] = {
    "copy": (dict(model=f"{_MY_MODELS}:Transformer"), {}),
    "looped": (dict(model=f"{_MY_MODELS}:Looped"), None),
    **{f"positions={kind}": (dict(positions=kind), None) for kind in ("sinusoidal", "rope", "alibi", "none")},
    "activation=swiglu": (dict(activation="swiglu"), None),
    **{f"norm={kind}": (dict(norm=kind), None) for kind in ("rms", "none")},
    "mlp_ratio=0": (dict(mlp_ratio=0), None),
    "attention=linear": (dict(attention="linear"), None),
    "deltanet": (dict(model="deltanet"), None),
    "mamba2": (dict(model="mamba2"), None),
    "mamba+attention": (dict(blocks="mamba+attention"), None),
    "linear-attention": (dict(model="linear-attention"), None),
    "mlp": (dict(model="mlp"), None),
    **{name: (settings, settings) for name, settings in _HAND_WRITTEN.items()},
    **{name: (dict(model=model), None) for name, model in _LIBRARIES.items()},
    "wide-copy": (dict(model=f"{_MY_MODELS}:Transformer", **_WIDE), _WIDE),
}


def _cell(settings: dict[str, Any]) -> Cell:
    return fasticl.Grid(**dict[str, Any](preset="laptop", optimiser="adamw", lr=1e-4) | settings).cells[0]


def measure(name: str, rounds: int, seconds: float, with_vmap: bool) -> list[str]:
    """Time the module in `ROWS[name]` with each method, and return its row of the table."""
    torch.compiler.reset()  # torch.compile would otherwise refuse to compile a ninth version of the baseline
    settings, built_in = ROWS[name]
    cell, began = _cell(settings), time.perf_counter()
    with mock.patch.dict(cpu_stack.MODELS, clear=True):  # hides the hand-written kernels
        engine = choose("cpu", None, cell)
        build_seconds = time.perf_counter() - began
        assert engine.backend == "cpu", engine.why
        steps: dict[str, Step] = {"ours": fasticl_step(cell, "cpu")}
    steps["plain"] = baselines.plain_loop(cell, "cpu", cell.model.module)
    if with_vmap and name not in (*_HAND_WRITTEN, *_LIBRARIES):  # bench.speed times vmap for the first
        steps["vmap"] = baselines.compiled_vmap(cell, "cpu", 1 if "width" in settings else 8, cell.model.module)
    if built_in is not None:
        steps["hand"] = fasticl_step(_cell(built_in), "cpu")
    for step in [*steps.values()] * 2:
        step()
    by_round = [{method: throughput(step, seconds) for method, step in steps.items()} for _ in range(rounds)]

    def speed_up(method: str, form: str) -> str:
        if method not in steps:
            return ""
        return form.format(statistics.median(speeds["ours"] / speeds[method] for speeds in by_round))

    speed = figure(statistics.median(speeds["ours"] for speeds in by_round))
    return [
        name,
        speed,
        speed_up("plain", "{:.1f}x"),
        speed_up("vmap", "{:.1f}x"),
        speed_up("hand", "{:.0%}"),
        f"{build_seconds:.0f}",
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--rounds", default=5, type=click.IntRange(1), show_default=True, help="Times to run each method.")
@click.option(
    "--seconds", default=0.5, type=click.FloatRange(0), show_default=True, help="Seconds per method and round."
)
@click.option("--vmap/--no-vmap", default=True, help="Include vmap, whose compilation takes most of the time.")
def main(names: tuple[str, ...], rounds: int, seconds: float, vmap: bool) -> None:
    torch.set_num_threads(1)
    keep_freed_memory()
    head = ["Module", "Model-steps a second", "Over loop", "Over vmap", "Of hand-written", "Build, s"]
    click.echo(f"{describe_machine()}\n\n{markdown(head, [])}")
    with tempfile.TemporaryDirectory() as os.environ["FASTICL_CACHE"]:
        for name in names or ROWS:
            click.echo(markdown(measure(name, rounds, seconds, vmap), []).splitlines()[0])


if __name__ == "__main__":
    main()
