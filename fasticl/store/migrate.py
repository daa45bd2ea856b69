"""Converts a run folder from format 1 to format 2. Cells' files and snapshots are the same in both formats.

Only this module parses format 1, but three others take part. store/folder.py detects the format, calls the conversion
and stores its result. Format 1 kept no copy of user-defined code, so its digests live on in `StoredCode.migrated`:
store/code.py passes them to `source_path` and `compare_code`, and runs/merge.py compares those of two folders.
"""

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
# The settings of each built-in task and model in format 1, in two groups. Every folder has those of the first group.
# Those of the second were added later, so a folder may lack them, or a user-defined class may have used their names.
# Each of them is listed with the value that applies in that case.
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
    """Converts the run.json of format 1, `old`, to a manifest. It reads the cells' files, and writes nothing."""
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
        inactive = [key for key in catalog.inactive_settings(built_in, symbols) if key not in users_names]
        new.cells[cell_id] = new.entry(settings, inactive, _origin(old.get("origins", {}).get(cell_id)))
        new.cells[cell_id].fingerprint = old.get("sketches", {}).get(cell_id, {})
    _remove_duplicates(folder, new)
    return msgspec.convert(msgspec.to_builtins(new), Manifest)


def _built_in(name: str) -> tuple[list[str], Settings]:
    """Returns the two groups of settings from `_BUILT_IN`. Both are empty for a user-defined class."""
    always, later = _BUILT_IN.get(name, ("", {}))
    return always.split(), later


def _other_names(model: dict[str, Any], part: str) -> list[str]:
    """Returns the names of a model's settings, except those of training and those that `part` always has.

    `part` is the name of a task or a model.
    """
    known = {*_built_in(part)[0], *(setting.name for setting in catalog.TRAINING)}
    return [name for name in model["defaults"] if name not in known]


def _task_names(old: dict[str, Any]) -> list[str]:
    """Returns the names of a user-defined task's settings.

    If every model is user-defined too, the task's settings cannot be told from the model's, and count as the model's.
    """
    for name, model in old["models"].items():
        if not model["fingerprint"]:
            taken = old["task"].get("taken")  # None if the folder is older than the later settings of built-in models
            names = _other_names(model, name)
            return [key for key in names if taken is None or key in taken or key not in _built_in(name)[1]]
    return []


def _schema(task: dict[str, Any]) -> dict[str, Any]:
    """Converts a task's entry to the fields of a `Schema`.

    A tool may have sorted the JSON keys, so their order is not used. If the entry has no "order", the phase whose score
    belongs to the "threshold" criterion comes first.
    """
    criteria = dict(task["criteria"])
    first, _ = criteria.pop("threshold", ("", 0))
    order = task.get("order") or sorted(task["phases"], key=lambda phase: task["phases"][phase] != first)
    return {
        "form": [task["keys"][0], task["value"], task["by_step"], list(criteria.values())],
        "phases": [(phase, task["phases"][phase]) for phase in order],
        **{key: task[key] for key in ("axes", "otherwise", "threshold")},
    }


def _code(part: dict[str, Any], settings: list[str]) -> dict[str, Any]:
    """Converts the entry of a user-defined task or model to the fields of a `StoredCode`."""
    return {
        "settings": settings,
        "migrated": {key: str(part.get(key, "")) for key in ("source", "fingerprint", "tested", "digest")},
    }


def _options(command: str) -> list[str]:
    """Splits a stored command into options, leaving out the program, --out and the paths of the user's files."""
    words = shlex.split(command)[2:-2]
    for index, option in enumerate(words[:-1]):
        if option in ("--task", "--model"):
            words[index + 1] = re.sub(r"[^,]*:", "", words[index + 1])
    return words


def _cleaned(settings: Settings) -> Settings:
    """Normalises stored values.

    Format 1 spelled an infinite pool "inf", and its numbers could carry the rounding error of a sum or of a float32.
    """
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


def _remove_duplicates(folder: Path, new: Manifest) -> None:
    """Marks duplicate cells as removed, except the one of each group that has trained furthest.

    In format 1, changing an inactive setting made a new cell. The removed cells keep their files.
    """
    for duplicates in new.index().values():
        if len(duplicates) > 1:
            records = {cell_id: _record(folder, cell_id) for cell_id in duplicates}
            steps = {cell_id: record.progress if record else (False, 0) for cell_id, record in records.items()}
            for cell_id in sorted(duplicates, key=steps.__getitem__, reverse=True)[1:]:
                new.cells[cell_id].removed = 1


