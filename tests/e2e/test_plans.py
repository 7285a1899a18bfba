"""Plans, with a real Docker engine and the real llama.cpp in an image made on the spot."""

import hashlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

from benchd.experiment.plans.flags import flags_of
from tests.e2e import parts
from tests.e2e.parts import RIG
from tests.helpers import cli, ended, eventually, read_lines, started
from tests.test_released import RELEASED, assert_holds
from tests.test_workers import workers_of
from tests.test_workloads import EXAMPLES

IMAGE = "benchd-test/llamacpp:1"


def make_image(client, mounted_at=RIG / "llamacpp"):
    """Only the C library: llama.cpp itself is mounted."""
    program = RIG / "llamacpp/bin/llama-server"
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    system = {Path(path) for path in re.findall(r"(?<=\s)/(?:usr/)?lib\S+", linked)}
    system |= {
        path
        for lib in list(system)
        for path in lib.parent.glob("lib[dmpru]*.so.[0-6]")
        if path.stat().st_size < 1e6
    }
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", dereference=True) as tar:
        for path in system:
            tar.add(path)
    repository, tag = IMAGE.split(":")
    client.api.import_image_from_data(
        data.getvalue(), repository, tag, changes=[f'ENTRYPOINT ["{mounted_at}/bin/llama-server"]']
    )


@pytest.fixture(scope="module")
def engine():
    with parts.docker_engine() as (host, client):
        make_image(client)
        yield host, client


