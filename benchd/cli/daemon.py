"""`benchd run` and `benchd demo`."""

from pathlib import Path
from typing import Any

import click

from benchd import process
from benchd.cli.options import ADDRESS, FILE, config_of, target_flags
from benchd.daemon.state import claimed, default_state_dir

_listen = click.option(
    "--listen", type=ADDRESS, default="127.0.0.1:9788", show_default=True, help="For /metrics."
)


@click.command()
@click.argument("config", required=False)
@click.option("--target", metavar="URL", help="One server, in place of a configuration file.")
@_listen
@click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_state_dir,
    help="Default: benchd under $XDG_STATE_HOME.",
)
@click.option("--records", type=FILE, help="Append a JSON line for each request.")
@target_flags
def run(
    config: str | None,
    target: str | None,
    listen: tuple[str, int],
    state_dir: Path,
    records: Path | None,
    **flags: Any,
) -> None:
    """Keep load on servers and export what it shows."""
    from benchd.daemon.daemon import run_daemon

    loaded = config_of(config, target, flags)
    with claimed(state_dir):
        process.run(lambda stop: run_daemon(loaded, listen, records, stop))


@click.command()
@_listen
def demo(listen: tuple[str, int]) -> None:
    """Run the daemon against a simulated server."""
    from benchd.daemon.demo import run_demo

    process.run(lambda stop: run_demo(listen, stop))