def evaluations(folder: Path, old: dict[str, Any]) -> dict[str, StoredEvaluation]:
    """Converts the results of each `fasticl eval`.

    Format 1 kept the results only as CSV files. It kept their options in view.json, if at all.
    """
    paths = [path for path in sorted(folder.glob("eval*.csv")) if TABLE_NAME.fullmatch(path.stem)]
    view = read_json(folder / "view.json", dict[str, Any], "Delete it: it holds no results.") or {}
    new, found = manifest(folder, old) if paths else None, {}
    for path in paths:
        with suppress(ValueError, LookupError, TypeError, csv.Error), path.open(encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))  # a table that cannot be parsed is skipped, and stays on disk
            if new and (by_cell := _rows_by_cell(rows, old, new)):
                key_columns = ["step", "test", *(setting.name for setting in catalog.EVALUATION_SETTINGS)]
                keys = [name for name in next(iter(by_cell.values())) if name in key_columns or name.startswith("set_")]
                options = view.get("evals", {}).get(path.stem, {}).get("options")
                found[path.stem] = StoredEvaluation(options, "", keys, by_cell)
    return found


def _rows_by_cell(rows: list[dict[str, str]], old: dict[str, Any], new: Manifest) -> dict[str, Columns]:
    """Assigns the rows of an evaluation's CSV table to cells, and returns each cell's columns.

    A table has no column for an axis that was added after it was written. Its rows then belong to the cells that have
    the first cell's value on that axis.
    """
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
    """Removes the apostrophe that keeps a spreadsheet from reading a CSV field as a formula."""
    return text.removeprefix("'") if re.match(r"'*[=+\-@\t\r]", text) else text


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text or "nan")
    return {"True": True, "False": False}.get(text, _unquoted(text))


def outputs(folder: Path, tables: dict[str, StoredEvaluation]) -> list[str]:
    """Returns the names of the files that fasticl wrote, which format 1 did not record.

    A figure is recognised as a PNG file beside a PDF file that matplotlib wrote without a creation date.
    """
    names = ["report.html", *(f"{name}.csv" for name in (*_TABLES, *tables, *map(nearest_name, tables)))]
    for path in folder.glob("*.pdf"):
        if re.fullmatch(r"[\w-]+", path.stem) and path.with_suffix(".png").is_file() and path.is_file():
            data = path.read_bytes()
            names += [path.name, f"{path.stem}.png"] if b"Matplotlib" in data and b"/CreationDate" not in data else []
    return [name for name in names if (folder / name).is_file()]


def source_path(migrated: dict[str, Any]) -> Path | None:
    """Returns the path at which a user-defined class's file was, or None if the folder did not record one."""
    return Path(migrated["source"].rpartition(":")[0]) if migrated["source"] else None


def compare_code(migrated: dict[str, Any], code: UserCode) -> tuple[bool, bool]:
    """Returns whether `code` is the code that trained the cells, and whether it is the one that last evaluated them."""
    fingerprints = {_digest(ast.unparse(code.source.trees()[code.source.entry])), _class_fingerprint(code.cls)}
    same_evaluation = (migrated["tested"] or migrated["fingerprint"]) in fingerprints
    same_training = same_evaluation or migrated["fingerprint"] in fingerprints
    return same_training or migrated["digest"] == _training_digest(code.cls), same_evaluation


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _helpers(value: object, function: types.FunctionType, static: bool) -> list[types.FunctionType]:
    """Returns the function `value`, or the methods of the class `value`, if it is defined in `function`'s module."""
    if not isinstance(value, types.FunctionType | type) or value.__module__ != function.__module__:
        return []
    return user_methods(value, static) if isinstance(value, type) else [value]


def _class_fingerprint(cls: type) -> str:
    """Returns format 1's digest of a class that was passed in from Python."""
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
    """Returns format 1's digest of the bytecode that training uses."""
    methods, entry_points = user_methods(cls, static=True), ("sample", "draw", "layout", "__post_init__")
    functions = [method for method in methods if method.__name__ in entry_points or not hasattr(cls, "test_metrics")]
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
