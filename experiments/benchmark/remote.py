"""A worker in a new process, whose calls can be cut off."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

# Seconds that a worker gets to end its own helpers before all are stopped.
_GRACE = 5.0
# These would move the cache of compiled programs, or switch it off.
_CACHE_SETTINGS = ("JAX_COMPILATION_CACHE_DIR", "JAX_ENABLE_COMPILATION_CACHE", "JAXSMO_NO_CACHE")


def _environment(cache: str | None) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _CACHE_SETTINGS}
    # The peers' bytecode was written when they were installed, and a checkout's is on first use.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    own = {"XDG_CACHE_HOME": cache} if cache else {"JAXSMO_NO_CACHE": "1"}
    # joblib tidies up aloud after a cut-off.
    return inherited | own | {"PYTHONWARNINGS": "ignore:resource_tracker"}


class CutOff(Exception):
    """A call ran past its limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"cut off at {seconds:.3g} s")


class Failed(Exception):
    """A call raised an error, or the process died."""


class Remote:
    """Calls `worker.Worker`'s methods. No call lasts past `deadline`, a `time.monotonic`.

    Compiled programs are kept in the folder `cache`, or not at all.
    """

    def __init__(self, deadline: float, cache: str | None = None) -> None:
        self._deadline, self._is_busy = deadline, False
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "experiments.benchmark.worker", str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env=_environment(cache),
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def call(self, limit: float, method: str, *arguments: Any) -> Any:
        """Return the method's result. After `CutOff`, the process is gone."""
        limit, self._is_busy = max(min(limit, self._deadline - time.monotonic()), 0), True
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(limit):
                self.close()
                raise CutOff(limit)
            is_ok, result = self._connection.recv()
        except EOFError, ConnectionError:
            raise Failed(f"its process ended with code {self._process.wait()}") from None
        self._is_busy = False
        if not is_ok:
            raise Failed(result)
        return result

    def close(self) -> None:
        """End the process, and with it the processes that `n_jobs` started."""
        if self._connection.closed:
            return
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_busy else _GRACE)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.wait()
