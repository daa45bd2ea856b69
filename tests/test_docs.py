import json
import re
import shutil

import pytest

import fasticl
from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(console|python|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, tmp_path, monkeypatch):
    """Returns how many blocks there were."""
    docs = page.parent if page.parent.name == "docs" else page.parent / "docs"
    shutil.copytree(docs / "examples", tmp_path / "docs/examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fasticl.grid.grid.default_preset", lambda: "laptop")  # on a GPU too
    names = {"__name__": "example"}
    for language, text in blocks(page):
        if language == "python":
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
        pytest.param(page, id=page.name, marks=() if page.name == "first-diagram.md" else pytest.mark.slow)
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    assert run_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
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


def test_the_public_names_are_documented():
    text = (ROOT / "docs/python.md").read_text()
    methods = [name for name in vars(fasticl.Run) if not name.startswith("_") and callable(getattr(fasticl.Run, name))]
    for name in [*fasticl.__all__, *fasticl.nn.__all__, *methods]:
        assert f"`{name}" in text
    assert all(getattr(fasticl, name).__doc__ for name in fasticl.__all__)
