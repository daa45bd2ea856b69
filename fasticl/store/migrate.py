"""From format 1 to format 2. No other file knows format 1. Cells' files and snapshots need no change."""

import ast
import csv
import hashlib
import inspect
import math
import re
import shlex
import struct
import textwrap
import types
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fasticl.grid.cell import Origin, Settings
from fasticl.settings import catalog
from fasticl.settings.schema import TABLE_KEYS, Columns
from fasticl.settings.setting import format_value
from fasticl.store.cellfile import DamagedFileError, Record, read_cell
from fasticl.store.evaluations import TABLE_NAME, StoredEvaluation, nearest_name
from fasticl.store.files import read_json
from fasticl.store.manifest import Manifest
from fasticl.usercode.code import UserCode
from fasticl.usercode.tracebacks import user_methods

_PAIRS = "n dim examples noise_var"
_MAMBA = "layers width state conv expand block"
_BANDS: Settings = {"band_step": 15}
_ENDS: Settings = {"read_in": "plain", "read_out": "plain"}
# Each built-in task's and model's settings: those that every folder has, and those that a folder may lack or that a
# user's class may have taken, with the values that they then had.
_BUILT_IN: dict[str, tuple[str, Settings]] = {
    "cap": (f"{_PAIRS} phi pole_only", _BANDS),
    "cap-classify": (f"{_PAIRS} phi", _BANDS),
    "cap-mlp": (f"{_PAIRS} phi spheres", _BANDS),
    "cap-inputs": (f"{_PAIRS} phi", _BANDS),
    "raventos": (_PAIRS, {"separate_y": False}),
    "garg": (f"{_PAIRS} function sparsity task_hidden tree_depth curriculum", {"separate_y": False}),
    "hcg": (
        "inputs examples class_size test_sizes rows id_pool ood_pool train_classes test_classes sampling disparity "
        "prefix loss_on",
        {"test_share": 0.25, "named_blanks": False},
    ),
    "bursty": ("n dim examples", {}),
    "markov": ("n", {}),
    "transformer": (
        "layers width heads mlp_ratio dropout qkv_bias init init_scale embed_std readout_std",
        {"embed_dropout": True, "test_dropout": False, "scale_residuals": False, "first_head": "random"}
        | {"activation": "relu", "positions": "learned", "norm": "layer", "attention": "softmax"}
        | _ENDS,
    ),
    "mamba": (_MAMBA, _ENDS),
    "mamba2": (f"{_MAMBA} heads", _ENDS),
    "deltanet": ("layers width heads mlp_ratio conv", _ENDS),
    "lstm": ("layers width", {"read_out": "plain", "direct_input": False}),
    "gru": ("layers width", {"read_out": "plain", "direct_input": False}),
}
_TABLES = ("results", "phases", "boundary", "training", "tried", "diverged", "unsettled", *TABLE_KEYS)


def manifest(folder: Path, old: dict[str, Any]) -> Manifest:
    task, models = old["task"], old["models"]
    task_names = _task_names(old) if task["fingerprint"] else []
    model_names = {name: _other_names(model, task["name"]) for name, model in models.items() if model["fingerprint"]}
    fields: dict[str, Any] = {
        "task": task["name"],
        "preset": old["preset"],
        "schema": _schema(task),
        "task_code": _code(task, task_names) if task["fingerprint"] else None,
        "model_code": {name: _code(models[name], names) for name, names in model_names.items()},
        "variants": {name: _cleaned(settings) for name, settings in old.get("variants", {}).items()},
        "commands": [_options(command) for command in old["commands"]],
        **{key: old[key] for key in ("follows", "figures", "environment") if key in old},
    }
    new = msgspec.convert(fields, Manifest)
    records = (_record(folder, cell_id) for cell_id in old["cells"])
    symbols = next((record.layout[3] for record in records if record), True)
    for cell_id, changes in old["cells"].items():
        name = changes["model"]
        later = _built_in(task["name"])[1] | _built_in(name)[1]
        if name not in new.defaults:
            new.defaults[name] = later | _cleaned(models[name]["base"] | models[name]["defaults"])
            del new.defaults[name]["model"]
        settings = later | _cleaned(models[name]["base"] | changes)
        if name == "transformer" and settings["positions"] == "alibi" and settings["heads"].bit_count() > 1:
            settings["positions"] = "alibi-geometric"  # the slopes that it was trained with
        users_names = {*task_names, *model_names.get(name, ())}
        built_in = later | {key: value for key, value in settings.items() if key not in users_names}
        idle = [key for key in catalog.inactive_settings(built_in, symbols) if key not in users_names]
        new.cells[cell_id] = new.entry(settings, idle, _origin(old.get("origins", {}).get(cell_id)))
        new.cells[cell_id].fingerprint = old.get("sketches", {}).get(cell_id, {})
    _remove_twins(folder, new)
    return msgspec.convert(msgspec.to_builtins(new), Manifest)


