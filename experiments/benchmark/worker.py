"""One contestant's process. It runs the methods of `Worker` that `remote.Remote` asks for."""

import resource
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from scipy import sparse

from experiments.benchmark import interfaces, tasks
from experiments.benchmark.cases import Case
from experiments.benchmark.contestants import Contestant

# For each name of `Case.task`: what jaxsmo or a peer's program runs, and what other peers run.
TASKS: dict[str, tuple[type[tasks.Fit], type[tasks.Fit]]] = {
    "fit": (tasks.Fit, tasks.Fit),
    "predict": (tasks.Predict, tasks.Predict),
    "predict one": (tasks.PredictOne, tasks.PredictOne),
    "probability": (tasks.Probability, tasks.Calibration),
    "grid": (tasks.Grid, tasks.Grid),
    "linear": (tasks.Linear, tasks.Linear),
    "linear grid": (tasks.LinearGrid, tasks.LinearGrid),
    "permutation": (tasks.Permutation, tasks.Permutation),
    "leave one out": (tasks.LeftOut, tasks.LeftOut),
    "refits": (tasks.Refits, tasks.Refits),
    "sizes": (tasks.Sizes, tasks.Sizes),
    "smo": (interfaces.Textbook, tasks.Fit),
    "function": (interfaces.Function, tasks.Fit),
    "jit": (interfaces.Transformed, tasks.Fit),
    "searchlight": (interfaces.Searchlight, interfaces.Searchlight),
    "script": (interfaces.Script, interfaces.Script),
    "command": (interfaces.Command, tasks.Fit),
}


def covered(spans: list[tuple[float, float]]) -> float:
    """Return the length of the union of (start, end) spans."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class Worker:
    def __init__(self) -> None:
        self._compiling: list[tuple[str, float, float]] = []

    def _listen(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):  # tracing, lowering and compiling
            self._compiling.append((event, start_time, end_time))

    def describe(self, device: str) -> dict[str, Any]:
        from experiments.benchmark import machine

        return machine.describe(device)

    def prepare(self, case: Case, contestant: Contestant, folder: Path, seed: int) -> None:
        """Load the data and the library, neither of which is timed."""
        if contestant.is_ours:
            import jax.monitoring

            jax.monitoring.register_event_time_span_listener(self._listen)
        task = TASKS[case.task][not (contestant.is_ours or contestant.program)]
        self.task = task(case, contestant, case.data.load(folder, seed))

    def _time(self) -> float:
        start = time.perf_counter()
        self.task.run()
        return (time.perf_counter() - start) / self.task.calls

    def first(self) -> dict[str, Any]:
        """Time the first call, and the compilation within it."""
        self._compiling.clear()
        seconds = self._time()
        return {
            "first": seconds,
            "compilations": sum("backend_compile" in event for event, *_ in self._compiling),
            "compile_seconds": covered([span[1:] for span in self._compiling]),
        }

    def warm(self, repeats: int) -> dict[str, Any]:
        """Time more calls, and take the peak memory before any check adds to it."""
        times = [self._time() for _ in range(repeats)]
        whose = resource.RUSAGE_CHILDREN if self.task.is_a_process else resource.RUSAGE_SELF
        unit = 1 if sys.platform == "darwin" else 1024
        return {"warm": times, "peak_mb": resource.getrusage(whose).ru_maxrss * unit / 1e6}

    def score(self) -> dict[str, Any]:
        task = self.task
        return {"score": task.score(), "remark": task.remark(), "objective": task.objective()}

    def gap(self) -> dict[str, Any]:
        return dict(zip(("gap", "is_gap_exact"), self.task.gap() or (), strict=False))

    def floor(self) -> dict[str, Any]:
        """Reckon the seconds that the kernel values of the result alone would take."""
        from experiments.benchmark import machine

        values, X = self.task.floor_values(), self.task.X
        if not values:
            return {}
        columns = -(-X.nnz // X.shape[0]) if sparse.issparse(X) else X.shape[1]
        cost = machine.seconds_per_value(self.task.contestant.device, columns)
        return {"floor": values * cost, "floor_values": values}


def serve(connection: Connection) -> None:
    """Answer (method, arguments) with (is_ok, result) until the other end closes."""
    worker = Worker()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((True, getattr(worker, method)(*arguments)))
        except Exception as error:
            connection.send((False, traceback.format_exception_only(error)[-1].strip()))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
