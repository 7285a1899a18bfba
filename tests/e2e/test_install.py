"""Installed outside the checkout, it runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e import parts
from tests.helpers import free_port

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_install(tmp_path, source):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        [package] = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "-c", ROOT / "constraints.txt", package)
    benchd, url = tmp_path / "venv/bin/benchd", f"127.0.0.1:{free_port()}"
    simulate = [benchd, "simulate", "--listen", url]
    async with parts.running(simulate, tmp_path / "log", parts.answers(f"http://{url}/health")):
        assert "3 ok" in run(benchd, "bench", url, "--requests=3")
