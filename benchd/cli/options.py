"""The flags that mirror configuration keys, and the configuration that they make."""

import time
import typing
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchd.config.distributions import length_of
from benchd.config.probe import Api, Arrival, Cancel, Expect, Media, ProbeConfig, Slo
from benchd.config.root import Config
from benchd.config.section import Fraction, Invalid, Seconds, Section
from benchd.config.shard import parse_shard
from benchd.config.target import Auth, Backend, EnergyConfig, TargetConfig, TlsConfig
from benchd.config.yaml_reader import load_config, media_key, plain_value, split_list
from benchd.core.errors import UserError
from benchd.core.json_limits import check_json
from benchd.core.units import parse_duration, parse_fraction
from benchd.daemon.state import default_state_dir

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=Section)

FILE = click.Path(dir_okay=False, path_type=Path)


def address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) < 65536):
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:9788")
    return host.strip("[]") or ("0.0.0.0" if colon else "127.0.0.1"), int(port)


def moment(text: str) -> float:
    try:
        at = float(text) if text.replace(".", "").isdecimal() else _zoned(text).timestamp()
    except ValueError:
        raise ValueError("must be Unix seconds, or such as 2027-03-01T09:30:00Z") from None
    if at > time.time() + 86_400:
        raise ValueError("must be within a day from now")
    return at


def _zoned(text: str) -> datetime:
    if (parsed := datetime.fromisoformat(text)).tzinfo is None:
        raise ValueError("machines may differ on its zone")
    return parsed


def header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise ValueError("must be 'Name: value'")
    return name.strip(), value.strip()


