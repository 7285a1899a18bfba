"""Makes requests that differ only in a synthetic prompt of fixed length from one example. No I/O.

Most probes are like that. Their prompts are equally long and need no escaping, so a new one can
take the example's place in its encoded body, whatever the API. That costs a tenth of building and
encoding a request.
"""

from msgspec.structs import replace

from benchd.core.request import Request
from benchd.workload.synthetic import fresh_prompts

BULK_CHARS = 16_000  # which take about 20 µs to draw


class RequestTemplate:
    """An example request, with a gap in its body where the prompt was."""

    def __init__(self, example: Request, before: bytes, after: bytes, at_once: int) -> None:
        self._example, self._before, self._after = example, before, after
        self._prompts = fresh_prompts(example.prompt, at_once)

    @classmethod
    def of(cls, example: Request, body: bytes, is_busy: bool) -> "RequestTemplate | None":
        """None unless the body has the prompt just once. A busy probe draws its words in bulk."""
        parts = body.split(example.prompt.encode())
        at_once = 1 + is_busy * (BULK_CHARS // len(example.prompt))
        return cls(example, parts[0], parts[1], at_once) if len(parts) == 2 else None

    def next(self) -> tuple[Request, bytes]:
        """A request with a new prompt, and its body."""
        prompt = next(self._prompts)
        return replace(self._example, prompt=prompt), self._before + prompt.encode() + self._after
