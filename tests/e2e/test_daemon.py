"""The daemon against real servers, with a real Prometheus and a real collector."""

import contextlib
import functools
import re
import subprocess

import pytest
import yaml

from tests.e2e import parts
from tests.helpers import ended, eventually, free_port, get, read_lines, scraped, started, total

PROBES = 7


def configuration(llama, triton):
    def probe(name, **more):
        return {"name": name, "interval": "2s", "output_tokens": 8, **more}

    apis = [probe(api, api=api) for api in ("chat", "completions", "native")]
    targets = [{"name": "llama", "url": f"http://127.0.0.1:{llama}", "probes": apis}]
    for model in ("ensemble", "vllm_model"):
        for scheme, port in (("http", triton), ("grpc", triton + 1)):
            extra = {"temperature": 0.5, "seed": 7}
            probes = [{"rate": 2, "output_tokens": 8, "extra": extra}]
            url = f"{scheme}://127.0.0.1:{port}"
            targets.append(
                {"name": f"{model}-{scheme}", "url": url, "model": model, "probes": probes}
            )
    # The servers' own counters are compared with the probes' requests.
    return yaml.dump({"targets": [target | {"diagnostics": False} for target in targets]})


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_every_dialect_end_to_end(tmp_path, monkeypatch, protocol):
    async with contextlib.AsyncExitStack() as stack:
        start = stack.enter_async_context
        await start(parts.llamacpp(tmp_path, llama := free_port()))
        await start(parts.triton(tmp_path, triton := parts.free_ports(3)))
        await start(parts.collector(tmp_path, otlp := parts.free_ports(2)))
        query = await start(parts.prometheus(tmp_path, port := free_port()))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{otlp + (protocol != 'grpc')}"
        )
        (tmp_path / "benchd.yaml").write_text(configuration(llama, triton))
        flags = f"--listen=127.0.0.1:{port}", "--records", tmp_path / "records.jsonl"
        daemon = await start(started("run", tmp_path / "benchd.yaml", *flags))

        async def each_has_run():
            return len(await query('benchd_requests_total{outcome="ok"} >= 4')) == PROBES

        await eventually(each_has_run, patience=180)
        assert await query('benchd_requests_total{outcome!="ok"} > 0') == []
        lengths = await query(
            'benchd_output_tokens_total / ignoring(outcome) benchd_requests_total{outcome="ok"}'
        )
        assert [series["value"][1] for series in lengths] == ["8"] * PROBES
        [median] = await query(
            'histogram_quantile(0.5, benchd_ttft_seconds_bucket{target="ensemble-http"})'
        )
        assert float(median["value"][1]) >= 0.05 / 1.05  # the model sleeps that long
        assert len(await query('benchd_telemetry_up{source="server"} == 1')) == 5
        exemplars = await query("benchd_ttft_seconds_bucket", api="query_exemplars")
        page = (await get(f"http://127.0.0.1:{port}/metrics"))[1]
        subprocess.run(["promtool", "check", "metrics"], input=page.encode(), check=True)

        daemon.terminate()
        status, log = await ended(daemon)
        assert status == 0 and "WARNING" not in log
        llama_page = (await get(f"http://127.0.0.1:{llama}/metrics"))[1]
        triton_page = (await get(f"http://127.0.0.1:{triton + 2}/metrics"))[1]

    records = [line for line in read_lines(tmp_path / "records.jsonl") if "kind" not in line]
    assert {record["outcome"] for record in records} == {"ok"}
    assert {record["output_tokens"] for record in records} == {8}

    def of(prefix, field):
        return [record.get(field) for record in records if record["target"].startswith(prefix)]

    for api in ("chat", "completions", "native"):
        # The daemon waits only 3 s for a calibration, so a first request may still be a guess.
        _, *later = (record["input_tokens"] for record in records if record["probe"] == api)
        assert len(later) >= 3 and all(61 <= tokens <= 67 for tokens in later)
    # Each probe that can be calibrated sent two requests of one token more.
    generated = total(llama_page, "llamacpp:tokens_predicted_total")
    assert sum(of("llama", "output_tokens")) + 3 * 2 == generated
    for model, calibrations in (("ensemble", 0), ("vllm_model", 2 * 2)):
        generated = total(triton_page, "stand_in_total", model=model, what="output")
        assert sum(of(model, "output_tokens")) + calibrations == generated
    read = total(triton_page, "stand_in_total", model="vllm_model", what="input")
    assert sum(of("vllm_model", "input_tokens")) + 2 * (33 + 64) == read
    assert set(of("ensemble", "input_tokens")) == {None}

    samples = [line for line in read_lines(tmp_path / "records.jsonl") if "server" in line]
    last = {sample["targets"][0]: sample["server"] for sample in samples}
    # The last sample is up to a second, and so a few requests, older than the last request.
    assert (
        0
        <= total(llama_page, "llamacpp:tokens_predicted_total") - last["llama"]["output_tokens"]
        <= 8 * 6
    )
    served = total(triton_page, "nv_inference_request_success_total", model="ensemble")
    assert (
        served == len(of("ensemble", "time"))
        and served / 2 < last["ensemble-http"]["requests"] <= served
    )

    collected = (tmp_path / "collector.log").read_text()
    traced = {record["trace_id"] for record in records if "trace_id" in record}
    linked = {found["labels"]["trace_id"] for series in exemplars for found in series["exemplars"]}
    assert linked and linked <= traced == set(re.findall(r"Trace ID\s*: (\w{32})", collected))
    assert len(re.findall(r"gen_ai\.usage\.input_tokens: \D*6\d", collected)) >= 5
    assert "gen_ai.client.operation.duration" in collected
    assert "benchd_server_output_tokens_total" in collected


async def test_diagnostic_requests_reach_every_kind_of_server(tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        start = stack.enter_async_context
        await start(parts.llamacpp(tmp_path, llama := free_port()))
        await start(parts.triton(tmp_path, triton := parts.free_ports(3)))
        targets = [
            {"name": "llama", "url": f"http://127.0.0.1:{llama}"},
            {"name": "http", "url": f"http://127.0.0.1:{triton}", "model": "ensemble"},
            {"name": "grpc", "url": f"grpc://127.0.0.1:{triton + 1}", "model": "vllm_model"},
        ]
        config = {"targets": targets, "alarm": {"block": "2s"}}
        (tmp_path / "benchd.yaml").write_text(yaml.dump(config))
        flags = f"--listen=127.0.0.1:{(port := free_port())}", "--records", tmp_path / "r.jsonl"
        daemon = await start(started("run", tmp_path / "benchd.yaml", *flags))
        for target in targets:
            for part in ("network", "fixed"):
                gauge = f"benchd_diagnostic_{part}_seconds"
                await eventually(
                    functools.partial(scraped, port, gauge, target=target["name"]), 120
                )
        daemon.terminate()
        await ended(daemon)
    rounds = [x for x in read_lines(tmp_path / "r.jsonl") if x.get("kind") == "diagnostic"]
    assert {each["outcome"] for each in rounds} == {"ok"}
