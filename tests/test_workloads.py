"""What is sent beyond the default probe, and how the answer is judged."""

import base64
import io
import json
import random
import statistics
import wave
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image
from pytest import approx

from benchd.config.distributions import parse_lengths
from benchd.config.plan import Plan
from benchd.config.probe_sections import Cancel, Expect, Media
from benchd.config.yaml_reader import load
from tests.helpers import bench, cli, one, read_lines
from tests.scripted import Answer, chat, page, sse, usage
from tests.test_conformance import simulator
from tests.test_datasets import AZURE, saved, talk
from tests.test_runner import FakeProbe, run

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("normal(100, 10)", 100, 10),
        ("lognormal(100,50)", 100, 50),
        ("uniform(1,99)", 50, 28.6),
        ("histogram(10-10:3,50-50:1)", 20, 17.3),
    ],
)
def test_lengths_have_their_mean_and_spread(text, mean, deviation):
    lengths, rng = parse_lengths(text), random.Random(1)
    drawn = [lengths.draw(rng) for _ in range(20_000)]
    assert lengths.mean == mean == approx(statistics.fmean(drawn), rel=0.02)
    assert statistics.stdev(drawn) == approx(deviation, rel=0.03)


def test_gamma_arrivals_keep_the_rate_and_are_burstier():
    gaps = run(FakeProbe(rate=10, burstiness=0.25), requests=10_000).gaps
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == approx((0.1, 0.2), rel=0.06)


def test_stages_ramp_pause_step_and_end():
    probe = run(FakeProbe(stages="0..20:10s, 0:10s, 5:10s", arrival="steady"))
    counts = Counter(int(start // 5) for start in probe.starts)
    assert [counts[n] for n in range(7)] == approx([25, 75, 0, 0, 25, 25, 0], abs=1)


def test_a_trace_keeps_its_times_and_ends(tmp_path):
    assert run(FakeProbe(dataset=saved(tmp_path, AZURE), speed=0.5)).gaps == approx([3])


@pytest.mark.parametrize(
    ("expect", "right", "wrong"),
    [
        (Expect(text="Paris"), " Paris\n", "Paris!"),
        (Expect(contains="Paris"), "In Paris.", "In\x1b[2J Rome"),
        (Expect(pattern=r"^\d+$"), "42", "42a"),
        (Expect(json=True), '{"a": 1}', '{"a": '),
        (Expect(no_repetition=True), "ha ha ha, he said", "Well" + " so it goes" * 30),
    ],
)
@pytest.mark.usefixtures("stalls_ignored")
async def test_expectations(server, expect, right, wrong):
    for text, outcome in ((right, "ok"), (wrong, "wrong_output")):
        server.answer = Answer(sse(chat(text[:2]), chat(text[2:], "stop"), "[DONE]"))
        record = await one(server.url, prompt="Capital?", expect=expect)
        assert (record.outcome, record.good) == (outcome, outcome == "ok")
    assert record.error.isprintable() and len(record.error) < 200 and record.ttft_seconds
    sent = server.measured[-1]
    assert (sent.prompt == "Capital?") == bool(expect.text or expect.contains or expect.pattern)
    assert ("ignore_eos" in sent.body) == expect.no_repetition


async def test_the_length_and_the_finish_reason_can_be_expected(server):
    expect = Expect(length=True, finish_reason="length")
    assert (await one(server.url, expect=expect)).outcome == "ok"
    server.answer = Answer(sse(chat("a", "length"), usage(9, 3), "[DONE]"))
    assert "expected 16 tokens, but counted 3" in (await one(server.url, expect=expect)).error
    server.answer = Answer(sse(chat("a", "stop"), usage(9, 16), "[DONE]"))
    assert "length, not stop" in (await one(server.url, expect=expect)).error


async def test_without_streaming_there_is_a_duration_and_no_ttft():
    async with simulator() as url:
        result, records = await bench(url, 3, stream=False)
    assert {(r.outcome, r.ttft_seconds, r.tpot_seconds, r.output_tokens) for r in records} == {
        ("ok", None, None, 16)
    }
    assert result.ttft_seconds is None and result.duration_seconds is not None


async def test_cancelled_requests_are_no_failures():
    async with simulator() as url:
        result, _ = await bench(url, 60, concurrency=4, cancel=Cancel(share=0.5, tokens=2))
    assert 18 < result.requests["cancelled"] == 60 - result.requests["ok"] < 42
    assert result.good_fraction == 1 and result.output_tokens >= 16 * result.requests["ok"]


async def test_a_mix_of_models_follows_its_weights(server):
    server.pages["/v1/models"] = page({"data": [{"id": "m"}, {"id": "lora"}]})
    _, records = await bench(server.url, 200, target={"model": "m"}, models={"m": 3, "lora": 1})
    assert [r.model for r in records] == [r.body["model"] for r in server.measured]
    assert 35 < sum(record.model == "lora" for record in records) < 65
    record = await one(server.url, target={"model": "m"}, models={"other": 1})
    assert "does not list other" in record.error


async def test_made_images_and_sound_have_their_size_and_never_repeat(server):
    server.answer = Answer(sse(chat("a", "stop"), "[DONE]"))
    await bench(server.url, 2, images=Media(size="64x48"), audio=Media(size="500ms"))
    (image, sound, _), (other_image, other_sound, _) = (r.prompt for r in server.measured)
    picture = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
    assert Image.open(io.BytesIO(picture)).size == (64, 48)
    with wave.open(io.BytesIO(base64.b64decode(sound["input_audio"]["data"]))) as heard:
        assert heard.getnframes() / heard.getframerate() == 0.5
    assert image != other_image and sound != other_sound


async def test_several_choices_are_all_counted(server):
    second = {"choices": [{"index": 1, "delta": {"content": "b"}, "finish_reason": "stop"}]}
    server.answer = Answer(sse(chat("a"), chat("a", "stop"), second, "[DONE]"))
    assert (await one(server.url, extra={"n": 2})).output_tokens == 3


async def test_tgis_own_api_and_its_openai_one(server):
    info = {"model_id": "org/m", "version": "3.3.6", "router": "text-generation-router"}
    listed = {"id": "org/m", "owned_by": "org/m"}
    server.pages = {"/info": page(info), "/v1/models": page({"data": [listed]})}
    await one(server.url)
    assert server.measured[-1].body["model"] == "tgi"
    details = {"finish_reason": "eos_token", "generated_tokens": 2, "input_length": 4}
    last = {"token": {"id": 2, "text": "</s>", "special": True}, "generated_text": "Po"}
    events = sse({"token": {"id": 9, "text": "Po"}}, last | {"details": details})
    server.answer = server.calibration = Answer(b":\n\n" + events)
    expect = Expect(text="Po", token_ids=(9, 2))
    record = await one(
        server.url, api="native", prompt="River?", expect=expect, extra={"temperature": 0}
    )
    assert (record.outcome, record.input_tokens, record.output_tokens) == ("ok", 4, 2)
    sent = server.measured[-1]
    assert sent.path == "/generate_stream" and "temperature" not in sent.body["parameters"]


async def test_all_at_once_from_a_file_with_a_bad_row(tmp_path):
    path = saved(tmp_path, json.dumps([talk("q", "one two three"), talk("alone")]))
    flags = "--dataset", path, "--all-at-once", "--requests=6", "--records", tmp_path / "records"
    async with simulator(base_ms=300) as url:
        status, output = await cli("bench", url, *flags)
    assert status == 0 and "fewer than two turns" in output
    records = [line for line in read_lines(tmp_path / "records") if "outcome" in line]
    assert sorted(record["in_flight"] for record in records) == list(range(6))
    assert {record["output_tokens"] for record in records} == {4}


@pytest.mark.parametrize(
    ("name", "rows"), [("llamacpp-users", 5), ("vllm-energy", 12), ("tgi-energy", 12)]
)
async def test_the_example_plans_are_valid(name, rows, tmp_path):
    (tmp_path / "train2017").mkdir()
    saved(tmp_path, json.dumps([talk("What is it?", "A square.")]), "llava_instruct_150k.json")
    (plan := tmp_path / "plan.yaml").write_text((EXAMPLES / f"{name}.yaml").read_text())
    assert len(load(plan, Plan).expanded()) == rows
    status, output = await cli("sweep", plan, "--dry-run")
    assert status == 0 and "docker run" in output


async def test_the_energy_examples_probe_against_the_simulator(tmp_path):
    (tmp_path / "train2017").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "train2017/1.jpg")
    llava = json.dumps([talk("<image>\nWhat is it?", "A black square.", image="1.jpg")])
    saved(tmp_path, llava, "llava_instruct_150k.json")
    probe = load(saved(tmp_path, (EXAMPLES / "vllm-energy.yaml").read_text()), Plan).probe
    async with simulator() as url:
        record = await one(url, dataset=probe.dataset, image_folder=probe.image_folder)
    # The template, the image, the unique opening and the question
    assert (record.outcome, record.input_tokens) == ("ok", 7 + 100 + 6 + 3)


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--expect=contains=Rome", "--expect=contains=Paris"], "--expect is given twice"),
        (["--slo=ttft=1s", "--slo=ttft=2s"], "--slo is given twice"),
        (["--expect=contains="], "would check nothing"),
        (["--expect=contains=Paris", "--expect=length"], "ends by itself"),
        (["--cancel=10%"], "must also say when"),
        (["--cancel=500ms"], "cannot cancel all"),
    ],
)
async def test_flags_that_would_not_do_what_they_say(flags, error):
    status, output = await cli("check", "--offline", "--target=127.0.0.1:1", "--prompt=a", *flags)
    assert status == 2 and error in output


