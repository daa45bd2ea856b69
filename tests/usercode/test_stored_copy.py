"""A run folder's copy of user-defined code is the code that was trained, and it runs for another user."""

import importlib
import json
import linecache
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fasticl
from fasticl.errors import RunFolderError, UserCodeError
from fasticl.usercode.code import from_class
from tests.helpers import DATA_FOLDER_VARIABLE, edit, ramp, tiny, train

IMPORTS = "import argparse, dataclasses, enum, functools, os, threading\nimport numpy as np, torch, fasticl\n"
TASK = """
class Mine(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, {})
"""
MODEL = """
class Net(torch.nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.first, self.last = torch.nn.Linear(features, 4), torch.nn.Linear(4, outputs)

    def forward(self, x):
        return self.last(bend(self.first(x)))
"""


@pytest.fixture(autouse=True)
def importable_project(project, monkeypatch):
    """Makes the project's files importable, and removes them from `sys.modules` afterwards."""
    monkeypatch.syspath_prepend(project)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_modules(project.parent)


def unload_modules(folder):
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(folder)) if module else False:
            del sys.modules[name]


@pytest.fixture
def main(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", module := type(sys)("__main__"))
    return module


@pytest.fixture
def script(main):
    def run(text):
        main.__file__ = str(Path("script.py").resolve())
        Path("script.py").write_text(text)
        exec(compile(text, main.__file__, "exec"), vars(main))
        return main

    return run


@pytest.fixture
def notebook(main, monkeypatch, tmp_path):
    def run(*cells):
        for text in cells:
            name = f"<cell {len(linecache.cache)} of {tmp_path.name}>"
            monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
            exec(compile(text, name, "exec"), vars(main))
        return main

    return run


def trained(task="ramp.py:Ramp", model="gru", **settings):
    return train(tiny(task, model, steps=2, **settings), "run", "reference")


def copied_text():
    return "".join(path.read_text() for path in Path("run/code").rglob("*") if path.is_file())


@pytest.fixture
def assert_runs_elsewhere(tmp_path, monkeypatch):
    """Checks that a copy of the run folder reproduces its stored losses without the user's files or modules."""

    def check(run):
        losses, received = run.results()["loss"].tolist(), shutil.copytree("run", tmp_path / "received")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv(DATA_FOLDER_VARIABLE, str(tmp_path / "colleague"))
        monkeypatch.setitem(sys.modules, "__main__", type(sys)("__main__"))
        unload_modules(tmp_path)
        for folder in ("project", "library"):
            shutil.rmtree(folder, ignore_errors=True)
        assert fasticl.Run(received, trust=True).evaluate(backend="reference")["loss"].tolist() == pytest.approx(losses)

    return check


# Each entry has the code that a program runs before it defines its task, and the expression for the task's targets.
PROGRAMS = {
    "update": ("CONFIG = {'gain': 1}\nCONFIG.update(gain=3)", "CONFIG['gain'] * x[..., 0]"),
    "append": ("GAINS = []\nfor k in range(3): GAINS.append(k + np.float32(0.5))", "sum(GAINS) * x[..., 0]"),
    "unseeded": ("W, V = torch.randn(2), np.random.rand(2)", "x @ W + x @ torch.tensor(V).float()"),
    "teacher": ("bend = torch.tanh" + MODEL + "teacher = Net(2, 1)", "teacher(x)"),
    "lambdas": ("F = {'a': lambda x: x.sin(), 'b': lambda x: 2 * x}", "sum(f(x[..., 0]) for f in F.values())"),
    "defaults": ("F = [lambda x, k=k: k * x for k in (2, 3)]", "F[0](F[1](x))"),
    "closures": ("def times(k):\n    def f(x): return k * x\n    return f\nf, g = times(2), times(5)", "f(g(x))"),
    "decorators": (
        "def twice(f):\n    def inner(x): return 2 * f(x)\n    return inner\n"
        "@twice\ndef f(x): return x.sin()\n@functools.cache\n@torch.no_grad()\ndef g(k): return k + 1",
        "f(x) * g(2)",
    ),
    "dataclass": (
        "class Kind(enum.Enum):\n    A = 2\n@dataclasses.dataclass\nclass Config:\n    kind: Kind\n    gain: int = 1\n"
        "config = Config(Kind.A, 4)\ndef gain(c): return c.gain * c.kind.value",
        "gain(config) * x",
    ),
    "class attribute": ("class Config:\n    gain = 1\nConfig.gain = 4", "Config.gain * x"),
    "submodule": ("import scipy.special\nfrom torch.nn.functional import gelu as f", "scipy.special.comb(4, 2) * f(x)"),
    "imported value": ("import levels\nlevels.GAIN = 5.0", "levels.GAIN * x"),
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("where", ["script", "notebook"])
def test_the_copy_has_the_values_that_were_used_in_training(program, where, request, assert_runs_elsewhere, recwarn):
    cells = IMPORTS, f"{PROGRAMS[program][0]}\n", TASK.format(PROGRAMS[program][1])
    main = request.getfixturevalue(where)(*cells if where == "notebook" else ["".join(cells)])
    assert_runs_elsewhere(trained(main.Mine))
    assert not [warning for warning in recwarn if "copy" in str(warning.message)]


WRAPPED_METHODS = """
GAIN = 2

class Mine(fasticl.Task):
    @functools.cached_property
    def scale(self):
        return GAIN * torch.linspace(1, 2, 2)

    def shifted(self, shift, x):
        return x + shift

    plus_one = functools.partialmethod(shifted, 1)

    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, self.plus_one(x) * self.scale)
"""


@pytest.mark.parametrize("where", ["script", "notebook", "module"])
def test_a_class_with_a_cached_property_or_a_partial_method_is_copied(where, request, assert_runs_elsewhere, recwarn):
    if where == "module":
        Path("wrapped.py").write_text(IMPORTS + WRAPPED_METHODS)
        importlib.invalidate_caches()
        module = importlib.import_module("wrapped")
    else:
        cells = IMPORTS, WRAPPED_METHODS
        module = request.getfixturevalue(where)(*cells if where == "notebook" else ["".join(cells)])
    module.GAIN = 3
    assert_runs_elsewhere(trained(module.Mine))
    assert not [warning for warning in recwarn if "copy" in str(warning.message)]


def test_no_statement_of_a_script_runs_again_and_no_secret_is_copied(script, monkeypatch, assert_runs_elsewhere):
    monkeypatch.setenv("TOKEN", "from-the-environment")
    Path("keys.py").write_text("KEY = 'in-a-file'")
    setup = """
import keys
def measure():
    open('log', 'a').write('ran')
    return 3
CONFIG = {'gain': measure(), 'token': os.environ['TOKEN']}
args = argparse.Namespace(shift=1.5, key=keys.KEY)
"""
    run = trained(script(IMPORTS + setup + TASK.format("CONFIG.get('gain', 1) * x + args.shift")).Mine)
    assert Path("log").read_text() == "ran"
    assert not any(word in copied_text() for word in ("from-the-environment", "in-a-file", "measure"))
    assert_runs_elsewhere(run)


def test_a_class_inside_a_function_is_copied_with_that_functions_variables(script, assert_runs_elsewhere):
    body = "import fasticl\nsize, gain = 3, 2.0" + TASK.format("gain * x").replace("\n  ", "\n    k: int = size\n  ", 1)
    main = script("def main(then):\n    " + f"{body}\nreturn then(Mine)".replace("\n", "\n    "))
    assert_runs_elsewhere(main.main(trained))


def test_a_module_on_a_path_that_the_notebook_added_is_copied(notebook, monkeypatch, tmp_path, assert_runs_elsewhere):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/bends.py").write_text("def bend(x):\n    return x.sin()")
    monkeypatch.syspath_prepend(tmp_path / "library")
    assert_runs_elsewhere(trained(model=notebook(IMPORTS, "from bends import bend", MODEL).Net))


@pytest.mark.parametrize("given", ["file", "class"])
def test_a_file_that_only_the_main_block_imports_is_not_copied(given, assert_runs_elsewhere):
    Path("keys.py").write_text("KEY = 'in-a-file'")
    with open("ramp.py", "a") as file:
        file.write("\ndef main():\n    import keys\n\nif __name__ == '__main__':\n    import keys\n    main()\n")
    run = trained("ramp.py:Ramp" if given == "file" else importlib.import_module("ramp").Ramp)
    assert "in-a-file" not in copied_text()
    assert_runs_elsewhere(run)


@pytest.mark.parametrize("given", ["file", "class"])
def test_a_value_set_in_an_imported_module_is_kept(given, assert_runs_elsewhere, recwarn):
    importlib.import_module("levels").GAIN = 4.0
    run = trained("ramp.py:Ramp" if given == "file" else importlib.import_module("ramp").Ramp)
    assert len(fasticl.Run("run").evaluate(backend="reference")) == 2
    assert not [warning for warning in recwarn if "has changed" in str(warning.message)]
    assert_runs_elsewhere(run)


def test_only_the_used_entries_of_a_modules_config_dict_are_copied(assert_runs_elsewhere):
    edit("levels.py", "GAIN = 1.0", "CONFIG = {'gain': 1.0, 'token': None}")
    edit("ramp.py", "levels.GAIN", "levels.CONFIG['gain']")
    importlib.import_module("levels").CONFIG.update(gain=3.0, token="from-outside")
    run = trained(importlib.import_module("ramp").Ramp)
    assert "from-outside" not in copied_text()
    assert_runs_elsewhere(run)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("ramp.py", "x[..., 0]", "x[..., 1]"),
        ("ramp.py", "levels.STEEP *", "levels.STEEP +"),
        ("ramp.py", "def tests", "def _tests"),
        ("net.py", ".tanh()", ".sin()"),
        ("net.py", "self.first(x).tanh()", "(h := self.first(x)).tanh().detach() + 0 * h"),  # changes only gradients
    ],
)
def test_a_file_that_was_edited_but_not_reloaded_is_refused(file, old, new):
    modules = importlib.import_module("ramp"), importlib.import_module("net")
    edit(file, old, new)
    with pytest.raises(UserCodeError, match="reload it"):
        trained(modules[0].Ramp, modules[1].Net)
    assert not list(Path("run").glob("cells/*"))
    modules = [importlib.reload(module) for module in modules]
    assert trained(modules[0].Ramp, modules[1].Net).status().done == 1


