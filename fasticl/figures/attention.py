"""One prompt's maps of attention."""

from typing import Any

from matplotlib.figure import Figure

from fasticl.figures import style
from fasticl.results.results import Results

_MOST_MAPS = 16


def draw_attention(results: Results, maps: list[Any], place: dict[str, Any], tokens: list[int] | None) -> Figure:
    """`maps` has an array [heads, queries, keys] for each layer."""
    every = [(f"layer {layer}, head {head}", own) for layer, heads in enumerate(maps) for head, own in enumerate(heads)]
    shown = style.evenly(every, _MOST_MAPS)
    figure, axes = style.panel_grid(len(shown), (3.0, 3.0), 0.8)
    for ax, (title, weights) in zip(axes, shown):
        image = ax.imshow(weights, cmap="magma", vmin=0, vmax=1)
        ax.set_title(title, fontsize=9)
        ax.set(xlabel="key", ylabel="query" if style.is_leftmost(ax) else "")
        for axis in (ax.xaxis, ax.yaxis) if tokens and len(tokens) <= 32 else ():
            axis.set_ticks(range(len(weights)), map(str, tokens or ()), fontsize=5)
    figure.colorbar(image, ax=axes, label="attention", shrink=0.6)
    style.caption(figure, results, style.Names(results).label(place), style.part_of(shown, every, "heads"))
    return figure
