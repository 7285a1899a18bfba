"""`benchd run` and `benchd demo`."""

from pathlib import Path
from typing import Any

import click

from benchd import process
from benchd.cli.options import ADDRESS, FILE, config_of, state_dir_flag, target_flags
from benchd.daemon.state import StateFolder

_listen = click.option(
    "--listen",
    type=ADDRESS,
    default="127.0.0.1:9788",
    show_default=True,
    help="For the status page and /metrics.",
)


@click.command()
@click.argument("config", required=False)
@click.option("--target", metavar="URL", help="One server, in place of a configuration file.")
@_listen
@state_dir_flag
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
    with (folder := StateFolder(state_dir)).claimed():
        process.run(lambda stop: run_daemon(loaded, listen, stop, records, folder))


@click.command()
@_listen
def demo(listen: tuple[str, int]) -> None:
    """Run the daemon against a simulated server."""
    from benchd.daemon.demo import run_demo

    process.run(lambda stop: run_demo(listen, stop))
