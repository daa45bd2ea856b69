"""Defines the options that commands share, builds options from the catalog of settings, and groups them in --help."""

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
# The settings of a user-defined task or model are unknown until its file is read, so they arrive as extra arguments.
OPEN_ENDED = {"ignore_unknown_options": True, "allow_extra_args": True}


class GroupedOption(click.Option):
    """An option that --help lists under the heading `group`."""

    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


def _metavar(setting: Setting) -> str:
    """Returns the placeholder that --help shows for a setting's value."""
    metavars = {"choice": "|".join(setting.choices), "pattern": "KIND+KIND", "switch": "on|off", "real": "X"}
    return metavars.get(setting.kind, "TEXT" if setting.kind == "text" else "N")


def _settings_for(typed: dict[str, Any]) -> tuple[set[str], dict[str, list[tuple[str, str]]]]:
    """Adapts --help to the --task, --model and --optimiser that were typed.

    Returns the names of the built-in settings that do not apply, and the help entries of each user-defined class.
    """
    named = {"task": [typed["task"]] if "task" in typed else [], "model": ",".join(typed.get("model", [])).split(",")}
    named["optimiser"] = list(filter(components.names_a_class, ",".join(typed.get("optimiser", [])).split(",")))
    groups = {"task": catalog.REGRESSION + catalog.GUIDANCE + catalog.SEQUENCES, "model": catalog.MODEL}
    left_out, user_defined = set(), {}
    for role, names in named.items():
        if found := [components.find(role, name) for name in names if name]:
            built_in = {name for component in found if not component.code for name in component.settings}
            left_out |= {setting.name for setting in groups.get(role, ())} - built_in
        for component in (
            component for component in found if component.settings and (component.code or role == "optimiser")
        ):
            user_defined[component.name] = [
                (f"{option_name(setting.name)} {_metavar(setting)}", f"[default: {format_value(setting.default)}]")
                for setting in component.settings.values()
            ]
    return left_out, user_defined


class GroupedCommand(click.Command):
    """A command whose --help lists options by group. With --task or --model, it lists only the settings that apply."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["typed"] = self.make_parser(ctx).parse_args(list(args))[0]  # --help runs before other options
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        parameters = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        has_settings = any(getattr(parameter, "group", "") in catalog.GROUPS for parameter in parameters)
        left_out, user_defined = _settings_for(ctx.meta.get("typed", {}) if has_settings else {})
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], **user_defined}
        for parameter in parameters:
            if parameter.name not in left_out and (record := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "group", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _at_most_once(ctx: click.Context, parameter: click.Parameter, values: Sequence[str]) -> str | None:
    """Rejects a repeated option, because click would silently keep only the last value of `--phi 30 --phi 60`."""
    if len(values) > 1:
        raise click.UsageError(
            f"{parameter.opts[0]} is given {len(values)} times. To sweep it, write {','.join(values)}."
        )
    return values[0] if values else None


def _join_repeats(ctx: click.Context, parameter: click.Parameter, values: Sequence[str]) -> str | None:
    """Joins the values of a repeated option into one comma-separated list."""
    return ",".join(values) if values else None


def together(*decorators: Decorator) -> Decorator:
    """Combines several decorators into one, which keeps their options in the given order."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def setting_option(setting: Setting, group: str, hidden: bool = False, metavar: str = "") -> Decorator:
    """Returns the option for a setting and its aliases. The value stays text, which the library parses."""
    aliases = [alias for alias, name in (catalog.ALIASES | catalog.EVALUATION_ALIASES).items() if name == setting.name]
    return click.option(
        *map(option_name, [setting.name, *aliases]), setting.name, cls=GroupedOption, group=group,
        metavar=metavar or _metavar(setting), help=setting.help, hidden=hidden, multiple=True, callback=_at_most_once,
    )  # fmt: skip


def grid_options(hidden: bool = False) -> Decorator:
    """Returns the options that describe a grid. With `hidden`, --help lists only --preset and --seeds."""
    return together(
        click.option(
            "--task",
            metavar="NAME",
            hidden=hidden,
            help=f"The task: {', '.join(catalog.TASKS)}, or your own as file.py:Name. With this option, the help lists "
            "only that task's settings.  [default: cap]",
        ),
        click.option(
            "--model",
            metavar="NAME",
            hidden=hidden,
            multiple=True,
            callback=_at_most_once,
            help=f"The architecture: {', '.join(catalog.MODELS)}, or your own as file.py:Name. It can be swept.  "
            "[default: transformer]",
        ),
        click.option(
            "--preset",
            type=click.Choice(catalog.PRESETS),
            help=f"The defaults for the settings that you leave out.  [default: {catalog.DEFAULT_PRESET}]",
        ),
        setting_option(Setting("seeds", "count", 1, catalog.SEEDS.help), "Options", metavar="K"),
        *(
            setting_option(setting, group, hidden=hidden)
            for group, settings in catalog.GROUPS.items()
            for setting in settings
        ),
    )


