"""Conformance checks, for `check --deep`: does a server behave as its API promises?"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.backends.logprobs import greedy_fields
from benchd.backends.pooling import PoolingReply
from benchd.config.probe import ProbeConfig
from benchd.config.probe_sections import Cancel
from benchd.core.errors import UserError
from benchd.core.events import Entry
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.core.samples import Sample, ServerState
from benchd.core.units import format_percent
from benchd.core.vectors import ROUNDING_DISTANCE, relative_distance
from benchd.load.calibrate import Calibration, calibrate
from benchd.load.client import Call, Client, Response
from benchd.load.negotiation import REFUSED_FIELD
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.scrape.scraper import Scraper
from benchd.transport.credentials import header_values
from benchd.transport.failure import OutOfResources
from benchd.workload import synthetic
from benchd.workload.expectations import excerpt
from benchd.workload.tokenizer import tokenizer_of

PROMPT = "Tell me a long story about a lighthouse and the people who keep it."
TEXTS = (
    PROMPT,
    "Boil the rice for ten minutes.",
    "The meeting has moved to Friday at noon, upstairs.",
)
USUAL_TOKENS, FEW_TOKENS, MANY_TOKENS, TOO_MANY_WORDS = 24, 5, 500, 1_200_000
# A server's metrics may lag behind its replies, so they are read up to this often.
METRICS_READINGS, READ_METRICS_EVERY = 12, 0.25
_INPUT_TOO_LARGE = "too large to process"  # llama.cpp refuses a long text to embed with a 500


class Finding(Struct, frozen=True):
    """The result of one conformance check."""

    behaviour: str
    result: Literal["pass", "FAIL", "not supported"]
    note: str = ""


class Unsupported(Exception):
    """The server's API or metrics cannot show whether the behaviour holds."""


class Violation(Exception):
    """The behaviour does not hold."""


