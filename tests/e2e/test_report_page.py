"""The HTML report, in a real browser."""

import json
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from benchd.core.units import format_seconds
from benchd.results.report.page import page
from benchd.results.result_files import read_results
from benchd.results.scaling import with_scaling
from benchd.results.schema import Results
from tests.e2e import parts
from tests.helpers import cli, free_port
from tests.runs import run
from tests.test_report import NASTY, RELEASED, fleet_records, level, report_of_records

PHONE, TABLET, DESKTOP = 360, 800, 1280
REPORTS = {
    "one run": lambda: page(read_results(RELEASED / "result.json")),
    "timeouts": lambda: page(read_results(RELEASED / "hung.json")),
    "sweep": lambda: page(read_results(RELEASED / "sweep.json")),
    "plan": lambda: page(Results(runs=with_scaling([level(n, 3 / n) for n in (1, 2, 4)]))),
    "failures": lambda: page(Results(runs=[run(40, failing=1, errors={"x" * 300: 40})])),
    "30 probes": lambda: report_of_records(fleet_records()),
}
# Returns a sentence for each thing in a plot that cannot be read.
FAULTS = """() => [...document.querySelectorAll('figure')].flatMap(figure => {
    const frame = figure.getBoundingClientRect();
    const shown = selector => [...figure.querySelectorAll(selector)]
        .map(shape => ({name: shape.textContent, box: shape.getBoundingClientRect()}))
        .filter(({box}) => box.width > 0);
    const overlap = (a, b) =>
        a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    const texts = shown('text');
    return [
        ...shown('text, polyline, circle, rect')
            .filter(({box}) => box.left < frame.left - 1 || box.right > frame.right + 6)
            .map(({name}) => `${name} is outside`),
        ...texts.filter(({box}) => box.height < 11).map(({name}) => `${name} is too small`),
        ...texts.flatMap((a, n) => texts.slice(n + 1)
            .filter(b => overlap(a.box, b.box)).map(b => `${a.name} covers ${b.name}`)),
    ];
})"""


@pytest.fixture
async def show(tmp_path):
    """A function that opens a report. The page must ask for nothing but itself."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab, requested, file = await browser.new_page(), [], tmp_path / "shown.html"
        tab.on("request", lambda request: requested.append(request.url))

        async def show(report):
            file.write_text(report)
            await tab.goto(file.as_uri())
            return tab

        yield show
        assert set(requested) == {file.as_uri()}
        await browser.close()


async def test_every_kind_of_report_can_be_read_on_every_screen(show):
    for name, report in REPORTS.items():
        tab = await show(report())
        await tab.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert await tab.locator("figure").count() > 0
        for width in (PHONE, TABLET, DESKTOP):
            await tab.set_viewport_size({"width": width, "height": 800})
            assert await tab.evaluate(FAULTS) == [], (name, width)
            assert await tab.evaluate("document.documentElement.scrollWidth") <= width, name


async def test_names_stay_text_and_a_run_opens_on_a_click(show):
    tab = await show(REPORTS["plan"]())
    await expect(tab.locator("h1")).to_have_text(f"{NASTY} on vllm")
    assert await tab.locator("script").count() == 0
    last = tab.locator("details").last
    await expect(last.locator(".tiles")).to_be_hidden()
    await last.locator("summary").click()
    await expect(last.locator(".tiles")).to_be_visible()


async def test_the_colours_follow_the_readers_scheme(show):
    tab, backgrounds = await show(REPORTS["one run"]()), []
    for scheme in ("light", "dark"):
        await tab.emulate_media(color_scheme=scheme)
        backgrounds.append(await tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert backgrounds == ["rgb(255, 255, 255)", "rgb(14, 17, 22)"]


async def test_the_report_of_a_run_on_llamacpp(show, tmp_path):
    url, result = f"http://127.0.0.1:{(port := free_port())}", tmp_path / "result.json"
    async with parts.llamacpp(tmp_path, port):
        load = "--concurrency=1", "--requests=15", "--input-tokens=40", "--output-tokens=4"
        await cli("bench", url, *load, "--slo=ttft=30s", "--json", result)
    await cli("report", result, "--html", tmp_path / "report.html")
    [measured] = json.loads(result.read_text())["runs"]

    tab = await show((tmp_path / "report.html").read_text())
    await expect(tab.locator("h1")).to_have_text("smol on llamacpp")
    for fact in (url, measured["server_version"], "40 input tokens", "TTFT at most 30 s"):
        await expect(tab.locator(".facts")).to_contain_text(fact)
    median = tab.locator(".tile", has_text="TTFT, median").locator(".value")
    await expect(median).to_have_text(format_seconds(measured["ttft_seconds"]["p50"]))
    await expect(median).to_be_in_viewport()
    await expect(tab.locator("h2")).to_have_text(["Percentiles", "Distributions", "Over time"])
