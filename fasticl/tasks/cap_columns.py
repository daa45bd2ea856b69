"""How the columns of the cap tasks are shown and searched, and the chart that these tasks draw."""

from fasticl.tasks.base_columns import Column, TaskChart

KEY = "delta"  # the column that names an evaluation condition

COLUMNS = {
    "phi": Column(
        "training cap φ (degrees)",
        symbol="φ",
        unit="°",
        scale="linear",
        tick_step=45,
        diagram_axis="y",
        resolution=5.0,
        coarse_sweep="coarse angles to start from, like --phi 30:180:30",
    ),
    "delta": Column("test angle δ (degrees)", symbol="δ", unit="°", tick_step=45, summary_values=(0, 90, 175)),
    "radius": Column("task radius R"),
    "arc": Column("position between two pool tasks"),
    "spread": Column("spread over δ (std / mean)"),
    "in_cap_bound": Column("in-cap bound"),
    "excess_over_dmmse": Column("loss minus dMMSE's, normalised"),
    "loss_id": Column("loss at δ = 0°, normalised"),
    "loss_ood": Column("loss at δ = 175°, normalised"),
}

CHARTS = (TaskChart("loss-vs-delta", "delta", lines=("phi",)),)
