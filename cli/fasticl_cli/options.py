"""Options made from the catalog of settings, and help that lists them by group."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

import fasticl
from fasticl.grid import components
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, as_list, format_value, option_name

Decorator = Callable[[Any], Any]
# Settings of a user's own task or model are not known until its file is read, so they arrive as extra arguments.
OPEN_ENDED = {"ignore_unknown_options": True, "allow_extra_args": True}


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


def _shape(setting: Setting) -> str:
    shapes = {"choice": "|".join(setting.choices), "pattern": "KIND+KIND", "switch": "on|off", "real": "X"}
    return shapes.get(setting.kind, "TEXT" if setting.kind == "text" else "N")


def _settings_for(typed: dict[str, Any]) -> tuple[set[str], dict[str, list[tuple[str, str]]]]:
    """The built-in settings that the typed task and models lack, and the help of those that are a user's."""
    named = {"task": [typed["task"]] if "task" in typed else [], "model": ",".join(typed.get("model", [])).split(",")}
    groups = {"task": catalog.REGRESSION + catalog.GUIDANCE + catalog.SEQUENCES, "model": catalog.MODEL}
    left_out, of_users = set(), {}
    for role, names in named.items():
        if found := [components.find(role, name) for name in names if name]:
            built_in = {name for component in found if not component.code for name in component.settings}
            left_out |= {setting.name for setting in groups[role]} - built_in
        for component in (component for component in found if component.code and component.settings):
            of_users[component.name] = [
                (f"{option_name(setting.name)} {_shape(setting)}", f"[default: {format_value(setting.default)}]")
                for setting in component.settings.values()
            ]
    return left_out, of_users


