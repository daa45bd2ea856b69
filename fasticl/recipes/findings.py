"""Defines the findings of a recipe's run, which findings.json stores, and renders them as a Markdown page."""

import statistics
from collections import Counter
from collections.abc import Sequence

import msgspec

from fasticl.recipes.claims import DECIDED, FAILS, HOLDS, MAX_SEEDS, NOT_TESTABLE, UNDECIDED, Verdict
from fasticl.settings.setting import format_duration, pluralise


class Comparison(msgspec.Struct):
    """One published value of a figure, with the value that was measured for each seed."""

    place: str  # the point of the figure, such as "phi=90"
    published: float
    seeds: list[float]


class Findings(msgspec.Struct):
    """The verdicts and figures of one recipe's run."""

    recipe: str
    description: str
    verdicts: list[Verdict]
    seconds_left: list[float]  # each claim's training time until a verdict is possible; 0 if it gets no more seeds
    figures: list[str] = []  # the names of the figures that were drawn
    headline: str = ""  # the figure to show at the top of the page
    comparisons: list[Comparison] = []  # the published values of the headline figure


def tally(findings: Sequence[Findings]) -> str:
    """Returns a sentence, without its full stop, that counts the claims by outcome."""
    outcomes = Counter(verdict.outcome for entry in findings for verdict in entry.verdicts)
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


def _headline(findings: Findings) -> list[str]:
    rows = [_comparison_row(comparison) for comparison in findings.comparisons]
    return [
        f"## {findings.description}",
        f"![{findings.recipe}, {findings.headline}]({findings.recipe}/{findings.headline}.png)",
        *([_table(["Point", "Published", "Our median", "Our range", "Seeds"], rows)] if rows else []),
    ]


def verdict_tables(findings: Sequence[Findings]) -> list[str]:
    """Returns the paragraphs that list the verdicts. Claims that cite a source are listed apart from the others."""
    pairs = [(entry.recipe, verdict) for entry in findings for verdict in entry.verdicts]
    models = list(dict.fromkeys(verdict.about for _, verdict in pairs if verdict.about))

    def row(recipe: str, verdict: Verdict) -> list[str]:
        return [
            f"`{recipe}`",
            f"{verdict.claim} ({verdict.source})" if verdict.source else verdict.claim,
            verdict.ours if verdict.seeds else "not trained",
            f"**{verdict.outcome}**" if verdict.outcome in DECIDED else verdict.outcome,
            str(models.index(verdict.about) + 1) if verdict.about else "",
        ]

    parts = [
        "Each number is the median over seeds, and the brackets give a 95% interval for that median. "
        "The last column refers to the list of models below."
    ]
    for title, is_cited in (("Published claims", True), ("Our own additions", False)):
        if rows := [row(recipe, verdict) for recipe, verdict in pairs if bool(verdict.source) == is_cited]:
            parts += [f"### {title}", _table(["Recipe", "Claim", "Our result", "Verdict", "Models"], rows)]
    return [*parts, "### Models", "\n".join(f"{number}. {about}" for number, about in enumerate(models, 1))]


def _what_is_needed(verdict: Verdict, seconds: float) -> str:
    if verdict.outcome == NOT_TESTABLE:
        return "another preset"
    if seconds:
        return format_duration(seconds)
    return f"more than {MAX_SEEDS} seeds" if verdict.converged else "models that converge"


def open_claims_table(findings: Sequence[Findings]) -> list[str]:
    """Returns the section that says what each undecided claim needs, or nothing if all are decided."""
    open_claims = [
        (seconds, [f"`{entry.recipe}`", verdict.claim, _what_is_needed(verdict, seconds)])
        for entry in findings
        for verdict, seconds in zip(entry.verdicts, entry.seconds_left)
        if verdict.outcome not in DECIDED
    ]
    if not open_claims:
        return []
    open_claims.sort(key=lambda pair: pair[0] or float("inf"))
    return [
        "## Open claims",
        f"This table lists {pluralise(len(open_claims), 'open claim')}, cheapest first. Each time is the least further "
        "training that could decide the claim, estimated by timing steps on the machine that ran the recipe. "
        "Claims that use the same cells share that time.",
        _table(["Recipe", "Claim", "Needs"], [row for _, row in open_claims]),
    ]


def _links(findings: Sequence[Findings]) -> list[str]:
    lines = [
        f"- `{entry.recipe}`: " + ", ".join(f"[{name}]({entry.recipe}/{name}.png)" for name in entry.figures)
        for entry in findings
        if entry.figures
    ]
    return ["## Figures", "\n".join(lines)] if lines else []


def page(findings: Sequence[Findings]) -> str:
    """Returns the page of results in Markdown, for the folder that holds the recipes' folders."""
    parts = ["# Results", f"{tally(findings)}."]
    parts += [part for entry in findings if entry.headline for part in _headline(entry)]
    parts += ["## Verdicts", *verdict_tables(findings), *open_claims_table(findings), *_links(findings)]
    return "\n\n".join(filter(None, parts)) + "\n"
