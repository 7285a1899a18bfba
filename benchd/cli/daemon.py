"""`benchd run` and `benchd demo`."""

import signal
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict, replace

from benchd.cli import process
from benchd.cli.notify import notify_flags, receivers_from
from benchd.cli.options import ADDRESS, DURATION, Parsed, key_flags, server_argument, url_or_file
from benchd.cli.path_flags import FILE, state_dir_flag
from benchd.config.notify import parse_external_url
from benchd.config.options import TARGET_SECTIONS, config_from, config_path, given, section_from
from benchd.config.root import Config
from benchd.config.shard import Shard, parse_shard
from benchd.core.errors import UserError
from benchd.core.files import file_stamp
from benchd.core.units import parse_size
from benchd.daemon.state import StateDirectory
from benchd.export.rotation import DEFAULT_LIMIT, LEAST_LIMIT

_listen = click.option(
    "--listen",
    type=ADDRESS,
    default="127.0.0.1:9788",
    show_default=True,
    help="The address on which to serve the status page and /metrics.",
)


@click.command(short_help="Run the daemon: monitor servers and export metrics.")
@server_argument("URL|CONFIG")
@_listen
@state_dir_flag
@click.option(
    "--records",
    type=FILE,
    help="Append one JSON line per request to this file; - is standard output.",
)
@click.option(
    "--records-limit",
    type=Parsed(parse_size, "size"),
    help="The most disk space for the records and their rotated files together. Default: 1GiB.",
)
@click.option(
    "--history",
    type=DURATION,
    help="How long to keep the history, in the state directory; 0 turns it off. Default: 30d.",
)
@click.option(
    "--shard",
    type=Parsed(parse_shard, "index/count"),
    default="0/1",
    help="Probe only this share of the targets, such as 0/3. Indices start at 0.",
)
@click.option(
    "--web-cert-file", type=FILE, help="Serve the web port over TLS, with this certificate."
)
@click.option(
    "--web-key-file",
    type=FILE,
    help="The certificate's private key, unless it is in the same file.",
)
@click.option(
    "--web-password-file",
    type=FILE,
    help="Require the password in this file for the status page and /metrics.",
)
@click.option(
    "--web-external-url",
    type=Parsed(parse_external_url, "url"),
    help="The URL at which people reach the status page, for the links in notifications. "
    "Default: the address of --listen.",
)
@notify_flags
@key_flags(*TARGET_SECTIONS)
def run(
    argument: str | None,
    target: str | None,
    listen: tuple[str, int],
    state_dir: Path,
    records: Path | None,
    records_limit: int | None,
    history: float | None,
    shard: Shard,
    web_cert_file: Path | None,
    web_key_file: Path | None,
    web_password_file: Path | None,
    web_external_url: str | None,
    **flags: Any,
) -> None:
    """Keep a light load on the server at URL, or on every target in the file CONFIG.

    A target is a server, and a probe is one stream of requests to it: by default, one request
    every 2 s. The daemon learns each probe's normal latency, raises an alarm when it regresses,
    serves a status page and Prometheus metrics, and tells a webhook about incidents. The flags
    that describe a probe or a webhook work only with a URL.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # SIGHUP must not end it before it can reload
    from benchd.daemon.auth import WebAuth
    from benchd.daemon.daemon import Options, run_daemon
    from benchd.daemon.reload import ConfigSource
    from benchd.history.schema import HISTORY_FILE

    if web_key_file and not web_cert_file:
        raise UserError("--web-key-file needs --web-cert-file")
    if records_limit is not None and not (records and records_limit >= LEAST_LIMIT):
        raise UserError("--records-limit needs --records, and must be 100kB or more")
    subject = url_or_file(argument, target, or_file="a configuration file")
    path = config_path(subject)
    stamp = file_stamp(path) if path else None
    receivers = receivers_from(flags, subject)
    config = config_from(subject, given(flags, *TARGET_SECTIONS))
    if receivers:
        config = replace(config, notify=receivers)
    if history is not None:
        if path:
            raise UserError("--history works only with a URL; set it in the file instead")
        config = section_from(Config, {}, **asdict(config) | {"history": history})
    source = ConfigSource(config, path, stamp)
    auth, directory = (
        WebAuth(web_cert_file, web_key_file, web_password_file),
        StateDirectory(state_dir),
    )
    options = Options(
        listen,
        auth,
        directory,
        records,
        records_limit or DEFAULT_LIMIT,
        shard,
        history=state_dir / HISTORY_FILE,
        external_url=web_external_url,
        owns_process=True,
    )
    with directory.claimed():
        process.run(lambda stop: run_daemon(source, options, stop))


@click.command()
@_listen
def demo(listen: tuple[str, int]) -> None:
    """Run the daemon against a simulated server."""
    from benchd.daemon.demo import run_demo

    process.run(lambda stop: run_demo(listen, stop))
