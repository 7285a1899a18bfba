"""A target that is the simulator's engine itself, with no socket, for use in virtual time."""

import contextlib
import json
import random
import time

from benchd.backends.dialect import Server
from benchd.config.schema import TargetConfig
from benchd.load.target import Target
from benchd.simulator.engine import Engine, Settings
from tests.scripted import chat, sse, usage


class SimulatedTarget(Target):
    def __init__(self, seed=0, **settings):
        super().__init__(TargetConfig(url="127.0.0.1:1", name="t"))
        self.engine = Engine(Settings(**settings), random.Random(seed))

    async def detect(self, timeout=0):
        self.server = self.server or Server("openai", "m")

    async def send(self, dialect, body, headers, reply, timing):
        request = json.loads(body)
        prompt, tokens = request["messages"][0]["content"].split(), request["max_tokens"]
        timing.connected = timing.sent = timing.handed = time.monotonic()
        reply.head(200, {})
        async with contextlib.aclosing(self.engine.generate(prompt, tokens)) as generated:
            async for _ in generated:
                timing.received = time.monotonic()
                reply.feed(timing.received, sse(chat("a")))
        reply.feed(timing.received, sse(chat("", "length"), usage(len(prompt), tokens)))
        reply.end(timing.received)
