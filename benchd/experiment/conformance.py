"""`check --deep`: does a server behave as its API promises?"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from benchd.config.probe import Cancel, ProbeConfig
from benchd.core.events import Entry
from benchd.core.record import Outcome, Record
from benchd.core.samples import Sample, ServerState
from benchd.load.probe import Probe
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.scrape.scraper import Scraper
from benchd.workload import synthetic
from benchd.workload.expectations import excerpt

PROMPT = "Tell me a long story about a lighthouse and the people who keep it."
USUAL_TOKENS, FEW_TOKENS, MANY_TOKENS, TOO_MANY_WORDS = 24, 5, 500, 1_200_000
LOOKS, LOOK_EVERY = 12, 0.25  # a server's figures may lag behind its replies


class Finding(NamedTuple):
    behaviour: str
    result: Literal["pass", "FAIL", "not supported"]
    note: str = ""


class Unsupported(Exception):
    """It cannot be told on this server."""


class Wrong(Exception):
    pass


class Conformance:
    """Each public coroutine is one behaviour, and raises unless it holds."""

    def __init__(self, target: Target, watch: StallMonitor) -> None:
        own = target.config.probes[0]
        self._target, self._watch = target, watch
        self._usual = ProbeConfig(
            **{key: getattr(own, key) for key in ("name", "api", "stream", "headers", "timeout")},
            tokenizer=own.tokenizer,
            extra=own.extra | _greedy(target),
            prompt=PROMPT,
            repeat=True,
            output_tokens=USUAL_TOKENS,
        )

    async def agreement(self) -> None:
        await self._answer()  # a warm cache can change a greedy answer, so both must meet one
        streamed, whole = [_text(await self._answer(stream=each)) for each in (True, False)]
        # Chunks that are decoded one by one may lose their leading spaces.
        if "".join(streamed.split()) != "".join(whole.split()):
            raise Wrong(f"{self._shown(streamed)} and {self._shown(whole)}")

    async def stop_words(self) -> None:
        text = _text(await self._answer()).replace(PROMPT, "")
        # A word that is new where it stands, with more text before and after it.
        words = list(re.finditer(r"\b\w{2,}\b", text))[1:-1]
        if not (word := next((w for w in words if text.index(w[0]) == w.start()), None)):
            raise Unsupported("the answer has no word to stop at")
        stopped = _text(await self._answer(extra=self._usual.extra | {"stop": [word[0]]}))
        # Some servers keep the word itself.
        if stopped.replace(PROMPT, "").partition(word[0])[2].strip():
            raise Wrong(f"it went on after {self._shown(word[0])}")

    async def length_limit(self) -> None:
        record = await self._answer(output_tokens=FEW_TOKENS)
        if record.output_tokens is None:
            raise Unsupported("its tokens cannot be counted")
        counted = record.output_tokens if record.token_source == "server" else 0
        if (tokens := max(counted, _chunks(record))) > FEW_TOKENS:
            raise Wrong(f"{tokens} tokens for a limit of {FEW_TOKENS}")

    async def no_echo(self) -> None:
        record = await self._answer()
        if PROMPT in _text(record) or (record.detail and record.detail.echoed):
            raise Wrong("the answer holds the prompt")

    async def counts(self) -> None:
        record = await self._answer()
        if record.token_source != "server":
            raise Unsupported("it reports no counts")
        least = USUAL_TOKENS if record.finish_reason == "length" else 0
        if (record.output_tokens or 0) < (least := max(least, _chunks(record))):
            raise Wrong(f"it reports {record.output_tokens} tokens, but sent {least} or more")
        if record.input_tokens is not None and record.input_tokens < len(PROMPT.split()):
            raise Wrong(f"it reports {record.input_tokens} tokens for {len(PROMPT.split())} words")

    async def cancellation(self) -> None:
        probe = await self._probe(output_tokens=MANY_TOKENS, stream=True, cancel=Cancel(tokens=2))
        before = await self._idle_state()
        if before.running is None:
            raise Unsupported("its metrics do not show running requests")
        if (record := await _send(probe)).outcome is not Outcome.CANCELLED:
            raise Wrong(f"{record.outcome}: {record.error}")
        after = await self._state_once(lambda state: not state.running)
        if after.running:
            raise Wrong(f"it still runs {LOOKS * LOOK_EVERY:g} s later")
        if (after.output_tokens or 0) - (before.output_tokens or 0) >= MANY_TOKENS:
            raise Wrong("it ran to its end")

    async def overlong_prompt(self) -> None:
        record = await _send(await self._probe(prompt=synthetic.prompt(TOO_MANY_WORDS)))
        if record.outcome is Outcome.OK:
            raise Wrong(f"it accepted {TOO_MANY_WORDS:,} words, which it must have cut short")
        # A Triton model has no other way to refuse than an error in the stream.
        triton = self._target.server and self._target.server.triton_model
        if record.outcome not in (Outcome.REJECTED, Outcome.SERVER_ERROR if triton else None):
            raise Wrong(f"{record.outcome}: {record.error}")
        await self._answer()

    async def counters(self) -> None:
        probe = await self._probe()
        before = await self._idle_state()
        record = _ok(await _send(probe))
        by_tokens = before.output_tokens is not None and record.token_source == "server"
        name, sent = ("output_tokens", record.output_tokens or 0) if by_tokens else ("requests", 1)
        if getattr(before, name) is None:
            raise Unsupported("its metrics count neither tokens nor requests")

        def moved(state: ServerState) -> float:
            return float((getattr(state, name) or 0) - getattr(before, name))

        if (rise := moved(await self._state_once(lambda state: moved(state) >= sent))) != sent:
            raise Wrong(f"{name.replace('_', ' ')} rose by {rise:g}, not {sent}")

    def _shown(self, text: str) -> str:
        return excerpt(self._target.endpoint.without_secrets(text))

    async def _probe(self, **changes: Any) -> Probe:
        probe = Probe(self._target, replace(self._usual, **changes), self._watch)
        probe.keep_text = True
        await probe.prepare()
        if probe.problem:
            raise Unsupported(self._target.endpoint.printable(probe.problem.message))
        return probe

    async def _answer(self, **changes: Any) -> Record:
        return _ok(await _send(await self._probe(**changes)))

    async def _idle_state(self) -> ServerState:
        await asyncio.sleep(LOOK_EVERY)  # for earlier requests to be counted
        state = await self._state_once(lambda state: not (state.running or state.waiting))
        if state.running or state.waiting:
            raise Unsupported("it is busy with other requests")
        return state

    async def _state_once(self, holds: Callable[[ServerState], bool]) -> ServerState:
        """Or the last state seen, if it never does."""
        entries: list[Entry] = []
        monitor = Scraper([self._target], entries.append)
        for _ in range(LOOKS):
            await monitor.poll()
            if not (states := [e.server for e in entries if isinstance(e, Sample) and e.server]):
                raise Unsupported("its metrics cannot be read")
            if holds(states[-1]):
                break
            await asyncio.sleep(LOOK_EVERY)
        return states[-1]


async def check_conformance(target: Target, watch: StallMonitor) -> list[Finding]:
    exam = Conformance(target, watch)
    behaviours = {
        "Streaming and non-streaming agree": exam.agreement,
        "Stop words stop": exam.stop_words,
        "The length limit holds": exam.length_limit,
        "The prompt is not echoed": exam.no_echo,
        "Reported counts match": exam.counts,
        "Its counters move by what was sent": exam.counters,
        "An over-long prompt is refused": exam.overlong_prompt,
        "A cancelled request frees its slot": exam.cancellation,
    }
    return [await _finding(name, trial) for name, trial in behaviours.items()]


async def _finding(name: str, trial: Callable[[], Awaitable[None]]) -> Finding:
    try:
        await trial()
    except Unsupported as reason:
        return Finding(name, "not supported", str(reason))
    except Wrong as reason:
        return Finding(name, "FAIL", str(reason))
    return Finding(name, "pass")


def _greedy(target: Target) -> dict[str, Any]:
    """TensorRT-LLM's engine models are greedy unless told otherwise."""
    model = target.server and target.server.triton_model
    return {} if model and model.kind in ("ensemble", "token_ids") else {"temperature": 0}


async def _send(probe: Probe) -> Record:
    entries: list[Entry] = []
    await probe.attempt(time.monotonic(), entries.append)
    if not isinstance(entries[0], Record):
        raise Unsupported("benchd could not open a connection")
    return entries[0]


def _ok(record: Record) -> Record:
    if record.outcome is not Outcome.OK:
        raise Wrong(f"{record.outcome}: {record.error}")
    return record


def _text(record: Record) -> str:
    if not (record.detail and record.detail.text):
        raise Unsupported("its answer has no text")
    return record.detail.text


def _chunks(record: Record) -> int:
    return record.detail.chunks if record.detail else 0
