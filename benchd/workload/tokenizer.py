"""The optional client-side tokenizer."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from benchd.core.errors import UserError


class Tokenizer:
    """A Hugging Face tokenizer, loaded from a file, a folder or a model's name."""

    def __init__(self, name: str) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            import tokenizers
        except ImportError:
            raise UserError(
                "the tokenizers package is missing; install benchd with its [tokenizer] extra"
            ) from None
        path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
        try:
            if Path(name).exists() or name.startswith(("/", ".", "~")):
                self._tokenizer = tokenizers.Tokenizer.from_file(os.path.expanduser(path))
            else:
                self._tokenizer = tokenizers.Tokenizer.from_pretrained(name)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(
                f"cannot load the tokenizer {name} ({type(error).__name__}); "
                "give a folder with tokenizer.json, or a name on Hugging Face"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, special: bool = False) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=special)
        return list(encoded.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([each for each in ids if 0 <= each < 2**32]))


@functools.lru_cache(maxsize=16)
def tokenizer_of(name: str | None) -> Tokenizer | None:
    return Tokenizer(name) if name else None
