"""Whether an answer must run to the length that was asked for. No I/O."""

from benchd.backends.dialect import Server
from benchd.config.probe import ProbeConfig
from benchd.core.request import Request

# Any other extra field may end an output early, as stop words, grammars and tools do.
_SAMPLING_FIELDS = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "seed", "random_seed"),
        *("logprobs", "top_logprobs", "n_probs"),
        *("repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
        *("cache_prompt", "chat_template_kwargs", "priority", "user"),
    }
)


def is_forced(request: Request, probe: ProbeConfig) -> bool:
    """Whether it asks for its full length, and no extra field of its own or the probe's objects."""
    return (
        request.force_length
        and _SAMPLING_FIELDS.issuperset(probe.extra)
        and _SAMPLING_FIELDS.issuperset(request.extra)
    )


def is_known_to_force(server: Server, probe: ProbeConfig) -> bool:
    """Several servers accept `ignore_eos` and then ignore it, and the Messages API has none."""
    if probe.api == "messages":
        return False
    if model := server.triton_model:
        has_least_length = not model.inputs.keys().isdisjoint(("min_tokens", "min_length"))
        return model.kind == "vllm" or has_least_length
    return server.backend in ("vllm", "llamacpp")
