"""The status page and the report, in a real browser."""

import shutil

import pytest
from playwright.async_api import async_playwright, expect

from benchd.results.report.page import page as report_page
from benchd.results.scaling import with_scaling
from benchd.results.schema import Results
from tests.e2e import parts
from tests.helpers import cli, ended, eventually, free_port, get, read_lines, started
from tests.scripted import page as json_page
from tests.test_report import NASTY, level

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
expect.set_options(timeout=120_000)


@pytest.fixture
async def tab():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        tab = await browser.new_page()
        tab.errors, tab.requested = [], []
        tab.on("pageerror", lambda error: tab.errors.append(error))
        tab.on("request", lambda request: tab.requested.append(request.url))
        yield tab
        assert not tab.errors
        await browser.close()


async def test_the_demo_tells_its_whole_story_without_a_reload(tab):
    url = f"http://127.0.0.1:{(port := free_port())}/"
    async with started("demo", f"--listen={port}") as demo:
        await eventually(parts.answers(url))
        await tab.goto(url)
        verdict = tab.locator("h1")
        await expect(verdict).to_contain_text("still learning")
        await expect(verdict).to_have_text("All probes are healthy")
        await expect(verdict).to_have_text("simulator / default is slower than usual")
        await expect(tab.locator(".alarm").first).to_contain_text("simulator-2: prefill is slower")
        await expect(tab.locator("dl")).to_contain_text("J per token")
        # Prefill comes and goes, since the slow server is never idle for diagnostic requests.
        facts = tab.locator("dt").filter(has_not_text="Prefill")
        await expect(facts).to_have_text(["TTFT", "TPOT", "Energy"])
        await expect(tab.locator("header")).to_contain_text("Time to first token (TTFT)")
        assert await tab.locator("svg polyline, svg .baseline").count() == 2
        await expect(verdict).to_have_text("All probes are healthy")
        await expect(tab.locator("table")).to_contain_text("prefill was slower")

        colours = set()
        for scheme in ("light", "dark"):
            await tab.emulate_media(color_scheme=scheme)
            colours.add(await tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2 and all(requested.startswith(url) for requested in tab.requested)
        demo.terminate()
        await expect(verdict).to_have_text("benchd is not responding")


async def test_a_servers_words_stay_text(tab, server):
    words = "<img src=x onerror=alert(1)><b>died</b>"
    server.answer, server.pages["/v1/models"] = (
        json_page({"error": words}, 500),
        json_page({"data": [{"id": words}]}),
    )
    url = f"http://127.0.0.1:{(port := free_port())}/"
    async with started("run", "--target", server.url, "--rate=5", f"--listen={port}"):
        await eventually(parts.answers(url))
        await tab.goto(url)
        await expect(tab.locator("h1")).to_contain_text("is down")
        await expect(tab.locator("table")).to_contain_text(words)
        assert await tab.locator("img, b").count() == 0


async def test_the_report_draws_inside_its_frames_on_a_phone_too(tab, tmp_path):
    runs = with_scaling([level(users, 3 / users) for users in (1, 2, 4)])
    (tmp_path / "report.html").write_text(report_page(Results(runs=runs)))
    await tab.set_viewport_size({"width": 380, "height": 800})
    await tab.goto((tmp_path / "report.html").as_uri())
    await expect(tab.locator("h1")).to_contain_text(NASTY)
    outside = """[...document.querySelectorAll('svg polyline, svg circle')].filter(shape => {
        const box = shape.getBBox();
        return box.x < 0 || box.y < 0 || box.x + box.width > 530 }).length"""
    assert await tab.locator("figure").count() == 5 and await tab.evaluate(outside) == 0
    assert (
        await tab.evaluate("document.documentElement.scrollWidth") <= 380
        and len(tab.requested) == 1
    )


async def test_replay_gives_the_daemons_own_answers(tmp_path):
    simulator, port, records = f"127.0.0.1:{free_port()}", free_port(), tmp_path / "records.jsonl"
    (tmp_path / "c.yaml").write_text(
        f"alarm: {{block: 500ms, learning: 10s}}\n"
        f"targets: [{{url: '{simulator}', probes: [rate: 12]}}]"
    )

    async def state_is(state):
        async def is_so():
            return f'"state":"{state}"' in (await get(f"http://127.0.0.1:{port}/api/status"))[1]

        await eventually(is_so, patience=120)

    async with (
        started("simulate", "--listen", simulator, "--slots=64"),
        started("run", tmp_path / "c.yaml", f"--listen={port}", "--records", records) as daemon,
    ):
        for state, change in (
            ("ok", {"prefill_ms": 5}),
            ("regressed", {"prefill_ms": 1}),
            ("ok", {}),
        ):
            await state_is(state)
            await get(f"http://{simulator}/simulator", method="POST", json=change)
        daemon.terminate()
        await ended(daemon)
    await cli("replay", records, "--json", tmp_path / "alarms.json")
    [replayed] = read_lines(tmp_path / "alarms.json")
    for event, field in (("alarm_raised", "raised_at"), ("alarm_cleared", "cleared_at")):
        told = [line["time"] for line in read_lines(records) if line.get("event") == event]
        assert told and told == [alarm[field] for alarm in replayed["alarms"] if alarm[field]]
