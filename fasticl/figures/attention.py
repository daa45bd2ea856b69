"""Draws a model's attention maps for one prompt."""

from typing import Any

from matplotlib.figure import Figure

from fasticl.figures import layout, style
from fasticl.results.results import Results


def draw_attention(results: Results, maps: list[Any], settings: dict[str, Any], tokens: list[int] | None) -> Figure:
    """Draws a panel for each head. `maps` has an array [heads, queries, keys] for each layer."""
    panels = [
        (f"layer {layer}, head {head}", weights)
        for layer, heads in enumerate(maps)
        for head, weights in enumerate(heads)
    ]
    figure, axes = layout.panel_grid(len(panels), (3.0, 3.0) if len(panels) <= 16 else (2.0, 2.0))
    for ax, (title, weights) in zip(axes, panels):
        image = ax.imshow(weights, cmap="magma", vmin=0, vmax=1)
        layout.label_panel(ax, title, "key", "query")
        for axis in (ax.xaxis, ax.yaxis) if tokens and len(tokens) <= 32 and len(panels) <= 16 else ():
            axis.set_ticks(range(len(weights)), map(str, tokens or ()), fontsize=5)
    layout.colour_bar(figure, image, axes, "attention", shrink=0.6)
    style.caption(figure, results, style.ColumnNames(results).label(settings))
    return figure
