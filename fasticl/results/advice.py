"""What to tell a user whose models have diverged or have not settled."""

from fasticl.results.results import Results
from fasticl.settings.setting import format_settings

_MAX_NAMED = 10


def convergence_advice(results: Results) -> list[str]:
    unsettled = results.not_converged
    if unsettled.empty:
        return []
    words = "no better than a constant", "not yet using their context", "still learning fast"
    kinds = ", ".join(f"{count} {word}" for count, word in zip(unsettled.sum(), words) if count)
    without_context = results.cells.frame.loc[unsettled.index[unsettled["no_context"]]]
    head = " or --first-head previous" if "random" in list(without_context.get("first_head", ())) else ""
    return [
        f"{len(unsettled)} of {len(results.convergence_flags)} models have not settled ({kinds}; see unsettled.csv). "
        f"Try more --steps or a larger --batch{head}, with another --out."
    ]


def divergence_remedy(results: Results) -> str:
    return f"A lower --lr{'' if results.cells.frame['clip'].all() else ', or --clip 1,'} may help."


def divergence_advice(results: Results) -> list[str]:
    diverged = results.table("diverged")
    rows = diverged.frame[[*diverged.keys, "step"]].head(_MAX_NAMED).to_dict("records")
    places = [format_settings({name: value for name, value in row.items() if value == value}) for row in rows]
    lines = [f"Diverged, and left out of the results: {place}. {divergence_remedy(results)}" for place in places]
    if len(diverged.frame) > _MAX_NAMED:
        lines.append(f"{len(diverged.frame)} models diverged in all: see diverged.csv.")
    return lines
