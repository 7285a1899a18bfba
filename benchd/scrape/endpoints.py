"""Where a target's own metrics and its energy are read."""

from typing import NamedTuple

from benchd.config.target import TargetConfig
from benchd.config.url import Address
from benchd.transport.credentials import page_endpoint
from benchd.transport.endpoint import Endpoint

_FIRST_UNPRIVILEGED_PORT = 1024  # a lower port is probably a proxy's, not Triton's own


class ScrapeEndpoints(NamedTuple):
    """The metrics pages of one target. Each is None if it is switched off."""

    metrics: Endpoint | None
    triton_metrics: Endpoint | None  # used instead if the server turns out to be Triton
    energy: Endpoint | None  # also None if the source is NVML


def scrape_endpoints(target: TargetConfig, endpoint: Endpoint) -> ScrapeEndpoints:
    """Reads certificates, and raises UserError."""

    def page(url: str) -> Endpoint | None:
        return None if url in ("off", "nvml") else page_endpoint(target, endpoint, url)

    return ScrapeEndpoints(
        page(target.metrics or _default_metrics_url(endpoint.address, triton=False)),
        page(target.metrics or _default_metrics_url(endpoint.address, triton=True)),
        page(target.energy.source if target.energy else "off"),
    )


def _default_metrics_url(address: Address, triton: bool) -> str:
    if not triton or address.port < _FIRST_UNPRIVILEGED_PORT:
        return (
            f"{'https' if address.secure else 'http'}://{address.authority}{address.path}/metrics"
        )
    # Triton serves HTTP, gRPC and metrics on three consecutive ports, by default 8000 to 8002.
    port = min(address.port + (1 if address.grpc else 2), 65535)
    return f"http://{address.authority.rpartition(':')[0]}:{port}/metrics"
