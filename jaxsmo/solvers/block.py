"""The block driver: serves the kernel work that each problem's `Decomposition` asks for.

The problems are dealt into batches, which run on threads. The problems of a batch advance in step,
so that their blocks share a call and their products share kernel values.
"""

from functools import partial
from typing import Any

import numpy as np

from jaxsmo._util.threads import mapper
from jaxsmo.engines import blocks
from jaxsmo.engines.cpu.sharing import share_values
from jaxsmo.engines.source import Source
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution
from jaxsmo.solvers.decomposition import Decomposition
from jaxsmo.solvers.plan import stays_in_float64
from jaxsmo.solvers.requests import Request, SolvedBlock
from jaxsmo.solvers.settings import Settings


def solve(
    source: Source,
    problems: dict[int, DualProblem],
    settings: Settings,
    *,
    begun: dict[int, Solution],
) -> dict[int, Solution]:
    """Solve and verify problems of any size. One that another path has `begun` is continued."""
    fast, exact, scale = source.fast, source.exact, source.rounding_scale
    sizes = [len(problem.sample) for problem in problems.values()]
    if stays_in_float64(source, sizes, has_solved_others=bool(begun)):
        fast = exact
    sharing = share_values(source, fast, problems, settings.cache_bytes)

    def decomposition(number: int) -> Decomposition:
        problem, steps = problems[number], 0
        if number in begun:
            problem, steps = problem._replace(start=begun[number].beta), int(begun[number].steps)
        return Decomposition(
            problem,
            settings,
            scale=scale[problem.sample],
            diagonal=lambda: source.diagonal[problem.sample],
            dtype=fast.dtype,
            steps=steps,
            keeps_blocks_small=sharing.fills_on_demand,
            note=partial(settings.note, number),
            finish=partial(settings.finish, number),
        )

    def solve_group(group: list[int]) -> dict[int, Solution]:
        gram = sharing.gram_for(group)
        grams = {False: gram, True: gram if fast is exact else exact}
        solvers = {number: decomposition(number) for number in group}
        runs = {number: solver.run() for number, solver in solvers.items()}
        solutions: dict[int, Solution] = {}
        requests: dict[int, Request] = {}
        answers: dict[int, Any] = dict.fromkeys(group)
        with np.errstate(all="ignore"):  # An unbounded problem ends with infinities.
            while True:
                for number, answer in answers.items():
                    try:
                        requests[number] = runs[number].send(answer)
                    except StopIteration as end:
                        solutions[number] = end.value
                        requests.pop(number, None)
                        settings.follow(number, None)
                        settings.report(1, float(end.value.gap))
                    else:
                        settings.follow(number, solvers[number].course)
                if not requests:
                    return solutions
                answers = {}
                for is_exact, works in _next_turn(requests, solvers).items():
                    is_block = isinstance(next(iter(works.values())), blocks.Block)
                    answers |= (_solve_blocks if is_block else _multiply)(grams[is_exact], works)

    solved: dict[int, Solution] = {}
    with mapper(sharing.threads) as each:
        for ends in each(solve_group, sharing.groups):
            solved |= ends
    return solved


def _next_turn(
    requests: dict[int, Request], solvers: dict[int, Decomposition]
) -> dict[bool, dict[int, Any]]:
    """Return the work to serve now, which is all of one kind, by whether it needs float64."""
    # The remedies for slow convergence hold large matrices, so such problems go one at a time.
    slow = [number for number in requests if solvers[number].progress.is_slow]
    ready = sorted(requests.keys() - slow[1:])
    # Products go first, so that the blocks of all the open problems then go in one call.
    products = [number for number in ready if not isinstance(requests[number].work, blocks.Block)]
    turn: dict[bool, dict[int, Any]] = {}
    for number in products or ready:
        turn.setdefault(requests[number].is_exact, {})[number] = requests[number].work
    return turn


def _multiply(gram: Gram, requests: dict[int, list[MatVec]]) -> dict[int, Any]:
    results = iter(gram.times_each([p for products in requests.values() for p in products]))
    return {number: [next(results) for _ in products] for number, products in requests.items()}


def _solve_blocks(gram: Gram, requests: dict[int, blocks.Block]) -> dict[int, Any]:
    lengths = {number: len(block.problem.sample) for number, block in requests.items()}
    answers = {}
    for call in blocks.into_calls(gram.backend, lengths, are_whole=False):
        _, end, matrices = blocks.solve(gram, [requests[number] for number in call.numbers], call)
        for place, number in enumerate(call.numbers):
            used = place, slice(lengths[number])
            answers[number] = SolvedBlock(
                end.beta[used], end.errors[used], int(end.steps[place]), matrices[place]
            )
    return answers
