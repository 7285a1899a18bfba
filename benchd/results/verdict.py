"""One line of a gate's judgement."""

from typing import Literal

from msgspec import Struct

Result = Literal["pass", "better", "FAIL", "not judged"]


class Verdict(Struct, frozen=True):
    measure: str
    cells: dict[str, str]
    result: Result
