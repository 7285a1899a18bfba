"""What a message says about an incident, whatever its format. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

from benchd.core.text import format_time, plural, printable
from benchd.core.units import format_span
from benchd.notify.findings import KINDS, Finding
from benchd.notify.incidents import Ending, Incident

_ENDINGS: dict[Ending, str] = {
    "recovered": "has recovered",
    "eased": "has improved, but still has a lesser problem",
    "accepted": "is still slower, and that was accepted as its baseline",
    "removed": "is no longer probed, so benchd cannot tell whether it has recovered",
}


class Report(NamedTuple):
    """One incident in words. All of its text may come from a server or a user."""

    key: str  # the same from the incident's start to its end
    alertname: str
    severity: str
    labels: dict[str, str]
    headline: str
    gist: str  # the one line of the details to show where there is no room for more
    details: list[str]
    link: str
    began: float
    ended: float | None = None
    is_worse: bool = False
    is_news: bool = True  # False for an incident that only shares its message with one that is
    facts: dict[str, str] = {}  # for programs


class Message(NamedTuple):
    """The incidents that go to a receiver together."""

    batch: str
    reports: list[Report]
    base_url: str  # of the status page


def report_of(key: str, incident: Incident, base_url: str) -> Report:
    worst = incident.findings[0]
    kind = KINDS[worst.kind]
    is_empty_group = worst.kind == "unserved" and not incident.probes
    details = list(_details(incident))
    if incident.ending:
        headline = f"{incident.name} {_ENDINGS[incident.ending]}"
        span = format_span(max(1, round(incident.seen_at - incident.began)))
        lasted = f"It began at {format_time(incident.began)} and was seen for {span}."
        gist, details = lasted, [f"It was: {incident.name} {kind.headline}", *details, lasted]
    else:
        headline = f"{incident.name} {kind.headline}"
        reason = next((each.reason for each in incident.findings if each.reason), "")
        since = f"Since {format_time(worst.began)}"
        gist, details = f"{since}: {reason}", [*details, since]
    facts = {"ratio": f"{worst.ratio:.2f}", "cause": worst.cause or ""} if worst.ratio else {}
    return Report(
        key=f"{key}\n{incident.began}",
        alertname="BenchdGroupEmpty" if is_empty_group else kind.alertname,
        severity=incident.severity,
        labels=incident.labels,
        headline=printable(headline),
        gist=printable(gist),
        details=[printable(line) for line in details],
        link=_link(incident, base_url),
        began=incident.began,
        ended=incident.seen_at if incident.ending else None,
        is_worse=incident.news == "worse",
        is_news=incident.news is not None,
        facts=facts,
    )


def trial_message(now: float, ended: float | None = None) -> Message:
    """No daemon sends it, so it has no status page to link to."""
    text = "benchd check sent it to show that notifications arrive. Nothing is wrong."
    report = Report(
        key=f"test\n{now}",
        alertname="BenchdTest",
        severity="warning",
        labels={},
        headline="This is a test message from benchd",
        gist=text,
        details=[text],
        link="",
        began=now,
        ended=ended,
    )
    return Message(f"test-{now:.0f}", [report], "")


def _details(incident: Incident) -> Iterator[str]:
    if incident.probes > 1:
        yield f"{incident.affected:,} of {plural(incident.probes, 'probe')} affected"
    shown: set[tuple[object, str]] = set()  # two signals of a probe often have the same evidence
    for finding in incident.findings:
        if finding.reason:
            yield f"{_place(finding)}{finding.reason}"
        yield from (f"- {each}" for each in finding.evidence if (finding.probe, each) not in shown)
        shown.update((finding.probe, each) for each in finding.evidence)


def _place(finding: Finding) -> str:
    return f"{'/'.join(finding.probe)}: " if finding.probe else ""


def _link(incident: Incident, base_url: str) -> str:
    probes = [each.probe for each in incident.findings if each.probe]
    if incident.affected != 1 or not probes:
        return f"{base_url}/"
    target, probe = (quote(name, safe="") for name in probes[0])
    return f"{base_url}/#/probe/{target}/{probe}"
