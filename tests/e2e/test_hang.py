"""A real llama.cpp that freezes, as the person on call sees it."""

import json
import os
import re
import signal

from tests.e2e import parts
from tests.helpers import eventually, free_port, get, scraped, started
from tests.webhooks import webhook


async def test_a_frozen_server_is_stalled_before_its_timeout_and_one_message_says_so(tmp_path):
    port, web = free_port(), free_port()
    flags = [f"--listen=127.0.0.1:{web}", "--web-external-url=https://ops.example/"]
    flags += ["--notify-env=HOOK", "--notify-after=0", "--notify-format=slack", "--timeout=5m"]

    async def state():
        probes = json.loads((await get(f"http://127.0.0.1:{web}/api/status"))[1])["probes"]
        return probes[0]["state"]

    async def has_replies():
        return (await scraped(web, "benchd_requests_total", outcome="ok") or 0) >= 3

    async with (
        parts.llamacpp(tmp_path, port) as server,
        webhook() as hook,
        started("run", f"http://127.0.0.1:{port}", *flags, env=os.environ | {"HOOK": hook.url}),
    ):
        await eventually(has_replies)
        assert await state() == "learning"
        server.send_signal(signal.SIGSTOP)
        try:
            await hook.has(1, patience=120)
            assert await state() == "stalled"
            assert await scraped(web, "benchd_requests_total", outcome="timeout") == 0
        finally:
            server.send_signal(signal.SIGCONT)
        await hook.has(2, patience=180)
        assert await state() == "learning"
        assert await scraped(web, "benchd_requests_total", outcome="wrong_output") == 0

    down, recovered = (message["text"] for message in hook.messages)
    print(down, recovered, sep="\n")
    assert re.search(r"is down\* \(critical\)\n.*no reply for \d+ s", down)
    assert f"<https://ops.example/#/probe/127.0.0.1%3A{port}/default|" in down
    assert "has recovered" in recovered
