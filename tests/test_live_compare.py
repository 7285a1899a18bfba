"""`compare` on two live servers: what it sends, and what it concludes."""

import asyncio
import itertools
import json
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import benchd
from benchd.config.server_pair import targets_from
from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.transport.failure import Failure
from tests.helpers import cli, cli_streams, free_port
from tests.paired import Host, compared
from tests.scripted import fine, page

ERROR = Failure(Outcome.SERVER_ERROR, "out of memory")
HANG = 1e6


def verdicts(comparison):
    return {verdict.measure: verdict for verdict in comparison.verdicts}


def parts(comparison):
    return {part.part: part for part in comparison.parts if part.result != "no change shown"}


def sometimes(share, fault, seed=0):
    rng = random.Random(seed)
    return {"fault": lambda purpose, _: fault if purpose == "probe" and rng.random() < share else 0}


def from_time(start, fault):
    return {"fault": lambda _, now: fault if now >= start else 0}


def timed(log, port=None):
    return [each for each in log if each["purpose"] == "probe" and port in (None, each["port"])]


def prompt(request):
    return request["messages"][0]["content"]


def test_equal_servers_pass_on_a_noisy_host():
    found = [compared(seed=seed, host=Host(seed)) for seed in range(10)]
    assert [each.result for each in found] == ["pass"] * 10
    assert sorted(each.pairs for each in found)[5] <= 60


@pytest.mark.parametrize(
    ("slower", "figure"), [({"prefill_ms": 3.8}, "TTFT"), ({"decode_ms": 18.75}, "TPOT")]
)
def test_a_quarter_slower_fails_soon_on_a_noisy_host(slower, figure):
    found = [compared(new=slower, seed=seed, host=Host(seed)) for seed in range(7)]
    assert all(verdicts(each)[figure].result == "FAIL" for each in found)
    assert sorted(each.pairs for each in found)[3] <= 60


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("slower", "part", "seconds"),
    [
        ({"network_ms": 100}, "overhead", 0.1),
        ({"prefill_ms": 4.5}, "prefill", 64 * 0.0015),
        ({"decode_ms": 25}, "decode", 15 * 0.01),
    ],
)
def test_it_says_which_part_changed_and_by_how_much(slower, part, seconds, stream):
    found = compared(new=slower, stream=stream)
    assert (found.result, found.pairs, list(parts(found))) == ("FAIL", 15, [part])
    assert parts(found)[part].change_seconds == pytest.approx(seconds, rel=0.02)
    assert any(f"{part} is {seconds * 1000:.0f} ms slower" in note for note in found.notes)


def test_a_lost_prefix_cache_is_more_prefill():
    found = compared(new={"cache_tokens": 0}, input_tokens=200, prefix_tokens=160)
    assert found.result == "FAIL" and list(parts(found)) == ["prefill"]
    assert any("new server reports 0% of a request's input as cached" in n for n in found.notes)
    assert not any("cached" in note for note in compared(input_tokens=200, prefix_tokens=160).notes)


@pytest.mark.parametrize("seed", range(3))
def test_a_lost_prefix_cache_is_told_from_noise_though_the_prefix_is_nearly_all(seed):
    old, new = {"noise": 0.1}, {"noise": 0.1, "cache_tokens": 0}
    found = compared(old, new, seed=seed, input_tokens=600, prefix_tokens=570)
    assert {part.part: part.result for part in found.parts}["prefill"] == "slower"
    assert parts(found)["prefill"].low_seconds > 0.7 * 570 * 0.003


def test_figures_are_exact_and_an_improvement_passes():
    found = compared(new={"decode_ms": 7.5})
    tpot = verdicts(found)["TPOT"]
    assert (found.result, tpot.result, parts(found)["decode"].result) == (
        "pass",
        "better",
        "faster",
    )
    assert (tpot.base, tpot.new, tpot.ratio) == pytest.approx((0.015, 0.0075, 0.5), rel=1e-4)
    assert verdicts(found)["TTFT"].base == pytest.approx(0.01 + 64 * 0.003, rel=0.01)