class Conformance:
    """The checks for one server. Each public coroutine raises unless its behaviour holds."""

    def __init__(
        self,
        target: Target,
        server: Server,
        stalls: StallMonitor,
        calibration: Calibration,
        read_every: float,
    ) -> None:
        configured = target.config.probes[0]
        self._target, self._server, self._stalls = target, server, stalls
        self._calibration, self._read_every = calibration, read_every
        self._headers = header_values(configured.headers)
        self._is_greedy = True
        own_fields = greedy_fields(server) if configured.generates else {"top_n": None}
        self._probe = ProbeConfig(
            name=configured.name,
            api=configured.api,
            stream=configured.stream,
            timeout=configured.timeout,
            tokenizer=configured.tokenizer,
            extra=configured.extra | own_fields,
        )

    async def settle_decoding(self) -> None:
        """Gives up greedy decoding if the server refuses it, as reasoning models do."""
        if not self._probe.generates:
            return
        with contextlib.suppress(UserError, OutOfResources):  # each check then reports it
            if (await self._send(self._client(), PROMPT)).record.status in REFUSED_FIELD:
                self._probe = replace(self._probe, extra=self._target.config.probes[0].extra)
                self._is_greedy = False

    def _require_greedy(self) -> None:
        if not self._is_greedy:
            raise Unsupported("the server refuses greedy decoding")

    async def agreement(self) -> None:
        self._require_greedy()
        await self._answer()  # a warm cache can change a greedy answer, so both must meet one
        streamed, whole = [_text(await self._answer(stream=each)) for each in (True, False)]
        # Chunks that are decoded one by one may lose their leading spaces.
        if "".join(streamed.split()) != "".join(whole.split()):
            raise Violation(
                f"streamed {self._shown(streamed)}, but unstreamed {self._shown(whole)}"
            )

    async def stop_words(self) -> None:
        self._require_greedy()
        if self._probe.api == "responses" and self._server.backend not in ("vllm", "llamacpp"):
            raise Unsupported("the Responses API has no stop words")
        text = _text(await self._answer()).replace(PROMPT, "")
        # The stop word must not occur earlier, and must have more text before and after it.
        words = list(re.finditer(r"\b\w{2,}\b", text))[1:-1]
        if not (word := next((w for w in words if text.index(w[0]) == w.start()), None)):
            raise Unsupported("the answer has no word to stop at")
        stopped = _text(await self._answer(extra=self._probe.extra | {"stop": [word[0]]}))
        # Some servers keep the stop word itself.
        if stopped.replace(PROMPT, "").partition(word[0])[2].strip():
            raise Violation(f"the answer went on after the stop word {self._shown(word[0])}")

    async def length_limit(self) -> None:
        limit = self._calibration.adapted(Request(PROMPT, FEW_TOKENS)).output_tokens
        response = await self._answer(limit)
        record, reply = response.record, response.reply
        if record.output_tokens is None:
            raise Unsupported("the answer's tokens cannot be counted")
        counted = record.output_tokens if record.token_source == "server" else 0
        if (tokens := max(counted, reply.chunks)) > limit:
            raise Violation(f"the server sent {tokens} tokens for a limit of {limit}")

    async def no_echo(self) -> None:
        response = await self._answer()
        if PROMPT in _text(response) or response.reply.echoed:
            raise Violation("the answer contains the prompt")

    async def counts(self) -> None:
        response = await self._answer()
        record, reply = response.record, response.reply
        if record.token_source != "server":
            raise Unsupported("the server reports no token counts")
        least = max(reply.chunks, USUAL_TOKENS if record.finish_reason == "length" else 0)
        if (tokens := record.output_tokens or 0) < least:
            raise Violation(f"the server reports {tokens} output tokens, but sent {least} or more")
        if record.input_tokens is not None and record.input_tokens < (words := len(PROMPT.split())):
            raise Violation(f"the server reports {record.input_tokens} tokens for {words} words")

    async def cancellation(self) -> None:
        client = self._client(stream=True)
        before = await self._idle_state()
        if before.running is None:
            raise Unsupported("the server's metrics do not show running requests")
        record = (await self._send(client, PROMPT, MANY_TOKENS, Cancel(tokens=2))).record
        if record.outcome is Outcome.OK and self._probe.api == "messages":
            raise Unsupported("the answer ended before it could be cancelled")
        if record.outcome is not Outcome.CANCELLED:
            raise Violation(f"{record.outcome}: {record.error}")
        after = await self._state_once(lambda state: not state.running)
        if after.running:
            waited = METRICS_READINGS * self._read_every
            raise Violation(f"the cancelled request still runs {waited:g} s later")
        if (after.output_tokens or 0) - (before.output_tokens or 0) >= MANY_TOKENS:
            raise Violation("the cancelled request ran to its end")

    async def overlong_prompt(self) -> None:
        record = (await self._send(self._client(), synthetic.prompt(TOO_MANY_WORDS))).record
        if record.outcome is Outcome.OK:
            raise Violation(
                f"the server accepted {TOO_MANY_WORDS:,} words, so it truncates prompts"
            )
        # A Triton model can refuse a request only with an error in the stream.
        in_stream = self._server.triton_model and record.outcome is Outcome.SERVER_ERROR
        is_refusal = record.outcome is Outcome.REJECTED or _INPUT_TOO_LARGE in (record.error or "")
        if not (is_refusal or in_stream):
            raise Violation(f"{record.outcome}: {record.error}")
        await self._answer()

    async def counters(self) -> None:
        before = await self._idle_state()
        record = (await self._answer()).record
        by_tokens = before.output_tokens is not None and record.token_source == "server"
        name, sent = ("output_tokens", record.output_tokens or 0) if by_tokens else ("requests", 1)
        if getattr(before, name) is None:
            raise Unsupported("the server's metrics count neither tokens nor requests")

        def increase(state: ServerState) -> float:
            return float((getattr(state, name) or 0) - getattr(before, name))

        counted = increase(await self._state_once(lambda state: increase(state) >= sent))
        if counted != sent:
            raise Violation(
                f"the count of {name.replace('_', ' ')} rose by {counted:g}, not {sent}"
            )

    async def batch_agreement(self) -> None:
        together = await self._results(TEXTS)
        alone = [(await self._results([text]))[0] for text in TEXTS]
        if self._probe.api == "rerank":  # one score may be near zero, so they are compared as one
            together, alone = [[score for (score,) in together]], [[score for (score,) in alone]]
        if (distance := max(map(relative_distance, together, alone))) > ROUNDING_DISTANCE:
            raise Violation(
                f"the results in a batch and alone differ by {format_percent(distance)}"
            )

    async def _results(self, texts: Sequence[str]) -> Sequence[Sequence[float]]:
        """The vector, or the one score, of each text."""
        request = Request(texts[0], 0, more_prompts=tuple(texts[1:]), query=PROMPT)
        call = Call(self._calibration.adapted(request), self._headers, keep_events=True)
        reply = _succeeded(await self._client().send(call)).reply
        assert isinstance(reply, PoolingReply)
        return [reply.results[index] for index in range(len(texts))]

    def _shown(self, text: str) -> str:
        return excerpt(self._target.endpoint.without_secrets(text))

    def _client(self, **changes: Any) -> Client:
        return Client(self._target, self._server, replace(self._probe, **changes), self._stalls)

    async def _send(
        self, client: Client, prompt: str, tokens: int = USUAL_TOKENS, cancel: Cancel | None = None
    ) -> Response:
        request = self._calibration.adapted(Request(prompt, tokens))
        tokenizer = tokenizer_of(self._probe.tokenizer)
        return await client.send(
            Call(request, self._headers, tokenizer=tokenizer, cancel=cancel, keep_text=True)
        )

    async def _answer(self, tokens: int = USUAL_TOKENS, **changes: Any) -> Response:
        """The response to the usual prompt, which must succeed."""
        return _succeeded(await self._send(self._client(**changes), PROMPT, tokens))

    async def _idle_state(self) -> ServerState:
        await asyncio.sleep(self._read_every)  # for earlier requests to be counted
        state = await self._state_once(lambda state: not (state.running or state.waiting))
        if state.running or state.waiting:
            raise Unsupported("the server is busy with other requests")
        return state

    async def _state_once(self, holds: Callable[[ServerState], bool]) -> ServerState:
        """The server's metrics as soon as the condition holds, or else their last reading."""
        entries: list[Entry] = []
        scraper = Scraper([self._target], entries.append, self._target.clock)
        for _ in range(METRICS_READINGS):
            await scraper.poll()
            if not (states := [e.server for e in entries if isinstance(e, Sample) and e.server]):
                raise Unsupported("the server's metrics cannot be read")
            if holds(states[-1]):
                break
            await asyncio.sleep(self._read_every)
        return states[-1]


