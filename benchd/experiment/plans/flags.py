"""Turns a row's settings into a server's flags. No I/O.

Each server spells true and false in its own way. Leaving a flag out is right only for a switch that
is off by default. So where a server has `--no-` forms, false uses one unless the switch is known to
have none: a server that refuses a flag fails its row, while one that is left at its default would
be measured twice under two names.
"""

from collections.abc import Callable, Mapping

from benchd.config.plan import Preset
from benchd.core.errors import UserError

BATCH_LIMIT = "batch_limit"
# Each of these makes the requests over the limit wait.
_BATCH_FLAGS = {"vllm": "--max-num-seqs", "tgi": "--max-batch-size", "llamacpp": "--parallel"}
_BOOLEANS = {"true": True, "false": False}


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VLLM_PLAIN_SWITCHES = _words(
    "--disable-log-stats --aggregate-engine-logging --data-parallel-multi-port-external-lb "
    "--headless --grpc"
)
_LLAMACPP_PLAIN_SWITCHES = _words(
    """
    --swa-full --no-host --mlock -cmoe --cpu-moe -cmoed --cpu-moe-draft --spec-draft-cpu-moe
    --check-tensors --log-disable -v --verbose --log-verbose --offline --ignore-eos -bs
    --backend-sampling -sp --special --spm-infill --reuse-port --embedding --embeddings --rerank
    --reranking --metrics --props --lora-init-without-apply --tts-use-guide-tokens --spec-default
    """
)
_LLAMACPP_ON_OR_OFF = _words("-fa --flash-attn -fit --fit -rea --reasoning --log-colors")
_LLAMACPP_ONE_OR_ZERO = _words(
    """
    --cpu-strict --cpu-strict-batch --cpu-strict-draft --cpu-strict-batch-draft --poll-batch
    --poll-draft --poll-batch-draft --spec-draft-cpu-strict --spec-draft-cpu-strict-batch
    --spec-draft-poll --spec-draft-poll-batch
    """
)
_LLAMACPP_LONG_FORMS = {
    "-e": "--escape",
    "-cb": "--cont-batching",
    "-nocb": "--no-cont-batching",
    "-kvo": "--kv-offload",
    "-nkvo": "--no-kv-offload",
    "-kvu": "--kv-unified",
    "-no-kvu": "--no-kv-unified",
    "-dio": "--direct-io",
    "-ndio": "--no-direct-io",
    "-nr": "--no-repack",
    "--no-mmproj": "--no-mmproj-auto",
}


def flags_of(preset: Preset, settings: Mapping[str, str]) -> list[str]:
    """Raises UserError."""
    return [word for name, value in settings.items() for word in _flag(preset, name, value)]


def has_booleans(settings: Mapping[str, str]) -> bool:
    return any(value.lower() in _BOOLEANS for value in settings.values())


def _flag(preset: Preset, name: str, value: str) -> list[str]:
    if name == BATCH_LIMIT:
        if preset not in _BATCH_FLAGS:
            raise UserError("Triton's batch limit is in its model's configuration, not a setting")
        return [_BATCH_FLAGS[preset], value]
    flag, on = name if name.startswith("-") else f"--{name}", _BOOLEANS.get(value.lower())
    return [flag, value] if on is None else _SWITCHES[preset](flag, on)


def _vllm_switch(flag: str, on: bool) -> list[str]:
    if "." in flag:  # a field of a JSON option, such as --compilation-config.use_inductor
        return _as_value(flag, on)
    flag = flag.replace("_", "-")
    return _plain(flag, on) if flag in _VLLM_PLAIN_SWITCHES else _negatable(flag, on)


def _llamacpp_switch(flag: str, on: bool) -> list[str]:
    flag = _LLAMACPP_LONG_FORMS.get(flag, flag.replace("_", "-"))
    if flag in _LLAMACPP_ON_OR_OFF:
        return [flag, "on" if on else "off"]
    if flag in _LLAMACPP_ONE_OR_ZERO:
        return [flag, str(int(on))]
    return _plain(flag, on) if flag in _LLAMACPP_PLAIN_SWITCHES else _negatable(flag, on)


def _tgi_switch(flag: str, on: bool) -> list[str]:
    return _as_value(flag, on) if flag == "--sharded" else _plain(flag, on)


def _triton_switch(flag: str, on: bool) -> list[str]:
    return _plain(flag, on) if flag == "--disable-auto-complete-config" else _as_value(flag, on)


def _plain(flag: str, on: bool) -> list[str]:
    return [flag] if on else []


def _as_value(flag: str, on: bool) -> list[str]:
    return [flag, "true" if on else "false"]


def _negatable(flag: str, on: bool) -> list[str]:
    if on:
        return [flag]
    name = flag.lstrip("-")
    return [f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"]


_SWITCHES: dict[Preset, Callable[[str, bool], list[str]]] = {
    "vllm": _vllm_switch,
    "llamacpp": _llamacpp_switch,
    "tgi": _tgi_switch,
    "triton": _triton_switch,
}
