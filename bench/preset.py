"""The laptop preset against plain AdamW settings for the same model: loss inside the cap, on fresh tasks.

The preset was chosen on seeds 100 to 103, and is judged here on seeds 0 to 3.
"""

import tempfile
from typing import Any

import fasticl
from bench.machine import markdown

SETTINGS: dict[str, dict[str, Any]] = {
    "laptop preset": {},
    "AdamW": {"optimiser": "adamw", "lr": 2e-3, "steps": 8000, "embed_std": 0.3, "readout_std": 0.02},
}
ANGLES = [15, 30, 45, 90, 120, 180]

if __name__ == "__main__":
    rows = []
    for name, settings in SETTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            run = fasticl.train(fasticl.Grid(phi=ANGLES, seeds=4, preset="laptop", **settings), folder, quiet=True)
            losses = run.evaluate(tasks="fresh", prompts=4096, baselines=False).groupby("phi")["mse"].mean()
        rows.append([name, *(f"{loss:.2g}" for loss in losses)])
    print(markdown(["φ", *(f"{phi}°" for phi in ANGLES)], rows))
