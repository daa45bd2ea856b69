"""A Sphinx extension that completes the manual's Markdown pages while the site is built.

The pages must also read well on GitHub, which shows a Sphinx directive as a block of code. So a page marks the place
for generated text with a comment, `<!-- generated: NAME -->`, and links to files by their paths in the repository.
"""

import inspect
import math
import re
import textwrap
from pathlib import Path

import click

from fasticl.settings import catalog
from fasticl.settings.setting import format_value, option_name
from fasticl_cli.main import main

ROOT = Path(__file__).resolve().parents[2]


def escaped(text):
    """Turns plain help text into Markdown, in which options and text between backticks are code."""
    parts = re.split(r"(`[^`]+`|(?<![\w-])--[a-z][a-z-]*)", text)
    parts[0::2] = [re.sub(r"([\\*_<>\[\]])", r"\\\1", plain) for plain in parts[0::2]]
    parts[1::2] = [f"`{code.strip('`')}`" for code in parts[1::2]]
    return "".join(parts)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines)


def allowed_values(setting):
    choices = ", ".join(f"`{choice}`" for choice in setting.choices)
    fixed = {"choice": choices, "pattern": f"{choices}, joined by `+`", "switch": "`on`, `off`", "text": "text"}
    if setting.kind in fixed:
        return fixed[setting.kind]
    low, high = (f"{end:,.12g}" for end in (setting.low, setting.high))
    bounds = f"{'above' if setting.open_low else 'from'} {low}"
    if math.isfinite(setting.high):
        bounds += f" {'and below' if setting.open_high else 'up to'} {high}"
    other_form = {"pool": ", or `inf`", "span": ", or a span such as `7-9`", "times": ", or `log:K`"}
    return f"{'number' if setting.kind == 'real' else 'integer'} {bounds}{other_form.get(setting.kind, '')}"


def setting_entry(setting):
    aliases = [alias for alias, name in catalog.ALIASES.items() if name == setting.name]
    names = ", ".join(f"`{option_name(name)}`" for name in [setting.name, *aliases])
    meaning = escaped(setting.help)
    if setting.name in catalog.ACTS_IF:
        requirement = catalog.ACTS_IF[setting.name].words
        subject = "In a hybrid, it" if "--blocks" in requirement else "It"
        meaning += f" {subject} has an effect only if {escaped(requirement)}."
    default = f"`{format_value(setting.default)}`" if setting.default != "" else "none"
    return [names, f"{meaning}<br>*Values:* {allowed_values(setting)}. *Catalog default:* {default}."]


def settings():
    """A table for each group of the catalog of settings."""
    return "\n\n".join(
        f"### {title}\n\n{table(['Setting', 'Meaning'], map(setting_entry, group))}"
        for title, group in catalog.GROUPS.items()
    )


def description(command):
    r"""A command's docstring. A paragraph that starts with click's \b keeps its layout, as in `--help`."""
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        first, _, rest = paragraph.strip("\n").partition("\n")
        if first.strip() == "\b":
            yield f"```text\n{textwrap.dedent(rest).rstrip()}\n```"
        else:
            yield escaped(" ".join(paragraph.split()))


def command_section(name, command):
    context = click.Context(command, info_name=f"fasticl {name}")
    usage = " ".join([context.info_name, *command.collect_usage_pieces(context)])
    parts = [f"### {name}", f"```text\n{usage}\n```", *description(command)]
    groups = {}
    for parameter in command.params:
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            groups.setdefault(getattr(parameter, "group", "Options"), []).append(record)
    for title, records in groups.items():
        if title not in catalog.GROUPS:
            rows = [[f"`{option.replace('|', ' | ')}`", escaped(text)] for option, text in records]
            parts += [f"**{escaped(title)}**", table(["Option", "Meaning"], rows)]
    if groups.keys() & catalog.GROUPS.keys():
        parts.append("Every [setting](settings.md) is also an option of this command.")
    return "\n\n".join(parts)


def commands():
    """A section for each command, with its options in the groups that `--help` shows."""
    return "\n\n".join(command_section(name, command) for name, command in main.commands.items())


def navigation(index):
    """A hidden toctree for each section of the front page, with the pages that start the rows of its table."""
    trees = []
    for caption, section in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", index, re.MULTILINE):
        if pages := re.findall(r"^\| \[.*?\]\((.*?)\.md\)", section, re.MULTILINE):
            trees.append("\n".join(["```{toctree}", f":caption: {caption}", ":hidden:", "", *pages, "```"]))
    return "\n\n".join(trees)


def without_links_to_folders(text, page_folder):
    """The site has no pages for folders, so a link to one is replaced by its text and the folder's path."""

    def replace(link):
        target = (page_folder / link[2]).resolve()
        return f"{link[1]} (`{target.relative_to(ROOT).as_posix()}/` in the repository)" if target.is_dir() else link[0]

    return re.sub(r"\[([^\]]+)\]\(([\w./-]+)\)", replace, text)


def complete_page(app, name, source):
    text = source[0]
    if name == "changelog":
        app.env.note_dependency(ROOT / "CHANGELOG.md")
        text = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    # These two files lie outside the site, which has a page of its own for each.
    text = re.sub(r"\]\(((?:\.\./)*)\.\./CHANGELOG\.md", r"](\1changelog.md", text)
    text = re.sub(r"\]\(((?:\.\./)*)\.\./README\.md[^)]*", r"](\1index.md", text)
    text = without_links_to_folders(text, (ROOT / "docs" / name).parent)
    generators = {"settings": settings, "commands": commands, "navigation": lambda: navigation(text)}
    source[0] = re.sub(r"^<!-- generated: (\w+) -->$", lambda match: generators[match[1]](), text, flags=re.MULTILINE)
    if name.endswith(("settings", "commands")):
        app.env.note_reread()  # they change with the code


def setup(app):
    app.connect("source-read", complete_page)
    return {"parallel_read_safe": True}
