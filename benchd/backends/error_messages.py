"""Finds the server's own words in its errors, whatever their shape, and adds advice. No I/O."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from benchd.core.json_limits import DECODE_ERRORS
from benchd.core.record import Outcome
from benchd.transport.failure import Failure, error_in_stream, refusal, retry_after

MAX_ERROR_BODY = 64 << 10
NOT_A_STREAM = "the reply is not a stream of events; check the URL's port and path"
# How Anthropic and OpenAI name an overload inside a stream, where it has no HTTP status.
_OVERLOAD_CODES = ("overloaded_error", "rate_limit_error", "rate_limit_exceeded")
_TRY_WITHOUT_STREAM = "; if the server cannot stream, set stream to false (--no-stream)"
_STREAMING = re.compile(r"\bstream(ing)?\b", re.IGNORECASE)
_HINTS = {
    **dict.fromkeys((401, 403), "; check the token or password"),
    **dict.fromkeys((404, 405), "; check the URL's path, the API and the model"),
}


def status_error(
    status: int, headers: Mapping[bytes, bytes], body: bytes, streamed: bool
) -> Failure:
    """The failure for a reply with an error status."""
    message = f"HTTP {status}: {error_text(body)}".rstrip(":. ")
    hint = _HINTS.get(status, "")
    if status in (400, 422) and streamed and _STREAMING.search(message):
        hint = _TRY_WITHOUT_STREAM
    return refusal(status, message + hint, retry_after(headers))


def stream_error(error: Any) -> Failure:
    """The failure for the `error` member of an event, whatever its shape."""
    innermost = error
    while isinstance(innermost, dict) and isinstance(innermost.get("error"), dict):
        innermost = innermost["error"]
    code = (innermost.get("code") or innermost.get("type")) if isinstance(innermost, dict) else None
    return error_in_stream(_error_message(error), 429 if code in _OVERLOAD_CODES else code)


def error_text(body: bytes) -> str:
    """The server's own message in the body of an error reply."""
    text = body[:MAX_ERROR_BODY].strip().removeprefix(b"data:")
    try:
        return _error_message(msgspec.json.decode(text))
    except DECODE_ERRORS:
        return "an HTML page" if text.startswith(b"<") else text.decode(errors="replace")


def _error_message(error: Any) -> str:
    if isinstance(error, list) and len(error) == 1 and isinstance(error[0], dict):
        error = error[0] if "error" in error[0] else error  # Gemini wraps its error in a list
    while isinstance(error, dict):
        metadata = error.get("metadata")  # OpenRouter's has the provider's own words
        if isinstance(metadata, dict) and isinstance(metadata.get("raw"), str):
            return f"{error.get('message')}: {metadata['raw']}"
        inner = error.get("error") or error.get("message") or error.get("detail")
        if not inner:
            break
        error = inner
    return error if isinstance(error, str) else msgspec.json.encode(error).decode()


def not_a_stream(body: bytes) -> Failure:
    """The failure for a reply with the status 200 and no event."""
    try:
        whole = msgspec.json.decode(body, type=dict[str, Any])
        if error := whole.get("error"):
            return stream_error(error)
        if whole.keys() & {"choices", "output", "content"}:
            return Failure(Outcome.BAD_STREAM, f"the reply came whole{_TRY_WITHOUT_STREAM}")
    except DECODE_ERRORS:
        pass
    if not body.strip():
        return Failure(Outcome.BAD_STREAM, "the reply is empty")
    return Failure(Outcome.BAD_STREAM, NOT_A_STREAM)