class GroupedCommand(click.Command):
    """With --task or --model, its help has only the settings of those."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["typed"] = self.make_parser(ctx).parse_args(list(args))[0]  # help is shown before any is processed
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = self.get_params(ctx)
        has_settings = any(getattr(parameter, "group", "") in catalog.GROUPS for parameter in parameters)
        left_out, of_users = _settings_for(ctx.meta.get("typed", {}) if has_settings else {})
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], **of_users}
        for parameter in parameters:
            if parameter.name not in left_out and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "group", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _once(ctx: click.Context, parameter: click.Parameter, values: Sequence[str]) -> str | None:
    """click would silently keep the last of `--phi 30 --phi 60`."""
    if len(values) > 1:
        raise click.UsageError(
            f"{parameter.opts[0]} is given {len(values)} times. To sweep it, write {','.join(values)}."
        )
    return values[0] if values else None


def _joined(ctx: click.Context, parameter: click.Parameter, values: Sequence[str]) -> str | None:
    """For an option that takes a list, which may also be given one item at a time."""
    return ",".join(values) if values else None


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def setting_option(setting: Setting, group: str, hidden: bool = False) -> Decorator:
    aliases = [alias for alias, name in (catalog.ALIASES | catalog.EVALUATION_ALIASES).items() if name == setting.name]
    return click.option(
        *map(option_name, [setting.name, *aliases]), setting.name, cls=GroupedOption, group=group, metavar=_shape(setting),
        help=setting.help, hidden=hidden, multiple=True, callback=_once,
    )  # fmt: skip


def grid_options(hidden: bool = False) -> Decorator:
    """Everything that describes a grid."""
    return together(
        click.option(
            "--task",
            metavar="NAME",
            hidden=hidden,
            help=f"{', '.join(catalog.TASKS)}, or file.py:Name. It narrows this help.  [default: cap]",
        ),
        click.option(
            "--model",
            metavar="NAME",
            hidden=hidden,
            multiple=True,
            callback=_once,
            help=f"{', '.join(catalog.MODELS)}, or file.py:Name; it can be swept.  [default: transformer]",
        ),
        click.option("--preset", type=click.Choice(catalog.PRESETS), help="[default: by the GPU; without one, laptop]"),
        setting_option(Setting("seeds", "count", 1, catalog.SEEDS.help), "Options"),
        *(
            setting_option(setting, group, hidden=hidden)
            for group, settings in catalog.GROUPS.items()
            for setting in settings
        ),
    )


def grouped(group: str) -> Callable[..., Decorator]:
    return partial(click.option, cls=GroupedOption, group=group)


_where, _boundaries = grouped("Where and how to train"), grouped("Boundaries and tables")
_listed = partial(_boundaries, multiple=True, callback=_joined)
backend_option = _where("--backend", type=click.Choice(catalog.BACKENDS), help="[default: auto]")
view_options = together(
    _listed("--along", metavar="AXIS", help="Find boundaries along this numeric setting, or along step."),
    _listed("--criterion", metavar="SCORE=LEVEL", help="What makes a boundary, like train_error=0.1. It may repeat."),
    _boundaries(
        "--best-of", metavar="AXIS", help="Show only the best value of this setting, such as lr, for each cell."
    ),
)
refine_options = together(
    _boundaries("--refine", is_flag=True, help="Start from a coarse axis, then add cells only near the boundary."),
    _boundaries("--resolution", metavar="X", help="Where --refine stops; a ratio on a geometric axis.  [default: 5°]"),
    _boundaries("--budget", metavar="N", help="The most cells that --refine may use."),
    _boundaries("--baselines", is_flag=True, help="Then run `fasticl eval` on the same tests, for the baselines."),
)
out_options = together(
    click.option("--out", metavar="DIR", help="The run folder.  [default: runs/TASK-PRESET, or runs/RECIPE-PRESET]"),
    click.option("--dry-run", is_flag=True, help="Print the cells and the expected time and memory; train nothing."),
)
run_options = together(
    backend_option,
    _where("--precision", type=click.Choice(catalog.PRECISIONS), help="Of the triton back end.  [default: bf16]"),
    _where("--executor", type=click.Choice(catalog.EXECUTORS), help="Where to train.  [default: local]"),
    _where("--workers", metavar="N", help="Threads, Ray workers or Slurm jobs.  [default: all; 4 jobs]"),
    _where("--slurm", metavar="KEY=VALUE", multiple=True, help="For --executor slurm: partition=gpu, detach=on, ..."),
    _where("--checkpoint-every", metavar="SECONDS", help="At most 60.  [default: 40]"),
    _where("--tensorboard", is_flag=True, help="Write curves to DIR/tensorboard."),
)


trust_option = click.option(
    "--trust", is_flag=True, help="Run the folder's copy of a user's code, which you have read."
)


def as_text(word: str) -> str:
    """A word of the command line, whatever the locale."""
    return os.fsencode(word).decode(errors="replace")


def pairs(option: str, example: str, words: Sequence[str]) -> dict[str, str]:
    """From an option that is given as KEY=VALUE, any number of times."""
    if not all("=" in word for word in words):
        raise click.UsageError(f"{option} takes KEY=VALUE, as in {option} {example}.")
    found = {key.strip(): value for key, _, value in (as_text(word).partition("=") for word in words)}
    if len(found) < len(words):
        raise click.UsageError(f"{option} has a key twice. List its values with commas.")
    return found


def given(options: dict[str, Any], extra: Sequence[str] = ()) -> dict[str, Any]:
    """The options that the user typed, with `--name value` pairs that click did not know."""
    found = {name: value for name, value in options.items() if value is not None and value is not False and value != ()}
    words = iter(extra)
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if not word.startswith("--") or not name:
            raise click.UsageError(
                f"Unexpected argument '{word}'. Write a list with commas and no spaces, like 30,60,120."
            )
        if name in found:
            raise click.UsageError(f"{option_name(name)} is given twice. To sweep it, list its values with commas.")
        value = value if equals else next(words, "")
        found[name] = value if name in ("task", "model") else as_text(value)  # those two may be paths
    if "slurm" in found:
        found["slurm"] = pairs("--slurm", "partition=gpu", found["slurm"])
    return found


def open_run(folder: str, settings: dict[str, Any], trust: bool) -> "fasticl.Run":
    """A --task or a --model that is a file names the code to run. Such a model stays in `settings` by its name."""
    models = as_list(settings.get("model", []))
    task = settings.pop("task") if ":" in settings.get("task", "") else None
    if models:
        settings["model"] = [model.rpartition(":")[2] for model in models]
    return fasticl.Run(folder, task=task, model=[model for model in models if ":" in model], trust=trust)
