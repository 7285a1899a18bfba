"""The options of a comparison of two live servers, and the two targets that they describe."""

import functools
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from benchd.config.options import RUN_SECTIONS, Option, flag_of, options_of, target_from
from benchd.config.target import Auth, TargetConfig, TlsConfig
from benchd.config.url import parse_url
from benchd.core.errors import UserError
from benchd.core.secret_names import SUSPICIOUS_NAME

NEW = "new_"
_AUTH, _TLS = options_of(Auth).keys(), options_of(TlsConfig).keys()
# These say how to talk to a server, so the new one may need its own.
_PER_SERVER = {*("backend", "model", "header", "proxy", "reuse_connections"), *_AUTH, *_TLS}
_PER_SERVER |= {"api", "extra", "tokenizer"}
_OTHER_SHARED = {"duration", "requests", "warmup", "wait", "timeout", "expect"}
# These say how to read a dataset. They count in a workload only through the rows' digest.
_OTHER_SHARED |= {"field", "time_unit", "block_tokens", "image_folder"}
_CLIENT_CERTIFICATE = {"cert_file", "key_file"}


@functools.cache
def pair_options() -> dict[str, Option]:
    """By keyword. It has no `stages`: a verdict that came early would cover only the first."""
    shared = {
        keyword: option
        for keyword, option in options_of(*RUN_SECTIONS).items()
        if keyword in _PER_SERVER | _OTHER_SHARED
        or (option.declared.key.workload and keyword != "stages")
    }
    return shared | {
        NEW + keyword: option._replace(flag=flag_of(NEW + keyword))
        for keyword, option in shared.items()
        if keyword in _PER_SERVER
    }


def targets_from(
    old_url: str, new_url: str, options: Mapping[str, Any]
) -> tuple[TargetConfig, TargetConfig]:
    """Each has one probe. The two probes differ only in how they talk to their server."""
    shared = {key: value for key, value in options.items() if not key.startswith(NEW)}
    own = {key.removeprefix(NEW): value for key, value in options.items() if key.startswith(NEW)}
    if "models" in shared and "model" in own:
        raise UserError("--new-model cannot be set together with --models")
    replaced = {"header"} | (_CLIENT_CERTIFICATE if own.keys() & _CLIENT_CERTIFICATE else set())
    inherited = {key: value for key, value in shared.items() if key not in {*replaced, *_AUTH}}
    # Certificates are for the server that has TLS, if only one does.
    if _is_secure(old_url) and not _is_secure(new_url):
        inherited = {key: value for key, value in inherited.items() if key not in _TLS}
    elif _is_secure(new_url) and not _is_secure(old_url):
        shared = {key: value for key, value in shared.items() if key not in _TLS}
    old = target_from(old_url, shared)
    try:
        new = target_from(new_url, inherited | own)
    except UserError as error:
        raise UserError(f"for the new server, {error}") from None
    return old, _with_fields_of(old, new)


def _is_secure(url: str) -> bool:
    try:
        return parse_url(url)[0].secure
    except ValueError:
        return False  # `target_from` says what is wrong with it


def _with_fields_of(old: TargetConfig, new: TargetConfig) -> TargetConfig:
    """Adds the shared headers and request fields, and the shared credentials if it has none."""
    own_names = {name.lower() for name in new.headers}
    headers = {name: value for name, value in old.headers.items() if name.lower() not in own_names}
    has_login = parse_url(new.url)[1] is not None
    if has_login or new.auth != Auth() or any(map(SUSPICIOUS_NAME.search, own_names)):
        headers = {k: value for k, value in headers.items() if not SUSPICIOUS_NAME.search(k)}
    else:
        new = replace(new, auth=old.auth)
    probe = replace(new.probes[0], extra=old.probes[0].extra | new.probes[0].extra)
    return replace(new, headers=headers | new.headers, probes=(probe,))
