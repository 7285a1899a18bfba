"""Where a target's own metrics and its energy are read."""

from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

from msgspec.structs import replace

from benchd.backends.dialect import Server
from benchd.config.target import TargetConfig
from benchd.config.url import Address
from benchd.scrape.server_pages import pages_of
from benchd.transport.credentials import page_endpoint
from benchd.transport.endpoint import Endpoint

_FIRST_UNPRIVILEGED_PORT = 1024  # a lower port is probably a proxy's, not Triton's own


class ScrapeEndpoints(NamedTuple):
    """The metrics pages of one target. Each is None if it is switched off."""

    metrics: Endpoint | None
    triton_metrics: Endpoint | None  # used instead if the server turns out to be Triton
    energy: Endpoint | None  # also None if the source is NVML
    metrics_configured: bool

    def metrics_pages(self, server: Server) -> list[Endpoint]:
        """The pages that may have this server's metrics, the likeliest first."""
        page = self.triton_metrics if server.backend == "triton" else self.metrics
        if page is None:
            return []
        address = page.address
        if server.backend == "llamacpp":
            address = _with_model(address, server.model)
        paths = [address.path]
        if not self.metrics_configured:
            paths = [address.path.removesuffix("/metrics") + end for end in pages_of(server).paths]
        return [replace(page, address=replace(address, path=path)) for path in paths]


def scrape_endpoints(target: TargetConfig, endpoint: Endpoint) -> ScrapeEndpoints:
    """Reads certificates, and raises UserError."""

    def page(url: str) -> Endpoint | None:
        return None if url in ("off", "nvml") else page_endpoint(target, endpoint, url)

    return ScrapeEndpoints(
        page(target.metrics or _default_metrics_url(endpoint.address, triton=False)),
        page(target.metrics or _default_metrics_url(endpoint.address, triton=True)),
        page(target.energy.source if target.energy else "off"),
        metrics_configured=bool(target.metrics),
    )


def _with_model(address: Address, model: str) -> Address:
    """llama.cpp's router has a page for each model. A server of one model ignores the query."""
    # Without autoload=false, a read would load the model, and might evict one that is in use.
    wanted, given = {"model": model, "autoload": "false"}, parse_qs(address.query)
    added = urlencode({name: value for name, value in wanted.items() if name not in given})
    return replace(address, query="&".join(filter(None, (address.query, added))))


def _default_metrics_url(address: Address, triton: bool) -> str:
    if not triton or address.port < _FIRST_UNPRIVILEGED_PORT:
        return (
            f"{'https' if address.secure else 'http'}://{address.authority}{address.path}/metrics"
        )
    # Triton serves HTTP, gRPC and metrics on three consecutive ports, by default 8000 to 8002.
    port = min(address.port + (1 if address.grpc else 2), 65535)
    return f"http://{address.authority.rpartition(':')[0]}:{port}/metrics"
