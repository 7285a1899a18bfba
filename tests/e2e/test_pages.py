"""The status page, in a real browser."""

import re
import shutil
import time
from urllib.parse import quote

import pytest
from playwright.async_api import async_playwright, expect

from benchd.core.files import replace_file
from benchd.daemon.auth import WebAuth
from benchd.history.schema import DAY, HOUR
from benchd.simulator.engine import Settings, SimulatedEngine
from benchd.simulator.server import application
from benchd.transport.listener import serving
from tests.daemons import QUICK, probed
from tests.e2e import parts
from tests.helpers import cli, ended, eventually, free_port, get, read_lines, started
from tests.recorded_history import an_eventful_day
from tests.scripted import Answer, fine
from tests.scripted import page as json_page

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PHONE = {"width": 360, "height": 740}
BRISK = {"tuning": QUICK._replace(history_step=1, stalled_after=1.0)}
SINCE = r"since \d\d:\d\d:\d\d GMT\+5:30 \(\d+ (s|min)\)"
expect.set_options(timeout=120_000)


@pytest.fixture
async def tab():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET
        )
        tab = await browser.new_page(timezone_id="Asia/Kolkata")
        tab.errors, tab.requested = [], []
        tab.on("pageerror", lambda error: tab.errors.append(error))
        tab.on("console", lambda line: "Security Policy" in line.text and tab.errors.append(line))
        tab.on("request", lambda request: tab.requested.append(request.url))
        yield tab
        assert not tab.errors
        await browser.close()


def row(tab, name):
    return tab.locator("tr.probe").filter(has=tab.get_by_role("link", name=name, exact=True))


def chart(tab, name):
    return tab.locator(f"[data-chart={name}]")


async def point_at(tab, name, share):
    plot = chart(tab, name).locator(".plot")
    await plot.scroll_into_view_if_needed()
    box = await plot.bounding_box()
    await tab.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2)


async def fits_a_phone(tab):
    await tab.set_viewport_size(PHONE)
    await tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    return await tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


async def test_conversations_and_embeddings_have_their_own_figures(tab, daemon):
    engine = SimulatedEngine(Settings())
    probes = {"chat": {"turns": 3, "output_tokens": 4}, "vectors": {"api": "embeddings"}}
    probes = [{"name": name, "interval": "100ms"} | each for name, each in probes.items()]
    async with (
        serving(application(engine), "127.0.0.1", 0) as address,
        daemon(
            BRISK,
            targets=[{"name": "t", "url": str(address), "probes": probes}],
            alarm={"block": 0.3, "learning": 6},
        ) as live,
    ):
        await tab.goto(live.url)
        await expect(tab.locator("h1")).to_have_text("2 ok")
        await expect(row(tab, "t / chat").locator(".latency").first).to_have_text(
            re.compile(r"first [\d.]+ ms.*later [\d.]+ ms")
        )
        engine.change(cache_tokens=0)
        await expect(row(tab, "t / chat")).to_contain_text("Uncached input is")
        assert await fits_a_phone(tab)
        await tab.goto(f"{live.url}/#/probe/t/chat?since=5m")
        await expect(chart(tab, "cache").locator(".alarm-area")).to_have_count(1)
        await expect(chart(tab, "later_turn_ttft").locator("path.line").first).to_be_attached()
        await expect(tab.locator(".totals")).to_contain_text(re.compile(r"\d+ completed"))
        await tab.goto(f"{live.url}/#/probe/t/vectors?since=5m")
        await expect(tab.locator(".totals")).to_contain_text("embedded or scored")
        await expect(tab.locator("[data-chart=cache], [data-chart*=ttft]")).to_have_count(0)


