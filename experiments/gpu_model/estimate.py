"""The estimate for one case of the benchmark, with its answer and its breakdown."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmark.cases import Case
from experiments.benchmark.contestants import ours
from experiments.benchmark.worker import TASKS
from experiments.gpu_model.costs import Cost
from experiments.gpu_model.pretence import pretending, run_here
from experiments.gpu_model.program import Place
from experiments.gpu_model.recording import Recording

# The tasks whose programs all go through a `Backend`.
MODELLED = ("fit", "predict", "grid", "permutation")
# The host's time is the least of so many calls, of which the first may compile.
_REPEATS = 4
_DEAREST = 15


def _counts(cost: Cost) -> dict[str, Any]:
    return {name: round(cost[name]) for name in ("waits", "launches", "steps")}


def _grouped(costs: dict[Place, Cost], name: Callable[[Place], str]) -> dict[str, Any]:
    """Sum the costs of the places that have the same name, dearest first."""
    groups: defaultdict[str, Cost] = defaultdict(Cost)
    for place, cost in costs.items():
        groups[name(place)].add(cost)
    return {
        key: {"estimate_s": cost.seconds, **_counts(cost), "parts_s": cost.parts()}
        for key, cost in sorted(groups.items(), key=lambda group: -group[1].seconds)
    }


def _details(costs: dict[Place, Cost]) -> dict[str, Any]:
    def loop(place: Place) -> str:
        return " / ".join([place.program, *place.loops])

    def operation(place: Place) -> str:
        return " / ".join(filter(None, [place.program, *place.loops[-1:], place.operation]))

    return {
        "programs": _grouped(costs, lambda place: place.program),
        "loops": _grouped(costs, loop),
        "operations": dict(list(_grouped(costs, operation).items())[:_DEAREST]),
    }


def _answer(task: Any) -> dict[str, Any]:
    """Return the fitted model's verdict and objective, and the gap that NumPy finds for it."""
    model, gap = getattr(task.model, "best_estimator_", task.model), task.gap()
    model = model[-1] if hasattr(model, "steps") else model
    is_fitted = hasattr(model, "converged_")
    return {
        "converged": bool(np.all(model.converged_)) if is_fitted else None,
        "objective": float(np.sum(model.objective_)) if is_fitted else None,
        "true_gap": gap and float(gap[0]),
    }


def estimate(case: Case, folder: Path, *, has_details: bool = False) -> dict[str, Any]:
    """Make a case's public call with a GPU's settings, and price it for an H100."""
    data = case.data.load(folder)
    with pretending(
        lambda backend, function, given, static: run_here(backend, function, *given, **static)
    ):
        task = TASKS[case.task][0](case, ours("gpu"), data)
    recording = Recording(task.run)
    answer, costs, total = _answer(task), recording.costs, Cost()
    costs[Place("the host")]["host_s"] = min(recording.host_seconds() for _ in range(_REPEATS))
    for cost in costs.values():
        total.add(cost)
    return {
        **_counts(total),
        "bytes_up": round(total["bytes_up"]),
        "bytes_down": round(total["bytes_down"]),
        "host_s": total["host_s"],
        "estimate_s": total.seconds,
        "parts_s": total.parts(),
        **answer,
        **(_details(costs) if has_details else {}),
    }