def test_a_module_that_trains_as_it_is_imported_trains_once():
    with open("net.py", "a") as file:
        file.write("\nfrom tests.helpers import tiny, train\ntrain(tiny(model=Net, steps=2), 'first', 'reference')\n")
    net = importlib.import_module("net")
    assert fasticl.Run("first").status().done == 1
    shutil.rmtree("first")
    with pytest.raises(UserCodeError, match="trains when it is imported"):
        trained(model=net.Net)
    assert not Path("first").exists()


def test_a_notebooks_copy_has_the_definitions_in_use_and_not_those_of_failed_cells(notebook, assert_runs_elsewhere):
    main = notebook(MODEL.replace("torch.nn.Module", "__import__('torch').nn.Module"), IMPORTS)
    notebook("def bend(x): return x.sin()", "def bend(x): return x.cos()", "class Wide(Net):\n    note = 'kept'")
    for failing in ("1 / 0\ndef bend(x): return x.exp()", "class Wide(Net):\n    note = 1 / 0"):
        with pytest.raises(ZeroDivisionError):
            notebook(failing)
    run = trained(model=main.Wide)
    assert [word in copied_text() for word in ("cos", "sin", "exp", "1 / 0")] == [True, False, False, False]
    assert_runs_elsewhere(run)


def test_a_method_that_a_later_cell_replaces_is_kept(notebook, assert_runs_elsewhere):
    main = notebook(IMPORTS, "bend = torch.tanh", MODEL, "Net.forward = lambda self, x: self.last(self.first(x).sin())")
    assert_runs_elsewhere(trained(model=main.Net))


