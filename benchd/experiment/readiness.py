"""Waits for a server that is still starting."""

import asyncio
import contextlib

from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.core.units import format_span
from benchd.load.client import Call, Client, for_one_token
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.credentials import header_values
from benchd.transport.failure import Failure, OutOfResources
from benchd.transport.refusal import refuses_secret
from benchd.workload import synthetic

RETRY_AFTER, DETECTION_TIMEOUT = 1.0, 10.0  # seconds
_NOT_READY = (Outcome.UNREACHABLE, Outcome.OVERLOADED, Outcome.SERVER_ERROR, Outcome.TIMEOUT)


async def wait_until_ready(
    target: Target, probe: ProbeConfig, stalls: StallMonitor, seconds: float
) -> str | None:
    """Returns once the model answers, once waiting cannot help, or after `seconds`.

    A gateway lists a model that is still loading, so only an answer shows that it is ready. The run
    that follows reports whatever is still wrong. If the time ran out, this returns a note for it.
    """
    try:
        with contextlib.suppress(UserError, OutOfResources):
            async with asyncio.timeout(seconds):
                while failure := await _why_not_ready(target, probe, stalls):
                    await asyncio.sleep(max(RETRY_AFTER, failure.wait or 0))
    except TimeoutError:
        return f"the server was not ready after benchd had waited {format_span(seconds)} (--wait)"
    return None


async def _why_not_ready(
    target: Target, probe: ProbeConfig, stalls: StallMonitor
) -> Failure | None:
    await target.detect(DETECTION_TIMEOUT)
    if target.problem or target.server is None:
        # A model that is not listed yet may be loading.
        return None if refuses_secret(target.problem) else target.problem
    client = Client(target, target.server, for_one_token(probe, probe.timeout), stalls)
    request = Request(synthetic.fresh_text(synthetic.UNIQUE_WORDS), 1, force_length=False)
    response = await client.send(Call(request, header_values(probe.headers), "calibration"))
    failure = response.real_failure
    return failure if failure and (failure.outcome in _NOT_READY or failure.status == 404) else None
