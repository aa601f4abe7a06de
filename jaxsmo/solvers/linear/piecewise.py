"""Nonlinear conjugate gradients for a batch of convex, piecewise quadratic functions of θ.

A function's slope downhill is Aᵀβ − penalty · θ plus a constant, where each variable β is a clipped
linear function of its score Aθ. The code runs in NumPy, and traces into one JAX program. A number
that each problem has is a (p, 1) column.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import lax

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.gram.design import Design, dot

# A line search ends when only this share of the slope is left, or after so many trials.
_FLAT, _TRIALS = 0.1, 40
# A minimisation stops after so many steps, or when only this share of its decrement is left, so
# that the caller can shrink the problem and refresh it in float64.
MOST_STEPS, _REDUCTION = 60, 1e-4


def _while[T: tuple[Any, ...]](
    goes_on: Callable[[T], AnyArray], body: Callable[[T], T], state: T
) -> T:
    if namespace(state[0]) is not np:
        return lax.while_loop(goes_on, body, state)
    while goes_on(state):
        state = body(state)
    return state


class Ramps(NamedTuple):
    """(p, m) variables β = clip(push), whose push falls by `stiffness` for each unit of score."""

    beta: AnyArray
    push: AnyArray
    stiffness: AnyArray
    lower: AnyArray
    upper: AnyArray

    def pushed(self, push: AnyArray) -> Ramps:
        xp = namespace(push)  # NumPy's `clip` takes three times as long
        return Ramps(xp.minimum(xp.maximum(push, self.lower), self.upper), push, *self[2:])

    @property
    def is_free(self) -> AnyArray:
        return self.beta == self.push


class _Trial(NamedTuple):
    length: AnyArray
    slope: AnyArray  # downhill, at that length
    low: AnyArray  # the minimum lies between these two lengths
    high: AnyArray
    ramps: Ramps
    trials: AnyArray


def line_search(
    ramps: Ramps,
    scores: AnyArray,
    slope: AnyArray,
    curvature: AnyArray,
    first: float | None = None,
) -> tuple[AnyArray, Ramps]:
    """Return how far to go along directions that have these `scores`, and the ramps there.

    `slope` is the function's downhill at the start, and `curvature` that of the penalty alone. The
    trials follow Newton's method, unless the `first` is given.
    """
    xp, falls = namespace(scores), ramps.stiffness * scores
    at_start, zero = dot(ramps.beta, scores), xp.zeros_like(slope)

    def is_open(trial: _Trial) -> AnyArray:
        return (slope > 0) & (xp.abs(trial.slope) > _FLAT * slope)

    def tried(last: _Trial, guess: AnyArray) -> _Trial:
        length = xp.where(is_open(last), guess, last.length)
        there = ramps.pushed(ramps.push - length * falls)
        left = slope - length * curvature + (dot(there.beta, scores) - at_start)
        low, high = xp.where(left > 0, length, last.low), xp.where(left < 0, length, last.high)
        return _Trial(length, left, low, high, there, last.trials + 1)

    def refined(last: _Trial) -> _Trial:
        length, left, low, high, there, _ = last
        newton = length + left / (curvature + dot(falls * there.is_free, scores))
        # The minimum can be many powers of ten away.
        middle = xp.where(high < xp.inf, xp.maximum(xp.sqrt(low * high), high / 16), 1 + 8 * low)
        return tried(last, xp.where((low < newton) & (newton < high), newton, middle))

    start = _Trial(zero, slope, zero, zero + xp.inf, ramps, np.int32(0))
    start = refined(start) if first is None else tried(start, zero + first)
    end = _while(lambda trial: is_open(trial).any() & (trial.trials < _TRIALS), refined, start)
    return end.length, end.ramps


class Preconditioner(Protocol):
    @property
    def is_exact(self) -> bool:
        """Whether it is the Hessian itself, so that each step is Newton's."""

    def solve(self, slopes: AnyArray, ramps: Ramps) -> AnyArray:
        """Divide (p, d + g) slopes by something like the Hessian."""


def residual_of(slopes: AnyArray, penalty: AnyArray) -> AnyArray:
    """Return the decrement that the penalty alone would give, which bounds the true one."""
    return dot(slopes, slopes / (penalty + (penalty == 0))) / 2


class Goal(NamedTuple):
    """When a minimisation may stop: at either of the two."""

    decrement: AnyArray  # ½ slopeᵀ Hessian⁻¹ slope, which is about the way left to the minimum
    residual: AnyArray  # see `residual_of`


class Descent(NamedTuple):
    shift: AnyArray  # (p, d + g) of θ
    ramps: Ramps
    pull: AnyArray  # (p, d + g) the slopes less Aᵀβ
    slopes: AnyArray  # (p, d + g)
    direction: AnyArray  # (p, d + g) of the next step
    decrement: AnyArray
    steps: AnyArray  # ()


def minimise(
    design: Design,
    ramps: Ramps,
    slopes: AnyArray,
    penalty: AnyArray,
    precondition: Callable[[AnyArray, Ramps], Preconditioner],
    goal: Goal,
) -> Descent:
    """Go downhill from a point with these `slopes`, until half of the problems meet the `goal`.

    The steps are in the dtype of the design. Everything is measured from the start, so float32
    keeps its relative precision however near the minimum that is.
    """
    xp, dtype, start = namespace(slopes), design.groups.dtype, ramps.beta
    push, lower, upper = ((x - start).astype(dtype) for x in (ramps.push, ramps.lower, ramps.upper))
    ramps = Ramps(xp.zeros_like(push), push, ramps.stiffness.astype(dtype), lower, upper)
    slopes, penalty = slopes.astype(dtype), penalty.astype(dtype)
    preconditioner = precondition(penalty, ramps)
    direction = preconditioner.solve(slopes, ramps)
    decrement = dot(direction, slopes) / 2
    enough = xp.maximum(goal.decrement, _REDUCTION * decrement)

    def goes_on(now: Descent) -> AnyArray:
        is_open = (now.decrement > enough) & (residual_of(now.slopes, penalty) > goal.residual)
        return (now.steps == 0) | ((2 * is_open.sum() >= len(slopes)) & (now.steps < MOST_STEPS))

    def step(now: Descent) -> Descent:
        direction, resistance = now.direction, penalty * now.direction
        length, ramps = line_search(
            now.ramps,
            design.times(direction),
            dot(direction, now.slopes),
            dot(direction, resistance),
            first=1.0 if preconditioner.is_exact else None,
        )
        pull = now.pull - length * resistance
        slopes = design.transposed_times(ramps.beta)
        slopes += pull
        following = preconditioner.solve(slopes, ramps)
        decrement = dot(following, slopes) / 2
        if not preconditioner.is_exact:  # Polak and Ribière's rule
            kept = (decrement - dot(following, now.slopes) / 2) / now.decrement
            following += xp.where(kept > 0, kept, 0) * direction
        shift = now.shift + length * direction
        return Descent(shift, ramps, pull, slopes, following, decrement, now.steps + 1)

    first = Descent(xp.zeros_like(slopes), ramps, slopes, slopes, direction, decrement, np.int32(0))
    return _while(goes_on, step, first)
