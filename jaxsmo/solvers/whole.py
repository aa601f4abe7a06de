"""Problems small enough to be one block: solved and judged in float64, many to a call."""

from collections import defaultdict

import numpy as np

from jaxsmo.arrays import AnyArray, Floats, fitting
from jaxsmo.backend import Backend
from jaxsmo.gram.base import Gram
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, conclude
from jaxsmo.solvers import rounding
from jaxsmo.solvers.crawl import BLOCK_STEPS, SLOW_STEPS
from jaxsmo.solvers.device import Iterate
from jaxsmo.solvers.lanes import Block, kernel_blocks, solve_blocks
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.track import AIM

WHOLE_SIZES = (64, 128, 256, 384, 512, 768, 1024, 1280, 1536)
# A smaller problem gets this one's plain steps: they cost less than a second call.
_SMALLEST_SLOW = 256


def by_size(problems: dict[int, DualProblem]) -> dict[int, list[int]]:
    """Group the numbers of the problems that are small enough, by their padded size."""
    groups = defaultdict(list)
    for number, problem in problems.items():
        if len(problem.sample) <= WHOLE_SIZES[-1]:
            groups[fitting(len(problem.sample), WHOLE_SIZES)].append(number)
    return groups


def _solve_call(
    backend: Backend, K: AnyArray, lanes: int, problems: list[DualProblem], settings: Settings
) -> tuple[DualProblem, Iterate]:
    """Take plain steps, and then, if a problem proves slow, go on with leaps."""
    size, aim = K.shape[-1], AIM * settings.tol
    most = int(min(BLOCK_STEPS * size, settings.steps_allowed))
    plain = min(SLOW_STEPS * max(size, _SMALLEST_SLOW), most)
    blocks = [Block(problem, None, aim, 0.0, plain, may_leap=False) for problem in problems]
    batch, end = solve_blocks(backend, K, blocks, lanes)
    if end.steps.max() < plain or plain == most or not settings.steps_allowed:
        return batch, end
    blocks = [
        Block(problem._replace(start=beta[: len(problem.sample)]), None, aim, 0.0, most - plain)
        for problem, beta in zip(problems, end.beta, strict=False)
    ]
    last = solve_blocks(backend, K, blocks, lanes)[1]
    return batch, last._replace(steps=end.steps + last.steps)


def solve_whole(
    gram: Gram,
    scale: Floats,
    lanes: int,
    size: int,
    problems: list[DualProblem],
    settings: Settings,
) -> list[Solution]:
    """Solve problems of at most `size` variables. One that is not done has status `RUNNING`."""
    solutions: list[Solution] = []
    K: AnyArray = None
    sample = None
    for first in range(0, len(problems), lanes):
        some = problems[first : first + lanes]
        if sample is None or not all(np.array_equal(p.sample, sample) for p in some):
            gram.backend.recycle(K)
            K = kernel_blocks(gram, [problem.sample for problem in some], lanes, size)
            sample = some[0].sample if len(K) == 1 else None
        batch, (beta, errors, steps) = _solve_call(gram.backend, K, lanes, some, settings)
        with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
            floor = rounding.gap_rounding(batch, scale[batch.sample], beta)
            ends = conclude(batch, beta, errors, tol=settings.tol, rounding=floor, steps=steps)
        for lane, problem in enumerate(some):
            solution = Solution(*(field[lane] for field in ends))
            solutions.append(solution._replace(beta=solution.beta[: len(problem.sample)]))
    gram.backend.recycle(K)
    return solutions
