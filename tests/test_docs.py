"""The manual's examples run, its links resolve, and the public API is documented."""

import doctest
import inspect
import json
import pkgutil
import re
import shutil

import pytest

import fasticl
from tests.helpers import ROOT, cli

MANUAL = sorted(page for page in (ROOT / "docs").rglob("*.md") if "_build" not in page.relative_to(ROOT).parts)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
EVERYDAY_PAGE = ROOT / "docs/first-diagram.md"
PUBLIC_NAMES = re.findall(
    r"^\.\. auto(?:class|exception|function|method):: ([\w.]+)",
    (ROOT / "docs/reference/python.md").read_text(),
    re.MULTILINE,
)
NEED_AN_EXAMPLE = ["fasticl.train", "fasticl.Grid", "fasticl.Run", "fasticl.Task", "fasticl.Recipe"]
NOT_CONSTRUCTED_BY_USERS = ["fasticl.Evaluation", "fasticl.Random", "fasticl.Task"]


def page_id(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(page):
    return re.findall(r"^```(console|python|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def enter_empty_folder(examples, tmp_path, monkeypatch):
    """Changes to a folder that has only the example files, under the path that the manual uses for them."""
    shutil.copytree(examples, tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)


def run_examples(page, tmp_path, monkeypatch):
    """Runs the code blocks of a page from any release's manual, in order, and returns how many there were.

    A Python block whose first line is a comment with only a file name, such as `# my_task.py`, is saved as that file.
    """
    root = next(folder for folder in page.parents if (folder / "docs/examples").is_dir())
    enter_empty_folder(root / "docs/examples", tmp_path, monkeypatch)
    monkeypatch.syspath_prepend(tmp_path)  # so that a later block can import a saved one
    names = {"__name__": "example"}
    for language, text in blocks(page):
        if language == "python" and (file_name := re.match(r"# ([\w-]+\.py)\n", text)):
            (tmp_path / file_name[1]).write_text(text)
        elif language == "python":
            exec(compile(text, str(page), "exec"), names)
        elif language == "toml":
            (tmp_path / "example.toml").write_text(text)
            assert len(fasticl.Recipe(tmp_path / "example.toml", "laptop").grid)
        else:
            for line in text.splitlines():
                result = cli(line.removeprefix("$ fasticl "))
                assert result.exit_code == 0, result.output
    return len(blocks(page))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page_id(page), marks=() if page == EVERYDAY_PAGE else pytest.mark.slow)
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    assert run_examples(page, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("study", range(3))
def test_a_study_reaches_its_figure_with_fewer_steps_and_seeds(study, tmp_path, monkeypatch):
    enter_empty_folder(ROOT / "docs/examples", tmp_path, monkeypatch)
    block = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/studies.md").read_text(), re.DOTALL | re.MULTILINE)[study]
    shortened = re.sub(r"--seeds \d+", "--seeds 1", re.sub(r"--steps \d+", "--steps 100", block))
    for line in shortened.replace("\\\n", "").splitlines():
        result = cli(line.removeprefix("fasticl "))
        assert result.exit_code == 0, result.output
    assert list(tmp_path.glob(f"*/{block.split()[-1]}.pdf"))


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_notebook_runs_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((ROOT / "docs/first-diagram.ipynb").read_text())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(line for line in cell["source"] if not line.startswith("%")), names)
        names.get("settings", {}).update(phi="60,120", n="4,8", steps=20)
    assert len(names["run"].phases()) == 4
    assert (tmp_path / "first-diagram/report.html").exists()


def docstring_of(name):
    """The object's own docstring. An inherited one does not count, and the site does not show it."""
    try:
        return inspect.cleandoc(pkgutil.resolve_name(name).__doc__ or "")
    except AttributeError:  # a name that does not exist should fail its own test, and not the collection of all
        return ""


def section(docstring, title):
    """The indented lines under a heading of a Google-style docstring, such as `Args:`."""
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)*)", docstring + "\n", re.MULTILINE)
    return found[1] if found else ""


def test_every_exported_name_is_on_the_reference_page():
    exported = {f"fasticl.{name}" for name in fasticl.__all__ if name != "nn"}
    exported |= {f"fasticl.nn.{name}" for name in fasticl.nn.__all__}
    assert not exported - set(PUBLIC_NAMES)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_public_docstring_describes_the_arguments_and_the_result(name):
    public, docstring = pkgutil.resolve_name(name), docstring_of(name)
    assert docstring
    if name in NOT_CONSTRUCTED_BY_USERS or (inspect.isclass(public) and issubclass(public, Exception)):
        return

    signature = inspect.signature(public)
    described = re.findall(r"^    \*{0,2}(\w+)(?: \(.*?\))?:", section(docstring, "Args"), re.MULTILINE)
    assert not signature.parameters.keys() - {"self", *described}
    if not inspect.isclass(public) and signature.return_annotation not in (None, "None"):
        assert section(docstring, "Returns") or section(docstring, "Yields")


@pytest.mark.parametrize("name", NEED_AN_EXAMPLE)
def test_a_main_class_or_function_has_an_example(name):
    assert name in PUBLIC_NAMES
    assert doctest.DocTestParser().get_examples(docstring_of(name))


@pytest.mark.parametrize("name", [name for name in PUBLIC_NAMES if ">>>" in docstring_of(name)])
def test_the_example_in_a_public_docstring_runs(name, tmp_path, monkeypatch):
    enter_empty_folder(ROOT / "docs/examples", tmp_path, monkeypatch)
    names = {"__name__": "example", "fasticl": fasticl}
    example = doctest.DocTestParser().get_doctest(docstring_of(name), names, name, None, None)

    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_the_glossary_has_at_most_twelve_terms():
    rows = re.findall(r"^\|.*", (ROOT / "docs/reference/glossary.md").read_text(), re.MULTILINE)
    assert 0 < len(rows[2:]) <= 12  # after the heading and its rule