def test_pairs_are_matched_in_random_order_and_never_overlap():
    compared(log=(log := []), input_tokens="uniform(20,90)", output_tokens="uniform(2,30)")
    assert all(one["end"] <= other["start"] for one, other in itertools.pairwise(timed(log)))
    old, new = timed(log, 1), timed(log, 2)
    assert [(prompt(r)[1:], r["max_tokens"]) for r in old] == [
        (prompt(r)[1:], r["max_tokens"]) for r in new
    ]
    assert {prompt(r)[0] for r in old} == {"1"} and {prompt(r)[0] for r in new} == {"2"}
    order = "".join("on"[a["start"] > b["start"]] for a, b in zip(old, new, strict=True))
    assert "oo" in order and "nn" in order and len({r["max_tokens"] for r in old}) > 10


@pytest.mark.parametrize(
    "workload",
    [{}, {"prefix_tokens": 40}, {"repeat": True}, {"expect": "contains=a"}, {"speed": 1}],
    ids=str,
)
def test_neither_side_gains_from_the_others_cache_on_one_server(workload, tmp_path):
    rows = [{"prompt": f"{n} " + "word " * 60} for n in range(200)]
    if "speed" in workload:
        shape = {"input_length": 600, "output_length": 4}
        rows = [{"timestamp": 9000 * n, "hash_ids": [n, n], **shape} for n in range(200)]
    if workload and "prefix_tokens" not in workload:
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        workload = workload | {"dataset": path, "output_tokens": 4, "duration": 3000}
    found = compared(one_server=True, **workload)
    ttft = verdicts(found)["TTFT"]
    assert found.result == "pass" and ttft.base == pytest.approx(ttft.new) and ttft.base > 0.07


def test_generated_images_are_new_for_each_side():
    compared(log=(log := []), images="16x16", requests=2)
    assert len({prompt(each)[0]["image_url"]["url"] for each in timed(log)}) == len(timed(log)) == 6


def turns(log):
    return [list(turn) for _, turn in itertools.groupby(timed(log), lambda each: each["port"])]


def most_at_once(requests):
    return max(sum(r["start"] <= each["start"] < r["end"] for r in requests) for each in requests)


def test_users_alternate_in_rounds_and_show_a_loss_of_capacity():
    found = compared(new={"slots": 2}, log=(log := []), concurrency=4)
    assert (
        most_at_once(timed(log, 1)) == most_at_once(timed(log, 2)) == most_at_once(timed(log)) == 4
    )
    for one, other in itertools.pairwise(turns(log)):
        assert max(each["end"] for each in one) < other[0]["start"]
    assert verdicts(found)["Output tokens/s"].ratio == pytest.approx(0.5, rel=0.01)
    assert found.result == "FAIL" and not parts(found) and "queueing" in " ".join(found.notes)
    assert compared(new={"slots": 2}).result == compared(concurrency=4).result == "pass"


def test_both_servers_get_the_same_arrivals_and_no_more_than_the_rate():
    found = compared(log=(log := []), rate=5)
    old, new = ([each["start"] for each in timed(log, port)[1:]] for port in (1, 2))
    gaps = [[round(b - a, 6) for a, b in itertools.pairwise(starts)] for starts in (old, new)]
    equal = sum(a == b for a, b in zip(*gaps, strict=True))
    assert found.result == "pass" and equal >= found.requests - found.pairs > found.pairs
    assert "Output tokens/s" not in verdicts(found)
    for load in ({"rate": 0.2, "arrival": "steady"}, {"interval": 5}):
        assert compared(duration=100, **load).requests <= 20


def test_failures_count_against_the_side_that_had_them():
    found = compared(new=sometimes(0.15, ERROR))
    assert found.result == verdicts(found)["Failures"].result == "FAIL"
    assert any("new server" in note and "out of memory" in note for note in found.notes)
    assert compared(old=sometimes(0.15, ERROR)).result == "pass"
    assert compared(sometimes(0.03, ERROR, 1), sometimes(0.03, ERROR, 2)).result == "pass"
    # Nor may the old server's failures hide that the new one is slower.
    assert compared(sometimes(0.5, ERROR), {"decode_ms": 20}).result == "FAIL"


