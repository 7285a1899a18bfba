"""The flags that describe the receivers of notifications, for `run` and `check`."""

from typing import Any

import click

from benchd.cli.options import key_flag
from benchd.cli.path_flags import F
from benchd.config.notify import ReceiverConfig, webhook_url_problem
from benchd.config.options import config_path, flag_of, given, options_of, section_from
from benchd.core.errors import UserError

_URL_FLAGS = {
    "notify": ("URL", "The URL of a webhook to tell about incidents."),
    "notify_env": (
        "NAME",
        "Like --notify, with the URL in this environment variable, where ps does not show it.",
    ),
}


def notify_flags(command: F) -> F:
    for keyword, option in reversed(options_of(ReceiverConfig).items()):
        if keyword not in _URL_FLAGS:
            command = key_flag(option)(command)
    for keyword, (metavar, about) in reversed(_URL_FLAGS.items()):
        flag = click.option(
            flag_of(keyword), metavar=metavar, multiple=True, help=f"{about} Repeatable."
        )
        command = flag(command)
    return command


def receivers_from(flags: dict[str, Any], subject: str) -> tuple[ReceiverConfig, ...]:
    """Takes the flags of `notify_flags` out of `flags`. `subject` is the command's URL or file."""
    urls, variables = (dict.fromkeys(flags.pop(keyword)) for keyword in _URL_FLAGS)
    shared = {key: flags.pop(key) for key in options_of(ReceiverConfig) if key not in _URL_FLAGS}
    options = given(shared, ReceiverConfig)
    if (options or urls or variables) and config_path(subject):
        raise UserError("--notify and its flags work only with a URL; set `notify` in the file")
    if options and not (urls or variables):
        raise UserError(f"{flag_of(min(options))} needs --notify or --notify-env")
    for problem in filter(None, map(webhook_url_problem, urls)):
        raise UserError(f"--notify {problem}")  # and not "the URL", which is the server's
    sources = [*urls, *({"env": name} for name in variables)]
    return tuple(section_from(ReceiverConfig, options | {"notify": each}) for each in sources)