@pytest.fixture
def client(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", engine[0])
    return engine[1]


def plan(folder, server=None, **more):
    rig = {"source": str(RIG / "llamacpp"), "target": str(RIG / "llamacpp")}
    usual = {
        "preset": "llamacpp",
        "image": IMAGE,
        "model_path": str(RIG / "smol-q8.gguf"),
        "mounts": [rig],
    }
    usual |= {"host_network": True, "args": ["-t", "1"]}
    probe = {"input_tokens": 40, "output_tokens": 4}
    content = {"server": usual | (server or {}), "probe": probe, "level": {"requests": 4}, **more}
    (folder / "plan.yaml").write_text(yaml.dump(content))
    return "sweep", folder / "plan.yaml", "--json", folder / "out.json"


def results(folder):
    return json.loads((folder / "out.json").read_text())


async def test_rows_run_a_bad_one_fails_with_its_log_and_only_its_own_containers_go(
    client, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    neighbour = client.containers.create(IMAGE, labels={"benchd.owner": "someone else"})
    rows = yaml.safe_load((EXAMPLES / "llamacpp-users.yaml").read_text())["rows"][:2]
    rows.insert(1, {"concurrency": 1, "settings": {"no-such-flag": 1}})
    status, output = await cli(*plan(tmp_path, rows=rows))
    found = results(tmp_path)
    assert status == 1 and [(r["concurrency"], r["output_tokens"]) for r in found["runs"]] == [
        (1, 16),
        (2, 16),
    ]
    assert found["runs"][1]["scaling"]["ideal_output_tokens_per_second"] == pytest.approx(
        2 * found["runs"][0]["output_tokens_per_second"]
    )
    [failed] = found["failed_rows"]
    assert "exited with status 1" in failed["error"] and "--no-such-flag" in failed["log"][-1]
    assert "invalid argument" in output and "hunter2" not in output + json.dumps(found)
    assert [container.id for container in client.containers.list(all=True)] == [neighbour.id]
    neighbour.remove()


async def test_time_limits(client, tmp_path):
    status, _ = await cli(
        *plan(tmp_path, {"args": ["--api-prefix", "/elsewhere", "--port", "0"], "ready_timeout": 2})
    )
    assert status == 1 and "not ready within 2 s" in results(tmp_path)["failed_rows"][0]["error"]
    status, _ = await cli(*plan(tmp_path, level={"duration": "1h"}, row_timeout=1))
    assert status == 1 and "longer than its limit" in results(tmp_path)["failed_rows"][0]["error"]
    assert not client.containers.list(all=True)


async def test_a_server_that_dies_fails_its_row_and_the_plan_goes_on(client, tmp_path):
    records = tmp_path / "records.jsonl"
    async with started(
        *plan(tmp_path, concurrency=[1, 2], level={"duration": 4}), "--records", records
    ) as sweep:
        await eventually(lambda: records.exists() and b'"ok"' in records.read_bytes())
        client.containers.list()[0].kill()
        status, _ = await ended(sweep)
    found = results(tmp_path)
    assert (status, [run["concurrency"] for run in found["runs"]]) == (1, [2])
    assert "exited with status 137" in found["failed_rows"][0]["error"]


async def test_workers_outlast_a_rows_failure_and_their_own_ends_the_plan(client, tmp_path):
    records, level = tmp_path / "records.jsonl", {"duration": "10m", "workers": 2}

    def has_served(users):
        lines = records.read_bytes().splitlines() if records.exists() else []
        return any(b'%d users"' % users in line and b'"outcome":"ok"' in line for line in lines)

    arguments = plan(tmp_path, concurrency=[2, 3, 4], level=level)
    async with started(*arguments, "--records", records) as sweep:
        await eventually(lambda: has_served(2))
        client.containers.list()[0].kill()
        await eventually(lambda: has_served(3))
        workers_of(sweep.pid)[0].kill()
        status, output = await ended(sweep)
    found = results(tmp_path)
    assert status == 2 and "was killed" in output and not client.containers.list()
    assert (found["runs"], len(found["failed_rows"])) == ([], 1)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_an_interrupted_plan_restores_the_limits_and_resumes(
    client, tmp_path, nvml, monkeypatch, how
):
    # Docker would ask a real driver for the fake GPUs, so the container gets none.
    (nvml.folder / "sitecustomize.py").write_text(
        "from benchd.experiment.plans.docker_engine import DockerEngine\n"
        "start = DockerEngine.start\n"
        "DockerEngine.start = lambda self, spec, *more: (\n"
        "    start(self, spec._replace(gpus=[]), *more))\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(nvml.folder), prepend=os.pathsep)
    energy = {"source": "nvml", "gpus": [1], "idle_watts": 50}
    command = plan(
        tmp_path, {"gpus": [1]}, power_limit=[200, 300], level={"duration": 2}, energy=energy
    )
    async with started(*command) as sweep:
        await eventually(lambda: nvml.limits == [400, 300])
        sweep.send_signal(how)
        status, _ = await ended(sweep)
    if how == signal.SIGKILL:
        assert nvml.limits == [400, 300] and client.containers.list()
    else:
        assert (status, nvml.limits, client.containers.list(all=True)) == (130, [400, 400], [])
        assert len(results(tmp_path)["runs"]) == 1
    status, output = await cli(*command)
    assert (status, nvml.limits, client.containers.list(all=True)) == (0, [400, 400], [])
    assert "200 W 1 user: finished earlier" in output and ("restored" in output) == (
        how == signal.SIGKILL
    )
    assert [run["row"]["power_limit_watts"] for run in results(tmp_path)["runs"]] == [200, 300]


@pytest.fixture
def released_image_id(client):
    """For one test, the image's tag is on an image that suits the released plan's mount."""
    usual = client.images.get(IMAGE)
    make_image(client, mounted_at="/opt/llamacpp")
    yield client.images.get(IMAGE).id
    usual.tag(IMAGE)


async def test_a_plan_that_the_released_version_left_half_finished_resumes(
    client, released_image_id, tmp_path
):
    shutil.copy(RELEASED / "plan/plan.yaml", tmp_path)
    (tmp_path / "llamacpp").symlink_to(RIG / "llamacpp")
    # A row is saved under the model's modification time, so that must be what it was then.
    model = shutil.copy(RIG / "smol-q8.gguf", tmp_path / "model.gguf")
    os.utime(model, (1_700_000_000, 1_700_000_000))
    # A row of another image is run again, and no image can be made with the stored ID.
    progress = json.loads((RELEASED / "plan/progress.json").read_text())
    [stored] = progress["runs"].values()
    stored["row"]["image_id"] = released_image_id
    name = hashlib.sha256(json.dumps(str(tmp_path / "plan.yaml")).encode()).hexdigest()[:16]
    saved = tmp_path / f"state/plans/{name}.json"
    saved.parent.mkdir(parents=True)
    saved.write_text(json.dumps(progress))

    outputs = "--json", "out.json", "--records", "records.jsonl"
    status, output = await cli("sweep", "plan.yaml", "--state-dir", "state", *outputs, cwd=tmp_path)

    assert status == 0, output
    first, second = results(tmp_path)["runs"]
    assert "1/2 batch_limit=2 1 user: finished earlier" in output
    assert stored.pop("scaling") is None  # which is computed over all rows, and never saved
    assert_holds(first, stored)
    assert (second["concurrency"], second["backend"]) == (2, "llamacpp")
    assert second["output_tokens"] == 4 * second["requests"]["ok"] > 0
    assert second["scaling"]["ideal_output_tokens_per_second"] == pytest.approx(
        2 * stored["output_tokens_per_second"]
    )
    sent = [line for line in read_lines(tmp_path / "records.jsonl") if "outcome" in line]
    assert {line["probe"] for line in sent} == {"batch_limit=2 2 users"}
    assert not saved.exists() and not client.containers.list(all=True)


async def test_false_turns_a_default_off_and_a_downloaded_model_is_found_in_the_cache(
    client, tmp_path
):
    repository, commit = tmp_path / "hub/models--org--smol", "a" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    shutil.copy(RIG / "smol-q8.gguf", repository / f"snapshots/{commit}/smol-Q8_0.gguf")
    server = {"model_path": None, "model": "org/smol:Q8_0", "cache": str(tmp_path / "hub")}
    server |= {"args": ["-t", "1", "-c", "512", "--offline", "--cache-prompt"]}
    probe = {"input_tokens": 60, "prefix_tokens": 40, "output_tokens": 2, "api": "completions"}
    command = plan(tmp_path, server, settings={"cache-prompt": [True, False]}, probe=probe)
    status, output = await cli(*command, "--records", tmp_path / "records.jsonl")
    assert status == 0, output
    cached = {"cache-prompt=true 1 user": [], "cache-prompt=false 1 user": []}
    for line in read_lines(tmp_path / "records.jsonl"):
        if "outcome" in line:
            cached[line["probe"]].append(line.get("cached_tokens", 0))
    on, off = cached.values()
    assert min(on) >= 40 and off == [0] * 4


async def test_ipc_host(client, tmp_path):
    async with started(*plan(tmp_path, {"ipc": "host"}, level={"duration": "1m"})) as sweep:
        [container] = await eventually(client.containers.list)
        sweep.send_signal(signal.SIGINT)
        await ended(sweep)
    assert container.attrs["HostConfig"]["IpcMode"] == "host"


def test_llamacpp_accepts_true_and_false_for_each_of_its_switches():
    program = RIG / "llamacpp/bin/llama-server"
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    switch = r"^((?:-[\w.-]+, +)*-[\w.-]+)(?: \[on\|off\S*| <0\|1>)?(?:  | *$)"
    names = {
        name for line in re.findall(switch, usage, re.M) for name in line.replace(",", "").split()
    }
    # These print something and exit, or choose a model.
    names -= {"-h", "--help", "--usage", "--version", "--license", "--completion-bash"}
    names -= {"-cl", "--cache-list", "--list-devices"}
    names = {name for name in names if not re.search(r"-(\d.*b|gemma)-(default|spec)$", name)}
    assert {"--cont-batching", "--flash-attn", "--mlock"} <= names
    for value in ("true", "false"):
        flags = flags_of("llamacpp", dict.fromkeys(sorted(names), value))
        done = subprocess.run([program, *flags, "--version"], capture_output=True, text=True)
        assert done.returncode == 0 and "version:" in done.stderr, done.stderr
