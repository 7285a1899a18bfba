"""`expect.pattern` means what it means in `re`, and cannot hold up benchd."""

import asyncio
import re
import sys
import unicodedata
import warnings

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchd.config.pattern import compile_pattern
from benchd.config.probe_sections import Expect
from benchd.config.section import Invalid
from benchd.core.clock import Clock
from benchd.workload.pattern_search import PatternSearch, SearchTuning
from tests.helpers import one
from tests.scripted import Answer, chat, sse

HOPELESS, ITS_ANSWER = r"^(a|a)*$", "a" * 200 + "!"
PIECES = [
    *("a", "e", "é", "²", " ", "#", "\n", ".", "^", "$", "|", "*", "+", "?", "-", "{", "}", "]"),
    *(r"\w", r"\W", r"\b", r"\d", r"\s", r"\1", r"\Z", r"\[", r"\N{DIGIT ONE}", "{e}", "{d}"),
    *("{2}", "{,2}", "{1,}", "{}", "[", "[^", "[:alpha:]", r"[^\W\d_]", r"[\w.]", "(?#[)"),
    *("(", ")", "(a)", "(?:", "(?=a)", "(?<!a)", r"(?a:\w\b)", "(?x: a # [(\n)", "(?i:A)"),
]


class SetClock(Clock):
    now = 0.0

    def monotonic(self):
        return self.now


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", "", "(?x)", "(?a)", "(?s)"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join),
    st.text("ade1é²\u0301_ \n{}[]:#", min_size=1, max_size=6),
)
@example("", "a{e}", "b")
@example("", "{d}", "{d}")
@example("", "[[:alpha:]]", "a]")
@example("", r"^[\w\s]+$", "5 m²")
@example("", r"\b(?P<word>\w+) (?P=word)\b(?!\.)", "it is is so")
@example("", r"e\B", "e\u0301")
@example("(?a)", r"^(?u:\w)\W", "²²")
def test_a_pattern_matches_what_it_matches_in_re(flags, pattern, text):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = re.search(flags + pattern, text)
        except re.error:
            with pytest.raises(ValueError, match="is not a regular expression"):
                compile_pattern(flags + pattern)
        else:
            found = compile_pattern(flags + pattern).search(text)
            assert (found and found.span()) == (expected and expected.span())


@pytest.mark.parametrize("pattern", [r"\w", r"[\W]"])
def test_the_word_characters_are_those_of_re(pattern):
    everything = map(chr, range(min(sys.maxunicode, 0x1FFFF)))
    assigned = "".join(c for c in everything if unicodedata.category(c) != "Cn")
    assert compile_pattern(pattern).findall(assigned) == re.findall(pattern, assigned)


@pytest.mark.parametrize("pattern", ["a{4000000000}", "((a{999}){999}){999}", "(?x)(a{999}) {999}"])
def test_a_pattern_that_would_fill_the_memory_is_refused(pattern):
    with pytest.raises(Invalid, match="pattern is over the limit of 200,000 items"):
        Expect(pattern=pattern)


@pytest.mark.parametrize(
    ("pattern", "answer", "runs_out"),
    [
        (r"^(\w+\s?)+\.$", "The capital of France is Paris and it is a lovely city!", False),
        (HOPELESS, ITS_ANSWER, True),
    ],
)
async def test_a_pattern_that_backtracks_gives_a_wrong_output(server, pattern, answer, runs_out):
    server.answer = Answer(sse(chat(answer, "stop"), "[DONE]"))
    record = await one(server.url, prompt="Capital?", expect=Expect(pattern=pattern))
    assert record.outcome == "wrong_output" and "expected the output to match" in record.error
    assert ("the search ran out of time" in record.error) == runs_out


async def test_a_slow_search_leaves_the_event_loop_and_still_finds_its_match():
    search = PatternSearch(r"^(a|a)*$|!", tuning=SearchTuning(on_loop=1e-6, longest=600))
    searching = asyncio.create_task(search.is_in("a" * 17 + "!"))
    await asyncio.sleep(0)
    assert not searching.done()
    assert await searching is True


async def test_a_long_answer_is_never_searched_on_the_event_loop():
    searching = asyncio.create_task(PatternSearch("a").is_in("a" * 10_000))
    await asyncio.sleep(0)
    assert not searching.done()
    assert await searching is True


async def test_a_hopeless_pattern_earns_its_time_back_slowly():
    clock, tuning = SetClock(), SearchTuning(on_loop=0.0005, longest=0.02, share=0.05)
    search = PatternSearch(HOPELESS, clock, tuning)
    assert search.allowance == 0.02
    assert await asyncio.gather(*(search.is_in(ITS_ANSWER) for _ in range(20))) == [None] * 20
    assert search.allowance == 0.0005
    clock.now += 0.1
    assert search.allowance == pytest.approx(0.0055)
    clock.now += 60
    assert search.allowance == 0.02 and await search.is_in("aaa") is True
