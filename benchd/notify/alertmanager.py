"""Version 4 of the payload that Alertmanager sends to a webhook. No I/O.

A paging service opens an incident for each `groupKey`, and closes it when the `status` is resolved.
So, as from Alertmanager, a message lists every alert of its group that is still firing, and is
resolved only if none is. An alert keeps its fingerprint when it gets worse and its labels change,
so that a service which goes by fingerprints closes it too.
"""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from benchd.core.tasks import TurnPacer
from benchd.notify.message import Message, Report

MAX_ALERTS = 500
_NOT_ENDED = "0001-01-01T00:00:00Z"


def payload(message: Message, receiver: str) -> dict[str, Any]:
    instance = urlsplit(message.base_url).netloc
    group_labels = {"job": "benchd"} | ({"instance": instance} if instance else {})
    reports = sorted(message.reports, key=lambda each: (not each.is_news, each.ended is not None))
    alerts, pacer = [], TurnPacer()
    for report in reports[:MAX_ALERTS]:
        alerts.append(_alert(report, group_labels))
        pacer.pause_if_due()
    return {
        "version": "4",
        "groupKey": f'{{}}:{{batch="{message.batch}"}}',
        "truncatedAlerts": len(reports) - len(alerts),
        "status": "firing" if any(each.ended is None for each in reports) else "resolved",
        "receiver": receiver,
        "groupLabels": group_labels,
        "commonLabels": common_pairs(alert["labels"] for alert in alerts),
        "commonAnnotations": common_pairs(alert["annotations"] for alert in alerts),
        "externalURL": message.base_url,
        "alerts": alerts,
    }


def common_pairs(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """The pairs that all of one or more mappings have."""
    first, *others = mappings
    return {key: value for key, value in first.items() if all(m.get(key) == value for m in others)}


def _alert(report: Report, group_labels: dict[str, str]) -> dict[str, Any]:
    own = {"alertname": report.alertname, "severity": report.severity}
    annotations = {"summary": report.headline, "description": "\n".join(report.details)}
    return {
        "status": "firing" if report.ended is None else "resolved",
        "labels": report.labels | group_labels | own,
        "annotations": annotations | report.facts,
        "startsAt": _timestamp(report.began),
        "endsAt": _NOT_ENDED if report.ended is None else _timestamp(report.ended),
        "generatorURL": report.link,
        "fingerprint": hashlib.sha256(report.key.encode()).hexdigest()[:16],
    }


def _timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat("T", "milliseconds").replace("+00:00", "Z")
