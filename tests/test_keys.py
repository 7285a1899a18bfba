"""A key is declared once, and everything else follows from its declaration."""

import ast
import importlib.metadata
import json
import re
import sys
import tomllib
from pathlib import Path
from typing import Annotated

import click
import jsonschema
import pytest
import yaml

from benchd.cli.main import benchd
from benchd.config.json_schema import json_schema
from benchd.config.keys import Key, keys_of
from benchd.config.options import options_of, section_from
from benchd.config.plan import Plan
from benchd.config.probe import ProbeConfig
from benchd.config.root import Config
from benchd.config.yaml_reader import load
from benchd.core.errors import UserError
from scripts import keywords
from tests.helpers import cli_streams

ROOT = Path(__file__).parent.parent
DOCS = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))


class LaterProbe(ProbeConfig, frozen=True):
    turns: Annotated[int, Key("Requests in a conversation.", flag="--turns", workload=True)] = 1
    owner: Annotated[str, Key("Who to call.", workload=False)] = ""


def test_one_declaration_gives_the_yaml_key_the_option_the_schema_and_the_fingerprint(tmp_path):
    (tmp_path / "probe.yaml").write_text("turns: 3")
    probe = load(tmp_path / "probe.yaml", LaterProbe)
    assert probe == section_from(LaterProbe, {"turns": "3"}) == LaterProbe(turns=3)
    assert options_of(LaterProbe)["turns"].flag == "--turns"
    described = json_schema(LaterProbe, "")["properties"]["turns"]
    assert (described["description"], described["default"]) == ("Requests in a conversation.", 1)
    assert probe.fingerprint() != ProbeConfig().fingerprint() == LaterProbe(owner="a").fingerprint()


def test_a_probe_key_must_say_whether_it_is_part_of_the_workload():
    class Undecided(ProbeConfig, frozen=True):
        turns: Annotated[int, Key("Requests in a conversation.")] = 1

    class Undeclared(ProbeConfig, frozen=True):
        turns: int = 1

    for forgetful in (Undecided, Undeclared):
        with pytest.raises(TypeError, match="turns must"):
            forgetful().fingerprint()


def test_every_probe_key_is_in_the_docs_and_every_flag_has_help():
    assert [name for name in keys_of(ProbeConfig) if not re.search(f"`{name}[`:]", DOCS)] == []
    context = click.Context(benchd)
    for name in benchd.list_commands(context):
        command = benchd.get_command(context, name)
        flags = [each for each in command.params if each.param_type_name == "option"]
        assert [flag.name for flag in flags if not flag.help] == [], command.name


def test_every_flag_is_in_the_docs_by_its_name_or_its_key():
    context = click.Context(benchd)
    commands = [benchd.get_command(context, name) for name in benchd.list_commands(context)]
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    names = {flag.removeprefix("--").removeprefix("new-") for flag in flags if flag[0] == "-"}
    patterns = {name: rf"--{name}(?![\w-])|[`.]{name.replace('-', '_')}[`:]" for name in names}
    assert [name for name, pattern in patterns.items() if not re.search(pattern, DOCS)] == []


def test_the_apis_keywords_are_up_to_date():
    assert keywords.PATH.read_text() == keywords.source(), "run `make keywords`"


def errors(root, text):
    validator = jsonschema.Draft7Validator(json_schema(root, ""))
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


SPELLINGS = """
x-shared: &shared {timeout: 1h30m, slo: {ttft: 0.5}}
targets:
  - url: host:8000
    backend: llama.cpp
    model: 3.10
    labels: {team: no}
    metrics: off
    energy: nvml
    reuse_connections: "yes"
    headers: {X-Key: {env: KEY}}
    probes:
      - <<: *shared
        rate:
        active_hours: Mon-Fri
        input_tokens: normal(128, 20)
        images: 512x512
        cancel: {share: 10%, after: 500ms}
        extra: {stop: [a], ignore_eos: null}
discovery:
  - {group: pool, file_sd: targets.json, energy: {source: nvml, gpus: "0, 1"}}
"""


def test_the_schema_accepts_what_benchd_reads(tmp_path):
    blocks = re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL)
    configs = [block for block in blocks if re.search(r"(?m)^(targets|discovery):", block)]
    plans = [block for block in blocks if re.search(r"(?m)^server:", block)]
    plans += [path.read_text() for path in ROOT.glob("examples/*.yaml")]
    assert len(configs) > 3 and len(plans) > 3
    for root, texts in ((Config, [SPELLINGS, *configs]), (Plan, plans)):
        jsonschema.Draft7Validator.check_schema(json_schema(root, ""))
        for text in texts:
            (tmp_path / "file.yaml").write_text(text)
            assert load(tmp_path / "file.yaml", root) and errors(root, text) == [], text


@pytest.mark.parametrize(
    "target",
    [
        "{name: a}",
        "{url: a, modle: b}",
        "{url: a, backend: other}",
        "{url: a, probes: [rate: fast]}",
        "{url: a, probes: [concurrency: 1.5]}",
        "{url: a, probes: [timeout: soon]}",
        "{url: a, probes: [slo: {tfft: 1s}]}",
        "{url: a, probes: {rate: 1}}",
    ],
)
def test_the_schema_marks_what_benchd_refuses(tmp_path, target):
    (tmp_path / "file.yaml").write_text(text := f"targets: [{target}]")
    assert errors(Config, text)
    with pytest.raises(UserError):
        load(tmp_path / "file.yaml", Config)


async def test_the_schema_command():
    for flags, key in (((), "targets"), (("--plan",), "server")):
        status, out, _ = await cli_streams("schema", *flags)
        assert status == 0 and json.loads(out)["properties"][key]["description"]


def test_every_imported_package_is_a_declared_dependency():
    def canonical(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["tokenizer"] + extras["parquet"]
    declared, imported = set(map(canonical, requirements)), set()
    for path in ROOT.glob("benchd/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = importlib.metadata.packages_distributions()
    outside = imported - sys.stdlib_module_names - {"benchd"}
    assert [name for name in outside if not declared & set(map(canonical, providers[name]))] == []