def field(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ValueError("must be KEY=VALUE, such as temperature=0")
    if value.endswith(".npy"):
        return name, {"npy": value}
    if value.startswith(("[", "{", '"')):
        check_json(value)
        return name, msgspec.json.decode(value)
    return name, plain_value(value)


def bound(text: str) -> tuple[str, float]:
    name, _, value = text.lower().partition("=")
    if name not in Slo.__struct_fields__:
        raise ValueError("must be ttft=, tpot= or duration= and a time, such as ttft=500ms")
    return name, parse_duration(value)


def media(text: str) -> Media:
    return Media(size=text) if media_key(text) == "size" else Media(path=Path(text))


def weights(text: str) -> dict[str, float]:
    pairs = (part.partition("=") for part in split_list(text))
    try:
        return {name: float(weight or 1) for name, _, weight in pairs}
    except ValueError:
        raise ValueError("must be names and weights, such as base=3,lora=1") from None


def cancel(text: str) -> Cancel:
    share, _, when = text.rpartition("@")
    part = Fraction(parse_fraction(share or "1"))
    if (
        tokens := when.removesuffix("s").removesuffix("token").strip()
    ).isdecimal() and "token" in when:
        return Cancel(share=part, tokens=int(tokens))
    if when.endswith("%"):
        raise ValueError("must also say when, as in 10%@500ms or 10%@5tokens")
    return Cancel(share=part, after=Seconds(parse_duration(when)))


def expectation(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    usual = getattr(Expect(), name, None)
    if name not in Expect.__struct_fields__ or bool(equals) == isinstance(usual, bool):
        raise ValueError(
            "must be json, length, no_repetition, or text=, contains=, pattern=, "
            "token_ids= or finish_reason= and a value"
        )
    if name == "token_ids":
        return name, tuple(map(int, split_list(value)))
    return name, value if equals else True


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Like a function as a type, but its errors say why and never quote the value."""

    def __init__(self, parse: Callable[[str], Any], name: str = "") -> None:
        self.parse, self.name = parse, name or parse.__name__

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except (ValueError, msgspec.DecodeError) as error:
            self.fail(str(error), param, ctx)


LENGTH = Parsed(length_of, "length")
FRACTION = Parsed(parse_fraction, "share")
DURATION, ADDRESS = Parsed(parse_duration, "duration"), Parsed(address, "host:port")


state_dir_flag = click.option(
    "--state-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=default_state_dir,
    help="Of the daemon, and of plans. Default: benchd under $XDG_STATE_HOME or ~/.local/state.",
)


def shard_flag(about: str) -> Callable[[F], F]:
    return click.option(
        "--shard", type=Parsed(parse_shard, "index/count"), default="0/1", help=about
    )


def _choice(literal: Any) -> click.Choice[str]:
    return click.Choice(typing.get_args(literal), case_sensitive=False)


_FLAGS: dict[str, tuple[Any, str]] = {
    "--backend": (_choice(Backend), "Detected when left out."),
    "--model": (str, "May be left out when the server has only one."),
    "--api": (_choice(Api), "Default: chat, and native for Triton."),
    "--rate": (float, "Open loop: requests a second."),
    "--arrival": (_choice(Arrival), "With --rate. Default: poisson."),
    "--max-in-flight": (int, "With --rate. Default: rate × timeout."),
    "--concurrency": (int, "Closed loop: the number of users."),
    "--interval": (DURATION, "The time between one user's starts."),
    "--burstiness": (float, "Gamma arrivals: 1 is Poisson, less is burstier."),
    "--stages": (str, "Ramps and steps of the rate, such as 1..10:1m,5:30s."),
    "--dataset": (FILE, "Prompts or a trace, recognised by content."),
    "--speed": (float, "How many times faster than a trace's own times."),
    "--image-folder": (click.Path(path_type=Path), "Of the dataset. Default: its own."),
    "--prompt": (str, "One prompt for every request."),
    "--seed": (int, "For the order of rows and for drawn lengths. Default: 0."),
    "--tokenizer": (str, "A folder or a Hugging Face name, where the server counts no tokens."),
    "--images": (Parsed(media), "A size such as 512x512, a file or a folder."),
    "--audio": (Parsed(media), "A length such as 5s, a file or a folder."),
    "--models": (Parsed(weights), "A mix of models or adapters, such as base=3,lora=1."),
    "--batch-size": (int, "Prompts in each request to a Triton ensemble."),
    "--cancel": (Parsed(cancel), "A share and when, such as 10%@500ms or 10%@5tokens."),
    "--expect": (Parsed(expectation), "Such as contains=Paris or json. Repeatable."),
    "--input-tokens": (
        LENGTH,
        "Template included: a number, or such as normal(128,20). Default: 64.",
    ),
    "--prefix-tokens": (int, "How much of each prompt is shared. Default: 0."),
    "--output-tokens": (LENGTH, "Default: a dataset's own, or 16."),
    "--timeout": (DURATION, "For a whole request. Default: 60s."),
    "--slo": (Parsed(bound), "Such as ttft=500ms. Repeatable."),
    "--extra": (Parsed(field), "A request field, such as temperature=0. Repeatable."),
    "--header": (Parsed(header), "Such as 'X-Team: search'. Repeatable."),
    "--energy": (str, "nvml, or the URL of dcgm-exporter's or Triton's metrics."),
    "--gpus": (Parsed(split_list, "list"), "Indices or UUIDs, or all, where there are several."),
    "--idle-watts": (float, "Each GPU's idle power. Default: measured."),
    "--metrics": (str, "The server's own metrics page if it is elsewhere, or off."),
    "--token-env": (str, "The variable that holds a bearer token."),
    "--token-file": (FILE, "The file that holds a bearer token."),
    "--ca-file": (FILE, "Trust this CA in place of the system's."),
    "--cert-file": (FILE, "A client certificate."),
    "--key-file": (FILE, "Its key."),
    "--server-name": (str, "The name to expect on the server's certificate."),
}


def target_flags(command: F, **replaced: tuple[Any, str]) -> F:
    for switch, about in (
        ("--reuse-connections", "Keep HTTP connections open between requests."),
        ("--repeat", "Send prompts exactly as they are, warm in a cache or not."),
        ("--stream/--no-stream", "Without streaming there is a duration, but no TTFT."),
    ):
        command = click.option(switch, is_flag=True, default=None, help=about)(command)
    for flag, usual in reversed(_FLAGS.items()):
        kind, about = replaced.get(flag.removeprefix("--"), usual)
        repeats = about.endswith("Repeatable.")
        command = click.option(flag, type=kind, multiple=repeats, help=about)(command)
    return command


def level_flags(command: F) -> F:
    """The same, with lists for the load."""

    def levels(kind: type) -> Parsed:
        def parse(text: str) -> tuple[Any, ...]:
            try:
                return tuple(map(kind, split_list(text)))
            except ValueError:
                raise ValueError("must be a list such as 1,2,4") from None

        return Parsed(parse, "list")

    rate = levels(float), "Open loop: each level's requests a second."
    return target_flags(
        command, rate=rate, concurrency=(levels(int), "Closed loop: each level's users.")
    )


def config_of(file: str | None, url: str | None, flags: dict[str, Any]) -> Config:
    """For the commands that take either a file or --target."""
    if file and "://" in file:
        raise UserError("put --target before a URL")
    if bool(file) == bool(url):
        raise UserError("give either a configuration file or --target URL")
    if url:
        return from_flags(Config, {}, targets=(target_of(url, flags),))
    if stray := given(flags):
        key = next(iter(stray))
        raise UserError(f"{_flag(key)} works only with --target; set it in the file instead")
    return load_config(Path(file or ""))


def target_of(url: str, flags: dict[str, Any]) -> TargetConfig:
    asked = given(flags)
    if "energy" not in asked and (stray := asked.keys() & {"gpus", "idle_watts"}):
        raise UserError(f"{_flag(stray.pop())} needs --energy")
    slo, extra = from_flags(Slo, _pairs(asked, "slo")), _pairs(asked, "extra")
    return from_flags(
        TargetConfig,
        flags,
        url=url,
        energy=from_flags(EnergyConfig, flags, source=asked["energy"])
        if "energy" in asked
        else None,
        auth=from_flags(Auth, flags),
        tls=from_flags(TlsConfig, flags),
        headers=_pairs(asked, "header"),
        probes=(
            from_flags(
                ProbeConfig,
                flags,
                slo=slo,
                extra=extra,
                expect=from_flags(Expect, _pairs(asked, "expect")),
            ),
        ),
    )


def _pairs(asked: dict[str, Any], flag: str) -> dict[str, Any]:
    """Of a flag that is repeated. One that replaced an earlier one would drop it unseen."""
    pairs = dict(asked.get(flag, ()))
    if len(pairs) < len(asked.get(flag, ())):
        raise UserError(f"{_flag(flag)} is given twice for one name, and each takes one value")
    return pairs


def from_flags(kind: type[S], flags: dict[str, Any], **more: Any) -> S:
    try:
        return kind(**{k: v for k, v in given(flags).items() if k in kind.__struct_fields__} | more)
    except Invalid as error:
        other = {"url": "the URL", "source": "--energy"}.get(error.key, error.key)
        subject = _flag(error.key) if error.key in flags and kind not in (Slo, Expect) else other
        raise UserError(f"{subject} {error.problem}") from None


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None and value != ()}


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")
