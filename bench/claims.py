"""Makes docs/results.md from the findings in docs/results/. Given a folder of `reproduce --all`, it takes its first.

    python -m bench.claims runs/all-small

So the claims can be decided over several runs. A kept verdict stays if the new one is about the same models and has
fewer seeds, whichever way either falls. A recipe's figure stays likewise.
"""

import shutil
import sys
from pathlib import Path

import msgspec

from fasticl.recipes.findings import Findings, page
from fasticl.recipes.reproduce import FINDINGS

DOCS = Path(__file__).parents[1] / "docs"
INTRODUCTION = """\
They are those of Goddard et al. on task diversity and of Lin et al. on guidance,
each judged on its paper's own task at the `small` preset, on seeds from 0.
The models are far smaller than the papers', so a claim that fails here says
nothing against its paper. No `paper` preset has been trained to the end.
[Recipes](recipes.md#verdicts) has the rules. A crossing given as "never" means that the typical seed
did not cross the claim's level, in the claim's direction, anywhere on the axis.

`fasticl reproduce --all "task diversity,guidance" --preset small` made these, a few claims at a time,
on two cores of an AMD EPYC (Zen 3 or 4). Some of the open claims have not been trained at all.
`python -m bench.claims` writes this page from [each seed's values](results)."""


def read(path: Path) -> Findings:
    return msgspec.json.decode(path.read_bytes(), type=Findings)


def kept() -> list[Findings]:
    return [read(path) for path in sorted((DOCS / "results").glob(f"*/{FINDINGS}"))]


def _values_shown(findings: Findings) -> int:
    return sum(len(comparison.seeds) for comparison in findings.comparisons)


def _keeps_its_figure(old: Findings, new: Findings) -> bool:
    about = {verdict.claim: verdict.about for verdict in old.verdicts}
    same_models = all(about.get(verdict.claim, verdict.about) == verdict.about for verdict in new.verdicts)
    return same_models and _values_shown(old) > _values_shown(new)


def merged(old: Findings, new: Findings) -> Findings:
    """A claim that only `old` has is kept."""
    rows = {verdict.claim: (verdict, seconds) for verdict, seconds in zip(old.verdicts, old.seconds_left)}
    for verdict, seconds in zip(new.verdicts, new.seconds_left):
        before = rows.get(verdict.claim, (verdict,))[0]
        if before.about != verdict.about or len(before.seeds) <= len(verdict.seeds):
            rows[verdict.claim] = verdict, seconds
    verdicts, seconds_left = map(list, zip(*rows.values()))
    shown = old if _keeps_its_figure(old, new) else new
    return msgspec.structs.replace(shown, verdicts=verdicts, seconds_left=seconds_left, figures=[])


def take(source: Path) -> None:
    """One recipe's findings, and its headline figure."""
    new, target = read(source), DOCS / "results" / source.parent.name / FINDINGS
    old = read(target) if target.exists() else new
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(msgspec.json.encode(merged(old, new)) + b"\n")
    if new.headline and not _keeps_its_figure(old, new):
        shutil.copy(source.with_name(f"{new.headline}.png"), target.parent)


def results_page() -> str:
    return page(kept(), INTRODUCTION, "results/")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for path in Path(folder).glob(f"*/{FINDINGS}"):
            take(path)
    (DOCS / "results.md").write_text(results_page(), encoding="utf-8")
