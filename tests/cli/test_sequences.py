"""After any sequence of commands, a folder's tables match those of the same cells trained singly and then merged."""

import math
import re
import shutil
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from matplotlib.figure import Figure

import fasticl
from fasticl.backends.reference import ReferenceStack
from fasticl.evaluation import reevaluate
from fasticl.evaluation.request import EvaluationRequest
from fasticl.runs.merge import merge
from fasticl.runs.publish import publish
from fasticl.store.folder import Folder
from fasticl.training.progress import Progress
from fasticl_kernels.cpu.model import why_no_bf16
from tests.cli.projects import SHARED_SEED, new_project
from tests.device.worker import ENGINES, as_the_gpu, in_worker
from tests.helpers import (
    RAMP_OPTIONS,
    cli,
    draw_at_every_chance,
    edit,
    interrupt_after,
    ramp,
    stop_after,
    train,
)

SLOPES, LEARNING_RATES, STEPS = ["1", "2", "4"], ["0.001", "0.03"], 6
STACKED_SEEDS = (10, 11, 12)  # these train on `reference`, whose rounding depends on the size of the stack
BF16_SEED = 20
EVALUATION_NAMES = ["eval", "nearest", "nearest-eval", "results", "x-eval-"]
FIXED = dict(evals=2, warmup=0)
HYBRID = dict(blocks="attention+gru", heads=1, mlp_ratio=0, layers=2)
HYBRID_OPTIONS = [f"--{name.replace('_', '-')}={value}" for name, value in HYBRID.items()]
# The errors that a command may give when it does not apply to the cells that the folder holds.
REFUSALS = re.compile(
    "Choose another --out|not an axis of these cells|No cell|That would remove all|nothing to restore|No row of"
    "|other code for Ramp|softmax attention|with hooks"
)
NOT_SETTINGS = [
    "seed",
    "backend",
    "parameters",
    "status",
    "fallback",
    "variant",
    "layers",
    "read_out",
    "direct_input",
    *[
        "blocks",
        "heads",
        "mlp_ratio",
        "positions",
        "embed_std",
        "read_in",
        "beta1",
        "beta2",
        "eps",
        "softness",
        "extra",
    ],
]
ACTIONS = {}


def action(**arguments):
    """Registers a method as a user's action, with a Hypothesis strategy for each of its arguments."""

    def register(method):
        ACTIONS[method.__name__] = st.fixed_dictionaries(arguments)
        return method

    return register


def some(values):
    return st.lists(st.sampled_from(values), min_size=1, unique=True).map(",".join)


def model_in(home, name):
    return f"{home}/normed.py:{name}" if name in ("Normed", "Penalised") else name


def draw_the_count(results, about=None):
    """Replaces all the figures by one, whose file holds only the number of cells that it lacks."""
    if about is not None or not len(results.finished):
        return {}
    figure = Figure()
    figure.suptitle(str(results.unfinished))
    return {"count": figure}


@cache
def scratch():
    return Path(tempfile.mkdtemp(dir=Commands.root))


@cache
def trained_alone(steep, model, slope, lr, seed, steps, steps_before, optimiser, train_prompts):
    """Returns the folder of one cell that is trained by itself. `steep` is a constant of its evaluation code."""
    home = new_project(scratch(), Commands.has_datasets)
    edit(home / "levels.py", "STEEP = 2.0", f"STEEP = {steep}")
    settings = dict(slope=slope, lr=lr, seed=seed, steps=steps_before or steps, width=5, **FIXED)
    settings |= dict(optimiser=optimiser, train_prompts=train_prompts) | (HYBRID if model == "hybrid" else {})
    settings |= dict(optimiser=f"{home}/momentum.py:Momentum", softness=0.2) if optimiser == "Momentum" else {}
    grid = ramp(model_in(home, model), f"{home}/ramp.py:Ramp", **settings)
    how = dict(precision="bf16") if seed == BF16_SEED else {}
    run = train(grid, home / "first", "reference" if seed in STACKED_SEEDS else "cpu", **how)
    return (train(run.continued(steps=steps), home / "second") if steps_before else run).path


