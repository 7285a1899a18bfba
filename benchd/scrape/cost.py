"""What a token costs while the daemon runs: whose tokens each GPU's energy went into. Pure."""

from collections import defaultdict
from typing import NamedTuple

from benchd.core.events import Entry
from benchd.core.record import Record
from benchd.core.samples import GpuState, Sample, TokenBasis, counter_increase

WINDOW = 10.0  # seconds at least; it ends with an update of the GPU's counter


class Estimate(NamedTuple):
    joules_per_token: float
    basis: TokenBasis
    watts: float


class _Account:
    def __init__(self) -> None:
        self.targets: tuple[str, ...] = ()
        self.tokens: dict[TokenBasis, float] = {"server": 0.0, "probes": 0.0}
        self.closed: tuple[float, float, TokenBasis] | None = None  # watts, and tokens a second
        self._opened: tuple[float, float, TokenBasis] | None = None  # when, and at how many tokens
        self._joules = self._seconds = 0.0

    def add(self, gpu: GpuState, now: float, basis: TokenBasis, counted: bool) -> None:
        if gpu.energy_joules is None or not counted:
            self.closed = self._opened = None
            return
        if gpu.step_joules is None or gpu.step_seconds is None:
            return
        self._joules += gpu.step_joules
        self._seconds += gpu.step_seconds
        if self._opened and self._seconds < WINDOW:
            return
        if self._opened:
            since, tokens, opening_basis = self._opened
            whole = basis == opening_basis and abs(now - since - self._seconds) < 0.5
            rates = self._joules / self._seconds, (self.tokens[basis] - tokens) / self._seconds
            self.closed = (*rates, basis) if whole else None
        self._opened, self._joules, self._seconds = (now, self.tokens[basis], basis), 0.0, 0.0


class EnergyCosts:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._gpus: dict[str, set[str]] = defaultdict(set)
        self._unread: set[str] = set()  # the targets whose own metrics are down
        self._server_tokens: dict[str, float] = {}

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Record):
            self._share(self._gpus.get(entry.target, set()), entry.output_tokens or 0, "probes")
        elif isinstance(entry, Sample):
            if entry.source == "server":
                self._unread = (
                    self._unread | {*entry.targets}
                    if entry.error
                    else self._unread - {*entry.targets}
                )
            if entry.server and entry.server.output_tokens is not None:
                self._count_server(entry.targets, entry.server.output_tokens)
            for gpu in entry.gpus:
                self._assign(gpu)
                if gpu.targets:
                    self._accounts[gpu.uuid].add(
                        gpu, entry.time, self.basis(gpu.uuid), self.tokens(gpu.uuid) is not None
                    )

    def forget(self, target: str) -> None:
        """What its server does while it is not watched has no energy to go with it."""
        self._unread.discard(target)
        self._server_tokens.pop(target, None)

    def basis(self, uuid: str) -> TokenBasis:
        """The server's count includes other users' tokens, which the GPU paid for too."""
        counted = all(target in self._server_tokens for target in self._accounts[uuid].targets)
        return "server" if counted else "probes"

    def tokens(self, uuid: str) -> float | None:
        """None while a server's count cannot be read. It catches up afterwards."""
        account, basis = self._accounts[uuid], self.basis(uuid)
        return (
            None
            if basis == "server" and self._unread & {*account.targets}
            else account.tokens[basis]
        )

    def estimate(self, target: str) -> Estimate | None:
        """From the last closed window of each of the target's GPUs."""
        closed = [self._accounts[uuid].closed for uuid in self._gpus.get(target, ())]
        windows = [window for window in closed if window and window[1]]
        if not windows or len(windows) < len(closed):
            return None
        watts, tokens, bases = zip(*windows, strict=True)
        basis: TokenBasis = "probes" if "probes" in bases else "server"
        return Estimate(sum(watts) / sum(tokens), basis, sum(watts))

    def _count_server(self, targets: tuple[str, ...], tokens: float) -> None:
        """Targets in one sample are one server, whose tokens count once."""
        before = next((self._server_tokens[t] for t in targets if t in self._server_tokens), tokens)
        self._server_tokens |= dict.fromkeys(targets, tokens)
        uuids = {uuid for target in targets for uuid in self._gpus.get(target, ())}
        self._share(uuids, counter_increase(before, tokens), "server")

    def _share(self, uuids: set[str], tokens: float, basis: TokenBasis) -> None:
        for uuid in uuids:
            self._accounts[uuid].tokens[basis] += tokens / len(uuids)

    def _assign(self, gpu: GpuState) -> None:
        account = self._accounts.setdefault(gpu.uuid, _Account())
        for target in set(account.targets) - set(gpu.targets):
            self._gpus[target].discard(gpu.uuid)
            if not self._gpus[target]:
                del self._gpus[target]
        for target in gpu.targets:
            self._gpus[target].add(gpu.uuid)
        account.targets = gpu.targets
        if not gpu.targets:
            del self._accounts[gpu.uuid]
