"""Problems small enough to be one block: solved and judged in float64, many to a call."""

from collections import defaultdict

import numpy as np

from jaxsmo.arrays import AnyArray, Floats, fitting
from jaxsmo.gram.base import Gram
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution, conclude
from jaxsmo.solvers import rounding
from jaxsmo.solvers.crawl import BLOCK_STEPS
from jaxsmo.solvers.lanes import Block, kernel_blocks, lane_count, solve_blocks
from jaxsmo.solvers.settings import Settings
from jaxsmo.solvers.track import AIM

WHOLE_SIZES = (64, 256, 384, 512, 768, 1024, 1280, 1536)


def by_size(problems: dict[int, DualProblem]) -> dict[int, list[int]]:
    """Group the numbers of the problems that are small enough, by their padded size."""
    groups = defaultdict(list)
    for number, problem in problems.items():
        if len(problem.sample) <= WHOLE_SIZES[-1]:
            groups[fitting(len(problem.sample), WHOLE_SIZES)].append(number)
    return groups


def solve_whole(
    gram: Gram, scale: Floats, problems: list[DualProblem], size: int, settings: Settings
) -> list[Solution]:
    """Solve problems of at most `size` variables. One that is not done has status `RUNNING`."""
    solutions: list[Solution] = []
    K: AnyArray = None
    sample = None
    while len(solutions) < len(problems):
        lanes = lane_count(gram.backend, size, len(problems) - len(solutions))
        allowed = settings.steps_allowed
        blocks = [
            Block(problem, None, AIM * settings.tol, 0.0, int(min(BLOCK_STEPS * size, allowed)))
            for problem in problems[len(solutions) : len(solutions) + lanes]
        ]
        if sample is None or not all(np.array_equal(b.problem.sample, sample) for b in blocks):
            gram.backend.recycle(K)
            K = kernel_blocks(gram, blocks, lanes, size)
            sample = blocks[0].problem.sample if len(K) == 1 else None
        batch, (beta, errors, steps) = solve_blocks(gram.backend, K, blocks, lanes)
        with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
            floor = rounding.gap_rounding(batch, scale[batch.sample], beta)
            ends = conclude(batch, beta, errors, tol=settings.tol, rounding=floor, steps=steps)
        for lane, block in enumerate(blocks):
            solution = Solution(*(field[lane] for field in ends))
            solutions.append(solution._replace(beta=solution.beta[: len(block.problem.sample)]))
    gram.backend.recycle(K)
    return solutions
