"""Asks a server which backend it is and which model it serves.

A server that answers /v1/models is OpenAI-compatible, and the owner of its first model names the
backend. Otherwise one that answers /v2 is Triton. The version is optional, so its request gets only
VERSION_TIMEOUT seconds.
"""

import asyncio
import contextlib
import difflib
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct

from benchd.backends.dialect import Server
from benchd.backends.reply import error_text
from benchd.backends.triton_model import ModelConfig
from benchd.config.target import Backend
from benchd.core.json_limits import DECODE_ERRORS, OverLimit, check_json
from benchd.core.record import Outcome
from benchd.transport.failure import Failure, refusal, retry_after
from benchd.transport.http import HttpClient

T = TypeVar("T")

VERSION_TIMEOUT = 0.5
MAX_MODELS = 20_000
MAX_SUGGESTIONS = 10
# Finding similar names is slow and blocks the event loop, so its input is bounded.
MAX_COMPARED_NAMES, MAX_COMPARED_CHARS = 500, 100
_BACKEND_BY_OWNER: dict[str, Backend] = {"vllm": "vllm", "llamacpp": "llamacpp"}
_VERSION_PAGES = {
    "tgi": ("/info", "version"),
    "vllm": ("/version", "version"),
    "llamacpp": ("/props", "build_info"),
}
_NO_SUCH_PAGE = (400, 404, 405, 501)


class ModelMismatch(Failure):
    """The server answers, but does not serve what the configuration asks for."""

    def __init__(self, message: str) -> None:
        super().__init__(Outcome.REJECTED, message)


class _Model(Struct):
    id: str
    owned_by: Any = None
    parent: Any = None
    aliases: list[str] | None = None
    max_model_len: Any = None  # vLLM and SGLang
    meta: Any = None  # llama.cpp

    @property
    def context_tokens(self) -> int | None:
        tokens = self.meta.get("n_ctx") if isinstance(self.meta, dict) else self.max_model_len
        return tokens if isinstance(tokens, int) and tokens > 0 else None


class _Models(Struct):
    data: list[_Model]


class _Named(Struct):
    name: str
    version: str = ""


async def detect_http(client: HttpClient, backend: Backend | None, model: str | None) -> Server:
    if backend != "triton" and (listing := await _get(client, "/v1/models", _Models)):
        return await _listed_server(client, listing.data, backend, model)
    if backend in (None, "triton") and (triton := await _get(client, "/v2", _Named)):
        return await detect_triton(_HttpRepository(client, triton.version), model)
    if backend and model and backend != "triton":
        return Server(backend, model)  # a gateway may forward only generation requests
    hint = "" if backend == "triton" else ", or name both the backend and the model"
    page = {None: "/v1/models or /v2", "triton": "/v2"}.get(backend, "/v1/models")
    message = f"no inference server answers at {page}; check the URL's port and path{hint}"
    raise Failure(Outcome.UNREACHABLE, message)


async def _listed_server(
    client: HttpClient, listed: list[_Model], backend: Backend | None, model: str | None
) -> Server:
    names = [name for entry in listed for name in (entry.id, *(entry.aliases or ()))]
    base_models = [entry.id for entry in listed if not entry.parent]  # not LoRA adapters
    model = _choose_model(model, names, base_models or names)
    configured = backend
    owner = listed[0].owned_by if isinstance(listed[0].owned_by, str) else ""
    backend = backend or _BACKEND_BY_OWNER.get(owner, "openai")
    # TGI lists each model as its own owner, and identifies itself only at /info.
    may_be_tgi = not configured and backend == "openai" and owner == listed[0].id
    about: dict[str, Any] = {}
    path, key = _VERSION_PAGES.get("tgi" if may_be_tgi else backend, ("", ""))
    with contextlib.suppress(Failure, TimeoutError):
        async with asyncio.timeout(VERSION_TIMEOUT):
            about = (path and await _get(client, path, dict[str, Any])) or {}
    if may_be_tgi and "text-generation" in str(about.get("router")):
        backend = "tgi"
    context = next((entry.context_tokens for entry in listed if entry.id == model), None)
    version = str(about.get(key, ""))
    return Server(backend, model, version, listed=tuple(names), context_tokens=context, owner=owner)


