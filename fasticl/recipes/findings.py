"""What is kept of a recipe's run, apart from its models, and the page that sets it out."""

import statistics
from collections import Counter
from collections.abc import Sequence

import msgspec

from fasticl.recipes.claims import FAILS, HOLDS, NOT_TESTABLE, UNDECIDED, Verdict
from fasticl.settings.setting import format_duration, pluralise


class Comparison(msgspec.Struct):
    """One published value of a figure, and ours in each seed."""

    place: str
    published: float
    seeds: list[float]


class Findings(msgspec.Struct):
    recipe: str
    description: str
    verdicts: list[Verdict]
    seconds_left: list[float]  # for each claim, until its next verdict could come; 0 if no seeds are to be added
    figures: list[str] = []  # the names of those that are drawn
    headline: str = ""  # one of them
    comparisons: list[Comparison] = []  # of the headline


def tally(findings: Sequence[Findings]) -> str:
    outcomes = Counter(verdict.outcome for own in findings for verdict in own.verdicts)
    remaining = outcomes[UNDECIDED] + outcomes[NOT_TESTABLE]
    return f"Of {outcomes.total()} claims, {outcomes[HOLDS]} hold, {outcomes[FAILS]} fail and {remaining} remain open"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines)


def _comparison_row(comparison: Comparison) -> list[str]:
    values = sorted(comparison.seeds)
    if not values:
        return [comparison.place, f"{comparison.published:g}", "not trained", "", "0"]
    median = statistics.median(values)
    span = f"{values[0]:.3g} to {values[-1]:.3g}"
    return [comparison.place, f"{comparison.published:g}", f"{median:.3g}", span, str(len(values))]


def _headline(findings: Findings, folder: str) -> list[str]:
    rows = [_comparison_row(comparison) for comparison in findings.comparisons]
    return [
        f"## {findings.description}",
        f"![{findings.recipe}, {findings.headline}]({folder}{findings.recipe}/{findings.headline}.png)",
        *([_table(["Where", "Published", "Our median", "Our range", "Seeds"], rows)] if rows else []),
    ]


def _verdicts(findings: Sequence[Findings]) -> list[str]:
    models = list(dict.fromkeys(verdict.about for own in findings for verdict in own.verdicts if verdict.about))
    rows = [
        [
            "" if index else f"`{own.recipe}`",
            verdict.claim,
            verdict.ours if verdict.seeds else "not trained",
            f"**{verdict.outcome}**" if verdict.outcome in (HOLDS, FAILS) else verdict.outcome,
            str(models.index(verdict.about) + 1) if verdict.about else "",
        ]
        for own in findings
        for index, verdict in enumerate(own.verdicts)
    ]
    return [
        "## Every claim",
        "A number is the median over seeds, and its brackets hold the true median 95 times in 100.",
        _table(["Recipe", "Claim", "Our result", "Verdict", "Models"], rows),
        "\n".join(f"{number}. {about}" for number, about in enumerate(models, 1)),
    ]


def _why_open(verdict: Verdict, seconds: float) -> str:
    if verdict.outcome == NOT_TESTABLE:
        return "another preset"
    return format_duration(seconds) if seconds else "more seeds would not help"


def _left(findings: Sequence[Findings]) -> list[str]:
    left = [
        (seconds, [f"`{own.recipe}`", verdict.claim, _why_open(verdict, seconds)])
        for own in findings
        for verdict, seconds in zip(own.verdicts, own.seconds_left)
        if verdict.outcome not in (HOLDS, FAILS)
    ]
    if not left:
        return []
    left.sort(key=lambda pair: pair[0] or float("inf"))
    return [
        "## What is left",
        f"{pluralise(len(left), 'claim')}, cheapest first. A time is the least that could decide one, estimated from "
        "timed steps on the machine of the run. Claims that read the same cells share it.",
        _table(["Recipe", "Claim", "Needs"], [row for _, row in left]),
    ]


def _links(findings: Sequence[Findings]) -> list[str]:
    lines = [
        f"- `{own.recipe}`: " + ", ".join(f"[{name}]({own.recipe}/{name}.png)" for name in own.figures)
        for own in findings
        if own.figures
    ]
    return ["## Figures", "\n".join(lines)] if lines else []


def page(findings: Sequence[Findings], introduction: str = "", folder: str = "") -> str:
    """In Markdown. `folder` leads from the page to each recipe's own."""
    parts = ["# Results", f"{tally(findings)}. {introduction}".strip()]
    parts += [part for own in findings if own.headline for part in _headline(own, folder)]
    return "\n\n".join(filter(None, [*parts, *_verdicts(findings), *_left(findings), *_links(findings)])) + "\n"
