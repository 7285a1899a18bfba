"""Asks a server which backend it is and which model it serves.

A server that answers /v1/models is OpenAI-compatible, and the owner of its first model names the
backend. Otherwise one that answers /v2 is Triton, and one that describes its model at /info is TEI.
The version is optional, so its request gets only VERSION_TIMEOUT seconds.

A gateway may forbid the list of models, have none, or leave a model out of it. If the configuration
says enough, it is then believed, and the first request shows whether it is right.
"""

import asyncio
import contextlib
import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.backends.error_messages import error_text
from benchd.backends.triton_model import ModelConfig
from benchd.config.api_paths import ApiPaths
from benchd.config.target import Backend
from benchd.core.json_limits import DECODE_ERRORS, OverLimit, check_json
from benchd.core.record import Outcome
from benchd.transport.failure import Failure, NoReply, refusal, retry_after
from benchd.transport.http import HttpClient
from benchd.transport.proxy import ProxyRefusal
from benchd.transport.refusal import refuses_secret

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
_BUSY = (408, 429)
# These answer to any model's name, so only their list can show that a name is wrong.
_SERVE_ANY_NAME = ("llamacpp", "tgi", "sglang", "tensorrt_llm")
_TEI_MODEL_TYPES = {"embedding", "reranker", "classifier"}
_NO_MODELS = "the server has no models; load one, or wait until one has loaded"
_PLAIN_PATHS = ApiPaths()


class Wanted(NamedTuple):
    """The backend and the model that are configured, and whether the model was listed last time."""

    backend: Backend | None
    model: str | None
    was_listed: bool = False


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
    data: list[_Model] | None  # Ollama's is null if it has none
    has_more: Any = False  # Anthropic's list has pages


class _TeiInfo(Struct):
    model_id: str
    model_type: dict[str, Any]
    served_model_name: str | None = None
    version: str = ""
    max_input_length: int | None = None


class _Named(Struct):
    name: str
    version: str = ""


async def detect_http(
    client: HttpClient,
    backend: Backend | None,
    model: str | None,
    was_listed: bool = False,
    paths: ApiPaths = _PLAIN_PATHS,
) -> Server:
    assumed = backend or ("openai" if paths.names_the_base and not was_listed else None)
    needs_no_list = bool(model) and assumed == "openai" and not was_listed
    try:
        if found := await _described_server(client, backend, model, paths):
            return found
    except Failure as failure:
        if model and needs_no_list and isinstance(failure, NoReply):  # as nginx's 444 gives
            return Server("openai", model, adds_v1=paths.adds_v1)
        # A list that was open before is refused for a reason, such as a token that has expired.
        if not _may_concern_one_page(failure, assumed) or was_listed or backend == "triton":
            raise
        if not (model and assumed):
            if failure.status == 403:
                failure.message += ", or name the backend and model if only their list is forbidden"
            raise
    if model and assumed and backend != "triton":
        return Server(assumed, model, adds_v1=paths.adds_v1)
    listing = "/v1/models" if paths.adds_v1 else "/models"
    page = {None: f"{listing} or /v2", "triton": "/v2", "tei": "/info"}.get(backend, listing)
    hint = ", or name the model" if assumed else ", or name both the backend and the model"
    if paths.is_like_ollama:
        hint = "; for Ollama, leave out the path, since benchd uses its OpenAI-style API"
    message = f"no inference server answers at {page}; check the URL's port and path"
    raise Failure(Outcome.UNREACHABLE, message + ("" if backend == "triton" else hint))


def _may_concern_one_page(failure: Failure, backend: Backend | None) -> bool:
    """False of a server that is down, busy or loading, and of a proxy that bars the way."""
    if isinstance(failure, ProxyRefusal) or failure.outcome is Outcome.SERVER_ERROR:
        return False  # the latter is a page that is over a limit
    status = failure.status or 0
    return (300 <= status < 500 and status not in _BUSY) or (status, backend) == (500, "openai")


async def _described_server(
    client: HttpClient, backend: Backend | None, model: str | None, paths: ApiPaths
) -> Server | None:
    if backend not in ("triton", "tei") and (found := await _find_listing(client, paths)):
        listing, adds_v1 = found
        is_named_by_url = model is not None and model == paths.model
        server = await _listed_server(client, listing, backend, model, is_named_by_url)
        return replace(server, adds_v1=adds_v1)
    if backend in (None, "triton") and (triton := await _get(client, "/v2", _Named)):
        return await detect_triton(_HttpRepository(client, triton.version), model)
    if backend in (None, "tei") and (info := await _get(client, "/info", _TeiInfo)):
        return _tei_server(info, model) if info.model_type.keys() & _TEI_MODEL_TYPES else None
    return None


