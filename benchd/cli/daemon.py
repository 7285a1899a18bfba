"""`benchd run` and `benchd demo`."""

import signal
from pathlib import Path
from typing import Any

import click

from benchd.cli import process
from benchd.cli.options import (
    ADDRESS,
    FILE,
    Parsed,
    config_of,
    shard_flag,
    state_dir_flag,
    target_flags,
)
from benchd.config.shard import Shard
from benchd.core.errors import UserError
from benchd.core.files import file_stamp
from benchd.core.units import parse_size
from benchd.daemon.state import StateFolder
from benchd.export.rotation import DEFAULT_LIMIT, LEAST_LIMIT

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
@click.option(
    "--records-limit",
    type=Parsed(parse_size, "size"),
    help="For the records and their older files together. Default: 1GiB.",
)
@shard_flag("Take only this share of the targets, such as 0/3.")
@click.option("--web-cert-file", type=FILE, help="Serve over TLS, with this certificate.")
@click.option("--web-key-file", type=FILE, help="Its key, unless that is in the same file.")
@click.option("--web-password-file", type=FILE, help="Ask every reader for this password.")
@target_flags
def run(
    config: str | None,
    target: str | None,
    listen: tuple[str, int],
    state_dir: Path,
    records: Path | None,
    records_limit: int | None,
    shard: Shard,
    web_cert_file: Path | None,
    web_key_file: Path | None,
    web_password_file: Path | None,
    **flags: Any,
) -> None:
    """Keep load on servers and export what it shows."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until it can reload, that must not end it
    from benchd.daemon.auth import WebAuth
    from benchd.daemon.daemon import Options, run_daemon
    from benchd.daemon.reload import ConfigSource

    if web_key_file and not web_cert_file:
        raise UserError("--web-key-file needs --web-cert-file")
    if records_limit is not None and not (records and records_limit >= LEAST_LIMIT):
        raise UserError("--records-limit needs --records, and must be 100kB or more")
    path = Path(config) if config else None
    stamp = file_stamp(path) if path else None
    origin = ConfigSource(config_of(config, target, flags), path, stamp)
    guard, folder = WebAuth(web_cert_file, web_key_file, web_password_file), StateFolder(state_dir)
    options = Options(listen, guard, folder, records, records_limit or DEFAULT_LIMIT, shard)
    with folder.claimed():
        process.run(lambda stop: run_daemon(origin, options, stop))


@click.command()
@_listen
def demo(listen: tuple[str, int]) -> None:
    """Run the daemon against a simulated server."""
    from benchd.daemon.demo import run_demo

    process.run(lambda stop: run_demo(listen, stop))
