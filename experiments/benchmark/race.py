"""Runs one case: jaxsmo, then its peers, one process at work at a time."""

import math
import statistics
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from experiments.benchmark.cases import Case
from experiments.benchmark.contestants import PEERS, Contestant, ours
from experiments.benchmark.remote import CutOff, Failed, Remote

# A contestant's measurements; "stopped" says why, if some are missing.
Entry = dict[str, Any]

# A peer may still be the fastest when warm if its first call is within this factor of the best
# time, plus these seconds for starting its threads or processes.
_NOISE, _START_UP = 1.25, 2.0
# Seconds for work that is not timed: loading, scoring and checking.
_UNTIMED_LIMIT = 900.0


@contextmanager
def _noting_a_stop(entry: Entry) -> Iterator[None]:
    try:
        yield
    except CutOff as error:
        entry["stopped"] = str(error)
    except Failed as error:
        entry["stopped"], entry["has_failed"] = f"failed: {error}", True


@dataclass
class Race:
    """How the cases are run."""

    folder: Path
    device: str = "cpu"
    seed: int = 0
    repeats: int = 3  # warm calls
    limit: float = 600.0  # seconds for any one timed call
    patience: float = 12.0  # seconds that a peer gets, however fast another was
    deadline: float = math.inf  # a `time.monotonic` after which nothing more is waited for
    peers: Collection[str] = tuple(PEERS)
    # Cases that differ only in jaxsmo's own parameters need their peers run once.
    _seen: dict[str, dict[str, Entry]] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """Return `machine.describe`, from a process that gives the device back afterwards."""
        with closing(Remote(self.deadline)) as remote:
            return dict(remote.call(_UNTIMED_LIMIT, "describe", self.device))

    def run(self, case: Case) -> dict[str, Any]:
        """Return the case's record, with an `Entry` for each contestant."""
        entry: Entry = {}
        with tempfile.TemporaryDirectory() as cache, _noting_a_stop(entry):
            with closing(Remote(self.deadline, cache)) as remote:
                self._begin(remote, case, ours(self.device), entry, self.limit)
                self._repeat(remote, entry)
                for method in ("score", "gap", "floor"):
                    entry |= remote.call(_UNTIMED_LIMIT, method)
            # A second process finds the programs that the first one compiled.
            later: Entry = {}
            with closing(Remote(self.deadline, cache)) as remote:
                self._begin(remote, case, ours(self.device), later, self.limit)
            entry |= {f"cached_{name}": value for name, value in later.items()}
        shared = repr(replace(case, name="", own={}, baseline=None, groups=()))
        if shared not in self._seen:
            self._seen[shared] = self._run_peers(case)
        about = ("name", "groups", "model", "params", "task", "baseline")
        record = {name: getattr(case, name) for name in about}
        return record | {"data": repr(case.data), "jaxsmo": entry, "peers": self._seen[shared]}

    def _begin(
        self, remote: Remote, case: Case, contestant: Contestant, entry: Entry, limit: float
    ) -> None:
        remote.call(_UNTIMED_LIMIT, "prepare", case, contestant, self.folder.resolve(), self.seed)
        entry |= remote.call(limit, "first")

    def _repeat(self, remote: Remote, entry: Entry) -> None:
        entry |= remote.call(self.repeats * self.limit, "warm", self.repeats)
        entry["seconds"] = statistics.median(entry["warm"])

    def _run_peers(self, case: Case) -> dict[str, Entry]:
        """Give every peer one call, then repeat those that could be the fastest."""
        entries: dict[str, Entry] = {}
        remotes, best = {}, math.inf
        with ExitStack() as stack:
            for name in case.peers:
                if name not in self.peers or not PEERS[name].can_run(case, self.device):
                    continue
                entry = entries[name] = {}
                remote = stack.enter_context(closing(Remote(self.deadline)))
                limit = min(max(_NOISE * best + _START_UP, self.patience), self.limit)
                with _noting_a_stop(entry):
                    self._begin(remote, case, PEERS[name], entry, limit)
                    remotes[name], best = remote, min(best, entry["first"])
            for name in sorted(remotes, key=lambda name: entries[name]["first"]):
                entry, remote = entries[name], remotes[name]
                with _noting_a_stop(entry):
                    if entry["first"] <= _NOISE * best + _START_UP:
                        self._repeat(remote, entry)
                        best = min(best, entry["seconds"])
                    entry |= remote.call(_UNTIMED_LIMIT, "score")
                    if "precision" in case.groups:
                        entry |= remote.call(_UNTIMED_LIMIT, "gap")
                remote.close()
        return entries
