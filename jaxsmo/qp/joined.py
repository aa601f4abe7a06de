"""Many problems or solutions that lie end to end in shared arrays.

They can be read as lists. A fit with thousands of tiny problems has no time for that, and works on
the arrays.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from jaxsmo._util.arrays import Indices
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution


def edges_of(sizes: Sequence[int] | Indices) -> Indices:
    """Return where each of some runs starts, and then where the last one stops."""
    return np.cumulative_sum(np.asarray(sizes), include_initial=True)


class _Joined[T](Sequence[T]):
    """Item i has the variables of `whole` from `edges[i]` to `edges[i + 1]`.

    Every field of `whole` that is not over the variables has a leading axis for the items.
    """

    def __init__(self, whole: T, edges: Indices) -> None:
        self.whole, self.edges = whole, edges

    def _item(self, number: int, span: slice) -> T:
        raise NotImplementedError

    @cached_property
    def _items(self) -> list[T]:
        spans = (slice(*ends) for ends in pairwise(self.edges.tolist()))
        return [self._item(number, span) for number, span in enumerate(spans)]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)


class Problems(_Joined[DualProblem]):
    """Host problems with the same number of groups."""

    @classmethod
    def cut(cls, whole: DualProblem, edges: Indices) -> Self:
        """Make a problem of each run of the variables of one."""
        unit, margin = (np.repeat([field], len(edges) - 1, 0) for field in whole[6:])
        return cls(whole._replace(unit=unit, margin_weights=margin), edges)

    @classmethod
    def of(cls, problems: Sequence[DualProblem]) -> Self:
        if isinstance(problems, cls):
            return problems
        fields = list(zip(*problems, strict=True))
        vectors = (np.concatenate(parts, axis=-1) for parts in fields[:6])
        whole = DualProblem._make([*vectors, *map(np.array, fields[6:])])
        return cls(whole, edges_of(sizes_of(problems)))

    def _item(self, number: int, span: slice) -> DualProblem:
        *vectors, unit, margin = self.whole
        return DualProblem._make([*(v[..., span] for v in vectors), unit[number], margin[number]])


class Solutions(_Joined[Solution]):
    @classmethod
    def of(cls, solutions: Sequence[Solution]) -> Self:
        if isinstance(solutions, cls):
            return solutions
        betas, *rest = zip(*solutions, strict=True)
        whole = Solution(np.concatenate(betas), *map(np.array, rest))
        return cls(whole, edges_of([*map(len, betas)]))

    def _item(self, number: int, span: slice) -> Solution:
        beta, *rest, status = self.whole
        return Solution._make([beta[span], *(field[number] for field in rest), int(status[number])])


def sizes_of(problems: Sequence[DualProblem]) -> list[int]:
    """Return each problem's number of variables."""
    if isinstance(problems, Problems):
        return list(np.diff(problems.edges).tolist())
    return [len(problem.sample) for problem in problems]


def field_of(problems: Sequence[DualProblem], name: str) -> Any:
    """Return the `sample` or the `unit` of all the problems, end to end."""
    if isinstance(problems, Problems):
        return getattr(problems.whole, name)
    return np.hstack([getattr(problem, name) for problem in problems])
