"""One of several processes that divide work among them without talking to each other."""

import hashlib
import re
import time
from datetime import datetime
from typing import NamedTuple

MAX_SHARDS = 1024


class Shard(NamedTuple):
    """Shard `number` out of `of`."""

    number: int = 0  # from 0, as Kubernetes counts
    of: int = 1
    workers: int = 1  # for a worker's shard: how many its machine has, all counted in `of`

    def owns(self, name: str) -> bool:
        """By rendezvous hashing, so that one more shard takes only its share from the others."""

        def claim(number: int) -> bytes:
            return hashlib.sha256(f"{number} {name}".encode()).digest()

        return max(range(self.of), key=claim) == self.number

    def share(self, total: int) -> int:
        return len(range(self.number, total, self.of))

    def of_worker(self, number: int, workers: int) -> "Shard":
        """One part of this shard. Other machines may divide theirs among more or fewer workers."""
        return Shard(self.number + number * self.of, self.of * workers, workers)

    @property
    def machine(self) -> "Shard":
        """The shard that a worker's is a part of."""
        machines = self.of // self.workers
        return Shard(self.number % machines, machines)


WHOLE = Shard()


def parse_shard(text: str) -> Shard:
    found = re.fullmatch(r"(\d{1,4}) ?/ ?(\d{1,4})", text.strip())
    if not (found and int(found[1]) < int(found[2]) <= MAX_SHARDS):
        raise ValueError(f"must be INDEX/COUNT, such as 0/3 to 2/3, of {MAX_SHARDS:,} at most")
    return Shard(int(found[1]), int(found[2]))


def parse_start_time(text: str) -> float:
    """The Unix time at which all shards are to start."""
    try:
        if text.replace(".", "").isdecimal():
            at = float(text)
        elif (parsed := datetime.fromisoformat(text)).tzinfo is None:
            raise ValueError("machines may differ in their time zone")
        else:
            at = parsed.timestamp()
    except ValueError:
        raise ValueError(
            "must be Unix seconds, or a time with its zone, such as 2027-03-01T09:30:00Z"
        ) from None
    if at > time.time() + 86_400:
        raise ValueError("must be within a day from now")
    return at
