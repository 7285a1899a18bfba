"""Plans, as far as they go without Docker. tests/e2e/test_plans.py has the rest."""

import pytest

from benchd.config.plan import Plan
from benchd.config.yaml_reader import load
from benchd.core.errors import UserError
from benchd.experiment.plans import power
from benchd.experiment.plans.presets import container_for
from benchd.experiment.plans.state import PlanState
from tests.helpers import cli

GPUS = ["GPU-fake-0", "GPU-fake-1"]
VLLM = (
    "server: {preset: vllm, image: v, model: org/m, revision: abc, "
    "gpus: [0, 1], args: [--x, 'a b; c']}\n"
)


@pytest.fixture
def plan(tmp_path):
    def from_text(text):
        (tmp_path / "plan.yaml").write_text(text)
        return load(tmp_path / "plan.yaml", Plan)

    return from_text


def test_a_plan_crosses_its_axes_and_restarts_as_rarely_as_it_can(plan):
    rows = plan(
        VLLM + "settings: {batch_limit: [8, 16], dtype: half}\nrate: 1, 2\npower_limit: [200, 300]"
    ).expanded()
    assert [(r.settings["batch_limit"], r.power_limit, r.rate) for r in rows] == [
        (batch, limit, rate) for batch in ("8", "16") for limit in (200, 300) for rate in (1, 2)
    ]


def test_explicit_rows_move_together_and_form_one_curve(plan):
    rows = [
        f"{{concurrency: {n}, settings: {{parallel: {n}, ctx-size: {n * 512}}}}}" for n in (1, 2)
    ]
    loaded = plan(
        f"server: {{preset: llamacpp, image: l, model_path: m.gguf}}\nrows: [{', '.join(rows)}]"
    )
    assert [(r.concurrency, r.settings["ctx-size"]) for r in loaded.expanded()] == [
        (1, "512"),
        (2, "1024"),
    ]
    assert len({loaded.curve_of(row) for row in loaded.expanded()}) == 1


def test_presets(plan):
    def container(text, **settings):
        return container_for(plan(text).server, settings, GPUS, 5000)

    vllm = container(VLLM, batch_limit="8", eager="true", off="false")
    assert vllm.arguments == [
        *(
            "org/m",
            "--host=0.0.0.0",
            "--port=8000",
            "--tensor-parallel-size=2",
            "--revision",
            "abc",
        ),
        *("--max-num-seqs", "8", "--eager", "--x", "a b; c"),
    ]
    assert (vllm.published, vllm.mounts[0].target) == ({8000: 5000}, "/root/.cache/huggingface")
    tgi = container(VLLM.replace("vllm", "tgi"), batch_limit="8")
    assert {"--model-id=org/m", "--num-shard=2", "--max-concurrent-requests"} <= set(tgi.arguments)
    assert (tgi.published, tgi.mounts[0].target, tgi.shm_size) == ({80: 5000}, "/data", "1g")
    triton = container("server: {preset: triton, image: t, model_path: repo}")
    assert triton.arguments[:2] == ["tritonserver", "--model-repository=/models/repo"]
    assert (
        triton.published == {8000: 5000, 8001: 5001, 8002: 5002} and not triton.mounts[0].writable
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "server: {preset: vllm, image: v, model: m}\npower_limit: 200",
            ":2: power_limit needs server.gpus",
        ),
        (VLLM + "concurrency: [1, 0]", "concurrency must be more than 0"),
        (VLLM.replace("[--x, 'a b; c']", "--x 1"), "args must be a list"),
        (VLLM.replace("revision: abc", "env: {HF_TOKEN: hunter2}"), "must take HF_TOKEN from"),
    ],
)
def test_mistakes(plan, text, message):
    with pytest.raises(UserError, match=message):
        plan(text)


async def test_a_dry_run_starts_nothing_and_shows_no_token(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    plan(VLLM + "settings: {batch_limit: [8, 16]}\nrate: [1, 2]")
    status, output = await cli("sweep", tmp_path / "plan.yaml", "--dry-run")
    assert status == 0 and output.count("docker run") == 2 and output.count("req/s") == 4
    assert "-e HF_TOKEN " in output and "hunter2" not in output and "'a b; c'" in output


async def test_a_limit_out_of_range_is_refused_before_anything_starts(
    plan, tmp_path, nvml, monkeypatch
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    plan(VLLM + "power_limit: [200, 50]")
    status, output = await cli("sweep", tmp_path / "plan.yaml")
    assert status == 2 and "50 W is outside 100 to 400 W" in output
    plan(VLLM + "power_limit: [200]")
    status, output = await cli("sweep", tmp_path / "plan.yaml")
    assert status == 2 and "cannot reach Docker" in output and nvml.limits == [400, 400]


def test_limits_are_read_back_and_restored(nvml, tmp_path):
    nvml.gpus[1].limit_mw = 350_000
    limits = power.PowerLimits(tmp_path / "note")
    for watts in (200, 300):
        limits.set(GPUS, watts)
        assert nvml.limits == [watts] * 2
    assert limits.restore() and nvml.limits == [400, 350] and not limits.restore()

    nvml.set("set_is_ignored", 1)
    with pytest.raises(UserError, match="reads 400 W after it was set to 200 W"):
        limits.set(GPUS, 200)
    nvml.set("set_error", 4)
    with pytest.raises(UserError, match="needs root"):
        limits.set(GPUS, 200)
    assert limits.restore()


def test_after_a_kill_the_next_start_restores_what_it_can_and_keeps_the_note_until_done(
    nvml, tmp_path
):
    workshop = PlanState(tmp_path)
    with workshop.claimed():
        power.PowerLimits(workshop.saved_power_limits).set(GPUS, 200)
        with pytest.raises(UserError, match="another plan"), PlanState(tmp_path).claimed():
            pass
    assert nvml.limits == [200, 200]
    nvml.gpus[0].error = 15
    with pytest.raises(UserError, match="cannot restore GPU-fake-0"), workshop.claimed():
        pass
    assert nvml.limits == [200, 400]
    nvml.gpus[0].error = 0
    with workshop.claimed():
        assert nvml.limits == [400, 400] and not workshop.saved_power_limits.exists()
