"""Runs a command to its end, and says what it cost."""

import sys
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import CLIENT_CORE, Command, started

# Linux carries a process's peak memory across exec, so a small process starts the command.
_LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
with open("cost", "w") as file:
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    """Of a process and the children that it waited for."""

    cpu: float  # seconds
    peak_mib: float  # of the largest of them


def python_in(tree: Path) -> list[str]:
    """The command for a Python that imports the tree's benchd."""
    return ["env", f"PYTHONPATH={tree}", sys.executable, "-P"]


def benchd_in(tree: Path) -> list[str]:
    return [*python_in(tree), "-m", "benchd"]


def cost_of(command: Command, folder: Path, statuses: Container[int] = (0,)) -> Cost:
    """Runs it in `folder`, where the file `log` gets its output."""
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    with started(launcher, CLIENT_CORE, folder / "log") as process:
        assert process.wait() in statuses, (folder / "log").read_text()
    cpu, peak_mib = map(float, (folder / "cost").read_text().split())
    (folder / "cost").unlink()
    return Cost(cpu, peak_mib)