def test_a_change_in_another_notebook_cell_that_affects_only_the_gradients_is_refused(notebook):
    main = notebook(IMPORTS, "def bend(x): return x", MODEL)
    trained(model=main.Net)
    notebook("def bend(x): return 0.5 * (x + x.detach())")
    with pytest.raises(RunFolderError, match="other code for Net"):
        trained(model=main.Net, seeds=2)


def test_a_folder_that_stores_the_digests_of_notebook_cells_still_resumes(notebook):
    main = notebook(IMPORTS, "def bend(x): return x", MODEL)
    trained(model=main.Net)
    Path("cell.py").write_text(
        f"import torch{MODEL}".replace("import torch", "globals()['torch'] = __import__('torch')")
    )
    earlier = from_class(importlib.import_module("cell").Net)  # only the notebook cell that defines Net
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["model_code"]["Net"] |= {"training": earlier.training, "testing": earlier.testing, "copy": "0"}
    Path("run/run.json").write_text(json.dumps(manifest))
    assert trained(model=main.Net, seeds=2).status().done == 2


@pytest.mark.parametrize("value", ["threading.Lock()", "torch.zeros(1 << 22)"])
def test_a_value_that_cannot_be_written_to_a_file_is_named_in_the_error(value, notebook):
    main = notebook(IMPORTS, f"HELD = {value}", TASK.format("x * (HELD is not None)"))
    with pytest.raises(UserCodeError, match=r"(?s)HELD cannot be written.*a file of its own"):
        trained(main.Mine)


