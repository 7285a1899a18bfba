import math
import os
import ssl

import hypothesis
import pytest
import trustme

from benchd.load import figures, pace, stalls
from tests.daemons import daemon  # noqa: F401
from tests.fake_nvml import nvml  # noqa: F401
from tests.scripted import ScriptedServer

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith("OTEL_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def stalls_ignored(monkeypatch):
    """Keeps the figures that benchd would leave out if the machine paused it during the test."""
    monkeypatch.setattr(stalls, "SHORT_STALL_AFTER", math.inf)
    monkeypatch.setattr(figures, "LATE_AFTER", math.inf)
    monkeypatch.setattr(pace, "LEAST_BUFFERED_WAIT", math.inf)  # a paused stream comes in a burst


@pytest.fixture
async def server():
    async with ScriptedServer() as scripted:
        yield scripted


@pytest.fixture
def pki(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")

    def context(name="127.0.0.1", mutual=False, **validity):
        served = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ca.issue_cert(name, **validity).configure_cert(served)
        if mutual:
            ca.configure_trust(served)
            served.verify_mode = ssl.CERT_REQUIRED
        return served

    return context