def test_one_failure_makes_it_look_for_longer_but_passes():
    count = itertools.count()
    found = compared(
        new={"fault": lambda why, _: ERROR if why == "probe" and next(count) == 9 else 0}
    )
    assert found.result == "pass" and found.elapsed_seconds == pytest.approx(300)


def test_stalls_in_a_fifth_of_the_requests_fail_though_the_rest_are_as_fast():
    found = compared(new=sometimes(0.2, 3.0))
    assert found.result == verdicts(found)["Stalls"].result == "FAIL"
    assert compared(old=sometimes(0.2, 3.0)).result == "pass"


@pytest.mark.parametrize(
    ("share", "seconds", "flags"),
    [
        (0.15, 0.6, {"output_tokens": 64, "duration": 600}),
        (0.02, 2, {"rate": 20, "input_tokens": 9}),
    ],
    ids=["of the first token alone", "under load"],
)
def test_stalls_that_a_duration_or_a_round_would_hide(share, seconds, flags):
    roomy = {"slots": 64}
    found = compared(roomy, roomy | sometimes(share, seconds), **flags)
    assert verdicts(found)["Stalls"].result == "FAIL"
    assert verdicts(found)["Stalls"].new == pytest.approx(share, rel=0.6)


def test_a_server_that_no_longer_queues_has_no_stalls():
    assert compared({"slots": 1}, {"slots": 8}, concurrency=8, duration=900).result == "pass"


def test_the_old_servers_timeouts_do_not_hide_a_slower_new_one():
    found = compared(
        sometimes(0.2, HANG) | {"slots": 64}, {"prefill_ms": 4.5, "slots": 64}, rate=10, timeout=2
    )
    assert verdicts(found)["TTFT"].result == "FAIL"


@pytest.mark.parametrize("hangs_at", [14, 30, 80])
def test_a_hang_that_outlasts_the_duration_is_named_and_never_passes(hangs_at):
    count = itertools.count()

    def fault(purpose, now):
        if purpose == "probe":
            return HANG if now >= hangs_at else ERROR if next(count) == 3 else 0
        return 0

    found = compared(new={"fault": fault}, duration=hangs_at + 30)
    assert (found.result, found.more_seconds_needed) == ("inconclusive", None)
    assert "The new server may hang" in found.notes[1]


async def test_output_that_is_cut_short_is_a_failure(server):
    server.pages["/v1/models"] = page({"data": [{"id": "m", "owned_by": "vllm"}]})
    server.answer = lambda request: (
        fine(replace(request, body=request.body | {"max_tokens": 2}))
        if request.prompt[0] == "2"
        else fine(request)
    )
    found = await benchd.aio.compare(server.url, server.url, requests=9)
    assert found.result == "FAIL" and "2 tokens where 16 were forced" in " ".join(found.notes)


@pytest.mark.parametrize("start", [0, 25])
@pytest.mark.parametrize("fault", [ERROR, HANG], ids=["error", "hang"])
def test_a_new_server_that_is_down_fails_and_an_old_one_never_passes(fault, start):
    found = compared(new=from_time(start, fault))
    assert found.result == "FAIL" and found.elapsed_seconds <= 300
    assert compared(old=from_time(start, fault)).result == "inconclusive"
    assert compared(from_time(start, fault), from_time(start, fault)).result == "inconclusive"


def test_a_duration_that_ends_before_the_new_server_is_ready_is_no_failure():
    found = compared(new=from_time(0, 5.0), duration=3)
    assert found.result == "inconclusive" and "waiting for the new server" in " ".join(found.notes)


def test_it_says_how_much_longer_it_would_need():
    def within(seconds):
        return compared(new={"decode_ms": 16.2}, duration=seconds)

    short = within(70)
    assert short.result == "inconclusive" and short.elapsed_seconds <= 70
    assert any("would need about" in note for note in short.notes)
    needed = within(1000)
    assert needed.result == "pass"
    assert 70 + short.more_seconds_needed == pytest.approx(needed.elapsed_seconds, rel=0.25)
    rare = compared(rate=0.01, arrival="steady", duration=60)
    assert rare.pairs == 1 and rare.more_seconds_needed > 40 * 100
    advice = re.search(r"raise that to about (\d+)", " ".join(compared(requests=20).notes))
    assert int(advice[1]) < 60 and compared(requests=int(advice[1])).result == "pass"
    at_the_edge = compared(new={"decode_ms": 16.5}, duration=100)
    assert (at_the_edge.result, at_the_edge.more_seconds_needed) == ("inconclusive", None)


