"""Prompts of random words, which no cache has seen."""

import os
import random
from collections.abc import Iterator, Sequence

# Each word encodes one random byte. With 48 random bits, no two prompts start alike in practice.
UNIQUE_WORDS = 6


def fresh_text(words: int) -> str:
    return _text_of(os.urandom(words))


def fresh_prompts(like: str, at_once: int) -> Iterator[str]:
    """Endless prompts as long as a synthetic one, of which `at_once` are drawn together."""
    words, chars = like.count(" ") + 1, len(like)
    while True:
        text = fresh_text(words * at_once)
        for start in range(0, len(text), chars + 1):
            yield text[start : start + chars]


def prompt(words: int, prefix_words: int = 0, prefix_seed: str = "") -> str:
    """The prefix is the same after a restart, so a cache that was warm stays warm."""
    prefix = _seeded(prefix_seed, min(prefix_words, words - UNIQUE_WORDS)) if prefix_words else b""
    return _text_of(prefix + os.urandom(max(words - len(prefix), UNIQUE_WORDS)))


def prompt_of_blocks(words: int, blocks: Sequence[int], block_words: float, salt: str) -> str:
    """Rows of a trace that start with the same blocks start with the same words."""
    needed = blocks[: int(words / (block_words or 1)) + 1]  # a row may name more than it fills
    # Rounding each block's end, and not its length, keeps small blocks from drifting.
    shared = b"".join(
        _seeded(f"{salt} {block}", round((n + 1) * block_words) - round(n * block_words))
        for n, block in enumerate(needed)
    )[:words]
    return _text_of(shared + os.urandom(words - len(shared)))


def _seeded(seed: str, count: int) -> bytes:
    """The same bytes for the same seed. A larger count extends a smaller one."""
    return random.Random(seed).randbytes(4 * max(count, 0))[::4]


def _text_of(codes: bytes) -> str:
    """The word for each byte. All words are equally long, so each letter is one table look-up."""
    step = len(_LETTERS) + 1
    text = bytearray(b" ") * (step * len(codes))
    for place, letters in enumerate(_LETTERS):
        text[place::step] = codes.translate(letters)
    del text[-1:]
    return text.decode()


_TEXT = """
also area away back ball band bank base beat bell best blue boat body bone book
born both call card care case cast cell chat city code coin come cook cool copy
core cost dark data date days deep does done door down draw drop each edge else
even ever face fact fall fast feed file fill film find fire fish five flag flat
flow folk food foot form four free from fuel full fund game gate gold good half
hand hard have head heat held help here high hill hold hole home hook host hour
icon into item join just keep kind know land last late lead left less life like
line link list live load lock long look loop made mail main make many mark mass
meal mean menu mind miss mode more most move name need news next note once only
open over pack page paid pair part pass past path pick pipe plan play plot plus
pool port post push race rain rank rate read real rent rest rich ride risk road
rock role roll room root rule safe same save seen self send sent ship show side
sign site size skin soft some soon sort spot star step stop such take talk task
team term test text than that them then they this time tool town tree true turn
type unit upon used user very view wait walk wall ways wear week well went were
west what when wide wild will wind with wood word work yard year your zero zone
"""
WORDS = tuple(_TEXT.split())
_LETTERS = ["".join(letters).encode() for letters in zip(*WORDS, strict=True)]
