"""Finding a server's metrics page, and saying once that there is none."""

import asyncio

import pytest

from benchd.backends.dialect import Server
from benchd.config.target import TargetConfig
from benchd.daemon.transitions import TransitionLogger
from benchd.export import prometheus
from benchd.export.metrics import Metrics
from benchd.load.target import Target
from benchd.scrape.endpoints import scrape_endpoints
from benchd.scrape.scraper import Scraper
from benchd.transport.credentials import endpoint_of
from benchd.transport.failure import refusal
from tests.helpers import LoopClock, cli, in_virtual_time
from tests.scripted import Answer, page
from tests.simulated import TextSource

VLLM_PAGE = "vllm:num_requests_running 3\n"


def owned_by(owner):
    return page({"data": [{"id": "m", "owned_by": owner}]})


@pytest.mark.parametrize(
    ("owner", "path", "series", "tried_before"),
    [
        ("system", "/v1/metrics", "num_requests_running", ["/metrics"]),
        ("vllm", "/v1/metrics", "vllm:num_requests_running", ["/metrics"]),
        ("tensorrt_llm", "/prometheus/metrics", "trtllm_num_requests_running", []),
        ("nvidia", "/metrics", "dynamo_frontend_inflight_requests", []),
        ("library", "/metrics", "ollama_requests_running", []),
        ("llamacpp", "/metrics?model=m&autoload=false", "llamacpp:requests_processing", []),
    ],
)
async def test_each_servers_page_is_found(server, owner, path, series, tried_before):
    server.pages |= {"/v1/models": owned_by(owner), path: Answer(f"{series} 1\n".encode())}
    status, output = await cli("check", "--target", server.url)
    assert status == 0 and "server metrics: running\n" in output
    assert [r.path for r in server.received if "metrics" in r.path] == [*tried_before, path]


@pytest.mark.parametrize(
    ("owner", "advice"),
    [("sglang", "--enable-metrics"), ("tensorrt_llm", "return_perf_metrics"), ("openai", None)],
)
async def test_check_says_what_turns_metrics_on_and_passes(server, owner, advice):
    server.pages["/v1/models"] = owned_by(owner)
    status, output = await cli("check", "--target", server.url)
    assert status == 0 and (advice in output if advice else "metrics" not in output)
    drained = "/metrics" in [request.path for request in server.received]
    assert drained is (owner != "tensorrt_llm")


@pytest.mark.parametrize(
    ("metrics", "path", "query"),
    [
        (None, "/llm/metrics", "model=org%2Fm%3AQ4&autoload=false"),
        ("host:9/m?key=k", "/m", "key=k&model=org%2Fm%3AQ4&autoload=false"),
        ("host:9/m?model=other", "/m", "model=other&autoload=false"),
    ],
)
def test_llamacpps_router_is_asked_for_the_model_and_not_to_load_it(metrics, path, query):
    config = TargetConfig(url="host:8/llm/v1", metrics=metrics)
    endpoints = scrape_endpoints(config, endpoint_of(config))
    [found] = endpoints.metrics_pages(Server("llamacpp", "org/m:Q4"))
    assert (found.address.path, found.address.query) == (path, query)


def scraped_for(seconds, text_of):
    """The samples of a vLLM whose page at a path and a time is `text_of`, and the paths read."""
    samples, paths = [], []

    async def scenario():
        now = asyncio.get_running_loop().time
        began = now()

        def read(path):
            paths.append(path)
            if (text := text_of(path, now() - began)) is None:
                raise refusal(404, "HTTP 404")
            return text

        def open_source(endpoint):
            return TextSource(endpoint, lambda: read(endpoint.address.path))

        target = Target(TargetConfig(url="server", name="t"), LoopClock())
        target.server = Server("vllm", "m")
        scraper = Scraper([target], samples.append, LoopClock(), open_source=open_source)
        running = asyncio.create_task(scraper.run())
        await asyncio.sleep(seconds)
        assert not running.done()

    in_virtual_time(scenario())
    return samples, paths


def test_missing_metrics_are_logged_once_and_are_no_failing_source():
    [sample], paths = scraped_for(3600, lambda path, at: None)
    [(_, line)] = TransitionLogger().lines(sample, 0)
    assert "t: found no server metrics at http://server:80/metrics: HTTP 404" in line
    assert "--disable-log-stats" in line and len(paths) < 2 * 70
    metrics = Metrics()
    metrics.add_probe(TargetConfig(url="server", name="t"), "p", int)
    metrics.add(sample)
    assert b"benchd_telemetry_up{" not in b"".join(prometheus.render(metrics.families(), "")[1])


def test_series_that_appear_with_the_first_request_are_soon_read_without_complaint():
    samples, _ = scraped_for(100, lambda path, at: VLLM_PAGE if at > 2 else "")
    assert len(samples) > 95 and {sample.server.running for sample in samples} == {3}


def test_a_page_that_was_found_is_kept_until_another_server_has_the_address():
    def text_of(path, at):
        return VLLM_PAGE if path == ("/v1/metrics" if at < 10 else "/metrics") else None

    samples, paths = scraped_for(19.5, text_of)
    assert paths == ["/metrics"] + ["/v1/metrics"] * 10 + ["/metrics"] * 9
    assert [bool(sample.error) for sample in samples] == [False] * 9 + [True] + [False] * 9