class Commands(RuleBasedStateMachine):
    root, has_datasets, is_on_device = None, False, False

    def __init__(self):
        super().__init__()
        self.home = new_project(self.root, self.has_datasets)
        self.evals, self.side_folders, self.steep, self.untried = {}, 0, 2.0, []
        self.rebuilt, self.recipe_slope, self.has_used_a_stack, self.was_interrupted = (
            {},
            None,
            self.is_on_device,
            False,
        )

    @property
    def folder(self):
        return self.home / "run"

    def command(self, *words):
        result = cli(*words)
        assert result.exit_code in (0, 130) or REFUSALS.search(result.output), result.output
        return result

    def train_grid(self, *more, out=None, slope="1", lr="0.001", seed="0", steps=STEPS, model="gru"):
        words = [*RAMP_OPTIONS, "--evals=2", "--warmup=0", f"--task={self.home}/ramp.py:Ramp", f"--steps={steps}"]
        if any(word.startswith("--optimiser=") for word in more):
            del words[words.index("--optimiser") : words.index("--optimiser") + 2]
        if model != "gru":
            del words[words.index("--layers") : words.index("--layers") + 2]
            words[words.index("--model") + 1] = model_in(self.home, model)
        result = self.command(
            "train-grid", *words, f"--slope={slope}", f"--lr={lr}", f"--seed={seed}", *more, "--out", out or self.folder
        )
        if out is None and result.exit_code in (0, 130):
            self.was_interrupted = result.exit_code == 130
        return result

    def side_folder(self):
        self.side_folders += 1
        return self.home / f"side-{self.side_folders}"

    @initialize(slope=some(SLOPES), lr=some(LEARNING_RATES))
    def start(self, slope, lr):
        assert self.train_grid(slope=slope, lr=lr).exit_code == 0

    @rule(data=st.data())
    def act(self, data):
        """Each round has every action, in a random order. Given many rules, Hypothesis would use only a few."""
        self.untried = self.untried or list(ACTIONS)
        name = data.draw(st.sampled_from(self.untried.copy()))
        self.untried.remove(name)
        getattr(self, name)(**data.draw(ACTIONS[name]))

    @action(slope=some(SLOPES), lr=some(LEARNING_RATES), seed=some("01"))
    def train_or_widen(self, slope, lr, seed):
        self.train_grid(slope=slope, lr=lr, seed=seed)

    @action(slope=st.sampled_from(SLOPES))
    def decide(self, slope):
        measure = f'{{ column = "loss", where = {{ test = "train", slope = {slope} }} }}'
        text = f'slope = [1, 2, 4]\n[[claim]]\nsays = "It"\nmeasure = {measure}\nrelation = "above"\nagainst = 0'
        also = f'[[claim.also]]\nsays = "it is finite"\nmeasure = {measure}\nrelation = "below"\nagainst = 1e9'
        (self.home / "claim.toml").write_text(f"{text}\n{also}")
        words = [*RAMP_OPTIONS, "--evals=2", "--warmup=0", f"--task={self.home}/ramp.py:Ramp", f"--steps={STEPS}"]
        self.command("reproduce --decide", self.home / "claim.toml", *words, "--lr=0.001", "--out", self.folder)

    @action(
        slope=st.sampled_from(SLOPES), variant=st.sampled_from(["", "fast = { lr = 0.03 }", "short = { steps = 4 }"])
    )
    def edit_the_recipe_and_reproduce(self, slope, variant):
        """The recipe's figure and claim read an unnamed evaluation, and the user may have an unnamed one too."""
        where = 'where = { test = "train", slope = 1, lr = 0.001, steps = 6 }'
        (recipe := self.home / "recipe.toml").write_text(
            f'task = "ramp.py:Ramp"\nslope = 1\nlr = 0.001\nsteps = {STEPS}\n[[eval]]\nset = {{ slope = {slope} }}\n'
            '[[figure]]\nname = "mine"\ntable = "eval"\nx = "set_slope"\ny = "loss"\n'
            '[[claim]]\nsays = "It"\nrelation = "above"\nagainst = 0\n'
            f'measure = {{ table = "eval", column = "loss", {where} }}\n'
            f"[variants]\n{variant}"
        )
        result = self.command("reproduce", recipe, *RAMP_OPTIONS, "--evals=2", "--warmup=0", "--out", self.folder)
        if result.exit_code == 0:
            self.recipe_slope = slope
            single_cell = fasticl.Run(trained_alone(self.steep, "gru", 1, 0.001, 0, STEPS, 0, "adamw", math.inf))
            loss = single_cell.evaluate(set={"slope": slope}, name="check").query("test == 'train'")["loss"].item()
            single_cell.remove_evaluation("check")
            assert f"Ours:      {loss:.3g} (1 seed" in result.output

    @action(rank=st.integers(0, 99))
    def delete_a_snapshot(self, rank):
        cell_ids = list(fasticl.Run(self.folder).data.done)
        snapshots = sorted(path for one in cell_ids for path in self.folder.glob(f"snapshots/{one}-*"))
        if len(cell_ids) > 1:
            snapshots[rank % len(snapshots)].unlink()
            assert fasticl.Run(self.folder).status().done == len(cell_ids) - 1
            self.command("plot", self.folder)

    @action(name=st.sampled_from(EVALUATION_NAMES))
    def remove_an_evaluation(self, name):
        if name in self.evals:
            self.command("eval", self.folder, "--remove", f"--name={name}")
            del self.evals[name]

    @action(lr=some(LEARNING_RATES))
    def refine(self, lr):
        search = "--refine", "--along=slope", "--criterion=train=3", "--resolution=0.8"
        return self.train_grid(*search, slope="1,4", lr=lr)

    @action(
        option=st.sampled_from(["--best-of=lr", "--best-of=none", "--along=slope", "--along=step", "--threshold=2"])
    )
    def change_the_view(self, option):
        self.command("plot", self.folder, option)

    @action(words=st.sampled_from(["report", "plot --x slope --y loss", "plot --x slope --y lr --colour loss"]))
    def draw(self, words):
        self.command(words, self.folder)

    @action(steps=st.sampled_from([4, STEPS]), seed=some("01"), model=st.sampled_from(["gru", "Normed"]))
    def warm_start_from_another_folder(self, steps, seed, model):
        source, further = self.side_folder(), self.side_folder()
        self.train_grid(out=source, steps=steps, seed=seed, model=model)
        assert cli("train-grid --from", source, f"--steps={STEPS}", "--out", further).exit_code == 0
        self.merge(further)

    @action(slope=some(SLOPES), seed=some("12"), steps=st.sampled_from([4, STEPS]))
    def merge_another_folder(self, slope, seed, steps):
        self.train_grid(out=(other := self.side_folder()), slope=slope, seed=seed, steps=steps)
        self.merge(other)

    @action(slope=some(SLOPES), seed=some("01"))
    def merge_a_model_with_state(self, slope, seed):
        other = self.side_folder()
        assert self.train_grid(out=other, slope=slope, seed=seed, model="Normed").exit_code == 0
        self.merge(other)

    @action(slope=some(SLOPES), size=some(["3", "12"]))
    def merge_gradient_descent_on_a_finite_set(self, slope, size):
        other = self.side_folder()
        self.train_grid("--optimiser=sgd", f"--train-prompts={size}", out=other, slope=slope)
        self.merge(other)

    @action(seed=some("01"), eval_options=st.sampled_from([dict(probe="heads"), dict(ablate="each")]))
    def merge_a_hybrid_and_look_inside(self, seed, eval_options):
        other = self.side_folder()
        assert self.train_grid(*HYBRID_OPTIONS, out=other, seed=seed, model="hybrid").exit_code == 0
        self.merge(other)
        ((option, value),) = eval_options.items()
        if self.command("eval", self.folder, f"--{option}={value}", "--step=all", "--name=inside").exit_code == 0:
            self.evals["inside"] = eval_options | {"step": "all"}

    @action(slope=some(SLOPES), calls=st.integers(1, 3))
    def interrupt_a_hybrid_that_shares_a_prefix_and_resume(self, slope, calls):
        """The cell with seed 0 has separate prompts, and may be trained by the same stack."""
        how = dict(out=(other := self.side_folder()), slope=slope, seed=f"0,{SHARED_SEED}", model="hybrid")
        with pytest.MonkeyPatch.context() as patch:
            stop_after(patch, Progress, "reached", calls)
            self.train_grid(*HYBRID_OPTIONS, **how)
        assert self.train_grid(*HYBRID_OPTIONS, **how).exit_code == 0
        self.merge(other)

    @action(slope=some(SLOPES), calls=st.integers(1, 3), model=st.sampled_from(["gru", "Normed"]))
    def interrupt_a_users_optimiser_and_resume(self, slope, calls, model):
        words = f"--optimiser={self.home}/momentum.py:Momentum", "--softness=0.2"
        how = dict(out=(other := self.side_folder()), slope=slope, model=model)
        with pytest.MonkeyPatch.context() as patch:
            stop_after(patch, Progress, "reached", calls)
            self.train_grid(*words, **how)
        assert self.train_grid(*words, **how).exit_code == 0
        self.merge(other)

    @action(slope=some(SLOPES), seed=some("01"))
    def merge_a_model_with_a_penalty(self, slope, seed):
        other = self.side_folder()
        assert self.train_grid(out=other, slope=slope, seed=seed, model="Penalised").exit_code == 0
        self.merge(other)

    @action(probe=st.sampled_from(["linear", "gain"]), lr=st.sampled_from(LEARNING_RATES))
    def probe_some_cells(self, probe, lr):
        if (
            self.command(
                "eval", self.folder, f"--probe={probe}", f"--where=lr={lr}", "--prompts=32", "--name=some"
            ).exit_code
            == 0
        ):
            self.evals["some"] = dict(probe=probe, where={"lr": lr}, prompts=32)

    @action(slope=some(SLOPES), seed=some("013"), fails=st.booleans())
    def watch_a_run(self, slope, seed, fails):
        """Every new evaluation reaches the callback. If that raises, the cells under way show theirs."""
        other, seen = self.side_folder(), {}

        def callback(evaluation):
            key = evaluation.settings["slope"], evaluation.settings["seed"], evaluation.step
            assert seen.setdefault(key, evaluation.scores["train"]) is evaluation.scores["train"]
            if fails and len(seen) == 1:
                raise ConnectionError

        def losses(table):
            rows = table.having(["slope"]).frame.query("test == 'train'")
            return rows.set_index(["slope", "seed", "step"])["loss"].to_dict()

        grid = ramp("gru", f"{self.home}/ramp.py:Ramp", slope=slope, seed=seed, lr=0.001, steps=STEPS, **FIXED)
        with suppress(ConnectionError):
            train(grid, other, callback=callback)
        assert len(fasticl.Run(other).status().training) == fasticl.Run(other).status().under_way
        under_way = losses(fasticl.Run(other).data.table("under-way"))
        trained = losses(train(grid, other, callback=callback).data.table("training"))
        assert under_way.items() <= trained.items() and seen.items() <= trained.items()
        assert len(seen) == len(trained) or fails  # a failed callback gets no more of that run's evaluations
        self.merge(other)

    @action(level=st.sampled_from([0.5, 2, 50]))
    def read_onsets_and_a_tests_prompts(self, level):
        run, before = fasticl.Run(self.folder), {path: path.stat().st_mtime_ns for path in self.folder.rglob("*")}
        if len(run.data.with_status("done")):
            rows = run.table("training").query("test == 'train' and loss <= @level")
            assert sorted(run.onsets({"train": level})["first"].dropna()) == sorted(
                rows.groupby(run.data.cells.axes, dropna=False)["step"].min()
            )
        alone = fasticl.Run(trained_alone(self.steep, "gru", 1, 0.001, 0, STEPS, 0, "adamw", math.inf))
        steep, usual = (alone.prompts(test=name) for name in ("steep", "train"))
        scaled = [each.extras["weight"] if self.has_datasets else each.targets for each in (steep, usual)]
        assert scaled[0].allclose(self.steep * scaled[1])
        assert before == {path: path.stat().st_mtime_ns for path in self.folder.rglob("*")}

    def merge(self, other):
        result = cli("merge", self.folder, other)
        assert (result.exit_code == 0) == (self.stored_steep() == self.steep), result.output

    @action(name=st.sampled_from(EVALUATION_NAMES), slopes=some(SLOPES))
    def evaluate(self, name, slopes):
        if self.command("eval", self.folder, f"--set=slope={slopes}", f"--name={name}").exit_code == 0:
            self.evals[name] = {"set": {"slope": slopes}}

    @action(name=st.sampled_from(EVALUATION_NAMES), slopes=some(SLOPES), calls=st.integers(1, 3), resume=st.booleans())
    def interrupt_an_evaluation(self, name, slopes, calls, resume):
        """Until it is resumed, the tables show any earlier evaluation of that name."""
        with pytest.MonkeyPatch.context() as patch:
            interrupt_after(patch, EvaluationRequest, "rows", calls)
            self.evaluate(name, slopes)
        if resume:
            self.evaluate(name, slopes)

    @action(option=st.sampled_from(["--slope=1", "--slope=2,4", "--lr=0.03", "--seed=1", "--steps=4"]))
    def remove(self, option):
        self.command("remove", self.folder, option)

    @action(command=st.sampled_from(["restore", "restore", "purge"]))
    def restore_or_purge(self, command):
        self.command(command, self.folder)

    @action(slope=some(SLOPES), seed=some("012"), calls=st.integers(1, 4))
    def interrupt(self, slope, seed, calls):
        reevaluate_cell, left = reevaluate._reevaluate_cell, iter(range(calls))

        def until_ctrl_c(*arguments):
            if next(left, None) is None:
                raise KeyboardInterrupt
            reevaluate_cell(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            stop_after(patch, Progress, "reached", calls)
            patch.setattr(reevaluate, "_reevaluate_cell", until_ctrl_c)
            result = self.train_grid(slope=slope, lr="0.001,0.03", seed=seed)
        if result.exit_code == 130:
            assert (self.folder / "count.png").exists() == bool(len(fasticl.Run(self.folder).data.finished))

    @action(slope=some(SLOPES), refine=st.booleans(), calls=st.integers(3, 12))
    def draw_while_training_and_interrupt(self, slope, refine, calls):
        """The run draws its finished cells as it goes, and what it leaves must replace all those outputs."""
        with pytest.MonkeyPatch.context() as patch:
            draw_at_every_chance(patch)
            patch.setattr("fasticl.training.local._SIGNAL_SECONDS", 0.001)
            stop_after(patch, Progress, "reached", calls)
            result = self.refine("0.03") if refine else self.train_grid(slope=slope, lr="0.001,0.03", seed="2")
        assert "could not be drawn" not in result.output

    @action(calls=st.integers(1, 9))
    def interrupt_a_stack_and_resume(self, calls):
        """A stack's models are evaluated together, and their files are written in the background."""
        seeds = ",".join(map(str, STACKED_SEEDS))
        self.has_used_a_stack = True  # `reference` also re-evaluates any cell whose evaluation code has changed
        with pytest.MonkeyPatch.context() as patch:
            stop_after(patch, ReferenceStack, "predict_each" if calls % 2 else "advance", calls // 2)
            self.train_grid("--backend=reference", seed=seeds)
        self.train_grid("--backend=reference", seed=seeds)

    @action(slope=some(SLOPES), calls=st.integers(1, 3))
    def interrupt_in_bf16_and_resume(self, slope, calls):
        if self.is_on_device:
            return
        if why_no_bf16():
            assert "cannot run" in cli("train-grid --precision=bf16 --backend=cpu --out", self.side_folder()).output
            return
        other = self.side_folder()
        with pytest.MonkeyPatch.context() as patch:
            stop_after(patch, Progress, "reached", calls)
            self.train_grid("--precision=bf16", out=other, slope=slope, seed=BF16_SEED)
        assert self.train_grid("--precision=bf16", out=other, slope=slope, seed=BF16_SEED).exit_code == 0
        self.merge(other)

    @action(then_train=st.booleans())
    def edit_the_evaluation_code(self, then_train):
        edit(self.home / "levels.py", f"STEEP = {self.steep}", f"STEEP = {5 - self.steep}")
        self.steep = 5 - self.steep
        if then_train:
            self.train_grid(lr="0.001,0.03")

    @action()
    def edit_the_training_code_and_undo_it(self):
        edit(self.home / "levels.py", "GAIN = 1.0", "GAIN = 3.0")
        assert "other code" in self.train_grid().output
        edit(self.home / "levels.py", "GAIN = 3.0", "GAIN = 1.0")

    @action()
    def move_the_project(self):
        self.home = self.home.rename(self.home.with_name(f"{self.home.name}-moved"))

    def stored_steep(self):
        copy = self.folder / "code" / Folder(self.folder).manifest().task_code.copy
        return float((copy / "levels.py").read_text().split("STEEP = ")[1])

    def from_scratch(self, cells):
        """Builds the expected folder from cells trained alone. An unfinished cell is listed but has no file."""
        folder = Folder(Path(tempfile.mkdtemp(dir=self.root)) / "run")
        for cell in cells.itertuples():
            before = int(cell.origin.removeprefix("steps=")) if cell.origin != "scratch" else 0
            training = cell.steps, before, cell.optimiser, cell.train_prompts
            source = trained_alone(self.stored_steep(), cell.model, cell.slope, cell.lr, cell.seed, *training)
            if folder.is_run():
                merge(folder, Folder(source))
            else:
                shutil.copytree(source, folder.path)
            if cell.status != "done":
                folder.cell(folder.manifest().cell_ids[-1]).unlink()
        folder.write_view(Folder(self.folder).view())
        manifest = folder.manifest()
        for cell_id, precision in zip(manifest.cell_ids, cells["precision"].fillna(""), strict=True):
            manifest.cells[cell_id].precision = precision  # blank if the cell has not started and requests none
        folder.change(msgspec.structs.replace(manifest, variants=Folder(self.folder).manifest().variants))
        done = cells.query("status == 'done'")
        for name, eval_options in self.every_eval().items() if len(done) else ():
            has_cells = "where" not in eval_options or float(eval_options["where"]["lr"]) in set(done["lr"])
            if has_cells and (name != "inside" or "hybrid" in set(done["model"])):
                fasticl.Run(folder.path).evaluate(name=name, **eval_options)
        publish(folder, draw=False)
        return folder.path

    def every_eval(self):
        """Returns the options of the user's evaluations and of the recipe's, which takes whichever name was free."""
        of_recipe = [name for name, stored in Folder(self.folder).evaluations().items() if stored.recipe]
        assert len(of_recipe) == (self.recipe_slope is not None) and not set(of_recipe) & set(self.evals)
        return self.evals | {name: {"set": {"slope": self.recipe_slope}} for name in of_recipe}

    def expected(self, cells):
        """Returns the expected folder. It is cached, because many commands change nothing that it depends on."""
        key = repr((cells.to_csv(), self.stored_steep(), Folder(self.folder).view(), self.every_eval()))
        if key not in self.rebuilt:
            self.rebuilt[key] = self.from_scratch(cells)
        return self.rebuilt[key]

    @invariant()
    def status_and_the_tables_agree_on_every_cell(self):
        run, cells = fasticl.Run(self.folder), pd.read_csv(self.folder / "cells.csv")
        status, states = run.status(), cells["status"].tolist()
        assert states == run.table("cells")["status"].tolist()
        counts = dict(done=status.done, training=status.under_way, waiting=status.waiting, untested=status.untested)
        counts |= dict(diverged=len(status.diverged), damaged=len(status.damaged))
        assert Counter(states) == Counter(counts)
        assert ("Finished." in str(status)) == (set(states) <= {"done", "diverged"})
        shown = run.data.cells.frame.query("status == 'done'").index
        assert set(run.data.table("results").cell_indices) == set(shown)
        for cell_id in run.data.done:
            assert any(self.folder.glob(f"snapshots/{cell_id}-*"))

    @invariant()
    def a_figure_says_how_many_cells_it_lacks(self):
        if (figure := self.folder / "count.png").exists():
            assert int(figure.read_bytes()) == fasticl.Run(self.folder).data.unfinished

    @invariant()
    def every_table_is_right(self):
        written = {path.name: pd.read_csv(path) for path in self.folder.glob("*.csv")}
        cells, results = written.pop("cells.csv"), fasticl.Run(self.folder).data
        all_done, expected = (cells["status"] == "done").all(), self.expected(cells)
        tolerance = dict(rtol=1e-3, atol=1e-5) if self.has_used_a_stack else dict(check_exact=True)

        for name, frame in written.items():
            keys = results.table(name.removesuffix(".csv")).keys
            assert not frame.assign(all=0).duplicated(["all", *keys]).any(), name
            if name == "eval-inside.csv" and "hybrid" not in set(cells.query("status == 'done'")["model"]):
                # A new evaluation would be refused. The stored one keeps only its rows that ablate nothing.
                assert frame.empty or set(frame["ablate"]) == {"none"}
            elif len(frame) or (expected / name).exists():
                pd.testing.assert_frame_equal(frame, pd.read_csv(expected / name), obj=name, **tolerance)
        withheld = {path.name for path in expected.glob("*.csv")} - {*written, "cells.csv"}
        assert all(name.startswith("eval") for name in withheld), withheld
        # Ctrl-C may come after the last cell has finished, and before the stored evaluations have been run on it.
        assert not (withheld and all_done) or self.was_interrupted, withheld

        identity = [column for column in cells if column not in NOT_SETTINGS]
        assert not cells.duplicated([*identity, "seed"]).any()
        losses = written["results.csv"].query("test == 'train'")
        varying = [column for column in identity if cells[column].nunique() > 1]
        assert len(written["phases.csv"]) == len(losses.assign(all=0).drop_duplicates(["all", *varying]))
        for row in written["phases.csv"].to_dict("records"):
            seeds = losses[(losses[varying] == [row[column] for column in varying]).all(axis=1)]
            assert seeds["seed"].is_unique and len(seeds) == row["seeds"]
            assert math.isclose(seeds["loss"].mean(), row["train"], rel_tol=1e-8)


def run_commands(root, has_datasets, first_seed, examples, rounds, is_on_device=False):
    Commands.root, Commands.has_datasets, Commands.is_on_device = root, has_datasets, is_on_device
    scratch.cache_clear()
    trained_alone.cache_clear()
    hypothesis_settings = settings(
        max_examples=examples,
        stateful_step_count=rounds * len(ACTIONS),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("fasticl.figures.standard.draw_all", draw_the_count)
        patch.setattr("fasticl.figures.style.render", lambda figure, *_: figure.get_suptitle().encode())
        run_state_machine_as_test(seed(first_seed)(Commands), settings=hypothesis_settings)


@pytest.mark.parametrize(
    ("has_datasets", "first_seed", "examples", "rounds"),
    [(False, 0, 1, 1), *(pytest.param(*case, 2, 2, marks=pytest.mark.slow) for case in ((False, 1), (True, 2)))],
)
def test_any_order_of_commands_leaves_the_right_tables(has_datasets, first_seed, examples, rounds, tmp_path):
    run_commands(tmp_path, has_datasets, first_seed, examples, rounds)


@pytest.mark.slow
@in_worker
def test_any_order_of_commands_leaves_the_right_tables_on_the_fake_device(tmp_path):
    with as_the_gpu() as patch:
        patch.setitem(ENGINES, "cpu", ENGINES["auto"])
        run_commands(tmp_path, True, first_seed=3, examples=1, rounds=1, is_on_device=True)
