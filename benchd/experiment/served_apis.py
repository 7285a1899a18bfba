"""Finds which APIs a server answers, for `check`.

A server that is known to be self-hosted is sent one request of a few words in each API, for one
token. Any other may be paid for, or be a gateway that takes a model out of service when it is asked
for an API that the model lacks. Such a server is sent a request with no input, which it refuses by
itself, and which shows only whether the endpoint exists. It is asked to embed or rerank a few words
only if it has said that its model does not generate.
"""

import asyncio
from collections.abc import Mapping
from typing import Literal

import msgspec

from benchd.backends.dialect import Server
from benchd.backends.reply import Reply
from benchd.backends.table import CANNOT_GENERATE, DIALECTS
from benchd.config.keys import Seconds
from benchd.config.probe import ProbeConfig
from benchd.config.probe_keys import Api
from benchd.core.errors import UserError
from benchd.core.record import Outcome, Record
from benchd.core.request import POOLING_APIS, Request
from benchd.load.client import Call, Client
from benchd.load.negotiation import REFUSED_FIELD
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.credentials import header_values
from benchd.transport.failure import Failure, OutOfResources
from benchd.transport.timing import Timing

PURPOSE, PROMPT = "check", "Name a river."
LONGEST_WAIT = 10.0  # seconds
_NO_SUCH_API = (404, 405, 424, 501)  # 424 is how TEI refuses the API of another kind of model
_IN_TROUBLE = (Outcome.TIMEOUT, Outcome.OVERLOADED, Outcome.UNREACHABLE)  # so it is left alone

Support = Literal["answers", "endpoint exists", "no", "unknown"]


class _Survey:
    def __init__(self, target: Target, server: Server, stalls: StallMonitor) -> None:
        configured = target.config.probes[0]
        self._target, self._server, self._stalls = target, server, stalls
        self._headers = header_values(configured.headers)
        self._timeout = Seconds(min(configured.timeout, LONGEST_WAIT))

    def _client(self, api: Api) -> Client:
        probe = ProbeConfig(api=api, timeout=self._timeout)
        return Client(self._target, self._server, probe, self._stalls)

    async def with_prompt(self, api: Api) -> Support:
        call = Call(Request(PROMPT, 1, force_length=False), self._headers, PURPOSE)
        response = await self._client(api).send(call)
        if response.record.outcome is Outcome.TIMEOUT:
            raise TimeoutError
        if response.real_failure is None:
            return "answers"
        is_refused = response.record.status in (*REFUSED_FIELD, *_NO_SUCH_API)
        return "no" if is_refused or _cannot_generate(response.record) else "unknown"

    async def without_input(self, api: Api) -> Support:
        dialect, reply, clock = self._client(api).dialect, Reply(), self._target.clock
        reply.done = True  # only the status matters
        body = msgspec.json.encode({"model": self._server.model})
        headers = {**dialect.headers, **self._headers, "X-Benchd": PURPOSE}
        async with asyncio.timeout(self._timeout):
            timing = Timing(clock.monotonic(), clock)
            await self._target.transmit(dialect.path, body, headers, reply, timing)
        if reply.status in (200, *REFUSED_FIELD):
            return "endpoint exists"
        return "no" if reply.status in _NO_SUCH_API else "unknown"


async def served_apis(
    target: Target, server: Server, stalls: StallMonitor, records: Mapping[Api, Record]
) -> dict[Api, Support]:
    """`records` has those of the probes' own requests, which need not be repeated."""
    found: dict[Api, Support] = dict.fromkeys(DIALECTS[server.backend], "unknown")
    for api in found.keys() & records.keys():
        if records[api].outcome is Outcome.OK or _cannot_generate(records[api]):
            found[api] = "answers" if records[api].outcome is Outcome.OK else "no"
    if server.triton_model or any(each.outcome in _IN_TROUBLE for each in records.values()):
        return found
    survey, may_be_paid = _Survey(target, server, stalls), server.backend == "openai"
    may_only_pool = any(map(_cannot_generate, records.values()))
    for api in reversed([api for api in found if found[api] == "unknown"]):  # rerank comes first
        try:
            if (
                api == "embeddings"
                and server.backend == "llamacpp"
                and found["rerank"] == "answers"
            ):
                found[api] = "no"  # it would answer, but with no real vector
            elif not may_be_paid or (may_only_pool and api in POOLING_APIS):
                found[api] = await survey.with_prompt(api)
            else:
                found[api] = await survey.without_input(api)
        except (Failure, UserError):
            continue
        except (TimeoutError, OutOfResources):
            break
    return found


def _cannot_generate(record: Record) -> bool:
    return CANNOT_GENERATE in (record.error or "")


def only_pooling_api(apis: Mapping[Api, Support]) -> Api | None:
    """The API to use for a model that does not generate. vLLM also reranks with an embedder."""
    answered = [api for api, support in apis.items() if support == "answers"]
    may_generate = any(
        support in ("answers", "unknown")
        for api, support in apis.items()
        if api not in POOLING_APIS
    )
    return answered[0] if answered and not may_generate else None