def grouped(group: str) -> Callable[..., Decorator]:
    """Returns a version of `click.option` whose options --help lists under this heading."""
    return partial(click.option, cls=GroupedOption, group=group)


_execution, _boundaries = grouped("Where and how to run"), grouped("Boundaries and tables")
_list_option = partial(_boundaries, multiple=True, callback=_join_repeats)
backend_option = _execution(
    "--backend", type=click.Choice(catalog.BACKENDS), help="The implementation that runs the models.  [default: auto]"
)
view_options = together(
    _list_option("--along", metavar="AXIS", help="Find boundaries along this numeric setting, or along 'step'."),
    _list_option(
        "--criterion",
        metavar="SCORE=LEVEL",
        help="The score and level that define a boundary, such as train_error=0.1. It can be repeated.",
    ),
    _boundaries(
        "--best-of",
        metavar="AXIS",
        help="Show only the value of this setting, such as lr, that has the lowest training loss.",
    ),
)
refine_options = together(
    _boundaries("--refine", is_flag=True, help="Start from a coarse grid, and add cells only near the boundary."),
    _boundaries(
        "--resolution",
        metavar="X",
        help="The spacing at which --refine stops. On a geometric axis it is a ratio.  "
        "[default: 5° for phi, otherwise a quarter of the smallest step]",
    ),
    _boundaries("--budget", metavar="N", help="The largest number of cells that --refine may use."),
    _boundaries(
        "--baselines", is_flag=True, help="After training, run `fasticl eval` to compare the models with baselines."
    ),
)
out_options = together(
    click.option("--out", metavar="DIR", help="The run folder.  [default: runs/TASK-PRESET, or runs/RECIPE-PRESET]"),
    click.option("--dry-run", is_flag=True, help="Print the cells and the expected time and memory, without training."),
)
run_options = together(
    backend_option,
    _execution(
        "--precision",
        type=click.Choice(catalog.PRECISIONS),
        help="The precision of matrix products in training. On a CPU, bf16 needs AMD's Zen 4 or later, and a built-in "
        "transformer, Mamba, LSTM or GRU.  [default: bf16 for a built-in model on a GPU, and otherwise fp32]",
    ),
    _execution(
        "--executor",
        type=click.Choice(catalog.EXECUTORS),
        help="Train on this machine, with Ray, or with Slurm.  [default: local]",
    ),
    _execution(
        "--workers",
        metavar="N",
        help="The number of threads, Ray workers or Slurm jobs.  [default: all cores or GPUs, or 4 Slurm jobs]",
    ),
    _execution(
        "--slurm",
        metavar="KEY=VALUE",
        multiple=True,
        help="An option for --executor slurm, such as partition=gpu or detach=on. It can be repeated.",
    ),
    _execution(
        "--checkpoint-every", metavar="SECONDS", help="The time between checkpoints, at most 60 seconds.  [default: 40]"
    ),
    _execution(
        "--tensorboard", is_flag=True, help="Write training curves to the subfolder tensorboard of the run folder."
    ),
)


trust_option = click.option(
    "--trust", is_flag=True, help="Allow the folder's copy of user-defined code to run. Read that code first."
)


def as_text(word: str) -> str:
    """Decodes a command-line word as UTF-8, whatever the locale."""
    return os.fsencode(word).decode(errors="replace")


def pairs(option: str, example: str, words: Sequence[str]) -> dict[str, str]:
    """Parses the values of a repeated KEY=VALUE option into a dictionary. `example` is for the error message."""
    if not all("=" in word for word in words):
        raise click.UsageError(f"{option} takes KEY=VALUE, as in {option} {example}.")
    found = {key.strip(): value for key, _, value in (as_text(word).partition("=") for word in words)}
    if len(found) < len(words):
        raise click.UsageError(f"{option} is given the same key twice. Give it once, and list its values with commas.")
    return found


def given(options: dict[str, Any], extra: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the options that the user typed, with the `--name value` pairs in `extra` that click did not know."""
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
        found[name] = value if name in ("task", "model") else as_text(value)  # these two may be paths
    if "slurm" in found:
        found["slurm"] = pairs("--slurm", "partition=gpu", found["slurm"])
    return found


def open_run(folder: str, settings: dict[str, Any], trust: bool) -> "fasticl.Run":
    """Opens a run folder, using any --task or --model of the form file.py:Name as the code to run.

    This changes `settings`. Such a task is removed from it, and such a model is replaced by its name.
    """
    models = as_list(settings.get("model", []))
    task = settings.pop("task") if ":" in settings.get("task", "") else None
    if models:
        settings["model"] = [model.rpartition(":")[2] for model in models]
    return fasticl.Run(folder, task=task, model=[model for model in models if ":" in model], trust=trust)
