"""All that benchd presents to one target: its secrets, and the endpoints and headers with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from benchd.config.target import TargetConfig
from benchd.scrape.endpoints import ScrapeEndpoints, scrape_endpoints
from benchd.transport.credentials import endpoint_of, header_values, read_secret
from benchd.transport.endpoint import Endpoint

SecretValues = Mapping[Path, str]  # by the file that each came from


class Access(NamedTuple):
    """One consistent set of a target's secrets, in each form in which they are sent."""

    secrets: SecretValues
    endpoint: Endpoint
    scrape_endpoints: ScrapeEndpoints
    probe_headers: Mapping[str, Mapping[str, str]]  # by probe

    def __repr__(self) -> str:
        return f"Access({self.endpoint.address})"


def read_access(config: TargetConfig, known: SecretValues) -> Access:
    """Reads the certificates, and once each the secret files not in `known`. Raises UserError."""
    secrets: dict[Path, str] = {}

    def read(env: str | None, file: Path | None) -> str:
        if file is None:
            return read_secret(env, None)
        if file not in secrets:
            secrets[file] = known.get(file) or read_secret(None, file)
        return secrets[file]

    endpoint = endpoint_of(config, read)
    headers = {probe.name: header_values(probe.headers, read) for probe in config.probes}
    return Access(secrets, endpoint, scrape_endpoints(config, endpoint), headers)