def is_listed(name: str, listed: Iterable[str]) -> bool:
    """Ollama lists `name:latest`, and LiteLLM may list `provider/*`."""
    return any(
        each in (name, f"{name}:latest") or (each.endswith("*") and name.startswith(each[:-1]))
        for each in listed
    )


def _check_model_count(names: list[str]) -> None:
    if len(names) > MAX_MODELS:
        message = f"the server's model list is over the limit of {MAX_MODELS:,} models"
        raise Failure(Outcome.BAD_STREAM, message)


def _choose_model(asked: str | None, names: list[str], candidates: list[str]) -> str:
    """Checks the requested model against `names`, or picks the only one of `candidates`."""
    if not names:
        raise Failure(Outcome.UNREACHABLE, "the server lists no model; wait until one has loaded")
    _check_model_count(names)
    if asked and is_listed(asked, names):
        return asked
    if asked is None and len(set(candidates)) == 1:
        return candidates[0]
    offered = list(dict.fromkeys(candidates or names))
    if asked is None:
        choices = ", ".join(offered[:MAX_SUGGESTIONS])
        raise ModelMismatch(
            f"the server has several models; set model (--model) to one of {choices}"
        )
    compared = [name[:MAX_COMPARED_CHARS] for name in offered[:MAX_COMPARED_NAMES]]
    similar = difflib.get_close_matches(
        asked[:MAX_COMPARED_CHARS], compared, n=MAX_SUGGESTIONS, cutoff=0
    )
    choices = ", ".join(similar)
    raise ModelMismatch(
        f"the server does not list the model {asked}; set model to one of {choices}"
    )


async def _get(client: HttpClient, path: str, kind: type[T], body: bytes | None = None) -> T | None:
    """The page as `kind`, or None if the server has no such page."""
    page = await client.fetch(path, body)
    if page.status == 200:
        try:
            check_json(page.body)
            return msgspec.json.decode(page.body, type=kind)
        except OverLimit as error:
            raise Failure(Outcome.BAD_STREAM, f"the page {path} {error}") from None
        except DECODE_ERRORS:
            return None
    reason = error_text(bytes(page.body))
    if page.status == 400 and b"HTTP request" in page.body and b"HTTPS" in page.body:  # nginx, Go
        raise Failure(Outcome.UNREACHABLE, "the port expects TLS; use https://")
    if page.status in _NO_SUCH_PAGE:
        return None
    if page.status in (401, 403):
        hint = "check the token or password (auth, --token-env)"
        raise refusal(page.status, f"the server refuses access (HTTP {page.status}); {hint}")
    message = f"the server is not ready (HTTP {page.status}: {reason}); try again when it is ready"
    raise Failure(Outcome.UNREACHABLE, message, page.status, retry_after(page.headers))


class Repository(Protocol):
    """Triton's model repository, over HTTP or gRPC."""

    async def version(self) -> str: ...

    async def ready_models(self) -> list[str]: ...

    async def config(self, model: str) -> ModelConfig: ...


async def detect_triton(repository: Repository, model: str | None, grpc: bool = False) -> Server:
    version = await repository.version()
    try:
        names = await repository.ready_models()
    except Failure as failure:
        if model is None or failure.status is None:
            raise
        names = [model]  # the repository's index can be restricted
    _check_model_count(names)
    candidates = names
    if model is None and len(names) > 1:
        # TensorRT-LLM's repository also holds the steps of its ensemble.
        candidates = [
            name
            for name in names
            if (await repository.config(name)).kind not in (None, "token_ids")
        ]
    model = _choose_model(model, names, candidates)
    return Server("triton", model, version, grpc, await repository.config(model))


class _HttpRepository:
    def __init__(self, client: HttpClient, version: str) -> None:
        self._client, self._version = client, version

    async def version(self) -> str:
        return self._version

    async def ready_models(self) -> list[str]:
        index = await _get(self._client, "/v2/repository/index", list[_Named], b'{"ready":true}')
        if index is None:
            raise refusal(404, "Triton does not list its models; set model (--model)")
        return [model.name for model in index]

    async def config(self, model: str) -> ModelConfig:
        path = f"/v2/models/{quote(model, safe='')}/config"
        if config := await _get(self._client, path, ModelConfig):
            return config
        raise ModelMismatch(f"Triton has no model {model}; check the model's name (model, --model)")