async def check_conformance(
    target: Target, server: Server, stalls: StallMonitor, read_every: float = READ_METRICS_EVERY
) -> list[Finding]:
    """Runs every check, with the API of the target's first probe."""
    probe = target.config.probes[0]
    calibration = await calibrate(target, server, probe, header_values(probe.headers), stalls)
    checks = Conformance(target, server, stalls, calibration, read_every)
    await checks.settle_decoding()
    behaviours = {
        "Streaming and non-streaming agree": checks.agreement,
        "Stop words stop": checks.stop_words,
        "The length limit holds": checks.length_limit,
        "The prompt is not echoed": checks.no_echo,
        "Reported counts match": checks.counts,
        "The metrics count what was sent": checks.counters,
        "An over-long prompt is refused": checks.overlong_prompt,
        "A cancelled request frees its slot": checks.cancellation,
    }
    if not probe.generates:
        behaviours = {
            "A batch and single texts agree": checks.batch_agreement,
            "An over-long text is refused": checks.overlong_prompt,
        }
    return [await _finding(target, name, check) for name, check in behaviours.items()]


async def _finding(target: Target, name: str, check: Callable[[], Awaitable[None]]) -> Finding:
    try:
        await check()
    except (Unsupported, UserError) as reason:
        return Finding(name, "not supported", target.endpoint.printable(str(reason)))
    except OutOfResources:
        return Finding(name, "not supported", "benchd could not open a connection")
    except Violation as reason:
        return Finding(name, "FAIL", str(reason))
    return Finding(name, "pass")


def _succeeded(response: Response) -> Response:
    record = response.record
    if record.outcome is not Outcome.OK:
        raise Violation(f"{record.outcome}: {record.error}")
    return response


def _text(response: Response) -> str:
    if not (text := "".join(response.reply.texts or ())):
        raise Unsupported("the answer has no text")
    return text
