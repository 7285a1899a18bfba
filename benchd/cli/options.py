"""The flags that commands share. Those that mirror configuration keys are generated from the keys.

Their values are passed on as text, and read in config/options.py like those of the Python API.
"""

import re
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import click

from benchd.cli.path_flags import F, output_flag
from benchd.config.keys import Fraction, Seconds, bare_type
from benchd.config.options import Option, flag_of, options_of
from benchd.config.section import Section
from benchd.config.url import server_url
from benchd.core.errors import UserError
from benchd.core.units import parse_duration

_METAVARS: dict[Any, str] = {
    Seconds: "DURATION",
    Fraction: "SHARE",
    Path: "PATH",
    int: "INTEGER",
    float: "NUMBER",
    int | str: "LENGTH",
    tuple[str, ...]: "LIST",
}


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A flag's type, read by a function. Its errors say why, and never quote the value."""

    def __init__(self, parse: Callable[[str], Any], name: str) -> None:
        self.parse, self.name = parse, name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) < 65536):
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:9788")
    return host.strip("[]") if colon else "127.0.0.1", int(port)  # no host is every address


DURATION, ADDRESS = Parsed(parse_duration, "duration"), Parsed(_parse_address, "host:port")


def verdict_flags(command: F) -> F:
    markdown = output_flag("--markdown", "the verdict as Markdown")
    return markdown(output_flag("--junit", "the verdict as JUnit XML")(command))


def server_argument(metavar: str) -> Callable[[F], F]:
    """The command gets `argument` and `target`, of which `url_or_file` takes the one given."""
    argument = click.argument("argument", metavar=metavar, required=False)
    flag = click.option(
        "--target", metavar="URL", help="The server's URL; the same as giving it as the argument."
    )
    return lambda command: argument(flag(command))


def url_or_file(argument: str | None, target: str | None, or_file: str = "") -> str:
    """The URL or file that a command is to work on. `--target` is always a URL."""
    if bool(argument) == bool(target):
        other = f", or {or_file}" if or_file else ""
        raise UserError(f"give either the server's URL, as an argument or with --target{other}")
    if target and "://" not in target:
        return f"http://{server_url(target)}"
    return argument or target or ""


def key_flags(*sections: type[Section], **lists: str) -> Callable[[F], F]:
    """A flag for each key that declares one. Those in `lists` take a list, with that help."""

    def decorate(command: F) -> F:
        for keyword, option in reversed(options_of(*sections).items()):
            if keyword in lists:
                command = click.option(option.flag, metavar="LIST", help=lists[keyword])(command)
            else:
                command = key_flag(option)(command)
        return command

    return decorate


def key_flag(option: Option, about: str | None = None) -> Callable[[F], F]:
    """`about` takes the place of the key's own help."""
    flag, key = option.flag, option.declared.key
    kind = bare_type(option.declared.type)
    about = about or re.sub(
        r"`(\w+)`", lambda name: flag_of(name[1]), key.help
    )  # another key is named by its flag
    if kind is bool:
        names = f"{flag}/--no-{flag.removeprefix('--')}" if option.declared.default else flag
        return click.option(names, is_flag=True, default=None, help=about)
    metavar = key.metavar or _METAVARS.get(kind, "TEXT")
    if typing.get_origin(kind) is Literal:
        metavar = f"[{'|'.join(typing.get_args(kind))}]"
    if key.repeatable:
        about += " Repeatable."
    return click.option(flag, metavar=metavar, multiple=key.repeatable, help=about)