def _built_in(name: str) -> tuple[list[str], Settings]:
    always, later = _BUILT_IN.get(name, ("", {}))
    return always.split(), later


def _other_names(model: dict[str, Any], part: str) -> list[str]:
    """A model's settings, but for those of training and those that a built-in task or model always has."""
    known = {*_built_in(part)[0], *(setting.name for setting in catalog.TRAINING)}
    return [name for name in model["defaults"] if name not in known]


def _task_names(old: dict[str, Any]) -> list[str]:
    """The settings of a user's task. Beside a user's model they cannot be told from its, and count as that."""
    for name, model in old["models"].items():
        if not model["fingerprint"]:
            taken = old["task"].get("taken")  # None where built-in models had no later settings
            names = _other_names(model, name)
            return [key for key in names if taken is None or key in taken or key not in _built_in(name)[1]]
    return []


def _schema(task: dict[str, Any]) -> dict[str, Any]:
    """A tool may have sorted the keys. Where no order is written, the threshold's score names the first phase."""
    criteria = dict(task["criteria"])
    first, _ = criteria.pop("threshold", ("", 0))
    order = task.get("order") or sorted(task["phases"], key=lambda phase: task["phases"][phase] != first)
    return {
        "form": [task["keys"][0], task["value"], task["by_step"], list(criteria.values())],
        "phases": [(phase, task["phases"][phase]) for phase in order],
        **{key: task[key] for key in ("axes", "otherwise", "threshold")},
    }


def _code(part: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    return {
        "settings": settings,
        "migrated": {key: str(part.get(key, "")) for key in ("source", "fingerprint", "tested", "digest")},
    }


def _options(command: str) -> list[str]:
    """Without the program's name, --out, or the paths of a user's files."""
    words = shlex.split(command)[2:-2]
    for index, option in enumerate(words[:-1]):
        if option in ("--task", "--model"):
            words[index + 1] = re.sub(r"[^,]*:", "", words[index + 1])
    return words


def _cleaned(settings: Settings) -> Settings:
    """An endless pool was "inf", and a number could keep the rounding of a sum or of a float32."""
    cleaned = dict(settings)
    for name, value in settings.items():
        if name in ("n", "train_classes") and value == "inf":
            cleaned[name] = math.inf
        elif isinstance(value, float) and float(format_value(value)) != value:
            short = float(f"{value:.6g}")
            was_single = abs(value) < 1e38 and struct.unpack("f", struct.pack("f", short)) == (value,)
            cleaned[name] = short if was_single else float(format_value(value))
    return cleaned


def _origin(origin: list[Any] | None) -> Origin | None:
    if origin is None:
        return None
    cell_id, steps, optimiser_steps, folder = origin
    return Origin(cell_id, steps, optimiser_steps, Path(folder).name)


def _record(folder: Path, cell_id: str) -> Record | None:
    with suppress(DamagedFileError):
        if stored := read_cell(folder / "cells" / f"{Path(cell_id).name}.safetensors", cell_id, whole=False):
            return stored[0]
    return None


def _remove_twins(folder: Path, new: Manifest) -> None:
    """A setting with no effect made a second cell. The furthest on stays, and the others keep their files."""
    for twins in new.index().values():
        if len(twins) > 1:
            records = {cell_id: _record(folder, cell_id) for cell_id in twins}
            steps = {cell_id: record.progress if record else (False, 0) for cell_id, record in records.items()}
            for cell_id in sorted(twins, key=steps.__getitem__, reverse=True)[1:]:
                new.cells[cell_id].removed = 1


def evaluations(folder: Path, old: dict[str, Any]) -> dict[str, StoredEvaluation]:
    """They were kept only as CSV files, and their questions, if at all, in view.json."""
    paths = [path for path in sorted(folder.glob("eval*.csv")) if TABLE_NAME.fullmatch(path.stem)]
    view = read_json(folder / "view.json", dict[str, Any], "Delete it: it holds no results.") or {}
    new, found = manifest(folder, old) if paths else None, {}
    for path in paths:
        with suppress(ValueError, LookupError, TypeError, csv.Error), path.open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))  # one that cannot be read is left where it is
            if new and (by_cell := _rows_by_cell(rows, old, new)):
                questions = ["step", "test", *(question.name for question in catalog.EVALUATION_SETTINGS)]
                keys = [name for name in next(iter(by_cell.values())) if name in questions or name.startswith("set_")]
                options = view.get("evals", {}).get(path.stem, {}).get("options")
                found[path.stem] = StoredEvaluation(options, "", keys, by_cell)
    return found