async def test_an_answer_that_is_judged_has_room_to_end(server, tmp_path):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    validated = {"data": [{"text_input": ["a"]}], "validation_data": [{"text_output": ["b"]}]}
    (tmp_path / "talk.json").write_text(json.dumps([{"conversations": turns}]))
    (tmp_path / "validated.json").write_text(json.dumps(validated))
    await one(server.url, dataset=tmp_path / "talk.json", expect=Expect(json=True))
    await one(server.url, dataset=tmp_path / "validated.json")
    await one(server.url, expect=Expect(finish_reason="stop"))
    sent = [(each.body["max_tokens"], "ignore_eos" in each.body) for each in server.measured]
    assert sent == [(256, False)] * 3


async def test_a_wrong_answer_is_shown_where_it_differs(server):
    error = (
        await one(server.url, prompt="p", output_tokens=90, expect=Expect(text="a" * 90 + "b"))
    ).error
    assert (
        error
        == f"expected ...'{'a' * 30}b', but got ...'{'a' * 30}', cut off at the limit of 90 tokens"
    )


async def test_a_rows_request_fields_are_sent_and_text_may_start_with_a_brace(server, tmp_path):
    row = {"prompt": "a", "response_format": {"type": "json_object"}, "id": 7}
    for name, text in (("rows.jsonl", json.dumps(row)), ("rows.txt", "{name} is here")):
        (tmp_path / name).write_text(text)
        await one(server.url, dataset=tmp_path / name, repeat=True)
    first, second = server.measured
    assert first.body["response_format"] == row["response_format"] and "id" not in first.body
    assert second.prompt == "{name} is here"


async def test_check_lets_its_one_request_end(server):
    status, output = await cli("check", "--target", server.url, "--cancel=99%@1token")
    assert status == 0 and "default: ok" in output
