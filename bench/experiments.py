"""Trains the experiments that docs/results.md reports, on seeds that played no part in choosing a preset or a claim.

    python -m bench.experiments small-guidance
    python -m bench.experiments small-cap
    python -m bench.experiments claims [--only cap-depth,hcg-loss] [--hours 8]
    python -m bench.experiments phase-diagram [--seeds 1000]
    python -m bench.experiments paper-guidance --only mamba [--seeds 1000,1001]
    python -m bench.experiments ladder [--only dropout,longer] [--phi 120]
    python -m bench.experiments paper-cap [--phi 105]

Each command resumes if it is run again. Run the first two before `claims`, which then reuses their cells. Everything
goes to runs/results/COMMIT, and `python -m bench.results` copies it into the manual, even during training.
The code must be committed, so that the criteria and the presets are fixed before their seeds are seen.
"""

import hashlib
import json
import subprocess
from pathlib import Path
from typing import Any

import click
import msgspec

import fasticl
from bench.machine import describe_machine
from fasticl.recipes.reproduce import recipes_matching

EXPERIMENTS = ["small-guidance", "small-cap", "claims", "phase-diagram", "paper-guidance", "ladder", "paper-cap"]
PAPERS = "task diversity,guidance"  # the words that select the two papers' recipes
FIRST_SEED = 1000
PROVENANCE, CRITERIA = "provenance.json", "criteria.json"
DIAGRAM = "cap-diagram"  # the name of the phase diagram's run folder, stored table and figure
# The authors evaluate every 32,768 steps. Their schedule does not depend on the number of steps, so these runs are the
# beginning of theirs.
PAPER_GUIDANCE_STEPS = {"mamba": 98_304, "lstm": 98_304, "gru": 98_304, "transformer": 262_144}


class Provenance(msgspec.Struct):
    """The code and the machine that produced a result."""

    commit: str
    processor: str


def current_provenance() -> Provenance:
    """Return the last commit that changed the product's code, and this machine. Uncommitted changes are refused."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(fasticl.__file__).parents[1]), *arguments, "--", "fasticl", "kernels"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    if git("status", "--porcelain"):
        raise click.ClickException("fasticl/ or kernels/ has changes that are not committed. Commit them first.")
    return Provenance(git("log", "-1", "--format=%h"), describe_machine())


def criteria_digest(name: str) -> str:
    """Return a digest of all that decides a recipe's verdicts at `small`: its claims, evaluations and models."""

    def without_words(claim: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in claim.items() if key not in ("says", "shows", "source")}
        return kept | {"also": [without_words(other) for other in claim.get("also", ())]}

    recipe = fasticl.Recipe(name, "small", seed=0)
    claims = [without_words(claim) for claim in msgspec.to_builtins(recipe.claims)]
    text = json.dumps([claims, recipe.evals, [cell.id for cell in recipe.grid.cells]], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def output_folder(parent: Path) -> Path:
    """Return this commit's folder, which holds the results of one machine only."""
    provenance = current_provenance()
    path = parent / provenance.commit / PROVENANCE
    if path.exists() and msgspec.json.decode(path.read_bytes(), type=Provenance) != provenance:
        raise click.ClickException(f"{path.parent} was trained on another machine. Give another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(provenance))
    return path.parent


def grids(
    experiment: str, only: list[str], first_seed: int, seeds: str | None, phi: str | None = None
) -> dict[str, fasticl.Grid]:
    """Return an experiment's grids, by the names of their run folders."""

    def seed(count: int) -> str | list[int]:
        return seeds or list(range(first_seed, first_seed + count))

    def guidance(preset: str, model: str, **settings: object) -> fasticl.Grid:
        return fasticl.Grid(task="hcg", model=model, preset=preset, test_sizes=8, **settings)

    if experiment == "small-guidance":
        return {
            f"{experiment}-{model}": guidance("small", model, seed=seed(12)) for model in only or PAPER_GUIDANCE_STEPS
        }
    if experiment == "paper-guidance":
        return {
            f"{experiment}-{model}": guidance(
                "paper", model, steps=steps, warmup=65_536, evals=steps // 8192, seed=seed(2 if steps > 10**5 else 4)
            )
            for model, steps in PAPER_GUIDANCE_STEPS.items()
            if model in (only or [model])
        }
    if experiment == "small-cap":
        return {"cap-rung-preset": fasticl.Grid(preset="small", phi="15:180:15", seed=seed(6))}
    if experiment == "phase-diagram":  # Goddard et al. average four seeds
        return {DIAGRAM: fasticl.Grid(preset="small", phi="15:180:15", n="4:2048", seed=seed(4))}
    if experiment == "paper-cap":
        return {"cap-rung-paper": fasticl.Grid(preset="paper", phi=phi or [105, 120], evals=29, seed=seed(1))}
    angles = {"phi": phi} if phi else {}
    rungs = fasticl.Recipe("cap-ladder", "small", seed=seed(3), **angles).variants
    return {f"cap-rung-{name}": grid for name, grid in rungs.items() if name in (only or [name])}


@click.command(help=__doc__)
@click.argument("experiment", type=click.Choice(EXPERIMENTS))
@click.option("--only", default="", help="The recipes, models or rungs to train.")
@click.option("--first-seed", default=FIRST_SEED, help="Raise this after a change to a claim or a preset.")
@click.option("--seeds", help="The seeds to train, for any experiment but `claims`.")
@click.option("--phi", help="The angles to train, for `ladder` and `paper-cap`.")
@click.option("--hours", type=float, help="The time limit of `claims`.")
@click.option("--out", type=Path, default=Path("runs/results"))
def main(
    experiment: str, only: str, first_seed: int, seeds: str | None, phi: str | None, hours: float | None, out: Path
) -> None:
    if experiment == "claims":
        out = output_folder(out)
        (out / CRITERIA).write_text(json.dumps({name: criteria_digest(name) for name in recipes_matching(PAPERS)}))
        fasticl.reproduce_all(only or PAPERS, preset="small", out=out, hours=hours, seed=first_seed)
        return
    chosen = grids(experiment, only.split(",") if only else [], first_seed, seeds, phi)
    if not chosen:
        raise click.ClickException(f"--only {only} selects nothing in {experiment}.")
    out = output_folder(out)
    for name, grid in chosen.items():
        fasticl.train(grid, out=out / name)


if __name__ == "__main__":
    main()
