"""How a target's requests travel: over HTTP, to the paths that its URL gives, or over gRPC."""

from collections.abc import Awaitable, Mapping
from typing import Protocol

from benchd.backends.detect import Wanted, detect_http, detect_triton
from benchd.backends.dialect import Server
from benchd.backends.reply import Reply
from benchd.config.target import TargetConfig
from benchd.transport.credentials import proxy_advice
from benchd.transport.endpoint import Endpoint
from benchd.transport.http import MAX_PAGE_BYTES, HttpClient, WholeReply
from benchd.transport.timing import Timing
from benchd.transport.tuning import TransportTuning

_SERVER_LIVE = "/inference.GRPCInferenceService/ServerLive"
_NO_CONNECTION = "check the URL's scheme, host and port, and any firewall between"
_HANGS = "it accepts connections, so the server hangs or the port is another service's"


class Connection(Protocol):
    """All of one target's connections. `server` is what detection last found, if anything."""

    def send(
        self,
        server: Server | None,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        reply: Reply,
        timing: Timing,
    ) -> Awaitable[None]:
        """Sends a request to a dialect's path."""

    async def round_trip(
        self, server: Server | None, headers: Mapping[str, str], timing: Timing
    ) -> None:
        """Sends a request that the server answers without its model. Any status will do."""

    async def identify(self, wanted: Wanted) -> Server: ...

    def assume(self, model: str, since: float) -> Server | None:
        """A gateway whose list of models hangs, if it has accepted a connection since that time."""

    def describe_silence(self, since: float, seconds: float) -> str:
        """The message for a detection that began at that monotonic time, and got no answer."""

    def use_credentials(self, endpoint: Endpoint) -> None: ...

    async def close(self) -> None: ...


def connection_to(config: TargetConfig, endpoint: Endpoint, tuning: TransportTuning) -> Connection:
    advice = proxy_advice(config, endpoint)
    if endpoint.address.grpc:
        return _GrpcConnection(endpoint, advice)
    return _HttpConnection(HttpClient(endpoint, config.reuse_connections, tuning, advice), advice)


def _no_answer(endpoint: Endpoint, seconds: float, advice: str) -> str:
    if endpoint.proxy:
        advice = f"check that {endpoint.proxy} works, and that it can reach the server"
    return f"no answer from {endpoint.address.authority} within {seconds:g} s; {advice}"


class _AnyReply(WholeReply):
    """A gateway may redirect a request for the list of models, which is an answer too."""

    def head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers


class _HttpConnection:
    def __init__(self, client: HttpClient, advice: str) -> None:
        self._client, self._advice = client, advice
        self._paths = client.endpoint.address.apis
        self._located: dict[tuple[str, bool], str] = {}

    def send(
        self,
        server: Server | None,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        reply: Reply,
        timing: Timing,
    ) -> Awaitable[None]:
        return self._client.stream(self._locate(server, path), body, headers, reply, timing, reply)

    async def round_trip(
        self, server: Server | None, headers: Mapping[str, str], timing: Timing
    ) -> None:
        path = self._locate(
            server, "/v2" if server and server.backend == "triton" else "/v1/models"
        )
        await self._client.stream(path, None, headers, _AnyReply(MAX_PAGE_BYTES), timing)

    async def identify(self, wanted: Wanted) -> Server:
        return await detect_http(self._client, *wanted, self._paths)

    def assume(self, model: str, since: float) -> Server | None:
        is_there = self._client.connected_at > since
        return Server("openai", model, adds_v1=self._paths.adds_v1) if is_there else None

    def describe_silence(self, since: float, seconds: float) -> str:
        advice = _HANGS if self._client.connected_at > since else _NO_CONNECTION + self._advice
        return _no_answer(self._client.endpoint, seconds, advice)

    def use_credentials(self, endpoint: Endpoint) -> None:
        self._client.use_credentials(endpoint)

    async def close(self) -> None:
        await self._client.close()

    def _locate(self, server: Server | None, path: str) -> str:
        key = path, server.adds_v1 if server else self._paths.adds_v1
        if key not in self._located:
            self._located[key] = self._paths.locate(*key)
        return self._located[key]


class _GrpcConnection:
    def __init__(self, endpoint: Endpoint, advice: str) -> None:
        from benchd.backends.triton_grpc import GrpcRepository  # gRPC is slow to import
        from benchd.transport.grpc import GrpcClient

        self._client, self._advice = GrpcClient(endpoint, advice), advice
        self._repository = GrpcRepository(self._client)

    def send(
        self,
        server: Server | None,
        path: str,
        body: bytes,
        headers: Mapping[str, str],
        reply: Reply,
        timing: Timing,
    ) -> Awaitable[None]:
        return self._client.stream(path, body, headers, reply.message, timing)

    async def round_trip(
        self, server: Server | None, headers: Mapping[str, str], timing: Timing
    ) -> None:
        await self._client.stream(_SERVER_LIVE, b"", headers, lambda *_: None, timing)

    async def identify(self, wanted: Wanted) -> Server:
        return await detect_triton(self._repository, wanted.model, grpc=True)

    def assume(self, model: str, since: float) -> Server | None:
        return None

    def describe_silence(self, since: float, seconds: float) -> str:
        return _no_answer(self._client.endpoint, seconds, _NO_CONNECTION + self._advice)

    def use_credentials(self, endpoint: Endpoint) -> None:
        self._client.use_credentials(endpoint)

    async def close(self) -> None:
        await self._client.close()
