"""The few pieces of Grafana's JSON that the dashboards are made of.

In a query, `{DAEMON}` and `{TARGET}` stand for the matchers of the dashboard's variables.
"""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
DAEMON = 'job=~"$job",instance=~"$instance"'
TARGET = DAEMON + ',target=~"$target"'
COLUMNS = 24
# probe:benchd_state:code gives `stalled` the code of `down`. The dashboards tell them apart.
STALLED = 3.5
STATES = {
    -1: ("paused", "text"),
    0: ("ok", "green"),
    1: ("learning", "blue"),
    2: ("failing", "yellow"),
    3: ("regressed", "orange"),
    STALLED: ("stalled", "dark-red"),
    4: ("down", "red"),
    5: ("silent", "purple"),
}
NO_DATA = {
    "type": "special",
    "options": {"match": "null+nan", "result": {"text": "No data", "color": "purple"}},
}


def expand(expr: str) -> str:
    return expr.replace("{DAEMON", "{" + DAEMON).replace("{TARGET", "{" + TARGET)


def query(expr: str, legend: str = "", **more: Any) -> Json:
    return {"datasource": SOURCE, "expr": expand(expr), "legendFormat": legend, **more}


def per_daemon(expr: str, legend: str, **more: Any) -> Json:
    """A query whose series name their daemon, since several daemons may probe one target."""
    return query(expr, f"{legend} · {{{{instance}}}}", **more)


def _override(matcher: str, options: str, **properties: Any) -> Json:
    settings = [{"id": name, "value": value} for name, value in properties.items()]
    return {"matcher": {"id": matcher, "options": options}, "properties": settings}


def _panel(kind: str, title: str, about: str, queries: Sequence[Json], **field: Any) -> Json:
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        "targets": [{"refId": chr(ord("A") + n), **each} for n, each in enumerate(queries)],
        "fieldConfig": {"defaults": {"noValue": "No data", **field}, "overrides": []},
    }


def graph(title: str, about: str, unit: str, *queries: Json, dashed: Sequence[Json] = ()) -> Json:
    """`dashed` is for lines to compare with, such as a baseline or a limit."""
    custom = {"spanNulls": False, "showPoints": "auto"}
    panel = _panel("timeseries", title, about, [*queries, *dashed], unit=unit, min=0, custom=custom)
    style = {"custom.lineStyle": {"fill": "dash", "dash": [8, 8]}}
    panel["fieldConfig"]["overrides"] = [
        _override("byFrameRefID", each["refId"], **style)
        for each in panel["targets"][len(queries) :]
    ]
    return panel


def stat(title: str, about: str, unit: str, expr: str, bad_from: float | None = None) -> Json:
    """An instant query, so that an old value is never shown as the present one."""
    # Grafana paints a missing value in the first colour, so that one is never green.
    steps: list[Json] = [{"value": None, "color": "text"}]
    if bad_from is not None:
        steps += [{"value": 0, "color": "green"}, {"value": bad_from, "color": "red"}]
    field = {"unit": unit, "thresholds": {"mode": "absolute", "steps": steps}}
    now = [query(expr, instant=True, range=False)]
    panel = _panel("stat", title, about, now, mappings=[NO_DATA], **field)
    latest = {"calcs": ["last"]}
    return panel | {"options": {"graphMode": "none", "colorMode": "value", "reduceOptions": latest}}


def states(title: str, about: str, expr: str) -> Json:
    names = {str(code): {"text": text, "color": color} for code, (text, color) in STATES.items()}
    return _panel(
        "state-timeline",
        title,
        about,
        [per_daemon(expr, "{{target}} {{probe}}")],
        unit="none",
        color={"mode": "fixed", "fixedColor": "text"},
        mappings=[{"type": "value", "options": names}, NO_DATA],
        links=[_link_to_target("${__field.labels.target:percentencode}")],
    )


def table(
    title: str, about: str, expr: str, labels: Sequence[str], value: str, **value_settings: Any
) -> Json:
    """A column for each of `labels`, and then one named `value` with the greatest value."""
    now = [
        query(f"max by ({', '.join(labels)}) ({expr})", instant=True, range=False, format="table")
    ]
    tidy = {
        "excludeByName": {"Time": True},
        "indexByName": {name: place for place, name in enumerate([*labels, "Value"])},
        "renameByName": {"Value": value},
    }
    # A unit for the whole table would also apply to a label that looks like a number.
    panel = _panel("table", title, about, now, unit="string")
    panel["fieldConfig"]["overrides"] = [
        _override("byType", "string", noValue="-"),
        _override("byName", value, **value_settings),
    ]
    return panel | {"transformations": [{"id": "organize", "options": tidy}]}


def heatmap(title: str, about: str, expr: str) -> Json:
    buckets = [query(expr, "{{le}}", format="heatmap", exemplar=True)]
    options = {"calculate": False, "yAxis": {"unit": "s"}, "filterValues": {"le": 1e-9}}
    panel = _panel("heatmap", title, about, buckets, unit="short")
    return panel | {"options": options, "maxDataPoints": 120}


def annotation(name: str, color: str, expr: str, title: str) -> Json:
    return {
        "name": name,
        "datasource": SOURCE,
        "enable": True,
        "iconColor": color,
        "expr": expand(expr),
        "titleFormat": title,
        "step": "30s",
    }


def variable(label: str, series: str, multi: bool = True) -> Json:
    return {
        "type": "query",
        "name": label,
        "label": label.capitalize(),
        "datasource": SOURCE,
        "query": f"label_values({expand(series)}, {label})",
        "refresh": 2,  # when the time range changes
        "sort": 1,
        "multi": multi,
        "includeAll": multi,
        **({"allValue": ".+", "current": {"text": "All", "value": "$__all"}} if multi else {}),
    }


def dashboard(
    name: str,
    title: str,
    rows: Sequence[Sequence[Json]],
    variables: Sequence[Json] = (),
    annotations: Sequence[Json] = (),
) -> Json:
    source = {"type": "datasource", "name": "datasource", "label": "Data source"}
    # From the rule that follows `up`, so that a daemon that is down can still be chosen.
    jobs = variable("job", "instance:benchd_up:max")
    instances = variable("instance", 'instance:benchd_up:max{job=~"$job"}')
    daemons = [source | {"query": "prometheus"}, jobs, instances]
    return {
        "uid": f"benchd-{name}",
        "title": f"benchd / {title}",
        "tags": ["benchd"],
        "editable": False,
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "links": [_OTHER_DASHBOARDS],
        "templating": {"list": [*daemons, *variables]},
        "annotations": {"list": list(annotations)},
        "panels": _laid_out(rows),
    }


def _laid_out(rows: Sequence[Sequence[Json]]) -> list[Json]:
    panels: list[Json] = []
    top = 0
    for row in rows:
        width, height = COLUMNS // len(row), 4 if row[0]["type"] == "stat" else 8
        for place, panel in enumerate(row):
            position = {"x": place * width, "y": top, "w": width, "h": height}
            panels.append({"id": len(panels) + 1, "gridPos": position, **panel})
        top += height
    return panels


def _link_to_target(target: str) -> Json:
    kept = "${__url_time_range}&${datasource:queryparam}"
    return {"title": "This target", "url": f"/d/benchd-target?var-target={target}&{kept}"}


_OTHER_DASHBOARDS = {
    "type": "dashboards",
    "title": "benchd",
    "tags": ["benchd"],
    "icon": "dashboard",
    "tooltip": "",
    "keepTime": True,
    **dict.fromkeys(("asDropdown", "includeVars", "targetBlank"), False),
}
