"""The deploy gate's files, against their systems' schemas, and run as those systems would."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.e2e import parts
from tests.e2e.deploy.tools import ROOT, attempt, run
from tests.helpers import cli, eventually, free_port, get, started

WORKFLOW, ANALYSIS = (ROOT / f"deploy/gate/{n}.yaml" for n in ("github-actions", "argo-rollouts"))
SCHEMAS = parts.RIG / "gate_schemas"
ARGO = """
import {AnalysisTemplate} from "@kubernetes-models/argo-rollouts/argoproj.io/v1alpha1";
new AnalysisTemplate(JSON.parse(process.argv[1])).validate();
"""


@pytest.fixture
async def servers():
    """The URLs of a server, and of one that decodes at half its speed."""
    flags = "--prefill-ms=0.2", "--noise=0"
    old, new = free_port(), free_port()
    async with (
        started("simulate", f"--listen={old}", "--decode-ms=3", *flags),
        started("simulate", f"--listen={new}", "--decode-ms=6", *flags),
    ):
        urls = [f"http://127.0.0.1:{port}" for port in (old, new)]
        for url in urls:
            await eventually(lambda url=url: get(f"{url}/health"))
        yield urls


def job_of(template):
    return template["spec"]["metrics"][0]["provider"]["job"]["spec"]


def test_schemas(tmp_path):
    run(SCHEMAS / "bin/check-jsonschema", "--builtin-schema=vendor.github-workflows", WORKFLOW)
    template = yaml.safe_load(ANALYSIS.read_text())
    node = {"cwd": SCHEMAS, "env": {"PATH": f"{os.environ['PATH']}:{parts.RIG}/node/bin"}}
    validate = "node", "--input-type=module", "-e", ARGO
    run(*validate, json.dumps(template), **node)
    assert attempt(*validate, json.dumps(template | {"spec": {"metrics": [{}]}}), **node).returncode
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "gate"}}
    (tmp_path / "job.yaml").write_text(yaml.dump(job | {"spec": job_of(template)}))
    said = run("kubernetes-validate", "--strict", "-k", "1.29", tmp_path / "job.yaml")
    assert "passed for resource" in said


async def test_the_analysis_job(servers):
    template = yaml.safe_load(ANALYSIS.read_text())
    declared = {each["name"] for each in template["spec"]["args"]}
    assert set(re.findall(r"\{\{args\.(.+?)}}", ANALYSIS.read_text())) == declared
    [container] = job_of(template)["template"]["spec"]["containers"]
    for (old, new), expected in ((servers, 1), (servers[::-1], 0)):
        values = {"{{args.old-url}}": old, "{{args.new-url}}": new}
        status, output = await cli(*(values.get(each, each) for each in container["args"]))
        assert status == expected, output


async def test_the_workflow(servers, tmp_path):
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["compare"]["steps"]
    given = {"inputs.current-url": servers[0], "inputs.candidate-url": servers[1]}
    given["secrets.token"] = "sesame"
    env = {name: given[value.strip("${} ")] for name, value in steps[0]["env"].items()}
    env |= {"GITHUB_STEP_SUMMARY": "summary", "PATH": f"{Path(sys.executable).parent}:/usr/bin"}
    statuses = [
        (
            await asyncio.to_thread(attempt, "bash", "-c", step["run"], env=env, cwd=tmp_path)
        ).returncode
        for step in steps[:2]
    ]
    assert statuses == [1, 0] and re.search(r"\| TPOT .* FAIL", (tmp_path / "summary").read_text())
    assert len(list(tmp_path.glob(steps[2]["with"]["path"]))) == 3
