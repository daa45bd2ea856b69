"""Draws the README's speed chart from the AVX2 table of training steps in docs/performance.md. It measures nothing."""

from itertools import takewhile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

DOCS = Path(__file__).parents[1] / "docs"
MACHINE = "two cores of an AMD EPYC (Zen 5, restricted to AVX2)"  # on which the table was measured
SPEED = "Model-steps a second"
BASELINES = {  # column: legend and colour
    "Over loop": ("a plain PyTorch loop", "#5b3a8e"),
    "Over vmap": ("vmap with torch.compile", "#2a9d96"),
    "Over JAX": ("JAX", "#e0b420"),
}
WORKLOADS = {
    "cap-laptop": "Transformer, regression, laptop",
    "hcg-laptop": "Transformer, guidance, laptop",
    "mamba-laptop": "Mamba, guidance, laptop",
    "lstm-laptop": "LSTM, guidance, laptop",
    "cap-small": "Transformer, regression, small",
    "hcg-small": "Transformer, guidance, small",
    "mamba-small": "Mamba, guidance, small",
    "cap-paper": "Transformer, regression, paper",
    "hcg-paper": "Transformer, guidance, paper",
    "mamba-paper": "Mamba, guidance, paper",
}

Table = dict[str, dict[str, str]]  # by workload, then by column


def read_table(page: str) -> Table:
    """Returns the page's first table under the heading "AVX2" that compares fasticl with every baseline."""
    lines = page.splitlines()
    lines = lines[lines.index("### AVX2") :]
    start = next(number for number, line in enumerate(lines) if all(column in line for column in BASELINES))
    header, _, *rows = (
        [entry.strip(" `") for entry in line.strip("|").split("|")]
        for line in takewhile(lambda line: line.startswith("|"), lines[start:])
    )
    return {row[0]: dict(zip(header, row)) for row in rows}


def draw(table: Table) -> Figure:
    """Returns a chart with a group of bars for each workload, and in each group a bar for each timed baseline."""
    figure = Figure(figsize=(8, 6.8), layout="constrained")
    axes, groups, height = figure.subplots(), np.arange(len(WORKLOADS)), 0.27
    for offset, (column, (legend, colour)) in enumerate(BASELINES.items(), start=-1):
        ratios = np.array([float(table[workload][column].rstrip("x×") or "nan") for workload in WORKLOADS])
        timed = ~np.isnan(ratios)
        bars = axes.barh(groups[timed] + offset * height, ratios[timed], height, label=legend, color=colour)
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=9)
    labels = [f"{name}\n{table[workload][SPEED].split()[0]} model-steps/s" for workload, name in WORKLOADS.items()]
    axes.set_yticks(groups, labels)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.axvline(1, color="0.3", linewidth=0.8, linestyle=":", zorder=0)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.set_xlabel("fasticl's training speed divided by the baseline's")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Speed-up over", loc="upper right", frameon=False, alignment="left")
    figure.suptitle(f"Training steps on {MACHINE}")
    return figure


def main() -> None:
    table = read_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    draw(table).savefig(DOCS / "images/speed.png", dpi=150)


if __name__ == "__main__":
    main()
