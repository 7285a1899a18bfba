"""Decides whether a server has cut short an output whose length was forced. No I/O.

Such a server answers quickly and without an error, so every figure would look healthy. But several
servers accept `ignore_eos` and then ignore it, and their answers may rightly be short. So:

- On a server that is known to force the length, an output of under half of it is wrong.
- On any other OpenAI-compatible server, only a run of one-token answers to synthetic prompts is.

Only a count from the server or a tokenizer is judged, since a chunk may hold several tokens.
"""

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.core.record import Record
from benchd.core.request import Request
from benchd.core.text import plural

LEAST_FORCED_TOKENS = 4
SINGLE_TOKENS_IN_A_ROW = 3
# Any other extra field may end an output early, as stop words, grammars and tools do.
_SAMPLING_FIELDS = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "seed", "random_seed", "logprobs"),
        *("repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
        *("cache_prompt", "chat_template_kwargs", "priority", "user"),
    }
)


class ShortOutputCheck:
    """Judges the successful requests of one probe, in the order in which they end."""

    def __init__(self, probe: ProbeConfig) -> None:
        self._may_end_early = not probe.extra.keys() <= _SAMPLING_FIELDS
        self._is_synthetic = not (probe.dataset or probe.prompt)
        self._single_tokens = 0  # in a row

    def fault(self, server: Server, request: Request, record: Record) -> str | None:
        """What is wrong with the length of the output, if anything is."""
        tokens, forced = record.output_tokens, request.output_tokens
        if tokens is None or record.token_source == "chunks" or not self._is_forced(request):
            return None
        self._single_tokens = self._single_tokens + 1 if tokens == 1 else 0
        if _forces_length(server):
            is_short = 2 * tokens < forced
        else:
            is_run = self._single_tokens >= SINGLE_TOKENS_IN_A_ROW
            is_short = is_run and self._is_synthetic and server.backend == "openai"
        if not is_short:
            return None
        return f"the server returned {plural(tokens, 'token')} where {forced:,} were forced"

    def _is_forced(self, request: Request) -> bool:
        return (
            request.force_length
            and request.output_tokens >= LEAST_FORCED_TOKENS
            and not self._may_end_early
            and request.extra.keys() <= _SAMPLING_FIELDS
        )


def _forces_length(server: Server) -> bool:
    if model := server.triton_model:
        has_least_length = not model.inputs.keys().isdisjoint(("min_tokens", "min_length"))
        return model.kind == "vllm" or has_least_length
    return server.backend in ("vllm", "llamacpp")
