"""Makes one run of the shards that shared it. Pure."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from benchd.core.errors import UserError
from benchd.core.record import Outcome
from benchd.core.runs import Split
from benchd.core.text import printable
from benchd.results.schema import Run
from benchd.results.summary import Summary


def merged(runs: Iterable[Run]) -> list[Run]:
    """A run that was not split stays as it is."""
    kin: dict[object, list[Run]] = defaultdict(list)
    for place, run in enumerate(runs):
        if (split := run.split) and split.shard is not None:
            settings = msgspec.json.encode(run.settings, order="sorted")
            kin[run.url, settings, split.shards, split.start_at].append(run)
        else:
            kin[place].append(run)
    return [own[0] if isinstance(key, int) else _whole(own) for key, own in kin.items()]


def _whole(shards: list[Run]) -> Run:
    first = max(
        shards, key=lambda run: run.requests[Outcome.OK]
    )  # one may never have reached the server
    assert first.split is not None
    count = first.split.shards
    numbers = [run.split.shard for run in shards if run.split]
    for number in range(count):
        if (given := numbers.count(number)) != 1:
            problem = "is given twice" if given else "is missing, or ran with other settings"
            raise UserError(
                f"cannot merge the run on {first.url}: shard {number}/{count} {problem}"
            )
    served = [run for run in shards if run.requests[Outcome.OK]]
    if (
        len(
            servers := {
                f"{r.model} on {r.backend} {r.server_version or ''}".strip() for r in served
            }
        )
        > 1
    ):
        met = printable(" and ".join(sorted(servers)))
        raise UserError(f"cannot merge the run on {first.url}: its shards met {met}")
    # By the wall clock, so that shards which ran one after another do not add up their rates.
    starts, ends = [run.time for run in shards], [run.time + run.elapsed_seconds for run in shards]
    elapsed, summary = max(ends) - min(starts), Summary.of_shards(shards)
    together = max(0.0, min(ends) - max(starts)) / elapsed if elapsed > 0 else None
    interrupted = any(run.interrupted for run in shards)
    return replace(
        first,
        time=min(starts),
        source=None,
        split=Split(count, None, first.split.start_at, together),
        interrupted=interrupted,
        offered_per_second=summary.offered,
        dataset_notes=list(dict.fromkeys(note for run in shards for note in run.dataset_notes)),
        saturation=summary.saturation(elapsed) if first.rate and not interrupted else None,
        **summary.measured(elapsed),
    )
