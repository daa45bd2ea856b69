"""Keeps the measurements behind docs/results.md in docs/results/, each with its commit and its processor.

A verdict, or one model's results, always comes whole from one run. Results of different builds are never combined.
"""

import json
from pathlib import Path

import click
import msgspec
import pandas as pd

import fasticl
from bench.experiments import CRITERIA, DIAGRAM, PROVENANCE, Provenance, criteria_digest
from fasticl.figures.diagram import draw_diagram
from fasticl.recipes.claims import DECIDED, Verdict
from fasticl.recipes.findings import Findings
from fasticl.recipes.reproduce import FINDINGS

STORE = Path(__file__).parents[1] / "docs" / "results"
DELTAS = [0, *range(10, 176, 15)]  # the pole, and the bands that Goddard et al. draw
# For each stored table: the columns that identify a model, and the other columns.
TABLES = {
    "small-guidance": (["model", "seed"], ["step", "test", "accuracy"]),
    "paper-guidance": (["model", "seed"], ["step", "test", "accuracy"]),
    "cap-rung": (["rung", "phi", "seed"], ["step", "delta", "mse", "spread"]),
}


class StoredVerdict(msgspec.Struct):
    """One claim's verdict, with the run that it comes from and the training time that the claim still needs."""

    provenance: Provenance
    verdict: Verdict
    seconds_left: float

    @property
    def strength(self) -> tuple[int, bool]:
        """The order of two verdicts on one claim: more seeds are better, and then a decision is better than none."""
        return len(self.verdict.seeds), self.verdict.outcome in DECIDED


class StoredFindings(msgspec.Struct):
    """One recipe's verdicts. `criteria` is the digest of the claims and models that they were judged by."""

    recipe: str
    criteria: str
    verdicts: list[StoredVerdict]

    @property
    def seeds(self) -> set[int]:
        return {seed for stored in self.verdicts for seed in stored.verdict.seeds}

    @property
    def findings(self) -> Findings:
        """The verdicts in the form that fasticl's tables take."""
        verdicts = [stored.verdict for stored in self.verdicts]
        return Findings(self.recipe, "", verdicts, [stored.seconds_left for stored in self.verdicts])


def stored_findings(store: Path = STORE) -> list[StoredFindings]:
    paths = sorted((store / "claims").glob("*.json"))
    return [msgspec.json.decode(path.read_bytes(), type=StoredFindings) for path in paths]


def stored_table(name: str, store: Path = STORE) -> pd.DataFrame:
    return pd.read_csv(store / f"{name}.csv", dtype={"commit": str})


def store_findings(findings: Findings, criteria: str, provenance: Provenance, store: Path = STORE) -> None:
    """Store each of a recipe's verdicts, unless a stronger one is stored for the same criteria.

    A recipe's claims can therefore be trained on different machines, and a partial run erases nothing.
    """
    verdicts = [StoredVerdict(provenance, *pair) for pair in zip(findings.verdicts, findings.seconds_left)]
    new = StoredFindings(findings.recipe, criteria, verdicts)
    old = next((stored for stored in stored_findings(store) if stored.recipe == new.recipe), None)
    if old and old.criteria == criteria:
        new.verdicts = [max(pair, key=lambda stored: stored.strength) for pair in zip(new.verdicts, old.verdicts)]
    elif old and old.seeds & new.seeds:
        raise click.ClickException(
            f"The claims or the models of {new.recipe} have changed since its seeds were seen. "
            f"Run it again with --first-seed {max(old.seeds) + 1}."
        )
    (store / "claims").mkdir(parents=True, exist_ok=True)
    (store / "claims" / f"{new.recipe}.json").write_bytes(msgspec.json.encode(new) + b"\n")


def store_rows(name: str, rows: pd.DataFrame, store: Path = STORE) -> None:
    """Add models' rows to a table. If it has a model already, the run that got further is kept, or else the new one."""
    model, values = TABLES[name]
    runs = [stored_table(name, store), rows] if (store / f"{name}.csv").exists() else [rows]
    both = pd.concat([run.assign(run=number) for number, run in enumerate(runs)], ignore_index=True)
    kept = both.sort_values(["step", "run"]).drop_duplicates(model, keep="last")[[*model, "run"]]
    table = both.merge(kept).sort_values([*model, *values[:2]])[[*model, *values, "commit", "processor"]]
    table.to_csv(store / f"{name}.csv", index=False, float_format="%.4g", lineterminator="\n")


def store_diagram(run: fasticl.Run, provenance: Provenance, store: Path = STORE) -> None:
    """Store a phase diagram as fasticl draws it, with each seed's scores and the phase of their mean.

    Nothing is stored until every cell is trained, or if the stored diagram has more seeds.
    """
    scores, path = run.table("scores"), store / f"{DIAGRAM}.csv"
    if len(scores) < len(run.table("cells")) or (path.exists() and len(scores) < len(stored_table(DIAGRAM, store))):
        return
    rows = scores.merge(run.phases()[["phi", "n", "phase"]]).assign(**msgspec.structs.asdict(provenance))
    rows.to_csv(path, index=False, float_format="%.4g", lineterminator="\n")
    draw_diagram(run.data).savefig(path.with_suffix(".png"), dpi=130)


def _evaluations(folder: Path) -> pd.DataFrame:
    """Return every evaluation so far in a run folder, including those of cells that are still training."""
    results = fasticl.Run(folder).data
    finished = results.table("training" if "training" in results.makers() else "results")
    if "step" not in finished.frame:  # the only evaluation is at the last step
        finished = finished.having(["steps"])
    parts = [finished.frame.rename(columns={"steps": "step"}), results.table("under-way").frame]
    return pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)


def store_folder(folder: Path, store: Path = STORE) -> None:
    """Store everything that `bench.experiments` has written to the folder of one commit."""
    provenance = msgspec.json.decode((folder / PROVENANCE).read_bytes(), type=Provenance)
    for path in sorted(folder.glob(f"*/{FINDINGS}")):
        findings = msgspec.json.decode(path.read_bytes(), type=Findings)
        criteria = json.loads((folder / CRITERIA).read_text())[findings.recipe]
        if criteria == criteria_digest(findings.recipe):  # otherwise the recipe has changed since this run
            store_findings(findings, criteria, provenance, store)
    if (folder / DIAGRAM).exists():
        store_diagram(fasticl.Run(folder / DIAGRAM), provenance, store)
    for name in TABLES:
        for run_folder in sorted(folder.glob(f"{name}-*")):
            if (rows := _evaluations(run_folder)).empty:
                continue
            if name == "cap-rung":
                losses = rows.groupby(["phi", "seed", "step"])["mse"]
                rows["spread"] = losses.transform("std", ddof=0) / losses.transform("mean")
                rows = rows[rows["delta"].isin(DELTAS)].assign(rung=run_folder.name.removeprefix(f"{name}-"))
            store_rows(name, rows.assign(**msgspec.structs.asdict(provenance)), store)
