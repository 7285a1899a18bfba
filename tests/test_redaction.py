"""Which values are secrets, and finding them in a server's text."""

import html
import json
import re
from urllib.parse import quote, quote_plus

import msgspec
import pytest

from benchd.config.section import Secret
from benchd.config.target import Auth, TargetConfig
from benchd.transport.credentials import endpoint_of
from benchd.transport.redaction import redact
from tests.helpers import bench
from tests.scripted import page

KEY = "9f8e7d6c5b4a39281706"


def json_escaped(text):
    return json.dumps(text)[1:-1]


ENCODINGS = {
    "as it is": str,
    "percent": lambda text: quote(text, safe=""),
    "percent but for slashes": quote,
    "form": quote_plus,
    "lower-case percent": lambda text: re.sub("%..", lambda m: m[0].lower(), quote(text)),
    "every byte in mixed case": lambda text: "".join(
        f"%{byte:02x}" if n % 2 else f"%{byte:02X}" for n, byte in enumerate(text.encode())
    ),
    "all but percent signs": lambda text: quote(text, safe="%"),
    "percent twice": lambda text: quote(quote(text)),
    "JSON": json_escaped,
    "JSON with slashes": lambda text: json_escaped(text).replace("/", r"\/"),
    "JSON twice": lambda text: json_escaped(json_escaped(text)),
    "code units": lambda text: re.sub("(....)", r"\\u\1", text.encode("utf-16-be").hex().upper()),
    "repr": lambda text: repr(text)[1:-1],
    "ascii": lambda text: ascii(text)[1:-1],
    "repr of bytes": lambda text: repr(text.encode())[2:-1],
    "HTML": html.escape,
    "repr in JSON in a URL": lambda text: quote(json_escaped(repr(text)[1:-1])),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    "secret", ["sk-ab/cd+ef==", 'it\'s "a\\n" <b>&%41', "pässwört😀", "k/y", "ey/J+" * 400]
)
def test_a_secret_is_found_however_it_is_escaped(secret, encoding):
    text = f"100% bad\\key: {ENCODINGS[encoding](secret)}, try %41gain"
    assert redact(text, frozenset([secret]), 50_000) == "100% bad\\key: <secret>, try %41gain"


def test_a_secret_that_is_cut_off_is_hidden():
    secrets = frozenset([token := f"sk-{KEY}/{KEY}"])
    assert redact(f"bad key {token[:-3]}...", secrets, 100) == "bad key <secret>..."
    for limit in range(5, 40):
        assert redact(f"bad {quote(token, safe='')}", secrets, limit) == "bad <secret>"


def test_secrets_that_overlap_leave_nothing_between_them():
    assert redact("<abcdefghij>", frozenset(["abcdefg", "defghij"]), 100) == "<<secret>>"


def test_a_short_secret_is_hidden_only_as_a_word():
    hidden = redact("simulated: Bearer%20a is a-ok", frozenset("a"), 100)
    assert hidden == "simulated: Bearer%20<secret> is <secret>-ok"


@pytest.mark.parametrize(
    ("name", "value", "echo", "in_text", "in_identifiers"),
    [
        ("X-Team", "platform team a", "platform team a", False, False),
        ("X-Model", "meta-llama/Llama-3.1-8B-Instruct", "Llama-3.1-8B-Instruct", False, False),
        ("api-version", "2024-10-21", "2024-10-21", False, False),
        ("X-Routing-Key", "simulated", "simulated", True, False),
        ("X-Custom", KEY, KEY, True, False),
        ("X-Custom", "Bearer opensesame", "opensesame", True, False),
        ("Cookie", "theme=dark; sid=opensesame", "opensesame", True, False),
        ("X-Api-Key", "opensesame", "opensesame", True, True),
        ("Authorization", "Bearer opensesame", "opensesame", True, True),
        ("Authorization", "Bearer ollama", "ollama", True, False),
        ("X-Model", Secret(env="MODEL"), "simulated", True, False),
        ("X-Custom", Secret(env="KEY"), KEY, True, True),
    ],
)
def test_which_headers_are_secrets(monkeypatch, name, value, echo, in_text, in_identifiers):
    monkeypatch.setenv("MODEL", "simulated")
    monkeypatch.setenv("KEY", KEY)
    endpoint = endpoint_of(TargetConfig(url="localhost:1", headers={name: value}))
    assert endpoint.printable(echo) == ("<secret>" if in_text else echo)
    assert endpoint.identifier(echo) == ("<secret>" if in_identifiers else echo)


def test_tokens_and_keys_in_a_url(monkeypatch):
    monkeypatch.setenv("TOKEN", "open/sesame")
    url = f"localhost:1?api-version=2024-10-21&code=abc%2Fdefgh&{KEY}"
    endpoint = endpoint_of(TargetConfig(url=url, auth=Auth(token_env="TOKEN")))
    assert endpoint.printable(f"2024-10-21 abc/defgh {KEY}") == "2024-10-21 <secret> <secret>"
    assert endpoint.identifier("m-open%2fsesame\x1b") == "m-<secret>?"


async def test_a_key_in_the_extra_fields_reaches_only_the_server(server):
    server.answer = page({"error": "wrong key sk-0123456789"}, 400)
    run, _ = await bench(server.url, extra={"api_key": "sk-0123456789", "seed": 1})
    assert server.measured[0].body["api_key"] == "sk-0123456789"
    assert b"0123456789" not in msgspec.json.encode(run) and run.settings["extra"]["seed"] == 1
