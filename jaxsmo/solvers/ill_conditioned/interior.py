"""A fresh start for a slowly converging problem whose kernel matrix has low rank.

With unscaled columns or a huge C the dual is almost a linear programme, and any method that moves a
few variables at a time needs millions of moves. An interior-point method needs a few dozen steps
whatever the scaling, and with K = Z Zᵀ each costs only m · rank².
"""

import numpy as np

from jaxsmo._util.arrays import Floats
from jaxsmo.qp.problem import DualProblem, make_feasible

# The most steps, and the usual number, by which the cost is estimated.
_MOST_STEPS, USUAL_STEPS = 120, 50
# A step stops this share of the way to a bound.
_DAMPING = 0.995
# The products of slacks and multipliers are brought down by this factor.
_REDUCTION = 1e-20
# Whether a slack or its multiplier is vanishing is judged over the last such fall.
_LOOK_BACK = 1e3
# An infinite bound stands at this multiple of the largest variable so far.
_HORIZON = 1e4


def _longest_step(values: Floats, change: Floats) -> float:
    return float(1 / max(np.max(-change / values) / _DAMPING, 1))


def restart(Z: Floats, problem: DualProblem, beta: Floats, errors: Floats) -> Floats:
    """Return a feasible point near the optimum, exact at its bounds, given (m, rank) Z.

    `errors` are the exact ones at `beta`. The approximation Z Zᵀ is applied only to the move from
    there, so a second restart refines the first. This is Mehrotra's predictor and corrector.
    """
    horizon = _HORIZON * max(np.abs(beta).max(), 1 / np.max(Z * Z, initial=1.0))
    bounds = np.nan_to_num([problem.lower, problem.upper], posinf=horizon, neginf=-horizon)
    # The unknowns are the move of w = Zᵀβ, the offsets, and each bound's slack and multiplier.
    A = np.hstack([Z, problem.groups.T[:, problem.groups.any(1)]])
    is_w = np.arange(A.shape[1]) < Z.shape[1]
    unknowns, side = np.zeros(A.shape[1]), np.array([[1.0], [-1.0]])
    slacks = np.tile((bounds[1] - bounds[0]) / 2, (2, 1))
    multipliers = np.full(slacks.shape, np.abs(errors).mean() or 1.0)
    ridge = np.finfo(float).eps * np.einsum("mr,mr->m", Z, Z) + np.finfo(float).tiny ** 0.25
    first_product = (slacks * multipliers).mean()
    history = [(first_product, slacks / multipliers)]

    def position() -> Floats:
        is_low = slacks[0] < slacks[1]
        return np.asarray(np.where(is_low, bounds[0] + slacks[0], bounds[1] - slacks[1]))

    for _ in range(_MOST_STEPS):
        products = slacks * multipliers
        softness = 1 / ((multipliers / slacks).sum(0) + ridge)
        weighted = A * np.sqrt(softness)[:, None]
        normal = weighted.T @ weighted + np.diag(is_w)
        unit = 1 / np.sqrt(normal.diagonal())
        normal = normal * unit * unit[:, None] + 1e-15 * np.eye(len(unit))
        residual = errors - A @ unknowns
        mismatch = (position() - beta) @ A - is_w * unknowns
        aims = np.zeros_like(slacks)
        for is_corrector in (False, True):
            force = residual + (side * aims / slacks).sum(0)
            try:
                shift = unit * np.linalg.solve(normal, unit * ((softness * force) @ A + mismatch))
            except np.linalg.LinAlgError:  # rounding has swallowed the ridge: this is the end
                length = 0.0
                break
            slack_change = side * (softness * (force - A @ shift))
            change = (aims - multipliers * slack_change) / slacks - multipliers
            length = min(_longest_step(slacks, slack_change), _longest_step(multipliers, change))
            if not is_corrector:
                reached = (
                    (slacks + length * slack_change) * (multipliers + length * change)
                ).mean()
                aims = reached**3 / products.mean() ** 2 - length * slack_change * change
        if not length > 1e-8:
            break
        unknowns = unknowns + length * shift
        slacks, multipliers = slacks + length * slack_change, multipliers + length * change
        product = (slacks * multipliers).mean()
        while len(history) > 1 and history[1][0] > _LOOK_BACK * product:
            del history[0]
        if product < history[-1][0] / 10:
            history.append((product, slacks / multipliers))
        if product < _REDUCTION * first_product:
            break
    is_at_bound = (slacks / multipliers < history[0][1] / 3) & (slacks <= slacks[::-1])
    point = np.where(is_at_bound[0], bounds[0], np.where(is_at_bound[1], bounds[1], position()))
    return make_feasible(problem, point)
