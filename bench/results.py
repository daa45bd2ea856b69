"""Stores the results of `bench.experiments` in docs/results/, and rewrites the tables and figures of docs/results.md.

    python -m bench.results runs/results/*

The page's prose is written by hand, so read it again afterwards. Only the text between its markers is replaced.
"""

import re
from collections import defaultdict
from pathlib import Path

import click
import pandas as pd

import fasticl
from bench import results_figures
from bench.experiments import DIAGRAM
from bench.machine import markdown
from bench.published import cap_loss, guidance_figure
from bench.results_figures import MODELS
from bench.stored_results import STORE, TABLES, store_folder, stored_findings, stored_table
from fasticl.recipes.findings import open_claims_table, tally, verdict_tables

PAGE = STORE.with_suffix(".md")
LEARNED, AT_CHANCE = 0.95, 0.25  # accuracies on unseen ID classes; a guess gets 0.125
LADDER_ANGLES = [90, 105, 120]


def _median_and_range(values: pd.Series, digits: str = ".2g") -> str:
    median, low, high = (format(value, digits) for value in (values.median(), values.min(), values.max()))
    return median if len(values) == 1 else f"{median} ({low} to {high})"


def _at_last_step(rows: pd.DataFrame, model: list[str]) -> pd.DataFrame:
    return rows[rows["step"] == rows.groupby(model)["step"].transform("max")]


def _rungs() -> dict[str, pd.DataFrame]:
    """Return each rung's last evaluations at the ladder's angles, from the small preset to the paper's."""
    rows = _at_last_step(stored_table("cap-rung"), TABLES["cap-rung"][0])
    rows = rows[rows["phi"].isin(LADDER_ANGLES)]
    return {rung: rows[rows["rung"] == rung] for rung in [*fasticl.Recipe("cap-ladder", "small").variants, "paper"]}


def ladder_table() -> str:
    """Return the loss opposite the pole and at the pole for each rung."""
    places = [*((phi, 175) for phi in LADDER_ANGLES), (90, 10)]
    lines = []
    for rung, ours in _rungs().items():
        losses = [ours[(ours["phi"] == phi) & (ours["delta"] == delta)]["mse"] for phi, delta in places]
        steps = ", ".join(f"{step:,}" for step in sorted(set(ours["step"])))
        cells = [_median_and_range(loss) if len(loss) else "not trained" for loss in losses]
        seeds = sorted({len(loss) for loss in losses if len(loss)})
        lines.append([f"`{rung}`", " or ".join(map(str, seeds)) or 0, steps, *cells])
    lines.append(["Published", 1, "58,000", *(f"{cap_loss(phi, delta):.2g}" for phi, delta in places)])
    return markdown(["Rung", "Seeds", "Steps", *(f"φ = {phi}°, δ = {delta}°" for phi, delta in places)], lines)


def ladder_spread_table() -> str:
    """Return the spread at each of the ladder's angles, for the rungs that have been trained."""
    lines = []
    for rung, ours in _rungs().items():
        models = ours.drop_duplicates(["phi", "seed"])  # every row of a model repeats its spread
        spreads = [models[models["phi"] == phi]["spread"] for phi in LADDER_ANGLES]
        if len(models):
            cells = [_median_and_range(spread, ".2f") if len(spread) else "not trained" for spread in spreads]
            lines.append([f"`{rung}`", *cells])
    lines.append(["Published", *(f"{results_figures.published_spread(phi):.2f}" for phi in LADDER_ANGLES)])
    return markdown(["Rung", *(f"Spread at φ = {phi}°" for phi in LADDER_ANGLES)], lines)


def paper_curves_table() -> str:
    """Return our accuracies beside the published ones, at each step that both have evaluated."""
    keys = ["model", "step", "test"]
    published, lines = guidance_figure(7).set_index(keys), []
    for (model, step), ours in stored_table("paper-guidance").groupby(keys[:2]):
        if (model, step, "id-class") in published.index:
            line = [MODELS[str(model)], f"{step:,}", ours["seed"].nunique()]
            for test in results_figures.TESTS:
                theirs = published.loc[[(model, step, test)]].iloc[0]
                line += [_median_and_range(ours[ours["test"] == test]["accuracy"], ".2f")]
                line += [f"{theirs['accuracy']:.2f} ({theirs['lowest']:.2f} to {theirs['highest']:.2f})"]
            lines.append(line)
    return markdown(["Model", "Step", "Our seeds", "ID, ours", "ID, published", "OOD, ours", "OOD, published"], lines)


def learning_table() -> str:
    """Return how many seeds of each small guidance model learn the task."""
    rows, lines = _at_last_step(stored_table("small-guidance"), ["model"]), []
    for model, name in MODELS.items():
        accuracy = rows[(rows["model"] == model) & (rows["test"] == "id-class")]["accuracy"]
        learned, at_chance = (accuracy >= LEARNED).sum(), (accuracy < AT_CHANCE).sum()
        lines.append([name, len(accuracy), learned, len(accuracy) - learned - at_chance, at_chance])
    head = ["Model", "Seeds", f"Learned: {LEARNED} or more", "Partly learned", f"Near chance: under {AT_CHANCE}"]
    return markdown(head, lines)


def provenance_table() -> str:
    """Return the commit and the processor of every stored result."""
    files = defaultdict(list)
    for stored in stored_findings():
        trained = [one.provenance for one in stored.verdicts if one.verdict.seeds]
        for key in dict.fromkeys((provenance.commit, provenance.processor) for provenance in trained):
            files[key].append(f"`{stored.recipe}`")
    for name in [*TABLES, DIAGRAM]:
        for commit, processor in stored_table(name)[["commit", "processor"]].drop_duplicates().to_numpy():
            files[commit, processor].append(f"[{name}.csv](results/{name}.csv)")
    return markdown(["Commit", "Machine", "Results"], [[*key, ", ".join(names)] for key, names in files.items()])


def page() -> str:
    """Return the page with the text between each `<!-- NAME -->` and `<!-- end -->` brought up to date."""
    findings = [stored.findings for stored in stored_findings()]
    parts = {
        "tally": f"{tally(findings)}.",
        "ladder": ladder_table(),
        "ladder-spread": ladder_spread_table(),
        "paper-curves": paper_curves_table(),
        "learning": learning_table(),
        "verdicts": "\n\n".join([*verdict_tables(findings), *open_claims_table(findings)]),
        "provenance": provenance_table(),
    }
    return re.sub(
        r"<!-- ([\w-]+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{parts[found[1]]}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folders: tuple[Path, ...]) -> None:
    for folder in folders:
        store_folder(folder)
    PAGE.write_text(page(), encoding="utf-8")
    figures = {
        "cap-transition": results_figures.cap_transition(stored_table("cap-rung").query("rung == 'preset'")),
        "paper-guidance": results_figures.paper_curves(stored_table("paper-guidance")),
        "small-guidance": results_figures.small_curves(stored_table("small-guidance")),
    }
    for name, figure in figures.items():
        figure.savefig(STORE / f"{name}.png", dpi=130)


if __name__ == "__main__":
    main()