def test_a_warm_up_is_not_judged_and_requests_end_the_run():
    cold = {"fault": lambda _, now: 0.2 if now < 60 else 0}
    assert compared(new=cold).result == "FAIL" and compared(new=cold, warmup=60).result == "pass"
    found = compared(concurrency=4, requests=30)
    assert (found.result, found.requests) == ("inconclusive", 30)


def test_a_wrong_answer_is_a_failure(monkeypatch):
    def text(target):
        return "b" if target.endpoint.address.port == 2 else "a"

    monkeypatch.setattr("tests.simulated.SimulatedTarget.token", property(text))
    found = compared(prompt="Say a.", expect="contains=a", output_tokens=2, log=(log := []))
    assert verdicts(found)["Failures"].new == 1 and found.result == "FAIL"
    assert "Say a." in map(prompt, timed(log))
    assert (compared().result, compared().answers.result) == ("pass", "different")
    found = compared(same_answers=True)
    assert (found.result, found.pairs, found.answers.basis) == ("FAIL", 0, "text")


def test_answers_that_cannot_be_compared_never_pass_the_gate():
    refusing = {"fault": lambda purpose, _: ERROR if purpose == "answers" else 0}
    assert compared(new=refusing).result == "pass"
    found = compared(new=refusing, same_answers=True)
    assert found.result == "inconclusive" and "out of memory" in found.answers.reason


def test_the_intervals_narrow_as_it_runs_and_stopping_keeps_them():
    class Watcher:
        def __init__(self):
            self.widths, self.stop = [], asyncio.Event()

        def announce(self, text):
            assert "up to 5 min" in text

        def show(self, progress):
            if progress.pairs >= 8:
                self.widths.append(progress.verdicts[0].ratio_high - progress.verdicts[0].ratio_low)
            if progress.pairs == 30:
                self.stop.set()

    found = compared(observer=(watcher := Watcher()), stop=watcher.stop)
    assert watcher.widths == sorted(watcher.widths, reverse=True)
    assert watcher.widths[-1] < watcher.widths[0] / 3
    assert (found.result, found.interrupted, found.pairs) == ("inconclusive", True, 30)


def test_new_flags_apply_to_the_second_server_alone():
    shared = {"model": "a", "token_env": "OLD", "header": ["X-A: 1", "X-B: 1"], "ca_file": "ca"}
    own = {"new_model": "b", "new_token_file": "t", "new_header": ["x-b: 2"], "new_extra": "k=2"}
    old, new = targets_from("https://old", "http://new", shared | own | {"extra": ["j=1", "k=1"]})
    assert (old.model, old.auth.token_env, old.auth.token_file) == ("a", "OLD", None)
    assert (new.model, new.auth.token_env, new.auth.token_file.name) == ("b", None, "t")
    assert (old.headers, new.headers) == ({"X-A": "1", "X-B": "1"}, {"X-A": "1", "x-b": "2"})
    assert (old.probes[0].extra, new.probes[0].extra) == ({"j": 1, "k": 1}, {"j": 1, "k": 2})
    assert old.tls.ca_file and not new.tls.ca_file


@pytest.mark.parametrize(
    "shared", [{"token_env": "OLD"}, {"header": ["Authorization: Bearer old", "X-Api-Key: old"]}]
)
def test_a_new_server_with_credentials_gets_none_of_the_old_ones(shared):
    old, new = targets_from("http://old", "http://new", shared)
    assert (new.auth, new.headers) == (old.auth, old.headers)
    for url, own in (
        ("http://new", {"new_token_env": "NEW"}),
        ("http://new", {"new_header": "Api-Key: new"}),
        ("http://me:new@new", {}),
    ):
        _, new = targets_from("http://old", url, shared | own)
        assert new.auth.token_env != "OLD" and "old" not in str(new.headers)


