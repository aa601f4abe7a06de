"""A batch of linear SVMs over one design matrix, and a point of the proximal point method on them.

With errors e = target − Aθ, each problem minimises ½ θᵀ diag(penalty) θ + sumsᵀθ + Σ loss(e). The
hinge loss is the most that βe can be with β in a box from 0 to ±C. Its square is the most that
βe − β² / 4C can be in a box from 0 to ±∞. Regression has one variable of each sign for a row.

The functions here run in NumPy, and trace into JAX programs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import register_dataclass

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.gram.design import Design, dot
from jaxsmo.solvers.linear.piecewise import Ramps, line_search, residual_of

_TINY = float(np.finfo(float).tiny)


@register_dataclass
@dataclass(frozen=True)
class Problems:
    """p problems of m variables. The last two fields are shared."""

    target: AnyArray  # (p, m)
    lower: AnyArray  # (p, m)
    upper: AnyArray  # (p, m)
    cost: AnyArray  # (p, m) C times the row's weight
    sums: AnyArray  # (p, d + g) zero, or what each group's β must add up to
    penalty: AnyArray  # (d + g,) zero for an offset whose group's sum is fixed
    is_squared: bool = field(metadata={"static": True})

    def take(self, chosen: Any) -> Problems:
        return replace(self.placed(lambda part: part[chosen], np.asarray), sums=self.sums[chosen])

    def placed(self, variables: Callable[[Any], Any], weights: Callable[[Any], Any]) -> Problems:
        """Apply one function to each field over the variables, and another to those over θ."""
        own = {
            name: variables(getattr(self, name)) for name in ("target", "lower", "upper", "cost")
        }
        return replace(self, **own, sums=weights(self.sums), penalty=weights(self.penalty))


class Point(NamedTuple):
    """The ramps give the best β for these errors, with a penalty on leaving the anchor."""

    theta: AnyArray  # (p, d + g)
    errors: AnyArray  # (p, m)
    anchor: AnyArray  # (p, m)
    ramps: Ramps


class Widths(NamedTuple):
    """The smoothing widths, of which a squared loss supplies ½ by itself.

    A long row's is wider, or it would be too stiff for conjugate gradients.
    """

    usual: AnyArray  # (p, 1)
    excess: AnyArray  # (m,) or 1: see `Moments`

    def of(self, problems: Problems) -> AnyArray:
        """Return the part of each width that the anchor must supply."""
        widths = self.usual * self.excess
        return namespace(widths).maximum(widths - problems.is_squared / 2, 0)


def anchored(
    problems: Problems, theta: AnyArray, errors: AnyArray, beta: AnyArray, widths: Widths
) -> Point:
    """Anchor the variables at `beta`."""
    own = widths.of(problems)
    total = namespace(own).maximum(own + problems.is_squared / 2, _TINY)
    stiffness = problems.cost / total
    push = stiffness * errors + (own / total) * beta
    ramps = Ramps(beta, push, stiffness, problems.lower, problems.upper).pushed(push)
    return Point(theta, errors, beta, ramps)


def cold_point(problems: Problems, theta: AnyArray, widths: Widths) -> Point:
    """Start from a θ of zero."""
    return anchored(problems, theta, problems.target, 0 * problems.target, widths)


def warm_point(design: Design, problems: Problems, theta: AnyArray, widths: Widths) -> Point:
    """Start from θ, with the β that its errors call for, scaled so that they add up to about θ."""
    xp, errors = namespace(theta), problems.target - design.times(theta)
    if problems.is_squared:
        beta = (2 * problems.cost * errors).clip(problems.lower, problems.upper)
    else:  # a variable whose error is zero is taken to be in the middle of its box
        middle = (problems.lower + problems.upper) / 2
        beta = anchored(problems, theta, errors, middle, widths).ramps.beta
    has = dot(beta, problems.target - errors)
    needs = dot(theta, problems.penalty * theta + problems.sums)
    share = xp.where((has > needs) & (needs >= 0), needs / has, 1)
    return anchored(problems, theta, errors, share * beta, widths)


def reanchored(problems: Problems, point: Point, widths: Widths, is_new: AnyArray) -> Point:
    """Begin a new stage for some problems."""
    anchor = namespace(is_new).where(is_new, point.ramps.beta, point.anchor)
    return anchored(problems, point.theta, point.errors, anchor, widths)


def moved(
    design: Design, problems: Problems, point: Point, slopes: AnyArray, shift: AnyArray
) -> tuple[Point, AnyArray, AnyArray]:
    """Go along `shift` as far as all the variables allow.

    Return the point there, the length of the step, and the scores of a whole one.
    """
    shift = shift.astype(slopes.dtype)
    scores = design.times(shift)
    slope, curvature = dot(shift, slopes), dot(shift, problems.penalty * shift)
    length, ramps = line_search(point.ramps, scores, slope, curvature, first=1.0)
    theta, errors = point.theta + length * shift, point.errors - length * scores
    return Point(theta, errors, point.anchor, ramps), length, scores


def _per_cost(problems: Problems, beta: AnyArray) -> AnyArray:
    return beta / namespace(beta).maximum(problems.cost, _TINY)


def distance(problems: Problems, point: Point, widths: Widths) -> AnyArray:
    """Return the penalty on the distance of β from its anchor."""
    moves = point.ramps.beta - point.anchor
    return dot(widths.of(problems) * moves, _per_cost(problems, moves)) / 2


def slopes_at(problems: Problems, point: Point, sums: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the (p, d + g) slopes downhill, given the `sums` Aᵀβ, and the gap that they leave.

    That residual comes from θ not being the sum of rows that β gives.
    """
    penalty = problems.penalty
    slopes = sums - problems.sums - penalty * point.theta
    return slopes, residual_of(slopes, penalty)


def objective_and_slack(problems: Problems, point: Point) -> tuple[AnyArray, AnyArray]:
    """Return the objective, and the rest of the duality gap: β may not be best for these errors."""
    (theta, errors, _, ramps), xp = point, namespace(point.theta)
    dual = dot(ramps.beta, errors)
    if problems.is_squared:
        loss = dot(ramps.pushed(problems.cost * errors).beta, errors)
        dual -= dot(ramps.beta, _per_cost(problems, ramps.beta)) / 4
    else:
        loss = xp.maximum(problems.upper * errors, problems.lower * errors).sum(1, keepdims=True)
    return dot(theta, problems.penalty * theta / 2 + problems.sums) + loss, loss - dual
