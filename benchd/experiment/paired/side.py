"""One of the two servers of a live comparison."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.experiment.readiness import wait_until_ready
from benchd.load.calibrate import Calibration, calibrate
from benchd.load.client import Call, Client, for_one_token
from benchd.load.stalls import StallMonitor
from benchd.load.target import Target
from benchd.transport.credentials import header_values
from benchd.transport.failure import Failure
from benchd.workload import synthetic
from benchd.workload.calibration import fit
from benchd.workload.tokenizer import tokenizer_of

ATTEMPTS = 3  # to reach a server at the start, since one failure proves little
DETECTION_TIMEOUT = 10.0  # seconds
LONGEST_DRAIN = 5.0  # seconds
_MAY_BE_FOR_A_FIELD = (Outcome.REJECTED, Outcome.SERVER_ERROR)


class Side:
    """A server with its own probe settings and calibration."""

    def __init__(self, name: str, target: Target, stalls: StallMonitor) -> None:
        self.name, self.target, self._stalls = name, target, stalls
        self.probe = target.config.probes[0]
        self.calibration = Calibration(fit(round(self.probe.input_lengths.mean), {}))
        self.caveat: str | None = None  # of its own calibration
        self.wait_note: str | None = None  # if it was waited for in vain
        self._headers = header_values(self.probe.headers)
        self._tokenizer = tokenizer_of(self.probe.tokenizer)

    @property
    def server(self) -> Server:
        assert self.target.server is not None
        return self.target.server

    async def wait_until_ready(self, seconds: float) -> None:
        self.wait_note = await wait_until_ready(self.target, self.probe, self._stalls, seconds)

    async def prepare(self) -> Failure | None:
        """Returns why the server cannot be used, if it cannot."""
        for _ in range(ATTEMPTS):
            await self.target.detect(DETECTION_TIMEOUT)
            if self.target.server:
                break
        else:
            return self.target.problem
        for _ in range(ATTEMPTS):
            failure = await self._ping()
            if failure is None or failure.outcome in _MAY_BE_FOR_A_FIELD:
                self.calibration = await calibrate(
                    self.target, self.server, self.probe, self._headers, self._stalls
                )
                self.caveat = self.calibration.caveat
                failure = failure and await self._ping()
            if failure is None:
                break
        return failure

    def ask_for_at_least(self, tokens: int) -> None:
        """Takes the other server's least output length, if that is higher."""
        own = self.calibration.adaptation
        adaptation = replace(own, least_tokens=max(own.least_tokens, tokens))
        self.calibration = replace(self.calibration, adaptation=adaptation)

    def stop_forcing_length(self) -> None:
        self.calibration = replace(self.calibration, force_length=False)

    def client(self, probe: ProbeConfig | None = None) -> Client:
        """Raises UserError if the server does not have what the probe asks for."""
        try:
            return Client(self.target, self.server, probe or self.probe, self._stalls)
        except UserError as error:
            raise UserError(f"on the {self.name} server, {error}") from None

    def client_with(self, fields: Mapping[str, Any]) -> Client:
        """For benchd's own prompts, with these request fields in place of the probe's."""
        plain = for_one_token(self.probe, self.probe.timeout)
        return self.client(replace(plain, extra={**plain.extra, **fields}))

    def call(self, request: Request, purpose: str = "probe") -> Call:
        request = self.calibration.adapted(request)
        return Call(request, self._headers, purpose, tokenizer=self._tokenizer)

    async def drain(self) -> None:
        """A server may work on at an abandoned request, and would slow the other one down."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_DRAIN):
                await self._ping()

    async def _ping(self) -> Failure | None:
        text = synthetic.fresh_text(synthetic.UNIQUE_WORDS)
        request = Request(text, 1, force_length=False)
        client = self.client_with({})
        return (await client.send(self.call(request, "calibration"))).real_failure
