import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchd.workload.calibration import MAX_TRIALS, fit, next_trial
from benchd.workload.synthetic import UNIQUE_WORDS, WORDS, prompt
from tests.helpers import bench, one
from tests.scripted import Answer, chat, fine, page, sse


def calibrated(tokens, count):
    counts = {}
    while words := next_trial(tokens, counts):
        assert words not in counts
        counts[words] = count(words)
    assert len(counts) <= MAX_TRIALS
    return fit(tokens, counts).words


def test_every_byte_has_its_own_word():
    assert len(set(WORDS)) == 256 and {len(word) for word in WORDS} == {4}


@given(st.integers(24, 100_000), st.integers(0, 200), st.sampled_from([0.75, 1, 1.25, 1.5, 2]))
def test_lengths_land_within_5_percent(tokens, template, cost):
    def count(words):
        return template + int(words * cost)

    nearest = max(tokens, count(UNIQUE_WORDS))
    assert count(calibrated(tokens, count)) == pytest.approx(nearest, rel=0.05)


@pytest.mark.parametrize("count", [lambda _: 1, lambda _: 64, lambda _: 10**6, lambda n: 500 * n])
def test_absurd_counts_move_the_guess_by_a_factor_of_2_at_most(count):
    assert 32 <= calibrated(64, count) <= 128


def test_a_constant_count_leaves_the_first_guess():
    assert calibrated(64, lambda _: 64) == calibrated(64, lambda _: 7) == 64


def test_a_prefix_is_shared_across_restarts_and_the_rest_is_not():
    first, second = (prompt(100, 60, "p").split() for _ in range(2))
    assert first[:60] == second[:60] and first[60:66] != second[60:66] and len(first) == 100


async def test_prompts_are_cold_across_runs_warm_up_and_calibration(server):
    for _ in range(2):
        await bench(server.url, requests=20, warmup=0.02)
    openings = [tuple(r.prompt.split()[:UNIQUE_WORDS]) for r in server.received if r.body]
    assert len(set(openings)) == len(openings) > 44
    assert len({request.prompt.split()[0] for request in server.measured}) > 20


@pytest.mark.parametrize(("asked", "sent"), [(8, 36), (40, 40), (64, 64), (4000, 4000)])
async def test_calibration_is_unrecorded_and_counts_the_template(server, asked, sent):
    assert (await one(server.url, input_tokens=asked)).input_tokens == sent
    trials = [r for r in server.received if r.headers.get("x-benchd") == "calibration"]
    assert [r.body["max_tokens"] for r in trials] == [1, 1]


@pytest.mark.parametrize("answer", [page({}, 500), Answer(sse(chat("a", "length")))])
async def test_a_run_goes_on_without_a_count(server, answer):
    server.calibration = answer
    assert (await one(server.url)).outcome == "ok"
    assert len(server.measured[0].prompt.split()) == 64


async def test_the_length_is_forced_unless_the_server_refuses_that(server):
    await one(server.url)
    assert server.measured[-1].body["ignore_eos"] is True
    server.answer = server.calibration = lambda r: (
        page({}, 400) if "ignore_eos" in r.body else fine(r)
    )
    record = await one(server.url)
    assert (record.outcome, record.input_tokens) == ("ok", 64)


async def test_one_refusal_does_not_stop_the_forcing_and_a_least_length_is_no_obstacle(server):
    def strict(request):
        first = sum(r.body is not None for r in server.received) == 1
        return page({}, 400) if first or "min_tokens" in request.body else fine(request)

    server.calibration = strict
    assert (await one(server.url, extra={"min_tokens": 16})).input_tokens == 64
    assert server.measured[0].body["ignore_eos"]
