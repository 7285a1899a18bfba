"""The flags that name files. Unlike options.py, this loads none of the configuration's code."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from benchd.core.files import default_state_dir

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)

state_dir_flag = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_state_dir,
    help="The state directory, which holds the daemon's baselines and the progress of plans. "
    "Default: benchd under $XDG_STATE_HOME or ~/.local/state.",
)


def output_flag(flag: str, what: str) -> Callable[[F], F]:
    return click.option(flag, type=FILE, help=f"Write {what} to this file; - is standard output.")
