"""`bench` and `check`, as a user runs them."""

import json
import signal

import pytest

from tests.helpers import cli, ended, eventually, free_port, read_lines, started
from tests.scripted import Answer, fine, page


async def test_bench_prints_a_table_and_writes_its_files(server, tmp_path):
    server.pages["/v1/models"] = page({"data": [{"id": "[red]m"}]})
    result, records = tmp_path / "result.json", tmp_path / "records.jsonl"
    status, output = await cli(
        *("bench", server.url, "--requests=20", "--rate=200", "--warmup=50ms", "--output-tokens=4"),
        *("--extra=temperature=0.5", '--extra=stop=["x"]', "--json", result, "--records", records),
    )
    assert status == 0
    for text in ("[red]m on openai", "20 ok", "output tokens/s", "100%", "p99", "TTFT", "TPOT"):
        assert text in output
    [run] = json.loads(result.read_text())["runs"]
    assert (run["rate"], run["requests"]["ok"], run["input_tokens"]) == (200, 20, 1280)
    assert run["output_tokens_per_second"] == pytest.approx(80 / run["elapsed_seconds"])
    requests = [line for line in read_lines(records) if "kind" not in line]
    assert len(requests) == 20 < len(server.measured)
    assert run["ttft_seconds"]["max"] == max(line.get("ttft_seconds", 0) for line in requests)
    assert (server.measured[0].body["temperature"], server.measured[0].body["stop"]) == (0.5, ["x"])


@pytest.mark.parametrize("command", [["bench"], ["check", "--target"]])
@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_a_wrong_url_gets_one_sentence(command, scheme):
    status, output = await cli(*command, f"{scheme}://127.0.0.1:{free_port()}")
    assert status == 1 and output.count("\n") == 1 and "check the host" in output


async def test_a_result_is_written_when_the_server_failed(server, tmp_path):
    server.answer = page({"error": "died"}, 500)
    status, output = await cli("bench", server.url, "--requests=2", "--json", tmp_path / "r.json")
    [run] = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert (status, run["requests"]["server_error"], run["good_fraction"]) == (1, 2, 0)
    assert run["ttft_seconds"] is None and "died" in output


async def test_a_result_is_written_on_ctrl_c(server, tmp_path):
    server.answer = lambda r: fine(r) if len(server.measured) < 4 else Answer(then="hang")
    async with started(
        "bench", server.url, "--duration=1m", "--json", tmp_path / "r.json"
    ) as bench:
        await eventually(lambda: len(server.measured) == 4)
        bench.send_signal(signal.SIGINT)
        status, _ = await ended(bench)
    [run] = json.loads((tmp_path / "r.json").read_text())["runs"]
    assert (status, run["requests"]["ok"], run["requests"]["cancelled"]) == (130, 3, 1)
    assert run["interrupted"] and run["good_fraction"] == 1


async def test_check_sends_one_request_a_probe(server, tmp_path):
    config = tmp_path / "benchd.yaml"
    config.write_text(f"targets: [{{url: '{server.url}', probes: [name: a, name: b]}}]")
    assert (await cli("check", config, "--offline"))[0] == 0 and not server.received
    server.answer = lambda r: fine(r) if len(server.measured) == 1 else page("full", 429)
    status, output = await cli("check", config)
    assert (status, len(server.measured)) == (1, 2)
    assert "a: ok" in output and "64 tokens in" in output and "b: overloaded" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "or with --target, or a configuration file"),
        (["run", "http://localhost:1", "--target=localhost:2"], "give either"),
        (["run", "c.yaml", "--rate=1"], "--rate works only with a URL"),
        (["check", "missing.yaml"], "cannot read missing.yaml"),
        (["bench", "localhost:1", "--timeout=soon"], "such as 500ms"),
        (["bench", "localhost:1", "--input-tokens=0"], "--input-tokens must be more than 0"),
        (["bench", "localhost:1", "--json=no/such/folder.json"], "cannot write"),
        (["simulate", "--slots=0"], "--slots"),
    ],
)
async def test_a_mistake_gets_one_line_and_status_2(arguments, message):
    status, output = await cli(*arguments)
    assert status == 2 and message in output and output.count("\n") == 1
