"""Writes docs/results.md from the findings that are stored in docs/results/.

    python -m bench.claims runs/all-small

Each argument is an output folder of `fasticl reproduce --all`. Its findings are first merged into the stored ones, so
the claims can be decided over several runs. A stored verdict is kept if the new one is about the same models and has
fewer seeds, whatever the two outcomes are. The same rule applies to a recipe's figure.
"""

import shutil
import sys
from pathlib import Path

import msgspec

from fasticl.recipes.findings import Findings, page
from fasticl.recipes.reproduce import FINDINGS

DOCS = Path(__file__).parents[1] / "docs"
INTRODUCTION = """\
The claims come from Goddard et al. on task diversity and from Lin et al. on
hypothesis-class guidance. Each is checked on its paper's own task at the `small` preset, with seeds from 0.
The models are far smaller than the papers' models, so a claim that fails here is no evidence against its paper.
No `paper` preset has been trained to the end.

[The recipe file](reference/recipe-file.md#verdicts) gives the rules for verdicts. A crossing of "never" means that
the median seed did not cross the claim's level, in the claim's direction, anywhere on the axis.
[Tasks](reference/tasks.md) defines the quantities, such as φ, δ and the spread. [Presets](reference/presets.md)
describes the models, including their planted first head, their local attention bias and their shared prefixes.

The results were measured with `fasticl reproduce --all "task diversity,guidance" --preset small`, a few claims at a
time, on two cores of an AMD EPYC (Zen 3 or 4). Some of the open claims have not been trained at all.
`python -m bench.claims` writes this page from [each seed's stored values](results)."""


def read(path: Path) -> Findings:
    return msgspec.json.decode(path.read_bytes(), type=Findings)


def kept() -> list[Findings]:
    """Returns the findings that are stored in docs/results/."""
    return [read(path) for path in sorted((DOCS / "results").glob(f"*/{FINDINGS}"))]


def _values_shown(findings: Findings) -> int:
    return sum(len(comparison.seeds) for comparison in findings.comparisons)


def _keeps_its_figure(old: Findings, new: Findings) -> bool:
    """Returns whether the stored figure is about the same models as the new one, and shows more values."""
    about = {verdict.claim: verdict.about for verdict in old.verdicts}
    same_models = all(about.get(verdict.claim, verdict.about) == verdict.about for verdict in new.verdicts)
    return same_models and _values_shown(old) > _values_shown(new)


def merged(old: Findings, new: Findings) -> Findings:
    """Merges new findings into stored ones. A claim that only `old` has is kept."""
    rows = {verdict.claim: (verdict, seconds) for verdict, seconds in zip(old.verdicts, old.seconds_left)}
    for verdict, seconds in zip(new.verdicts, new.seconds_left):
        before = rows.get(verdict.claim, (verdict,))[0]
        if before.about != verdict.about or len(before.seeds) <= len(verdict.seeds):
            rows[verdict.claim] = verdict, seconds
    verdicts, seconds_left = map(list, zip(*rows.values()))
    shown = old if _keeps_its_figure(old, new) else new
    return msgspec.structs.replace(shown, verdicts=verdicts, seconds_left=seconds_left, figures=[])


def import_findings(source: Path) -> None:
    """Merges one recipe's findings.json into docs/results/, and copies its headline figure if that is to be shown."""
    new, target = read(source), DOCS / "results" / source.parent.name / FINDINGS
    old = read(target) if target.exists() else new
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(msgspec.json.encode(merged(old, new)) + b"\n")
    if new.headline and not _keeps_its_figure(old, new):
        shutil.copy(source.with_name(f"{new.headline}.png"), target.parent)


def results_page() -> str:
    # Some stored verdicts say "settled" for what the manual calls "converged".
    return page(kept(), INTRODUCTION, "results/").replace("have not settled", "have not converged")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for path in Path(folder).glob(f"*/{FINDINGS}"):
            import_findings(path)
    (DOCS / "results.md").write_text(results_page(), encoding="utf-8")
