"""report.html in a real browser."""

import os
import shutil

import pytest

import fasticl
from tests.helpers import ROOT, cli, tiny, train

pytestmark = pytest.mark.renders
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
]


@pytest.fixture
def visit():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser_path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path, args=QUIET).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        yield lambda path: page.goto(path.as_uri()) and page
        assert not errors
        assert len([url for url in requests if not url.startswith("data:")]) == 1  # the page itself


def test_the_page_is_self_contained_and_a_click_shows_the_curves_of_a_configuration(small_run, tmp_path, visit):
    folder = shutil.copytree(small_run.path, tmp_path / "copy")
    assert cli("report", folder).exit_code == 0
    page = visit(shutil.move(folder / "report.html", tmp_path / "sent.html"))

    assert page.locator("#grids button").count() == 6
    page.get_by_role("button", name="φ = 90°, N = ∞").click()
    assert page.locator("#cell h3").inner_text().startswith("φ = 90°, N = ∞")
    assert page.locator("#cell polyline").count() == 4  # a test curve and a training curve for each of two seeds
    (mse,) = small_run.results().query("phi == 90 and n > 4 and seed == 1 and delta == 175")["mse"]
    assert f"seed 1: 175, {mse:.4g}" in page.locator("#cell circle title").all_text_contents()
    assert "fasticl train-grid --task cap --preset laptop" in page.locator("#commands").inner_text()
    assert "30, 90, 180" in page.locator("#settings").inner_text()
    decoded = "[...document.images].map(image => image.decode().then(() => image.naturalWidth > 0))"
    assert page.evaluate(f"Promise.all({decoded})") == [True, True]


def test_user_supplied_text_is_escaped(tmp_path, visit):
    text = r"</script><img src=x onerror=alert(1)> & $\frac{$ <!-- RUN_DATA"
    source = (ROOT / "docs/examples/my_cap.py").read_text()
    source = source.replace(
        "    dim: int = 3", f"    dim: int = 3\n    note: str = ''\n    phases = {{{text!r}: 'pool'}}"
    )
    (tmp_path / "mine.py").write_text(source.replace('"sphere"', repr(text)))
    train(tiny(f"{tmp_path}/mine.py:MyCap", examples=4, note=[text, "plain"]), tmp_path / "<b>run", draw=True)
    page = visit(fasticl.Run(tmp_path / "<b>run").report())

    assert page.locator("h1").inner_text() == "<b>run"
    for part in ("#settings", "#commands", "#grids", "#cell"):
        assert text in page.locator(part).text_content()
    assert page.locator("b, img[src=x]").count() == 0
