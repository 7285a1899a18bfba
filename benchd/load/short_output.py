"""Decides whether a server has cut short an output whose length was forced. No I/O.

Such a server answers quickly and without an error, so every figure would look healthy. But several
servers accept `ignore_eos` and then ignore it, and their answers may rightly be short. So:

- On a server that is known to force the length, an output of under half of it is wrong.
- On any other OpenAI-compatible server, only a run of one-token answers to synthetic prompts is.
  The same goes for the Messages API, through which no server forces the length.

A chunk may hold several tokens. So without a count from the server or a tokenizer, all that is
wrong is a run of answers that are one chunk of fewer characters than tokens were forced.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.core.record import Outcome, Record
from benchd.core.request import Request
from benchd.core.text import plural
from benchd.load.client import Response
from benchd.load.forced_length import is_forced, is_known_to_force
from benchd.transport.failure import Failure

LEAST_FORCED_TOKENS = 4
SINGLE_TOKENS_IN_A_ROW = 3
LONGEST_TOKEN_CHARS = 16  # of nearly all tokens


class ShortOutputCheck:
    """Judges the successful requests of one probe, in the order in which they end."""

    def __init__(self, probe: ProbeConfig) -> None:
        self._probe = probe
        self._is_synthetic = not (probe.dataset or probe.prompt)
        self._api_can_force = probe.api != "messages"
        self._single_tokens = 0  # in a row

    def checked(self, server: Server, request: Request, response: Response) -> Response:
        """The response, as a wrong output if it was cut short."""
        record, chunk_chars = response.record, response.reply.output_chars
        if response.failure or not (fault := self.fault(server, request, record, chunk_chars)):
            return response
        wrong = Outcome.WRONG_OUTPUT
        record = replace(record, outcome=wrong, error=fault, good=False, tpot_seconds=None)
        return replace(response, record=record, failure=Failure(wrong, fault))

    def fault(
        self, server: Server, request: Request, record: Record, chunk_chars: Sequence[int]
    ) -> str | None:
        """What is wrong with the length of the output, if anything is."""
        if request.output_tokens < LEAST_FORCED_TOKENS or not is_forced(request, self._probe):
            return None
        tokens = None if record.token_source == "chunks" else record.output_tokens
        forced, does_force = request.output_tokens, is_known_to_force(server, self._probe)
        if tokens is None:
            is_single = len(chunk_chars) == 1 and 0 < chunk_chars[0] < min(
                forced, LONGEST_TOKEN_CHARS
            )
        else:
            is_single = tokens == 1
        self._single_tokens = self._single_tokens + 1 if is_single else 0
        if does_force and tokens is not None:
            is_short = 2 * tokens < forced
        else:
            may_run_on = server.backend == "openai" or not self._api_can_force
            is_judged = does_force or (self._is_synthetic and may_run_on)
            is_short = is_judged and self._single_tokens >= SINGLE_TOKENS_IN_A_ROW
        if not is_short:
            return None
        demanded = "forced" if self._api_can_force else "asked for"
        if tokens is None:
            chars = plural(chunk_chars[0], "character")
            return f"the server returned {chars} where {forced:,} tokens were {demanded}"
        return f"the server returned {plural(tokens, 'token')} where {forced:,} were {demanded}"
