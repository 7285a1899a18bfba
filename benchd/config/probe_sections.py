"""The sections inside a probe: its SLO, its expected answer, its cancellations and its media."""

import re
from pathlib import Path
from typing import Annotated

from benchd.config.keys import Fraction, Key, ListForm, Seconds
from benchd.config.pattern import compile_pattern
from benchd.config.section import Invalid, Section, is_text
from benchd.core.units import parse_duration

MAX_PIXELS, MAX_AUDIO_SECONDS = 8192, 1800
_FILE_NAME = re.compile(r"\S{1,1000}\.(txt|md|prompt)")


class Slo(Section, frozen=True):
    """A probe's service level objective (SLO): the bounds within which a request is good."""

    ttft: Annotated[
        Seconds | None,
        Key("The longest time to first token (TTFT), including the time to connect."),
    ] = None
    tpot: Annotated[Seconds | None, Key("The longest time per output token (TPOT).")] = None
    duration: Annotated[Seconds | None, Key("The longest duration of a whole request.")] = None

    def __post_init__(self) -> None:
        self.require_positive("ttft", "tpot", "duration")


class Expect(Section, frozen=True):
    """What an answer must be. Any other answer has the outcome `wrong_output`."""

    text: Annotated[str | None, Key("The exact answer, apart from white space at its ends.")] = None
    token_ids: Annotated[
        tuple[int, ...], ListForm.WORDS, Key("The exact token IDs of the answer.")
    ] = ()
    contains: Annotated[str | None, Key("Text that the answer must contain.")] = None
    pattern: Annotated[
        str | None, Key("A regular expression that must match somewhere in the answer.")
    ] = None
    json: Annotated[bool, Key("The answer must be valid JSON.")] = False
    schema: Annotated[bool, Key("The answer must fit the JSON schema in its request.")] = False
    tool_call: Annotated[
        str | None,
        Key("The tool that must be called, with arguments that fit its parameters. * is any."),
    ] = None
    length: Annotated[bool, Key("The answer must have exactly the number of tokens asked for.")] = (
        False
    )
    finish_reason: Annotated[
        str | None, Key("The finish reason that the server must give, such as stop.")
    ] = None
    no_repetition: Annotated[bool, Key("The answer must not end in a repeating loop.")] = False

    def __post_init__(self) -> None:
        try:
            if self.pattern:
                compile_pattern(self.pattern)
        except ValueError as error:
            raise Invalid("pattern", str(error)) from None
        for key in ("contains", "pattern", "tool_call", "finish_reason"):
            self.require(getattr(self, key) != "", key, "is empty, and so would check nothing")
        self.require(
            not (self.length and self.of_content),
            "length",
            "cannot be expected of an answer whose content is judged, since that ends by itself",
        )

    @property
    def ends_by_itself(self) -> bool:
        """Whether the answer must be left to end naturally, so its length is not forced."""
        return self.of_content or not (self.length or self.finish_reason in (None, "length"))

    @property
    def of_content(self) -> bool:
        """Whether the answer's content is judged."""
        return self.needs_exact_prompt or bool(self.json or self.schema or self.tool_call)

    @property
    def needs_exact_prompt(self) -> bool:
        """Whether unique words before the prompt could change the verdict, so there are none."""
        return bool(self.text is not None or self.token_ids or self.contains or self.pattern)


NO_EXPECTATION = Expect()


class SystemPrompt(Section, frozen=True):
    """The system prompt of every request: its text, or a file that holds it."""

    text: Annotated[str | None, Key("The text of the system prompt.")] = None
    file: Annotated[Path | None, Key("The file that holds the text.")] = None

    def __post_init__(self) -> None:
        self.require((self.text or "").strip() or self.file, "text", "or file is needed")
        self.require_at_most_one("text", "file")
        self.require(is_text(self.text or ""), "text", "is not valid Unicode")
        self.require(
            not _FILE_NAME.fullmatch(self.text or ""),
            "text",
            "looks like the name of a file; to read the file, write {file: NAME}",
        )

    @staticmethod
    def short_key(text: str) -> str:
        return "text"


class Cancel(Section, frozen=True):
    """Which requests benchd cancels on purpose, and when."""

    share: Annotated[Fraction, Key("The share of the requests to cancel, such as 10%.")] = Fraction(
        1.0
    )
    after: Annotated[Seconds | None, Key("Cancel a request this long after it began.")] = None
    tokens: Annotated[int | None, Key("Cancel a request once it has this many output tokens.")] = (
        None
    )

    def __post_init__(self) -> None:
        self.require(self.after or self.tokens, "after", "or tokens is needed, above 0")
        self.require_positive("share", at_most=1)
        self.require_positive("after", "tokens")


class Media(Section, frozen=True):
    """The images or audio to attach to each request: from files, or generated."""

    path: Annotated[Path | None, Key("A file, or a directory to pick files from at random.")] = None
    size: Annotated[
        str | None,
        Key(
            "The size of a generated image, such as 512x512, or the length of generated audio, "
            "such as 5s."
        ),
    ] = None
    count: Annotated[int, Key("How many to attach to each request.")] = 1

    def __post_init__(self) -> None:
        self.require(self.path or self.size, "path", "or size is needed")
        self.require_at_most_one("path", "size")
        self.require_positive("count", at_most=64)

    @staticmethod
    def short_key(text: str) -> str:
        return "size" if re.fullmatch(r"[\d. ]+([x×] ?\d+|m?s|m)?", text.lower()) else "path"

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
