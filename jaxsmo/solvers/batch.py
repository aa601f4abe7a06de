"""Solves a batch of problems over the same rows, by following the stages of its plan."""

from collections.abc import Sequence
from dataclasses import replace

from jaxsmo._util.arrays import retain_freed_memory
from jaxsmo._util.threads import raise_if_cancelled
from jaxsmo.engines.source import Source
from jaxsmo.qp.joined import Problems
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, Status
from jaxsmo.solvers import block, on_device, small
from jaxsmo.solvers.linear import dual
from jaxsmo.solvers.plan import Path, plan_fit
from jaxsmo.solvers.settings import Settings


def solve(
    source: Source, problems: Sequence[DualProblem], settings: Settings
) -> Sequence[Solution]:
    """Solve host problems over the rows of `source`, each from its `start`, and verify each.

    A path may leave a problem out of its result, or return it as `RUNNING` with the progress that
    it made. Either way the problem goes on to the next stage that lists it.
    """
    retain_freed_memory()
    listener = settings.report

    def report(finished: int, gap: float) -> None:
        raise_if_cancelled()  # Another thread may have failed, or the user may have interrupted.
        listener(finished, gap)

    settings = replace(settings, report=report)
    ends: dict[int, Solution] = {}
    stages = plan_fit(source, problems, settings)
    if stages and stages[0].path is Path.TINY:  # It takes every problem, and keeps them in arrays.
        settings.explain(str(stages.pop(0)))
        together = small.solve_tiny(source, Problems.of(problems), settings)
        if (together.whole.status != Status.RUNNING).all():
            return together
        ends = dict(enumerate(together))
    for stage in stages:
        unsolved = {
            number: problems[number]
            for number in stage.problems
            if number not in ends or ends[number].status == Status.RUNNING
        }
        if not unsolved:
            continue
        settings.explain(str(stage._replace(problems=list(unsolved))))
        match stage.path:
            case Path.SMALL:
                ends |= small.solve(source, unsolved, settings, begun=ends)
            case Path.LINEAR:
                ends |= dual.solve(source.compressed(), unsolved, settings)
            case Path.DEVICE:
                ends |= on_device.solve(source, unsolved, settings)
            case Path.BLOCK:
                ends |= block.solve(source.compressed(), unsolved, settings, begun=ends)
            case Path.PAIRWISE:
                raise ValueError("The pairwise driver needs a rule: call `pairwise.solve`.")
    return [ends[number] for number in range(len(problems))]
