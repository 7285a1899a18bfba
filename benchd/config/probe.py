"""A probe's configuration: the rules between its keys, and what follows from their values."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import msgspec

from benchd.config.dataset_fields import FIELD_NAMES
from benchd.config.distributions import (
    ALL_TURNS,
    MAX_TOKENS,
    Lengths,
    parse_lengths,
    parse_stages,
)
from benchd.config.hours import parse_hours
from benchd.config.keys import Seconds, workload_keys
from benchd.config.probe_keys import Arrival, ProbeKeys
from benchd.config.probe_sections import Expect
from benchd.config.section import Invalid, check_headers, check_name
from benchd.config.shard import WHOLE, Shard
from benchd.core.constraints import is_constrained
from benchd.core.request import POOLING_APIS
from benchd.core.units import describe_load

DEFAULT_INTERVAL = Seconds(2.0)
DEFAULT_INPUT_TOKENS, DEFAULT_OUTPUT_TOKENS = 64, 16
NATURAL_OUTPUT_TOKENS = 256  # room for an answer that is left to end by itself
MAX_LOAD, MAX_BATCH, MAX_TURNS, MAX_PREFIX_GROUPS = 100_000, 1024, 1000, 100_000
TYPICAL_TURNS = 10  # assumed of a dataset's conversations, before they are read
CAP_SIGMAS = 5
LOWEST_OBJECTIVE, HIGHEST_OBJECTIVE = 0.6, 0.999991  # with room for the rounding of 99.999%

_LENGTH_FILTERS = ("min_input_tokens", "max_input_tokens", "min_output_tokens", "max_output_tokens")
_OWN_FIELDS = {
    *("model", "messages", "prompt", "inputs", "text_input", "input_ids", "echo"),
    *("stream", "streaming", "stream_options", "exclude_input_in_output"),
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict"),
    *("max_output_tokens", "input", "documents", "texts"),
}
_NEEDED_FIELDS = {  # without which there is no request, or its reply cannot be read
    *("messages", "prompt", "inputs", "text_input", "input_ids", "input", "documents", "texts"),
    *("stream", "streaming"),
}


class ProbeConfig(ProbeKeys, frozen=True):
    """One stream of requests to a target."""

    def __post_init__(self) -> None:
        if not self.generates:
            msgspec.structs.force_setattr(self, "stream", False)
        check_name(self, self.name)
        check_headers(self, self.headers)
        self.require(
            LOWEST_OBJECTIVE <= self.objective <= HIGHEST_OBJECTIVE,
            "objective",
            "must be from 60% to 99.999%",
        )
        self._check_forms()
        self._check_load()
        self._check_content()
        self._check_dataset()
        self._check_conversations()
        self._check_pooling()

    def _check_forms(self) -> None:
        forms: dict[str, Callable[[], object]] = {
            "input_tokens": lambda: self.input_lengths,
            "output_tokens": lambda: self.output_lengths,
            "turns": lambda: self.turn_counts,
            "stages": lambda: self.top_rate,
            "active_hours": lambda: self.is_active(0),
            "images": lambda: self.images and self.images.size and self.images.pixels,
            "audio": lambda: self.audio and self.audio.size and self.audio.seconds,
        }
        for key, read in forms.items():
            try:
                read()
            except ValueError as error:
                raise Invalid(key, str(error)) from None

    def _check_load(self) -> None:
        self.require_positive("rate", "concurrency", "max_in_flight", at_most=MAX_LOAD)
        self.require(
            self.top_rate <= MAX_LOAD, "stages", f"must stay at {MAX_LOAD:,} per second or less"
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
        self.require_positive("prefix_groups", at_most=MAX_PREFIX_GROUPS)
        self.require(
            self.prefix_tokens or self.prefix_groups == 1,
            "prefix_groups",
            "applies only with prefix_tokens",
        )
        self.require(not (synthetic and self.repeat), "repeat", "needs a dataset or a prompt")
        self.require(
            not (synthetic and self.expect.needs_exact_prompt),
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
        for field, value in self.extra.items():
            if value is None:
                self.require(
                    field not in _NEEDED_FIELDS, "extra", f"cannot remove {field}: benchd needs it"
                )
            else:
                self.require(
                    field not in _OWN_FIELDS, "extra", f"cannot set {field}: benchd sets it"
                )
        self.require(
            not (self.expect.length and is_constrained(self.extra)),
            "expect",
            "cannot demand a length of an answer that a schema or a required tool call ends",
        )

    def _check_dataset(self) -> None:
        counts = ("block_tokens", *_LENGTH_FILTERS)
        self.require_positive(*counts, at_most=MAX_TOKENS)
        for key in ("speed", "image_folder", "warm_system", "field", "time_unit", *counts):
            self.require(self.dataset or not getattr(self, key), key, "applies only with a dataset")
        for low, high in (_LENGTH_FILTERS[:2], _LENGTH_FILTERS[2:]):
            self.require(
                (getattr(self, low) or 0) <= (getattr(self, high) or MAX_TOKENS),
                low,
                f"must not be more than {high}",
            )
        self.require(
            self.field.keys() <= FIELD_NAMES.keys(),
            "field",
            f"takes a meaning and then the file's name for it, as in prompt=question; "
            f"the meanings are {', '.join(FIELD_NAMES)}",
        )
        names = [name for name in self.field.values() if name]
        self.require(len(set(names)) == len(names), "field", "gives one field two meanings")

    def _check_conversations(self) -> None:
        counts = self.turn_counts
        self.require(counts or self.dataset, "turns", "can be all only with a dataset")
        self.require(
            not counts or counts.mean <= MAX_TURNS, "turns", f"must be {MAX_TURNS:,} or less"
        )
        for key in ("think_time", "session_header"):
            may_have_turns = self.converses or (self.dataset and self.turns is None)
            self.require(
                may_have_turns or getattr(self, key) is None, key, "applies only with turns"
            )
        self.require(
            self.batch_size == 1 or not (self.converses or self.system),
            "batch_size",
            "cannot be set with turns or a system prompt",
        )
        if self.session_header is not None:
            check_headers(self, [self.session_header], "session_header")

    def _check_pooling(self) -> None:
        if self.generates:
            return
        problem = f"does not apply to the {self.api} API, which generates no text"
        for key in ("output_tokens", "turns", "system", "images", "audio"):
            self.require(getattr(self, key) is None, key, problem)
        self.require(self.expect == Expect(), "expect", problem)

    @property
    def generates(self) -> bool:
        return self.api not in POOLING_APIS

    @property
    def converses(self) -> bool:
        return self.turns not in (None, 1)

    @property
    def turn_counts(self) -> Lengths | None:
        """None for all the turns that a dataset has."""
        return (
            None
            if self.turns == ALL_TURNS
            else parse_lengths(1 if self.turns is None else self.turns)
        )

    @property
    def typical_turns(self) -> float:
        return self.turn_counts.mean if self.turn_counts else TYPICAL_TURNS

    @property
    def ends_by_itself(self) -> bool:
        """Whether every answer is left to end naturally, so that its length is not forced."""
        return self.expect.ends_by_itself or is_constrained(self.extra)

    @property
    def input_lengths(self) -> Lengths:
        return parse_lengths(
            DEFAULT_INPUT_TOKENS if self.input_tokens is None else self.input_tokens
        )

    @property
    def output_lengths(self) -> Lengths:
        usual = NATURAL_OUTPUT_TOKENS if self.ends_by_itself else DEFAULT_OUTPUT_TOKENS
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
        """Seconds between one user's starts. A probe that names no load at all is a light one."""
        if self.interval is not None:
            return self.interval
        return 0.0 if self.concurrency or self.open_loop else DEFAULT_INTERVAL

    def in_flight_cap(self, shard: Shard = WHOLE) -> int:
        """The default skips no request while the server answers within the timeout.

        The number of arrivals within one timeout varies by chance, the more so the burstier they
        are. The margin is CAP_SIGMAS standard deviations, and as much again for the skew.
        """
        if self.max_in_flight or not self.top_rate:
            return shard.share(self.max_in_flight or MAX_LOAD) or 1
        # The turns of a conversation come close together, like a burst of arrivals.
        turns = self.typical_turns
        mean = self.top_rate * turns * self.timeout / shard.of
        dispersion = turns / min(self.burstiness or 1, 1)
        return math.ceil(mean + CAP_SIGMAS * (math.sqrt(mean * dispersion) + dispersion))

    def is_active(self, at: float) -> bool:
        within = [parse_hours(text).include(at) for text in self.active_hours]
        return any(within) or not within

    def at(self, rate: float | None, concurrency: int | None) -> "ProbeConfig":
        """The same probe as one level of a sweep, and named for it."""
        name = describe_load(rate, concurrency, self.converses)
        load: dict[str, Any] = {"name": name, "rate": rate, "concurrency": concurrency}
        return type(self)(**msgspec.structs.asdict(self) | load)

    def workload(self, rows: str | None = None) -> dict[str, Any]:
        """The settings that shape latency: figures compare only where these are the same.

        Baselines and results are stored with this, so its value for a given configuration must
        never change. That is why a workload key counts only where it is not at its default.
        `rows` is the digest of the dataset, whose directory may then differ.
        """
        settings = self._resolved_settings()
        for declared in workload_keys(type(self)):
            value = getattr(self, declared.name)
            if declared.name not in settings and value != declared.default:
                settings[declared.name] = value
        if self.ends_by_itself:
            settings["natural_length"] = True
        if self.expect.of_content and not (self.expect.needs_exact_prompt or self.repeat):
            settings["unique_prompts"] = True
        if self.system and self.system.text:
            settings["system"] = self.system.text
        if not self.converses:
            settings.pop("turns", None)
        if rows:
            settings["dataset_rows"] = rows
        return dict(msgspec.to_builtins(settings, enc_hook=lambda path: path.name))

    def _resolved_settings(self) -> dict[str, Any]:
        """The settings that every workload names, with their defaults written out."""
        load: dict[str, Any] = {"concurrency": self.users, "interval": self.pace}
        if self.open_loop:
            load = {"rate": self.rate, "arrival": None if self.speed else self.arrivals}
        input_tokens = output_tokens = None
        if not (self.dataset or self.prompt):
            input_tokens = self.input_tokens or DEFAULT_INPUT_TOKENS
        if self.output_tokens or (self.generates and not self.dataset):
            output_tokens = self.output_tokens or int(self.output_lengths.mean)
        return load | {
            "api": self.api or "chat",
            "input_tokens": input_tokens,
            "prefix_tokens": self.prefix_tokens,
            "output_tokens": output_tokens,
            "extra": self.extra,
        }

    def fingerprint(self, rows: str | None = None) -> str:
        settings = msgspec.json.encode(self.workload(rows), order="sorted")
        return hashlib.sha256(settings).hexdigest()[:12]
