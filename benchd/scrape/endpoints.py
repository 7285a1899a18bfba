"""Where a target's own metrics and its energy are read."""

from typing import NamedTuple

from benchd.config.target import TargetConfig
from benchd.config.url import Address
from benchd.transport.credentials import page_endpoint
from benchd.transport.endpoint import Endpoint


class ScrapeEndpoints(NamedTuple):
    metrics: Endpoint | None
    triton_metrics: Endpoint | None  # should it turn out to be Triton
    energy: Endpoint | None  # none for NVML too


def scrape_endpoints(target: TargetConfig, endpoint: Endpoint) -> ScrapeEndpoints:
    """Reads certificates, and raises UserError."""

    def page(url: str) -> Endpoint | None:
        return None if url in ("off", "nvml") else page_endpoint(target, endpoint, url)

    return ScrapeEndpoints(
        page(target.metrics or _usual_page(endpoint.address, triton=False)),
        page(target.metrics or _usual_page(endpoint.address, triton=True)),
        page(target.energy.source if target.energy else "off"),
    )


def _usual_page(address: Address, triton: bool) -> str:
    if not triton or address.port < 1024:
        return (
            f"{'https' if address.secure else 'http'}://{address.authority}{address.path}/metrics"
        )
    # HTTP, gRPC and metrics are on three ports in a row, 8000 to 8002 unless they were moved.
    port = min(address.port + (1 if address.grpc else 2), 65535)
    return f"http://{address.authority.rpartition(':')[0]}:{port}/metrics"
