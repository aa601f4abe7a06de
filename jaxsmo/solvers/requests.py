"""The kernel work that one problem asks of the block driver.

A `Decomposition` runs as a generator. It yields requests, so that the driver can serve those of
many problems together, and is sent their results.
"""

from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from jaxsmo._util.arrays import Floats, Indices
from jaxsmo.engines.blocks import Block
from jaxsmo.gram.base import MatVec, merged
from jaxsmo.solvers.shrinking import PendingUpdate


class Request(NamedTuple):
    """A `Block`, answered by a `SolvedBlock`, or products, answered by a list of vectors."""

    work: Block | list[MatVec]
    is_exact: bool  # whether it needs float64 kernel values


class SolvedBlock(NamedTuple):
    """Where the inner loop left a block."""

    beta: Floats
    errors: Floats
    steps: int
    matrix: Floats | None  # the block's kernel values, if it asked for them


# A computation that yields requests for kernel work on its way to a result of type T.
type Requesting[T] = Generator[Request, Any, T]


class Products:
    """Asks for products over a problem's variables, reading a row once even if two share it."""

    def __init__(self, sample: Indices) -> None:
        self._sample, self._has_repeats = sample, np.bincount(sample).max() > 1

    def each(self, updates: list[PendingUpdate], *, is_exact: bool) -> Requesting[list[Floats]]:
        """Return K[variables, changed] @ change for each update."""
        products, expansions = [], []
        for variables, changed, change in updates:
            rows, columns = self._sample[variables], self._sample[changed]
            expansion: Indices | slice = slice(None)
            if self._has_repeats:
                rows, expansion = np.unique(rows, return_inverse=True)
                columns, change = merged(columns, change)
            products.append(MatVec(rows, columns, change))
            expansions.append(expansion)
        answers = yield Request(products, is_exact)
        return [answer[expansion] for answer, expansion in zip(answers, expansions, strict=True)]

    def one(self, update: PendingUpdate, *, is_exact: bool) -> Requesting[Floats]:
        return (yield from self.each([update], is_exact=is_exact))[0]