def test_a_scripts_copy_keeps_the_statement_that_made_a_value_which_cannot_be_written(script, assert_runs_elsewhere):
    main = script(IMPORTS + "LOCK = threading.Lock()" + TASK.format("x + LOCK.locked()"))
    with pytest.warns(UserWarning, match="LOCK cannot be written"):
        run = trained(main.Mine)
    assert_runs_elsewhere(run)


def test_a_class_typed_at_the_interactive_prompt_trains_with_a_warning(main):
    exec(IMPORTS + TASK.format("x").replace("Mine", "Typed"), vars(main))
    with pytest.warns(UserWarning, match="no source code for Typed"):
        run = trained(main.Typed)
    again = fasticl.Run("run", task=main.Typed).evaluate(backend="reference")
    assert again["loss"].tolist() == pytest.approx(run.results()["loss"].tolist())


def test_a_model_that_uses_a_wrapped_built_in_method_trains():
    table = "import functools\nclass Table(dict):\n    get = functools.wraps(dict.get)(lambda *given: 3)\n\nclass"
    edit("net.py", "class", table, "width), nn.Linear(width", "Table().get(0)), nn.Linear(3")
    assert train(ramp("net.py:Net", steps=2), "run", "reference").model().first.out_features == 3


@pytest.mark.slow
def test_a_folder_from_a_jupyter_kernel_can_be_evaluated_by_another_user(tmp_path, project):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cells = [
        f"%env KEY=for-nobody\n{IMPORTS}",
        "CONFIG = {'gain': 1.0, 'key': os.environ['KEY']}\ndef bend(x):\n    return x.relu()",
        "import levels\n%time W = torch.randn(2)" + TASK.format("levels.STEEP * CONFIG['gain'] * x @ W"),
        f"%%time{MODEL}",
        "%%capture\ndef bend(x):\n    return x.sin()\nCONFIG.update(gain=3.0)",
        "raise ValueError\ndef bend(x):\n    return x.exp()",
        "class Harder(Mine):\n    test_on = 'all'",
        "grid = fasticl.Grid(Harder, model=Net, preset='laptop', steps=20, seeds=2)\n"
        "run = fasticl.train(grid, 'run', backend='reference', draw=False)",
    ]
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in cells])
    path = os.pathsep.join(map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))))
    environment = os.environ | {"PYTHONPATH": path, "IPYTHONDIR": str(tmp_path / "ipython")}
    nbclient.NotebookClient(book, allow_errors=True, kernel_name="python3").execute(env=environment)
    errors = [output.ename for cell in book.cells for output in cell.outputs if output.output_type == "error"]
    assert errors == ["ValueError"], book.cells[-1].outputs
    assert "for-nobody" not in copied_text()

    home = tmp_path / "colleague"
    received = shutil.copytree("run", home / "run")
    Path("levels.py").unlink()
    environment |= dict.fromkeys(["HOME", "USERPROFILE", DATA_FOLDER_VARIABLE], str(home))
    command = [sys.executable, "-m", "fasticl_cli", "eval", "run", "--backend", "reference", "--trust"]
    subprocess.run(command, cwd=home, env=environment, check=True)
    evaluated, stored = (pd.read_csv(received / name)["loss"].tolist() for name in ("eval.csv", "results.csv"))
    assert len(stored) == 2 and evaluated == pytest.approx(stored, rel=1e-5)
