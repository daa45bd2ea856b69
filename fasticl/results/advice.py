"""Advice for a user whose models have diverged or have not converged."""

from fasticl.results.results import Results
from fasticl.settings.setting import format_settings

_MAX_NAMED = 10


def convergence_advice(results: Results) -> list[str]:
    """Returns a message that counts the models with each convergence flag, or no message if all have converged."""
    flags = results.not_converged
    if flags.empty:
        return []
    descriptions = "no better than a constant", "not yet using their context", "still learning fast"
    kinds = ", ".join(f"{count} {word}" for count, word in zip(flags.sum(), descriptions) if count)
    without_context = results.cells.frame.loc[flags.index[flags["no_context"]]]
    head_option = " or --first-head previous" if "random" in list(without_context.get("first_head", ())) else ""
    return [
        f"{len(flags)} of {len(results.convergence_flags)} models have not converged ({kinds}; see unsettled.csv). "
        f"Try more --steps or a larger --batch{head_option}, with another --out."
    ]


def divergence_remedy(results: Results) -> str:
    """Returns a sentence that suggests a lower learning rate, and clipping unless every cell already clips."""
    return f"A lower --lr{'' if results.cells.frame['clip'].all() else ', or --clip 1,'} may help."


def divergence_advice(results: Results) -> list[str]:
    """Returns a message for each of the first few diverged cells, and a total if there are more."""
    diverged = results.table("diverged")
    rows = diverged.frame[[*diverged.keys, "step"]].head(_MAX_NAMED).to_dict("records")
    labels = [format_settings({name: value for name, value in row.items() if value == value}) for row in rows]
    lines = [f"Diverged, and left out of the results: {label}. {divergence_remedy(results)}" for label in labels]
    if len(diverged.frame) > _MAX_NAMED:
        lines.append(f"{len(diverged.frame)} models diverged in all: see diverged.csv.")
    return lines
