"""Plans, as far as they go without Docker. tests/e2e/test_plans.py has the rest."""

import pytest

from benchd.config.plan import Plan
from benchd.config.yaml_reader import load
from benchd.core.errors import UserError
from benchd.experiment.plans import power
from benchd.experiment.plans.flags import flags_of
from benchd.experiment.plans.presets import container_for
from benchd.experiment.plans.runner import open_workload
from benchd.experiment.plans.state import PlanState, row_key, with_same_files
from benchd.workload.source import RequestSource
from tests.helpers import cli
from tests.runs import run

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
        *("--x", "a b; c", "--max-num-seqs", "8", "--eager", "--no-off"),
    ]
    assert (vllm.published, vllm.mounts[0].target) == ({8000: 5000}, "/root/.cache/huggingface")
    tgi = container(VLLM.replace("vllm", "tgi"), batch_limit="8")
    assert {"--model-id=org/m", "--num-shard=2"} <= set(tgi.arguments)
    assert tgi.mounts[0].source == vllm.mounts[0].source  # both are the HF_HOME of their image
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
        (
            VLLM.replace("revision: abc", "ipc: host, shm_size: 1g"),
            "shm_size cannot be set together",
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


@pytest.mark.parametrize(
    ("preset", "name", "on", "off"),
    [
        ("vllm", "enable-prefix-caching", "--enable-prefix-caching", "--no-enable-prefix-caching"),
        ("vllm", "no_enforce_eager", "--no-enforce-eager", "--enforce-eager"),
        ("vllm", "disable-log-stats", "--disable-log-stats", ""),
        ("vllm", "a-config.b_c", "--a-config.b_c true", "--a-config.b_c false"),
        ("llamacpp", "cache-prompt", "--cache-prompt", "--no-cache-prompt"),
        ("llamacpp", "-cb", "--cont-batching", "--no-cont-batching"),
        ("llamacpp", "flash-attn", "--flash-attn on", "--flash-attn off"),
        ("llamacpp", "mlock", "--mlock", ""),
        ("tgi", "disable-custom-kernels", "--disable-custom-kernels", ""),
        ("tgi", "sharded", "--sharded true", "--sharded false"),
        ("triton", "allow-gpu-metrics", "--allow-gpu-metrics true", "--allow-gpu-metrics false"),
    ],
)
def test_true_and_false_are_spelt_as_each_server_needs(preset, name, on, off):
    spelt = [flags_of(preset, {name: value}) for value in ("true", "False")]
    assert spelt == [on.split(), off.split()]


def test_tgis_batch_limit_makes_requests_wait(plan):
    def limits(more="", **settings):
        server = plan(f"server: {{preset: tgi, image: t, model: m, {more}}}").server
        return " ".join(container_for(server, settings, [], 5000).arguments[4:])

    assert limits(batch_limit="8") == "--max-concurrent-requests=100000 --max-batch-size 8"
    assert limits() == ""
    own = limits("args: [--max-concurrent-requests=9]", batch_limit="8")
    assert own == "--max-concurrent-requests=9 --max-batch-size 8"


@pytest.mark.parametrize(
    ("preset", "settings", "released_key", "resumes"),
    [
        ("vllm", "batch_limit: 8", "fc12c14f9bc24aa8", True),
        ("tgi", "batch_limit: 8", "972863a4a3c2a4de", False),
        ("vllm", "enable-prefix-caching: false", "4611bab1f701633d", False),
    ],
)
def test_a_saved_row_that_had_the_wrong_flags_is_measured_again(
    plan, preset, settings, released_key, resumes
):
    loaded = plan(f"server: {{preset: {preset}, image: i, model: m}}\nsettings: {{{settings}}}")
    assert (row_key(loaded, loaded.expanded()[0]) == released_key) is resumes


def test_a_saved_row_whose_setting_lost_to_the_arguments_is_measured_again(plan):
    server = "server: {preset: vllm, image: i, model: m, args: [--max-num-seqs=1]}"
    loaded = plan(f"{server}\nsettings: {{batch_limit: 8}}")
    assert row_key(loaded, loaded.expanded()[0]) != "191973938ad0afd0"  # its key without the flags


async def test_a_dry_run_shows_plain_variables_power_limits_and_the_time(plan, tmp_path):
    server = VLLM.replace("revision: abc", "ipc: host, env: {MODE: a b, KEY: {file: key}}")
    axes = "settings: {batch_limit: [8, 16]}\npower_limit: [200, 300]\n"
    plan(server + axes + "level: {warmup: 30s, duration: 2m}")
    status, output = await cli("sweep", tmp_path / "plan.yaml", "--dry-run")
    *steps, restore, time = output.splitlines()
    assert status == 0 and "-e 'MODE=a b' -e KEY -v" in output
    assert "docker run --ipc host --gpus" in output and "restore" in restore
    limits = [line for line in steps if line.startswith("nvidia-smi")]
    assert limits == ["nvidia-smi -i 0,1 -pl 200", "nvidia-smi -i 0,1 -pl 300"] * 2
    assert "for 10 min, including 2 min of warm-up" in time and "server 2 times" in time


@pytest.mark.parametrize("flags", [["--dry-run"], []])
async def test_a_bad_dataset_is_refused_before_any_server_starts(
    plan, tmp_path, monkeypatch, flags
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    plan("server: {preset: vllm, image: v, model: m}\nprobe: {dataset: rows.jsonl}")
    status, output = await cli("sweep", tmp_path / "plan.yaml", *flags)
    assert status == 2 and "rows.jsonl" in output and "docker" not in output.lower()


async def test_a_dry_run_tells_of_skipped_rows(plan, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": ""}\n{"prompt": "b"}\n')
    plan("server: {preset: vllm, image: v, model: m}\nprobe: {dataset: rows.jsonl}")
    status, output = await cli("sweep", tmp_path / "plan.yaml", "--dry-run")
    assert status == 0 and "skipped 1 of the rows read from rows.jsonl" in output


async def test_a_limit_out_of_range_is_refused_before_anything_starts(
    plan, tmp_path, nvml, monkeypatch
):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    plan(VLLM + "power_limit: [200, 50]")
    for flags in ([], ["--dry-run"]):
        status, output = await cli("sweep", tmp_path / "plan.yaml", *flags)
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


def test_rows_are_measured_again_once_their_dataset_is_edited(plan, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("a\n" * 1500)
    config = plan(f"{VLLM}probe: {{dataset: rows.txt}}")
    source = RequestSource(config.probe)
    settings = {"dataset_rows": source.digest}
    saved = {"key": run(settings=settings, dataset_digest=source.whole_digest())}
    assert with_same_files(saved, RequestSource(config.probe)) == saved
    for edited in ("b\n" + "a\n" * 1499, "a\n" * 1501):
        rows.write_text(edited)
        assert with_same_files(saved, RequestSource(config.probe)) == {}


def test_rows_are_measured_again_once_their_system_prompt_is_edited(plan, tmp_path):
    (system := tmp_path / "system.txt").write_text("Be brief.")
    config = plan(VLLM + "probe: {system: {file: system.txt}}")
    saved = {"key": run(settings=open_workload(config).probe.workload())}
    assert with_same_files(saved, open_workload(config)) == saved
    system.write_text("Be thorough.")
    assert with_same_files(saved, open_workload(config)) == {}


async def test_a_dataset_is_checked_as_the_rows_will_read_it(plan, tmp_path):
    (tmp_path / "rows.txt").write_text("a\n")
    plan(VLLM + "probe: {dataset: rows.txt, turns: all}")
    status, output = await cli("sweep", tmp_path / "plan.yaml", "--dry-run")
    assert status == 2 and "has a second turn" in output


async def test_a_dry_run_hides_keys_that_are_written_into_the_plan(plan, tmp_path):
    keys = "env: {VLLM_API_KEY: sk-1, MAX_TOKENS: '9'}, args: [--api-key, sk-2, --hf-token=sk-3]"
    plan(f"server: {{preset: vllm, image: v, model: m, {keys}}}")
    status, output = await cli("sweep", tmp_path / "plan.yaml", "--dry-run")
    assert status == 0 and "sk-" not in output and "MAX_TOKENS=9" in output
