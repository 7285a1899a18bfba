"""The conventions of Grafana's dashboard-linter, and the runbook's agreement with the alerts."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import get_args

import pytest
import yaml

from benchd.daemon.probe_state import ProbeState
from dashboards.boards import files
from dashboards.grafana import STATES

ROOT = Path(__file__).parents[1]
PATHS = sorted((ROOT / "dashboards").glob("*.json"))
UNITS = {"s", "short", "none", "percentunit", "reqps", "ops", "bytes"}
UNITS |= {"watt", "joule", "celsius", "hertz", "string"}


@pytest.fixture(params=PATHS, ids=lambda path: path.stem)
def board(request):
    return json.loads(request.param.read_text())


def queries(board):
    of_panels = [each for panel in board["panels"] for each in panel["targets"]]
    return of_panels + board["annotations"]["list"]


def test_the_json_is_up_to_date():
    assert {path: path.read_text() for path in PATHS} == files(), "run `make dashboards`"


def test_variables(board):
    variables = {each["name"]: each for each in board["templating"]["list"]}
    source = variables.pop("datasource")
    assert (source["type"], source["label"]) == ("datasource", "Data source")
    assert source["query"] == "prometheus"
    for name in ("job", "instance"):
        found = variables[name]
        assert (found["label"], found["multi"], found["allValue"]) == (name.title(), True, ".+")
    for each in variables.values():
        assert (each["type"], each["refresh"]) == ("query", 2)
        assert each["datasource"]["uid"] == "${datasource}"
    assert board["editable"] is False


def test_panels(board):
    for panel in board["panels"]:
        assert panel["title"] and panel["description"] and panel["targets"]
        assert panel["datasource"]["uid"] == "${datasource}"
        assert panel["fieldConfig"]["defaults"]["unit"] in UNITS


def test_queries(board):
    for expr in (each["expr"] for each in queries(board)):
        selectors = re.findall(r"([\w:]*(?:benchd_|process_|\bup\b)[\w:]*)({.*?})?", expr)
        assert selectors, expr
        for _, matchers in selectors:
            assert 'job=~"$job"' in matchers and 'instance=~"$instance"' in matchers, expr
        assert set(re.findall(r"\[(.*?)]", expr)) <= {"$__rate_interval"}, expr
        assert len(re.findall(r"(?:rate|increase)\(\w+_total\b", expr)) == expr.count("_total")


def test_no_data_never_looks_healthy(board):
    assert not [each for each in queries(board) if "vector(" in each["expr"]]
    for panel in board["panels"]:
        field = panel["fieldConfig"]["defaults"]
        assert field["noValue"] == "No data"
        if panel["type"] == "stat":
            assert field["thresholds"]["steps"][0]["color"] != "green"
            assert all(each["instant"] for each in panel["targets"])


def test_each_alert_has_a_section_in_the_runbook():
    groups = yaml.safe_load((ROOT / "deploy/rules/alerts.yaml").read_text())["groups"]
    alerts = [rule for group in groups for rule in group["rules"] if "alert" in rule]
    sections = re.findall(r"^### (Benchd\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert {rule["alert"] for rule in alerts} == set(sections)
    for rule in alerts:
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{rule['alert'].lower()}"


def test_each_row_of_panels_fills_the_width(board):
    widths = Counter()
    for panel in board["panels"]:
        widths[panel["gridPos"]["y"]] += panel["gridPos"]["w"]
    assert set(widths.values()) == {24}


def test_every_probe_state_has_a_name_on_the_dashboards():
    shown = {name for name, _ in STATES.values()}
    assert shown == set(get_args(ProbeState)) - {"starting"}  # which is shown as `silent`
