"""The block driver: advances a batch of problems in step, over one source of kernel values."""

from collections import defaultdict
from typing import Any

from jaxsmo.engines.blocks import Block, Lanes, lane_count, padded_size
from jaxsmo.gram.base import Gram, MatVec
from jaxsmo.qp.solution import Solution
from jaxsmo.solvers.decomposition import Track
from jaxsmo.solvers.requests import Request, Solved
from jaxsmo.solvers.working_set import BLOCK_SIZES


def _serve_products(gram: Gram, requests: dict[int, list[MatVec]]) -> dict[int, Any]:
    results = iter(gram.times_each([p for products in requests.values() for p in products]))
    return {number: [next(results) for _ in products] for number, products in requests.items()}


def _serve_blocks(gram: Gram, requests: dict[int, Block]) -> dict[int, Any]:
    backend, by_size = gram.backend, defaultdict(list)
    for number, block in requests.items():
        by_size[padded_size(backend, len(block.problem.sample), BLOCK_SIZES)].append(number)
    if not backend.is_cpu:  # there a call costs more than padding
        by_size = defaultdict(list, {max(by_size): list(requests)})
    answers = {}
    for size, waiting in by_size.items():
        count = lane_count(backend, size, len(waiting))
        for first in range(0, len(waiting), count):
            numbers = waiting[first : first + count]
            blocks = [requests[number] for number in numbers]
            samples = [block.problem.sample for block in blocks]
            is_complete = any(block.wants_matrix for block in blocks)
            lanes = Lanes(gram, samples, count, size, is_complete=is_complete)
            _, end = lanes.solve(blocks)
            for lane, (number, block) in enumerate(zip(numbers, blocks, strict=True)):
                used = slice(len(block.problem.sample))
                matrix = lanes.matrix(lane)[used, used].copy() if block.wants_matrix else None
                answers[number] = Solved(
                    end.beta[lane, used], end.errors[lane, used], int(end.steps[lane]), matrix
                )
            lanes.close()
    return answers


def _turn(request: Request) -> int:
    """Blocks wait for ordinary products, so that every open problem's block goes in one call."""
    return 1 if isinstance(request.work, Block) else 2 * request.is_patient


def run_tracks(tracks: list[Track], fast: Gram, exact: Gram) -> list[Solution]:
    """Serve the tracks' requests until each has its solution. A finished one costs nothing more."""
    courses = [track.run() for track in tracks]
    solutions: dict[int, Solution] = {}
    requests: dict[int, Request] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(tracks)))
    while True:
        for number, answer in answers.items():
            try:
                requests[number] = courses[number].send(answer)
            except StopIteration as end:
                solutions[number] = end.value
                requests.pop(number, None)
                tracks[number].settings.report(1, float(end.value.gap))
        if not requests:
            return [solutions[number] for number in range(len(tracks))]
        # Remedies for crawling hold large matrices, so such problems go one at a time.
        crawling = [number for number in requests if tracks[number].crawl.is_crawling]
        ready = {number: requests[number] for number in sorted(requests.keys() - crawling[1:])}
        turn = min(map(_turn, ready.values()))
        answers = {}
        for is_exact, gram in ((False, fast), (True, exact)):
            works: dict[int, Any] = {
                number: request.work
                for number, request in ready.items()
                if request.is_exact == is_exact and _turn(request) == turn
            }
            if works:
                answers |= (_serve_blocks if turn == 1 else _serve_products)(gram, works)
