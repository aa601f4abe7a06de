"""Small problems, whose variables all fit in one working set. They need no decomposition.

Each is solved and judged in float64 by one run of the inner loop, and many share a call. One that
converges too slowly for that comes back as `RUNNING`, and the block driver takes it over.
"""

from collections.abc import Iterator

import numpy as np

from jaxsmo._util.arrays import Floats, fitting, padded
from jaxsmo._util.threads import free_cores, mapper, side_by_side
from jaxsmo.engines import blocks, tiny
from jaxsmo.engines.cpu import pairs
from jaxsmo.engines.cpu.sharing import stored_if_cheaper
from jaxsmo.engines.source import Source
from jaxsmo.engines.stored_dots import whole_matrix
from jaxsmo.engines.tuning import HOST_DRIVERS
from jaxsmo.qp.joined import Problems, Solutions, edges_of
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import AIM, Solution, conclude_from_fresh_errors, unstacked
from jaxsmo.solvers.ill_conditioned.progress import BLOCK_STEPS
from jaxsmo.solvers.settings import Settings

# A thread takes up to this many calls at a time: enough to spread the cost of handing them over,
# and few enough to stop promptly.
_CALLS_PER_JOB = 4


def _step_limit(size: int, settings: Settings, spent: int = 0) -> int:
    return int(min(BLOCK_STEPS * size, max(settings.steps_allowed - spent, 0)))


def solve(
    source: Source,
    problems: dict[int, DualProblem],
    settings: Settings,
    *,
    begun: dict[int, Solution],
) -> dict[int, Solution]:
    """Solve problems that share the kernel of `source`, continuing any that another has `begun`."""
    problems = {
        number: problem._replace(start=begun[number].beta) if number in begun else problem
        for number, problem in problems.items()
    }
    lengths = {number: len(problem.sample) for number, problem in problems.items()}
    calls = blocks.into_calls(source.exact.backend, lengths, are_whole=True)
    values = sum(len(call.numbers) * call.size**2 for call in calls)
    gram = stored_if_cheaper(source, list(problems.values()), values, settings.cache_bytes)
    scale, tol = source.rounding_scale, settings.tol
    is_long = sum(length**2 for length in lengths.values()) > HOST_DRIVERS.threaded_values
    threads = free_cores(source.workers) if is_long else 1
    # With few calls, each is a job of its own, or one thread would idle at the end.
    step = _CALLS_PER_JOB if len(calls) > threads * _CALLS_PER_JOB**2 else 1
    jobs = [calls[first : first + step] for first in range(0, len(calls), step)]

    def solve_calls(job: list[blocks.Call]) -> dict[int, Solution]:
        ends: dict[int, Solution] = {}
        for call in job:
            spent = [int(begun[n].steps) if n in begun else 0 for n in call.numbers]
            own = [problems[n] for n in call.numbers]
            limit = _step_limit(call.size, settings, max(spent))
            whole = [blocks.Block(problem, None, AIM * tol, 0, limit) for problem in own]
            batch, (beta, errors, steps, *_), _ = blocks.solve(gram, whole, call)
            steps = steps + padded(np.array(spent), len(steps))
            with np.errstate(all="ignore"):  # An unbounded problem ends with infinities.
                judged = conclude_from_fresh_errors(
                    batch, beta, errors, scale=scale[batch.sample], tol=tol, steps=steps
                )
            ends.update(zip(call.numbers, unstacked(judged, own), strict=True))
        return settings.published(ends)

    with mapper(min(threads, len(jobs))) as each:
        return {number: end for ends in each(solve_calls, jobs) for number, end in ends.items()}


def solve_tiny(source: Source, problems: Problems, settings: Settings) -> Solutions:
    """Solve many tiny problems from one stored matrix, by a program that suits every kernel."""
    matrix, scale, sizes = whole_matrix(source), source.rounding_scale, np.diff(problems.edges)
    size = fitting(sizes.max(), HOST_DRIVERS.pair_sizes)
    is_long = size * problems.edges[-1] > HOST_DRIVERS.threaded_pairs
    threads = free_cores(source.workers) if is_long else 1

    def solve_call(call: slice) -> Solution:
        work, limit = (source.backend, matrix, scale, problems, call), _step_limit(size, settings)
        end = pairs.solve(*work, size=size, tol=settings.tol, limit=limit)
        settings.published_together(call.start, Solutions(end, edges_of(sizes[call])))
        return end

    calls = pairs.into_calls(problems.edges, -(-len(problems) // threads))
    ends = zip(*side_by_side(solve_call, calls, threads), strict=True)
    return Solutions(Solution(*map(np.concatenate, ends)), problems.edges)


def solve_and_score(
    source: Source, elements: list[tiny.Element], settings: Settings
) -> Iterator[tuple[Solution, Floats]]:
    """Yield the solutions of a search's tiny problems, each with its Kβ at the scored rows."""
    size = tiny.padded_size(source.backend, elements)
    for results in tiny.solve(source, elements, size, settings.tol, _step_limit(size, settings)):
        settings.report(len(results), max(float(end.gap) for end, _ in results))
        yield from results
