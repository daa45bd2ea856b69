"""Runs recipes (by default all) at the laptop preset, and prints the table of docs/results.md."""

import sys
import time

import fasticl
from bench.machine import markdown
from fasticl.settings.setting import duration

if __name__ == "__main__":
    rows = []
    for name in sys.argv[1:] or fasticl.Recipe.built_in():
        began, recipe = time.monotonic(), fasticl.Recipe(name, "laptop")
        verdicts = recipe.verdicts(recipe.run(quiet=True))
        head = f"`{name}` ({duration(time.monotonic() - began)})"
        for i, (claim, ours, holds) in enumerate(verdicts):
            rows.append(["" if i else head, claim, ours, "yes" if holds else "**no**"])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(markdown(["Recipe", "The paper's claim", "Our result", "Holds"], rows))
