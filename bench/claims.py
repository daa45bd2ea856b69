"""Makes docs/results.md from the findings in docs/results/. Given a folder of `reproduce --all`, it takes its first.

    python -m bench.claims runs/all-small

A recipe's findings are replaced only by ones that decide at least as many of its claims.
"""

import shutil
import sys
from pathlib import Path

import msgspec

from fasticl.api.reproducing import FINDINGS
from fasticl.results.claims import FAILS, HOLDS
from fasticl.results.findings import Findings, page

DOCS = Path(__file__).parents[1] / "docs"
INTRODUCTION = """\
They are those of Goddard et al. on task diversity and of Lin et al. on guidance,
each judged on its paper's own task at the `small` preset, on seeds from 0.
The models are far smaller than the papers', so a claim that fails here says
nothing against its paper. No `paper` preset has been trained to the end.
[Recipes](recipes.md#verdicts) has the rules.

`fasticl reproduce --all "task diversity,guidance" --preset small` made these, on two cores of an AMD EPYC (Zen 3).
It had under two hours, and most of the open claims have not been trained at all.
`python -m bench.claims` writes this page from [each seed's values](results)."""


def read(path: Path) -> Findings:
    return msgspec.json.decode(path.read_bytes(), type=Findings)


def kept() -> list[Findings]:
    return [read(path) for path in sorted((DOCS / "results").glob(f"*/{FINDINGS}"))]


def _decided(findings: Findings) -> int:
    return sum(verdict.outcome in (HOLDS, FAILS) for verdict in findings.verdicts)


def take(source: Path) -> None:
    """One recipe's findings, and its headline figure."""
    findings, target = read(source), DOCS / "results" / source.parent.name / FINDINGS
    if target.exists() and _decided(read(target)) > _decided(findings):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(msgspec.json.encode(msgspec.structs.replace(findings, figures=[])) + b"\n")
    if findings.headline:
        shutil.copy(source.with_name(f"{findings.headline}.png"), target.parent)


def results_page() -> str:
    return page(kept(), INTRODUCTION, "results/")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for path in Path(folder).glob(f"*/{FINDINGS}"):
            take(path)
    (DOCS / "results.md").write_text(results_page(), encoding="utf-8")
