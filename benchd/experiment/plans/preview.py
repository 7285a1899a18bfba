"""`--dry-run`: what a plan would do, as the commands that a person could type."""

import contextlib
import itertools
import shlex
from collections.abc import Iterator, Mapping

from benchd.config.plan import Plan
from benchd.config.section import Secret
from benchd.core.errors import UserError
from benchd.experiment.plans import power
from benchd.experiment.plans.presets import Container, container_for
from benchd.experiment.plans.runner import SHOWN_PORT, describe_time, label, open_workload
from benchd.experiment.plans.server import is_secret, variables_of
from benchd.experiment.plans.state import row_key
from benchd.results.schema import Run

_RESTORE = "# restore the original power limits"


def preview(plan: Plan, finished: Mapping[str, Run]) -> Iterator[str]:
    """Starts and changes nothing. Raises UserError."""
    server, rows = plan.server, plan.expanded()
    notes, gpus = open_workload(plan).notes, _checked_gpus(plan)
    left, settings, watts = [], None, None
    for row in rows:
        if row.power_limit != watts:
            watts = row.power_limit
            yield f"nvidia-smi -i {','.join(gpus)} -pl {watts:g}" if watts else _RESTORE
        if row.settings != settings:
            settings = row.settings
            container = container_for(server, settings, gpus, SHOWN_PORT)
            yield _docker_run(container, variables_of(server), server.host_network)
        if row_key(plan, row) in finished:
            yield f"  {label(plan, row)} (finished)"
        else:
            left.append(row)
            yield f"  {label(plan, row)}"
    if watts:
        yield _RESTORE
    yield from notes
    yield describe_time(plan, left) or "Every row has finished."


def _checked_gpus(plan: Plan) -> list[str]:
    """A plan may be read on another machine, so GPUs that are not here are taken as written."""
    asked, uuids = list(plan.server.gpus), []
    if asked:
        with contextlib.suppress(UserError):
            uuids = power.gpu_uuids(asked)
    if uuids and plan.power_limits:
        power.check_range(uuids, plan.power_limits)
    return uuids if asked == ["all"] and uuids else asked


def _docker_run(
    container: Container, variables: Mapping[str, str | Secret], host_network: bool
) -> str:
    """A secret shows by its name only."""
    words = ["docker", "run"]
    words += ["--ipc", "host"] if container.host_ipc else ["--shm-size", container.shm_size]
    words += ["--network", "host"] if host_network else []
    words += ["--gpus", f'"device={",".join(container.gpus)}"'] if container.gpus else []
    for inside, port in container.published.items():
        words += ["-p", f"127.0.0.1:{port}:{inside}"]
    for name, value in {**container.environment, **variables}.items():
        words += ["-e", name if is_secret(name, value) else f"{name}={value}"]
    for mount in container.mounts:
        words += ["-v", f"{mount.source.resolve()}:{mount.target}{'' if mount.writable else ':ro'}"]
    return shlex.join([*words, container.image, *_without_keys(container.arguments)])


def _without_keys(arguments: list[str]) -> Iterator[str]:
    for before, word in itertools.pairwise(["", *arguments]):
        flag, equals, _ = word.partition("=")
        if equals and is_secret(flag, ""):
            yield f"{flag}=SECRET"
        else:
            yield "SECRET" if before.startswith("-") and is_secret(before, "") else word