async def test_the_demo_tells_its_whole_story_without_a_reload(tab):
    url = f"http://127.0.0.1:{(port := free_port())}/"
    async with started("demo", f"--listen={port}") as demo:
        await eventually(parts.answers(url))
        await tab.goto(url)
        verdict = tab.locator("h1")
        for text in ("1 learning", "1 ok", "1 slow"):
            await expect(verdict).to_have_text(text)
        await expect(tab.locator(".reason").first).to_contain_text("simulator-2: prefill is slower")
        await tab.locator(".probe-link").click()
        await expect(tab.locator(".alarm .evidence").first).to_contain_text("usually")
        await expect(tab.locator(".alarms code")).to_have_text(
            "benchd baseline accept simulator default"
        )
        for name in ("ttft", "tpot", "split", "requests", "queue", "energy", "power"):
            await expect(chart(tab, name).locator("path.line, path.area").first).to_be_attached()
        await expect(chart(tab, "ttft").locator(".alarm-area")).to_have_count(1)
        await expect(chart(tab, "ttft").locator(".event")).to_have_count(2)  # restart and version
        await expect(chart(tab, "energy")).to_contain_text("J per token")
        await expect(verdict).to_have_text("1 ok")
        await expect(tab.get_by_label("Past alarms")).to_contain_text("prefill was slower")

        colours = set()
        for scheme in ("light", "dark"):
            await tab.emulate_media(color_scheme=scheme)
            colours.add(await tab.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(colours) == 2 and all(requested.startswith(url) for requested in tab.requested)
        demo.terminate()
        await expect(verdict).to_have_text("benchd is not responding")
        await expect(tab.locator("main.stale")).to_be_attached()


async def test_a_real_server_is_measured_dies_and_is_remembered(tab, daemon, tmp_path):
    port, address = free_port(), "/#/probe/llama/default"
    config = {
        "alarm": {"block": "500ms", "learning": "8s"},
        "targets": [probed("llama", f"127.0.0.1:{port}", interval="150ms", output_tokens=4)],
    }
    async with (
        parts.llamacpp(tmp_path, port) as llama,
        daemon({"tuning": BRISK["tuning"]._replace(stalled_after=10)}, **config) as live,
    ):
        await tab.goto(live.url + address)
        await expect(tab.locator(".identity")).to_contain_text("on llamacpp")
        await expect(chart(tab, "ttft")).to_contain_text("alarm above")
        for name in ("ttft", "tpot", "requests", "queue"):
            await expect(chart(tab, name).locator("path.line, path.area").first).to_be_attached()
        llama.kill()
        await expect(tab.locator(".notice.down")).to_contain_text("unreachable")
    timed = [x for x in read_lines(live.records) if x.get("good") and "ttft_seconds" in x]
    ttfts = sorted(x["ttft_seconds"] for x in timed)

    async with daemon(BRISK, targets=[probed("other", f"127.0.0.1:{port}")]) as live:
        await tab.goto(live.url + address)
        await expect(tab.locator(".notice")).to_contain_text("does not run this probe now")
        await expect(tab.get_by_label("Failures")).to_contain_text("unreachable")
        shown = await tab.locator(".totals div", has_text="TTFT").locator("dd").first.inner_text()
    median = 1000 * ttfts[(len(ttfts) - 1) // 2]
    assert float(shown.removesuffix(" ms")) == pytest.approx(median, rel=0.016)


async def test_every_state_is_counted_and_says_why_and_since_when(tab, daemon, server):
    server.answer = lambda asked: Answer(then="hang") if "hangs" in asked.body else fine(asked)
    probes = [
        {"name": "fine", "interval": "200ms"},
        {"name": "rests", "interval": "200ms"},
        {"name": "strict", "interval": "200ms", "slo": {"ttft": "1us"}},
        {"name": "hangs", "interval": "200ms", "extra": {"hangs": True}},
    ]
    targets = [{"name": "t", "url": server.url, "probes": probes}, probed("gone", "127.0.0.1:1")]
    hanging, server.answer = server.answer, fine
    async with daemon(BRISK, targets=targets) as live:
        await live.sees("ok", probe="hangs")
        server.answer = hanging
        await live.order("/api/pause", target="t", probe="rests")
        await tab.goto(live.url)
        line = "1 down, 1 stalled, 1 failing, 1 paused, 1 learning"
        await expect(tab.locator("h1")).to_have_text(line)
        await expect(tab).to_have_title(f"{line} · benchd")
        names = ["gone / default", "t / hangs", "t / strict", "t / rests", "t / fine"]
        await expect(tab.locator(".probe-link")).to_have_text(names)
        reasons = "refused", "no reply for", "the SLO bounds TTFT", "paused until", "learning"
        for name, reason in zip(names, reasons, strict=True):
            await expect(row(tab, name)).to_contain_text(re.compile(f"{reason}.*{SINCE}"))
        await expect(row(tab, "t / hangs").locator(".latency").first).to_have_text("\u2013")
        await tab.locator("h1 a", has_text="stalled").click()
        await expect(tab.locator(".probe-link")).to_have_text(["t / hangs"])


async def test_a_selection_stays_while_the_page_goes_on_updating(tab, daemon, server):
    targets = [probed("first", server.url), probed("second", "127.0.0.1:1")]
    async with daemon(BRISK, targets=targets) as live:
        await tab.goto(live.url)
        await expect(tab.locator("h1")).to_have_text("1 down, 1 learning")
        # A message beside a counter that keeps changing, and then a row that moves up.
        for cell, words in ((".reason span", "unreachable"), (".probe-link", "first")):
            await tab.locator(cell, has_text=words).evaluate(
                """(element, words) => {
                    const text = element.firstChild, start = text.data.indexOf(words);
                    getSelection().setBaseAndExtent(text, start, text, start + words.length) }""",
                words,
            )
            if words == "first":
                server.answer = json_page({"error": "died"}, 500)
                await live.order("/api/pause", target="second")
                await expect(tab.locator("h1")).to_have_text("1 down, 1 paused")
                await expect(tab.locator(".probe-link").first).to_have_text("first / default")
            else:
                reason = tab.locator(cell, has_text=words)
                await expect(reason).not_to_have_text(await reason.inner_text())
            assert await tab.evaluate("String(getSelection())") == words


async def test_a_tpot_alarm_leads_the_view_and_a_pause_does_not_hide_it(tab, daemon):
    engine = SimulatedEngine(Settings(slots=64, base_ms=60, noise=0))
    async with serving(application(engine), "127.0.0.1", 0) as address:
        target = probed("t", str(address), rate=12, arrival="steady", output_tokens=6)
        alarm = {"block": "250ms", "learning": "5s", "min_slowdown": 1.6}
        async with daemon(BRISK, targets=[target | {"diagnostics": False}], alarm=alarm) as live:
            await tab.goto(f"{live.url}/#/probe/t/default")
            await expect(chart(tab, "tpot")).to_contain_text("alarm above")
            engine.change(decode_ms=40.0)
            await expect(tab.locator(".alarm")).to_contain_text("TPOT is ×")
            await expect(tab.locator(".chart.wide h3")).to_have_text(["State", "TPOT"])
            await expect(chart(tab, "tpot").locator(".alarm-area")).to_have_count(1)
            await live.order("/api/pause")
            await tab.get_by_role("link", name="All probes").click()
            await expect(tab.locator("h1")).to_have_text("1 paused (1 with an open alarm)")
            await expect(tab.locator(".reason")).to_contain_text(["paused until", "TPOT is ×"])


async def test_a_wide_outage_can_be_filtered_and_grouped(tab, daemon):
    targets = [
        probed(f"t{n:03}", "127.0.0.1:1", interval="5s")
        | {"labels": {"team": ("search", "search ads")[n % 4 == 0], "zone": f"z{n % 2}"}}
        for n in range(200)
    ]
    async with daemon({"tuning": QUICK._replace(scrape_every=5)}, targets=targets) as live:
        await tab.goto(live.url)
        await expect(tab.locator("h1")).to_have_text("200 down")
        await tab.get_by_role("button", name="Show 100 more that are down").click()
        await expect(tab.locator(".reason", has_text="refused")).to_have_count(200)
        await tab.get_by_label("Group by").select_option("team")
        groups = ["search ads50 down", "search150 down"]
        await expect(tab.locator("tr.group")).to_have_text(groups)
        await row(tab, "t000 / default").get_by_text("team=search ads").click()
        await expect(tab.locator(".toolbar")).to_contain_text("50 of 200 probes")
        await tab.get_by_label("Filter").fill("")
        await tab.get_by_label("Filter").press_sequentially("team=search T00 zone=z0", delay=1)
        for _ in range(2):  # the address holds the filter
            await expect(tab.locator(".probe-link")).to_contain_text(["t002", "t006"])
            await expect(tab.locator(".toolbar")).to_contain_text("2 of 200 probes")
            await tab.reload()


async def test_a_past_day_has_its_values_alarms_restarts_and_gaps(tab, daemon, server):
    start = int(time.time() // DAY - 3) * DAY

    def prepare(live):
        live.state.mkdir()
        an_eventful_day(live.state / "history.db", probes=4, hours=6, start=start)

    period = f"?since={start}&until={start + 6 * HOUR}"
    async with daemon(None, prepare, targets=[probed("t01", server.url, rate=1)]) as live:
        await tab.goto(f"{live.url}/#/probe/t01/p{period}")
        ttft, tip = chart(tab, "ttft"), tab.locator(".tooltip")
        ticks = ["0", "100 ms", "200 ms", "300 ms"]
        await expect(ttft.locator(".value-tick")).to_have_text(ticks)
        await expect(tab.locator(".toolbar")).to_contain_text("05:30 to 11:30 GMT+5:30")
        await expect(ttft.locator(".time-tick")).to_contain_text(["06:00", "07:00", "11:00"])
        await expect(ttft.locator(".event")).to_have_text("restart")
        await expect(ttft.locator(".alarm-area.critical")).to_have_attribute("x", "16.67%")
        assert (await ttft.locator("path.line.first").get_attribute("d")).count("M") == 2
        await tab.locator(".clock").click()
        await point_at(tab, "ttft", 1.55 / 6)
        await expect(tip).to_contain_text(re.compile("01:30 to 01:40 UTCmedian300 ms.*was slower"))
        await point_at(tab, "ttft", 4.5 / 6)
        await expect(tip).to_contain_text("not observed")

        await point_at(tab, "ttft", 1.05 / 6)
        await tab.mouse.down()
        await point_at(tab, "ttft", 1.95 / 6)
        await tab.mouse.up()
        await expect(tab).to_have_url(re.compile(f"since={start + HOUR}&until={start + 2 * HOUR}$"))
        await expect(tab.locator(".totals")).to_contain_text("TTFT, median300 ms")
        for name, step in (("1h", "1 min"), ("24h", "10 min"), ("7d", "1 h"), ("30d", "2 h")):
            await tab.get_by_role("link", name=name, exact=True).click()
            await expect(tab.locator(".toolbar")).to_contain_text(f"in steps of {step}")

        await tab.goto(f"{live.url}/#/probe/t03/p{period}")
        await expect(chart(tab, "state").locator(".key")).to_have_text(
            ["paused 1 h", "ok 4 h", "not observed"]
        )
        await expect(ttft.locator(".gap-area")).to_have_count(2)
        await tab.goto(f"{live.url}/#/?since=7d")
        await tab.get_by_label("Past alarms").get_by_role("link").click()
        await expect(ttft.locator(".alarm-area")).to_have_count(1)


async def test_any_name_and_any_message_stay_text_and_fit_a_phone(tab, daemon, server):
    words = "<img src=x onerror=alert(1)><b>died</b>" + "x" * 150
    name = "a/b?c#d%20 <i>é" + "y" * 60
    server.answer = json_page({"error": words}, 500)
    server.pages["/v1/models"] = json_page({"data": [{"id": words}]})
    target = probed(name, server.url) | {"labels": {"note": words}}
    async with daemon(BRISK, targets=[target]) as live:
        for address in ("", f"#/probe/{quote(name, safe='')}/default"):
            await tab.goto(f"{live.url}/{address}")
            await expect(tab.locator("h1")).to_have_text("1 down")
            await expect(tab.get_by_label("Failures")).to_contain_text(words)
            assert await tab.locator("img, b, i").count() == 0 and await fits_a_phone(tab)
        await expect(tab.locator(".probe-head h2")).to_have_text(f"{name} / default down")


async def test_a_refused_password_is_not_an_outage(tab, daemon, server, tmp_path):
    (password := tmp_path / "password").write_text("old")
    options = {"auth": WebAuth(password_file=password)}
    async with daemon(options, targets=[probed("t", server.url)]) as live:
        await tab.goto(live.url.replace("//", "//anyone:old@"))
        await expect(tab.locator("h1")).to_have_text("1 learning")
        replace_file(password, b"new")
        await expect(tab.locator("h1")).to_have_text("benchd refused the password")
        await expect(tab.locator("main.stale")).to_be_attached()


async def test_the_page_works_behind_a_path_and_without_a_history(tab, daemon, tmp_path):
    async with daemon(targets=[probed("t", "127.0.0.1:1")], history=0) as live:
        locations = {"/canary/": f"proxy_pass {live.url}/;"}
        async with parts.nginx(tmp_path, port := free_port(), locations):
            await tab.goto(f"http://127.0.0.1:{port}/canary/")
            await tab.locator(".probe-link").click()
            await expect(tab.locator("main")).to_contain_text("keeps no history")
            await expect(tab.get_by_label("Failures")).to_contain_text("refused")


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
