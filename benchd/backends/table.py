"""Which dialect speaks each API of each backend."""

from collections.abc import Callable

from benchd.backends import llamacpp, openai, triton
from benchd.backends.dialect import Dialect, Server
from benchd.config.schema import Api, Backend, ProbeConfig
from benchd.record import UserError

_Builder = Callable[[Server, ProbeConfig], Dialect]
_OPENAI: dict[Api, _Builder] = {"chat": openai.dialect, "completions": openai.dialect}

# A backend's first API is its default.
DIALECTS: dict[Backend, dict[Api, _Builder]] = {
    "vllm": _OPENAI,
    "openai": _OPENAI,
    "llamacpp": _OPENAI | {"native": llamacpp.dialect},
    "triton": {"native": triton.dialect},
}


def dialect_for(server: Server, probe: ProbeConfig) -> Dialect:
    apis = DIALECTS[server.backend]
    api = probe.api or next(iter(apis))
    if api not in apis:
        raise UserError(f"{server.backend} has no {api} API; set api to {' or '.join(apis)}")
    return apis[api](server, probe)
