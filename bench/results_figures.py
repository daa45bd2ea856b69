"""Draws the figures of docs/results.md: our stored results beside the published ones, in the authors' own style."""

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from bench.published import cap_figure, cap_loss, guidance_figure

MODELS = {"transformer": "Transformer", "mamba": "Mamba", "lstm": "LSTM", "gru": "GRU"}
COLOURS = dict(zip(MODELS, ("C0", "C1", "C2", "C3")))  # as Lin et al. colour them
TESTS = {"id-class": "Accuracy on ID classes", "ood-class": "Accuracy on OOD classes"}


def published_spread(phi: float) -> float:
    """Return the spread of the published losses over the twelve bands of Figure 2A."""
    losses = [cap_loss(phi, delta) for delta in range(10, 176, 15)]
    return float(np.std(losses) / np.mean(losses))


def _draw_losses(axes: Axes, losses: pd.DataFrame, title: str) -> None:
    for delta, line in losses.groupby("delta"):
        colour = colormaps["copper_r"]((line["delta"].iloc[0] - 10) / 165)
        axes.plot(line["phi"], line["mse"], "o-", color=colour, mfc="white", ms=4, lw=1, label=f"{delta}°")
    axes.set(title=title, yscale="log", ylim=(1e-4, 6), ylabel="Test loss (mean squared error)")


def cap_transition(small: pd.DataFrame) -> Figure:
    """Return Figures 2A and 13 of Goddard et al., as published and for the small models."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    published, ours, spread = figure.subplots(1, 3)
    _draw_losses(published, cap_figure(), "Published")
    medians = small[small["delta"] > 0].groupby(["delta", "phi"])["mse"].median().reset_index()
    _draw_losses(ours, medians, f"small preset, median of {small['seed'].nunique()} seeds")
    ours.legend(title="δ", fontsize=7, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    seeds = small[small["delta"] == 0].groupby("phi")["spread"].agg(["median", "min", "max"])
    spread.plot(seeds.index, [published_spread(phi) for phi in seeds.index], "ko-", ms=4, label="From Figure 2A")
    spread.plot(seeds.index, seeds["median"], "o-", ms=4, label="small preset")
    spread.fill_between(seeds.index, seeds["min"], seeds["max"], alpha=0.2)
    spread.axhline(0.5, color="grey", ls=":")
    spread.set(title="Spread over δ", yscale="log", ylabel="Standard deviation over mean")
    spread.legend(fontsize=8, frameon=False, loc="lower left")
    for axes in (published, ours, spread):
        axes.axvline(120, color="grey", ls="--", lw=1)
        axes.set(xlabel="Half-angle φ of the training cap (°)", xticks=range(0, 181, 45))
    return figure


def paper_curves(ours: pd.DataFrame) -> Figure:
    """Return Figure 7 of Lin et al., one model to a column, with each of our seeds drawn over it."""
    figure = Figure(figsize=(11, 5), layout="constrained")
    panels, published = figure.subplots(2, 4, sharex=True, sharey=True), guidance_figure(7)
    for row, (test, label) in zip(panels, TESTS.items()):
        row[0].set(ylabel=label, ylim=(0, 1.04), xscale="log")
        for axes, model in zip(row, MODELS):
            theirs = published[(published["model"] == model) & (published["test"] == test)]
            axes.plot(theirs["step"], theirs["accuracy"], color=COLOURS[model], lw=3)
            axes.fill_between(theirs["step"], theirs["lowest"], theirs["highest"], color=COLOURS[model], alpha=0.2)
            for _, run in ours[(ours["model"] == model) & (ours["test"] == test)].groupby("seed"):
                axes.plot(run["step"], run["accuracy"], "k.-", lw=0.8)
    lines = [Line2D([], [], color="grey", lw=3), Line2D([], [], color="black", marker=".", lw=0.8)]
    labels = ["Published: mean and range of four runs", "fasticl, paper preset: each seed"]
    figure.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)
    for top, bottom, (model, name) in zip(panels[0], panels[1], MODELS.items()):
        top.set_title(name if (ours["model"] == model).any() else f"{name} (published only)", fontsize=11)
        bottom.set_xlabel("Training step")
        bottom.xaxis.set_minor_formatter(NullFormatter())
    return figure


def small_curves(ours: pd.DataFrame) -> Figure:
    """Return the learning curve of each seed of the small guidance models."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    panels = figure.subplots(2, 4, sharex="col", sharey=True)
    for row, (test, label) in zip(panels, TESTS.items()):
        row[0].set(ylabel=label, ylim=(0, 1.04))
        for axes, model in zip(row, MODELS):
            for _, run in ours[(ours["model"] == model) & (ours["test"] == test)].groupby("seed"):
                axes.plot(run["step"], run["accuracy"], color=COLOURS[model], lw=1, alpha=0.7)
    for top, bottom, name in zip(panels[0], panels[1], MODELS.values()):
        top.set_title(name)
        bottom.set_xlabel("Training step")
        bottom.locator_params(axis="x", nbins=4)
    return figure
