"""The flags that describe one receiver of notifications, for `run` and `check`."""

from typing import Any

import click

from benchd.cli.options import F, key_flags
from benchd.config.notify import ReceiverConfig, webhook_url_problem
from benchd.config.options import config_path, flag_of, given, options_of, section_from
from benchd.core.errors import UserError

_env_flag = click.option(
    "--notify-env",
    metavar="NAME",
    help="Like --notify, with the URL in this environment variable, where ps does not show it.",
)


def notify_flags(command: F) -> F:
    return key_flags(ReceiverConfig)(_env_flag(command))


def receivers_from(flags: dict[str, Any], subject: str) -> tuple[ReceiverConfig, ...]:
    """Takes the flags of `notify_flags` out of `flags`. `subject` is the command's URL or file."""
    variable = flags.pop("notify_env")
    options = given({key: flags.pop(key) for key in options_of(ReceiverConfig)}, ReceiverConfig)
    if variable is not None:
        if "notify" in options:
            raise UserError("--notify-env cannot be set together with --notify")
        options["notify"] = {"env": variable}
    if not options:
        return ()
    if config_path(subject):
        raise UserError("--notify and its flags work only with a URL; set `notify` in the file")
    if "notify" not in options:
        raise UserError(f"{flag_of(min(options))} needs --notify or --notify-env")
    if variable is None and (problem := webhook_url_problem(options["notify"])):
        raise UserError(f"--notify {problem}")  # and not "the URL", which is the server's
    return (section_from(ReceiverConfig, options),)