@pytest.mark.parametrize(
    ("new", "flags", "message"),
    [
        ("127.0.0.1:2", {"warmup": "5m"}, "--warmup must be shorter"),
        ("new.json", {}, "two servers"),
        ("127.0.0.1:2", {"new_backend": "none"}, "for the new server"),
        ("127.0.0.1:2", {"models": "a=1", "new_model": "b"}, "--new-model"),
    ],
)
def test_mistakes(new, flags, message):
    with pytest.raises(UserError, match=message):
        benchd.compare("127.0.0.1:1", new, **flags)
    with pytest.raises(UserError, match="--same-answers works only with two servers"):
        benchd.compare("old.json", "new.json", same_answers=True)


async def test_the_command(server, tmp_path):
    files = "--junit", tmp_path / "out.xml", "--markdown", tmp_path / "out.md", "--json=-"
    status, out, err = await cli_streams("compare", server.url, server.url, "--requests=3", *files)
    result = json.loads(out)
    assert (status, result["result"], result["pairs"]) == (3, "inconclusive", 3)
    assert result["answers"]["result"] == "same" and re.search(r"TTFT .* inconclusive", err)
    assert ElementTree.parse(tmp_path / "out.xml").findall("*/*/failure")
    assert "Answers: same" in (tmp_path / "out.md").read_text()
    nothing = f"me:hunter2@127.0.0.1:{free_port()}"
    status, output = await cli("compare", server.url, nothing, *files)
    assert status == 1 and "The new server" in output and "refused" in output
    assert "hunter2" not in output
    assert (await cli("compare", nothing, server.url))[0] == 3


async def test_it_takes_the_flags_that_say_how_to_read_a_dataset(server, tmp_path):
    """Without any one of them, this trace is refused."""
    rows = [{"when": 5 * n, "size": 9, "hash_ids": [n]} for n in range(4)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    reading = "--field=timestamp=when", "--field=input_tokens=size", "--time-unit=ms"
    flags = "--dataset", trace, *reading, "--block-tokens=16", "--requests=2", "--json=-"
    status, out, err = await cli_streams("compare", server.url, server.url, *flags)
    assert (status, json.loads(out)["requests"]) == (3, 2), err


CONVERSATIONS = {"turns": 3, "input_tokens": 100, "output_tokens": 4}


def test_a_lost_cache_fails_the_later_turns_of_conversations_alone():
    found = compared(new={"cache_tokens": 0}, **CONVERSATIONS)
    results = {verdict.measure: verdict for verdict in found.verdicts}
    assert (found.result, results["Later-turn TTFT"].result) == ("FAIL", "FAIL")
    assert results["First-turn TTFT"].ratio == pytest.approx(1, abs=0.01)
    assert any("Later turns found 0% of their input" in note for note in found.notes)


def test_equal_servers_pass_on_conversations_and_requests_counts_every_turn():
    assert compared(**CONVERSATIONS).result == "pass"
    log = []
    assert compared(log=log, requests=7, **CONVERSATIONS).requests == 7
    turns = [
        len(each["messages"]) for each in log if each["purpose"] == "probe" and each["port"] == 1
    ]
    assert turns == [1, 3, 5] * 3 + [1]  # the first conversation is the warm-up


def test_a_server_that_fails_every_second_turn_fails():
    log = []

    def fault(purpose, now):
        return Failure(Outcome.SERVER_ERROR, "no") if len(log[-1]["messages"]) > 1 else None

    found = compared(new={"fault": fault}, log=log, **CONVERSATIONS)
    assert found.result == "FAIL"
    assert any("Conversations ended sooner on the new server" in note for note in found.notes)


async def test_a_batch_file_names_the_api_of_both_servers(server, tmp_path):
    row = {"url": "/v1/embeddings", "body": {"input": "A harbour."}}
    (path := tmp_path / "batch.jsonl").write_text(json.dumps(row))
    server.answer = server.calibration = page({"data": [{"embedding": [0.5, 1.0]}]})
    found = await benchd.aio.compare(server.url, server.url, dataset=path, requests=2)
    assert {each.path for each in server.measured} == {"/v1/embeddings"}
    assert found.verdicts[0].measure == "Duration" and found.verdicts[0].base
