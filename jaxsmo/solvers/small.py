"""Problems small enough to be one block: solved and judged in float64, many to a call."""

import itertools
from collections import defaultdict

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.engines.blocks import Block, Lanes, are_alike, padded_size
from jaxsmo.engines.cpu.store import SIDE
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import Gram
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.rounding import gap_rounding
from jaxsmo.qp.solution import AIM, Solution, conclude, unstacked
from jaxsmo.solvers.ill_conditioned.progress import BLOCK_STEPS
from jaxsmo.solvers.settings import Settings

WHOLE_SIZES = (128, 256, 384, 512, 768, 1024, 1280, 1536)
# Problems over the same rows that repay computing all of their values.
_SHARERS = 3


def is_small(source: Source, count: int) -> bool:
    """Whether so many variables can be solved whole. For more, blocks need fewer values."""
    return count <= WHOLE_SIZES[-1] or (count <= SIDE and source.exact.is_narrow)


def by_size(gram: Gram, problems: dict[int, DualProblem]) -> dict[int, list[int]]:
    """Group the numbers of small problems by their padded size."""
    groups: dict[int, list[int]] = defaultdict(list)
    for number, problem in problems.items():
        groups[padded_size(gram.backend, len(problem.sample), WHOLE_SIZES)].append(number)
    if gram.is_narrow:  # a short problem costs no more in a long lane, so it fills a spare one
        for longer, size in itertools.combinations(sorted(groups, reverse=True), 2):
            spare = -len(groups[longer]) % (SIDE // longer)
            groups[longer] += groups[size][:spare]
            del groups[size][:spare]
    return {size: numbers for size, numbers in groups.items() if numbers}


def solve_whole(
    gram: Gram,
    scale: Floats,
    count: int,
    size: int,
    problems: list[DualProblem],
    settings: Settings,
) -> list[Solution]:
    """Solve problems of at most `size` variables, `count` to a call.

    One that is not done has status `RUNNING`.
    """
    solutions: list[Solution] = []
    samples, lanes = [problem.sample for problem in problems], None
    for first in range(0, len(problems), count):
        some = problems[first : first + count]
        if lanes is None or not are_alike(samples[first - count : first + count]):
            if lanes is not None:
                lanes.close()
            is_common = len(samples[first:]) >= _SHARERS and are_alike(samples[first:][:_SHARERS])
            lanes = Lanes(gram, samples[first:][:count], count, size, is_complete=is_common)
        most = int(min(BLOCK_STEPS * size, settings.steps_allowed))
        batch, end = lanes.solve([Block(p, None, AIM * settings.tol, 0.0, most) for p in some])
        beta, errors, steps = end[:3]
        with np.errstate(all="ignore"):  # an unbounded problem ends with infinities
            floor = gap_rounding(batch, scale[batch.sample], beta)
            ends = conclude(batch, beta, errors, tol=settings.tol, rounding=floor, steps=steps)
        solutions += unstacked(ends, some)
    if lanes is not None:
        lanes.close()
    return solutions