async def _find_listing(client: HttpClient, paths: ApiPaths) -> tuple[_Models, bool] | None:
    """The list, and whether it is under /v1. A prefix may only look like a base with a version."""
    refused = None
    for adds_v1 in (True,) if paths.adds_v1 else (False, True):
        kind: Any = _Models | list[_Model]  # Together's is a bare list
        try:
            listing = await _get(client, "/v1/models" if adds_v1 else "/models", kind)
        except Failure as failure:
            if not _may_concern_one_page(failure, "openai"):
                raise
            refused = refused or failure
        else:
            if listing:
                return listing if isinstance(listing, _Models) else _Models(listing), adds_v1
    if refused:
        raise refused
    return None


def _tei_server(info: _TeiInfo, model: str | None) -> Server:
    name = info.served_model_name or info.model_id
    model = _choose_model(model, [name, info.model_id], [name])
    return Server("tei", model, info.version, context_tokens=info.max_input_length, is_listed=True)


async def _listed_server(
    client: HttpClient,
    listing: _Models,
    configured: Backend | None,
    model: str | None,
    is_named_by_url: bool,
) -> Server:
    if (listed := listing.data) is None:
        raise Failure(Outcome.UNREACHABLE, _NO_MODELS)
    names = [name for entry in listed for name in (entry.id, *(entry.aliases or ()))]
    _check_model_count(names)
    owner = listed[0].owned_by if listed and isinstance(listed[0].owned_by, str) else ""
    backend = configured or _BACKEND_BY_OWNER.get(owner, "openai")
    may_be_incomplete = backend not in _SERVE_ANY_NAME and owner not in _SERVE_ANY_NAME
    is_believed = bool(
        model and may_be_incomplete and (configured or is_named_by_url or listing.has_more)
    )
    base_models = [entry.id for entry in listed if not entry.parent]  # not LoRA adapters
    list_problem = None
    try:
        model = _choose_model(model, names, base_models or names)
    except Failure as failure:
        if model and is_believed:
            list_problem = failure.message
        elif model and names and may_be_incomplete:
            hint = ", or set backend (--backend) too if the list is incomplete"
            raise ModelMismatch(failure.message + hint) from None
        else:
            raise
    # TGI lists each model as its own owner, and identifies itself only at /info.
    may_be_tgi = not configured and backend == "openai" and bool(names) and owner == names[0]
    about: dict[str, Any] = {}
    path, key = _VERSION_PAGES.get("tgi" if may_be_tgi else backend, ("", ""))
    with contextlib.suppress(Failure, TimeoutError):
        async with asyncio.timeout(VERSION_TIMEOUT):
            about = (path and await _get(client, path, dict[str, Any])) or {}
    if may_be_tgi and "text-generation" in str(about.get("router")):
        backend = "tgi"
    return Server(
        backend,
        model,
        str(about.get(key, "")),
        listed=() if is_believed else tuple(names),
        context_tokens=next((each.context_tokens for each in listed if each.id == model), None),
        owner=owner,
        is_listed=list_problem is None,
        list_problem=list_problem,
    )


def is_listed(name: str, listed: Iterable[str]) -> bool:
    """Ollama lists `name:latest`, Gemini `models/name`, and LiteLLM may list `provider/*`."""
    spellings = name, f"{name}:latest", f"models/{name}"
    return any(
        each in spellings or (each.endswith("*") and name.startswith(each[:-1])) for each in listed
    )


def _check_model_count(names: list[str]) -> None:
    if len(names) > MAX_MODELS:
        message = f"the server's model list is over the limit of {MAX_MODELS:,} models"
        raise Failure(Outcome.BAD_STREAM, message)


def _choose_model(asked: str | None, names: list[str], candidates: list[str]) -> str:
    """Checks the requested model against `names`, or picks the only one of `candidates`."""
    if not names:
        raise Failure(Outcome.UNREACHABLE, _NO_MODELS)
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
    if refuses_secret(refusal(page.status, reason)):
        # A status other than these two shows a refused key only by the server's words.
        said = f"HTTP {page.status}" + ("" if page.status in (401, 403) else f": {reason}")
        hint = "check the token or password (auth, --token-env)"
        raise refusal(page.status, f"the server refuses access ({said}); {hint}")
    if page.status in _NO_SUCH_PAGE:
        return None
    message = f"the server is not ready (HTTP {page.status}: {reason}); try again when it is ready"
    if page.status == 500:  # LiteLLM without a database
        message += ", or check whether it needs a token"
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