def _rows_by_cell(rows: list[dict[str, str]], old: dict[str, Any], new: Manifest) -> dict[str, Columns]:
    """An axis that is newer than the table is not in it, and its cells then have the first cell's value there."""
    axes = [axis for axis in old["axes"] if axis in rows[0]]
    cell_ids: dict[tuple[str, ...], str] = {}
    for cell_id, changes in old["cells"].items():
        if changes.keys() <= {*axes, "model", *new.follows}:
            settings = new.settings(cell_id)
            cell_ids.setdefault(tuple(_text(settings.get(axis, "")) for axis in axes), cell_id)

    by_cell: dict[str, Columns] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        as_numbers = tuple(_text(_value(row[axis])) for axis in axes)
        if cell_id := cell_ids.get(tuple(_unquoted(row[axis]) for axis in axes)) or cell_ids.get(as_numbers):
            for name, text in row.items():
                if name not in (*axes, "nearest"):
                    by_cell[cell_id][_unquoted(name)].append(_unquoted(text) if name == "test" else _value(text))
    return {cell_id: dict(columns) for cell_id, columns in by_cell.items()}


def _text(value: Any) -> str:
    return ("" if math.isnan(value) else f"{value:.10g}") if isinstance(value, float) else str(value)


def _unquoted(text: str) -> str:
    return text.removeprefix("'") if re.match(r"'*[=+\-@\t\r]", text) else text


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text or "nan")
    return {"True": True, "False": False}.get(text, _unquoted(text))


def outputs(folder: Path, tables: dict[str, StoredEvaluation]) -> list[str]:
    """The files that fasticl had written. A figure is a PNG file beside a PDF of matplotlib's that has no date."""
    names = ["report.html", *(f"{name}.csv" for name in (*_TABLES, *tables, *map(nearest_name, tables)))]
    for path in folder.glob("*.pdf"):
        if re.fullmatch(r"[\w-]+", path.stem) and path.with_suffix(".png").is_file() and path.is_file():
            data = path.read_bytes()
            names += [path.name, f"{path.stem}.png"] if b"Matplotlib" in data and b"/CreationDate" not in data else []
    return [name for name in names if (folder / name).is_file()]


def source_path(migrated: dict[str, Any]) -> Path | None:
    """Where a user's file was. The folder had no copy."""
    return Path(migrated["source"].rpartition(":")[0]) if migrated["source"] else None


def compare_code(migrated: dict[str, Any], code: UserCode) -> tuple[bool, bool]:
    """Whether its text is the one that trained the folder's cells, and the one that last tested them."""
    fingerprints = {_digest(ast.unparse(code.source.trees()[code.source.entry])), _class_fingerprint(code.cls)}
    same_tests = (migrated["tested"] or migrated["fingerprint"]) in fingerprints
    same_training = same_tests or migrated["fingerprint"] in fingerprints
    return same_training or migrated["digest"] == _training_digest(code.cls), same_tests


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _helpers(value: object, function: types.FunctionType, static: bool) -> list[types.FunctionType]:
    """The functions behind a global, if it is defined in the same module as the function that names it."""
    if not isinstance(value, types.FunctionType | type) or value.__module__ != function.__module__:
        return []
    return user_methods(value, static) if isinstance(value, type) else [value]


def _class_fingerprint(cls: type) -> str:
    """Format 1's name for a class that was passed in from Python."""
    parts, functions = [], user_methods(cls)
    for function in functions:  # grows as helpers are found
        code = function.__code__
        try:
            parts.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        except (OSError, SyntaxError):
            constants = [value for value in code.co_consts if not isinstance(value, types.CodeType)]
            parts.append(repr((code.co_code, code.co_names, constants)))
        for name in code.co_names:
            value = function.__globals__.get(name)
            parts += [f"{name}={value!r}"] if isinstance(value, bool | int | float | str) else []
            functions += [helper for helper in _helpers(value, function, False) if helper not in functions]
    return _digest(*parts)


def _constant(value: object) -> str:
    return repr(sorted(map(repr, value))) if isinstance(value, set | frozenset) else repr(value)


def _training_digest(cls: type) -> str:
    """Format 1's digest of the bytecode that training reaches."""
    methods, starts = user_methods(cls, static=True), ("sample", "draw", "layout", "__post_init__")
    functions = [method for method in methods if method.__name__ in starts or not hasattr(cls, "test_metrics")]
    parts = [repr([(name, parameter.default) for name, parameter in inspect.signature(cls).parameters.items()])]
    for function in functions:  # grows as helpers are found
        parts.append(repr((function.__defaults__, function.__kwdefaults__)))
        codes = [function.__code__]
        for code in codes:  # grows too
            codes += [value for value in code.co_consts if isinstance(value, types.CodeType)]
            constants = [_constant(value) for value in code.co_consts if not isinstance(value, types.CodeType)]
            parts.append(repr((code.co_code, code.co_names, constants)))
            for name in code.co_names:
                helpers = [method for method in methods if method.__name__ == name]
                for value in (function.__globals__.get(name), getattr(cls, name, None)):
                    helpers += _helpers(value, function, True)
                    if not (value is None or callable(value) or isinstance(value, types.ModuleType | property)):
                        parts.append(re.sub(r" at 0x\w+|_user_\w+\.\w+", "", f"{name}={_constant(value)}"))
                functions += [helper for helper in helpers if helper not in functions]
    return _digest(*parts)
