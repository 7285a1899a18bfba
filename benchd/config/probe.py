"""A probe's keys: its load, what it sends, and what it expects."""

import hashlib
import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from benchd.config.distributions import Lengths, length_of, parse_lengths, parse_stages
from benchd.config.hours import parse_hours
from benchd.config.section import (
    Fraction,
    Headers,
    Invalid,
    Seconds,
    Section,
    check_headers,
    check_name,
)
from benchd.core.units import parse_duration

Api = Literal["chat", "completions", "native"]
Arrival = Literal["poisson", "steady", "gamma"]
Length = Annotated[int | str, length_of]

DEFAULT_INTERVAL = Seconds(2.0)
DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS = 64, 16
NATURAL_OUTPUT_TOKENS = 256  # room for an answer that is left to end by itself
MAX_LOAD, MAX_BATCH, MAX_PIXELS, MAX_AUDIO_SECONDS = 100_000, 1024, 8192, 1800

_OWN_FIELDS = {
    *("model", "messages", "prompt", "inputs", "text_input", "input_ids", "echo"),
    *("stream", "streaming", "stream_options", "exclude_input_in_output"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"),
}
# What else makes one workload differ from another, where it is set.
_SHAPING = (
    *("burstiness", "stages", "speed", "dataset", "prompt", "repeat", "seed", "images", "audio"),
    *("models", "cancel", "stream", "batch_size"),
)


def describe_load(rate: float | None, users: int | None) -> str:
    return f"{rate:g} req/s" if rate else f"{users} user{'s' * (users != 1)}" if users else ""


class Slo(Section, frozen=True):
    ttft: Seconds | None = None
    tpot: Seconds | None = None
    duration: Seconds | None = None

    def __post_init__(self) -> None:
        self.require_positive("ttft", "tpot", "duration")


class Expect(Section, frozen=True):
    text: str | None = None
    token_ids: tuple[int, ...] = ()
    contains: str | None = None
    pattern: str | None = None
    json: bool = False
    length: bool = False
    finish_reason: str | None = None
    no_repetition: bool = False

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise Invalid("pattern", f"is not a regular expression: {error}") from None
        for key in ("contains", "pattern", "finish_reason"):
            self.require(getattr(self, key) != "", key, "is empty, and so would check nothing")
        self.require(
            not (self.length and self.of_content),
            "length",
            "cannot be expected of an answer whose content is judged, since that ends by itself",
        )

    @property
    def ends_by_itself(self) -> bool:
        """Then the output's length is not forced."""
        return self.of_content or not (self.length or self.finish_reason in (None, "length"))

    @property
    def of_content(self) -> bool:
        """Then the prompt goes unchanged."""
        return bool(
            self.text is not None or self.token_ids or self.contains or self.pattern or self.json
        )


class Cancel(Section, frozen=True):
    share: Fraction = Fraction(1.0)
    after: Seconds | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        self.require(self.after or self.tokens, "after", "or tokens is needed, above 0")
        self.require_positive("share", at_most=1)
        self.require_positive("after", "tokens")


class Media(Section, frozen=True):
    """Files, or what to make in their place."""

    path: Path | None = None
    size: str | None = None  # of a made image, such as 512x512, or of made sound, such as 5s
    count: int = 1

    def __post_init__(self) -> None:
        self.require(self.path or self.size, "path", "or size is needed")
        self.require_at_most_one("path", "size")
        self.require_positive("count", at_most=64)

    @property
    def pixels(self) -> tuple[int, int]:
        found = re.fullmatch(r"(\d{1,5}) ?[x×] ?(\d{1,5})", (self.size or "").lower())
        if not (found and all(1 <= int(side) <= MAX_PIXELS for side in found.groups())):
            raise ValueError(f"must have a size such as 512x512, up to {MAX_PIXELS} a side")
        return int(found[1]), int(found[2])

    @property
    def seconds(self) -> float:
        if not 0 < (seconds := parse_duration(self.size or "")) <= MAX_AUDIO_SECONDS:
            raise ValueError(f"must last for up to {MAX_AUDIO_SECONDS} s")
        return seconds


class ProbeConfig(Section, frozen=True):
    name: str = "default"
    # When
    rate: float | None = None
    stages: str | None = None
    speed: float | None = None  # of a trace's own times
    arrival: Arrival | None = None
    burstiness: float | None = None
    max_in_flight: int | None = None
    concurrency: int | None = None
    interval: Seconds | None = None
    active_hours: tuple[str, ...] = ()
    # What
    api: Api | None = None
    stream: bool = True
    input_tokens: Length | None = None
    prefix_tokens: int = 0
    output_tokens: Length | None = None
    prompt: str | None = None
    dataset: Path | None = None
    image_folder: Path | None = None
    repeat: bool = False
    seed: int = 0
    tokenizer: str | None = None
    images: Media | None = None
    audio: Media | None = None
    models: dict[str, float] = {}
    batch_size: int = 1
    cancel: Cancel | None = None
    extra: dict[str, Any] = {}
    headers: Headers = {}
    # How it is judged
    timeout: Seconds = Seconds(60.0)
    slo: Slo = Slo()
    expect: Expect = Expect()

    def __post_init__(self) -> None:
        check_name(self, self.name)
        check_headers(self, self.headers)
        self._check_forms()
        self._check_load()
        self._check_content()

    def _check_forms(self) -> None:
        forms = {
            "input_tokens": lambda: self.input_lengths,
            "output_tokens": lambda: self.output_lengths,
            "stages": lambda: self.top_rate,
            "active_hours": lambda: self.is_active(0),
            "images": lambda: self.images and self.images.size and self.images.pixels,
            "audio": lambda: self.audio and self.audio.size and self.audio.seconds,
        }
        for key, read in forms.items():
            try:
                read()  # type: ignore[no-untyped-call]
            except ValueError as error:
                raise Invalid(key, str(error)) from None

    def _check_load(self) -> None:
        self.require_positive("rate", "concurrency", "max_in_flight", at_most=MAX_LOAD)
        self.require(
            self.top_rate <= MAX_LOAD, "stages", f"must stay at {MAX_LOAD:,} a second or less"
        )
        self.require_positive("timeout", "speed")
        self.require_positive("burstiness", at_most=1000)
        for closed in ("concurrency", "interval"):
            self.require_at_most_one("rate", "stages", "speed", closed)
        for key in ("arrival", "burstiness"):
            self.require(
                self.top_rate or getattr(self, key) is None, key, "applies only with a rate"
            )
        self.require(
            self.open_loop or self.dataset or not self.max_in_flight,
            "max_in_flight",
            "applies only with a rate",
        )
        self.require(
            bool(self.burstiness) == (self.arrivals == "gamma"),
            "burstiness",
            "and gamma arrivals go together",
        )

    def _check_content(self) -> None:
        self.require_at_most_one("dataset", "prompt", "input_tokens")
        self.require_positive("batch_size", at_most=MAX_BATCH)
        synthetic = not (self.dataset or self.prompt)
        self.require(
            not self.prefix_tokens
            or (synthetic and 0 < self.prefix_tokens < self.input_lengths.mean),
            "prefix_tokens",
            "is a part of a synthetic prompt's input_tokens, so it must be less than that",
        )
        for key in ("speed", "image_folder"):
            self.require(
                self.dataset or getattr(self, key) is None, key, "applies only with a dataset"
            )
        self.require(not (synthetic and self.repeat), "repeat", "needs a dataset or a prompt")
        self.require(
            not (synthetic and self.expect.of_content),
            "expect",
            "needs a prompt or a dataset to judge content",
        )
        self.require(
            self.stream or not (self.slo.ttft or self.slo.tpot),
            "slo",
            "can bound only the duration without streaming",
        )
        self.require(
            self.stream or not (self.cancel and self.cancel.tokens),
            "cancel",
            "can count tokens only when streaming",
        )
        self.require(
            all(0 < w < math.inf for w in self.models.values()),
            "models",
            "must have weights above 0",
        )
        for field in self.extra:
            self.require(field not in _OWN_FIELDS, "extra", f"cannot set {field}: benchd sets it")

    @property
    def input_lengths(self) -> Lengths:
        return parse_lengths(
            DEFAULT_INPUT_TOKENS if self.input_tokens is None else self.input_tokens
        )

    @property
    def output_lengths(self) -> Lengths:
        usual = NATURAL_OUTPUT_TOKENS if self.expect.ends_by_itself else DEFAULT_OUTPUT_TOKENS
        return parse_lengths(usual if self.output_tokens is None else self.output_tokens)

    @property
    def top_rate(self) -> float:
        if self.stages is not None:
            return max(max(stage.first, stage.last) for stage in parse_stages(self.stages))
        return self.rate or 0.0

    @property
    def open_loop(self) -> bool:
        return bool(self.rate or self.stages or self.speed)

    @property
    def arrivals(self) -> Arrival:
        return self.arrival or ("gamma" if self.burstiness else "poisson")

    @property
    def users(self) -> int:
        return self.concurrency or 1

    @property
    def pace(self) -> float:
        """The time between one user's starts. A probe that names no load at all is gentle."""
        if self.interval is not None:
            return self.interval
        return 0.0 if self.concurrency or self.open_loop else DEFAULT_INTERVAL

    @property
    def in_flight_cap(self) -> int:
        return self.max_in_flight or math.ceil(self.top_rate * self.timeout) or MAX_LOAD

    def is_active(self, at: float) -> bool:
        held = [parse_hours(text).hold(at) for text in self.active_hours]
        return any(held) or not held

    def at(self, rate: float | None, concurrency: int | None) -> "ProbeConfig":
        """The same probe as one level of a sweep, and named for it."""
        name = describe_load(rate, concurrency)
        load: dict[str, Any] = {"name": name, "rate": rate, "concurrency": concurrency}
        return ProbeConfig(**msgspec.structs.asdict(self) | load)

    def workload(self, rows: str | None = None) -> dict[str, Any]:
        """The settings that shape latency: figures compare only where these are the same."""
        settings: dict[str, Any] = {"concurrency": self.users, "interval": self.pace}
        if self.open_loop:
            settings = {"rate": self.rate, "arrival": None if self.speed else self.arrivals}
        from_file = self.dataset and self.output_tokens is None
        settings |= {
            "api": self.api or "chat",
            "input_tokens": None
            if self.dataset or self.prompt
            else self.input_tokens or DEFAULT_INPUT_TOKENS,
            "prefix_tokens": self.prefix_tokens,
            "output_tokens": None
            if from_file
            else self.output_tokens or int(self.output_lengths.mean),
            "extra": self.extra,
        }
        usual = ProbeConfig()
        settings |= {
            key: getattr(self, key) for key in _SHAPING if getattr(self, key) != getattr(usual, key)
        }
        settings |= {"natural_length": True} if self.expect.ends_by_itself else {}
        settings |= {"dataset_rows": rows} if rows else {}
        # A file counts by its name and a digest of its `rows`, so that its folder may differ.
        return dict(msgspec.to_builtins(settings, enc_hook=lambda path: path.name))

    def fingerprint(self, rows: str | None = None) -> str:
        settings = msgspec.json.encode(self.workload(rows), order="sorted")
        return hashlib.sha256(settings).hexdigest()[:12]
