"""Learns an estimator's C and kernel parameters by gradient steps on a cross-validated loss."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import check_cv
from tqdm import trange

from jaxsmo import kernels
from jaxsmo._util.arrays import Floats, as_dense, is_sparse, row_count
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.pure.arguments import PER_COLUMN
from jaxsmo.search.candidates import placed
from jaxsmo.search.held_out import HeldOutLoss, Loss, Setting, Unsolvable

# Adam then changes each value by up to a fifth at a step, and crosses a usual grid in forty.
_LEARNING_RATE = 0.2
# A value stays within e to this power of its start, so that a wild step cannot pose a vast C.
_REACH = 12.0
# The logistic slope that suits scores of ±1 on which one row in eight is wrong.
_FIRST_SLOPE = 2.0
# Gradients need dense rows: this many values are a gigabyte.
_MOST_DENSE_VALUES = 1 << 27

# A position holds the logarithm of each learned value, less that of its start.
Position = dict[str, Any]


class Tuned(NamedTuple):
    """What `tune` returns."""

    estimator: Any  # with the values of the step of lowest loss, fitted on all rows
    # "loss", "smo_steps" and each learned value, with one entry for the start and each step.
    history: dict[str, Floats]


def _logistic(scores: Array, signs: Array) -> Array:
    return jax.nn.softplus(-signs * scores)


def _squared(scores: Array, targets: Array) -> Array:
    return (scores - targets) ** 2


def _first_kernel(model: BaseSVM, X: Any, weight: Floats, per_column: bool) -> kernels.Kernel:
    kernel = inputs.make_kernel(model, X, weight)
    if not isinstance(kernel, kernels.Kernel):
        raise ValueError(
            "tune differentiates the kernel, so kernel must be a formula's name or one of "
            "jaxsmo.kernels; wrap a JAX function in kernels.Function."
        )
    if per_column:
        scaled = [part for part in kernels.parts(kernel) if isinstance(part, PER_COLUMN)]
        if not scaled:
            raise ValueError("per_column needs an RBF, Laplacian or chi-squared kernel.")
        for part in scaled:
            part.gamma = np.broadcast_to(part.gamma, X.shape[1])
    return kernel.astype(np.float64)


def _dense(X: Any) -> Floats:
    if is_sparse(X) and X.shape[0] * X.shape[1] > _MOST_DENSE_VALUES:
        raise ValueError(
            f"tune makes a sparse X dense, up to {_MOST_DENSE_VALUES:,} values; X has shape "
            f"{X.shape}. Use GridSearchCV."
        )
    return as_dense(X)


def _named(setting: Setting) -> dict[str, Any]:
    """Name the leaves as `set_params` would; one that it cannot reach gets its number."""
    leaves, structure = jax.tree.flatten(setting.kernel)
    marks = [object() for _ in leaves]
    names = {id(v): name for name, v in jax.tree.unflatten(structure, marks).get_params().items()}
    return {"C": setting.C, "slope": setting.slope} | {
        f"kernel__{names.get(id(marks[number]), number)}": leaf
        for number, leaf in enumerate(leaves)
    }


class _Objective:
    """The loss as a function of a `Position`, in a unit that suits any optimiser's defaults."""

    def __init__(self, held_out: HeldOutLoss, start: Setting, unit: float) -> None:
        self.held_out, self._start, self._unit = held_out, start, unit
        self._last: tuple[bytes, tuple[float, Position]] | None = None

    def setting(self, position: Position) -> Setting:
        C, slope, *leaves = (
            value * np.exp(np.clip(np.asarray(position.get(name, 0.0)), -_REACH, _REACH))
            for name, value in _named(self._start).items()
        )
        return Setting(C, jax.tree.unflatten(jax.tree.structure(self._start.kernel), leaves), slope)

    def evaluate(self, position: Position) -> tuple[float, Position]:
        """Return the loss and its gradient. A line search has often just asked for the same."""
        if not all(np.isfinite(place).all() for place in position.values()):
            raise Unsolvable("The optimizer's step is not finite.")
        key = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(position))
        if self._last is None or self._last[0] != key:
            with jax.disable_jit(False):
                value, gradient = self.held_out(self.setting(position))
            slopes = {
                name: _named(gradient)[name] * (np.abs(place) < _REACH) / self._unit
                for name, place in position.items()
            }
            if not all(np.isfinite(part).all() for part in (value, *slopes.values())):
                raise Unsolvable("The loss or its gradient is not finite.")
            self._last = key, (value / self._unit, slopes)
        return self._last[1]

    def value_function(self) -> Callable[[Position], Any]:
        """Return the loss in the form that optax's line searches call and differentiate."""
        value = jax.custom_vjp(lambda position: jax.numpy.asarray(self.evaluate(position)[0]))
        value.defvjp(
            lambda position: jax.tree.map(jax.numpy.asarray, self.evaluate(position)),
            lambda slopes, weight: (jax.tree.map(lambda slope: weight * slope, slopes),),
        )
        return value


def _descend(
    objective: _Objective, position: Position, optimizer: Any, steps: int, verbose: bool
) -> list[tuple[float, int, Setting]]:
    """Return the loss, the solver's steps and the setting, at the start and after each step."""
    optimizer, value_fn = optax.with_extra_args_support(optimizer), objective.value_function()
    state, (value, gradient) = optimizer.init(position), objective.evaluate(position)
    visits = [(value, objective.held_out.steps, objective.setting(position))]
    for number in (bar := trange(steps, desc="tune", disable=not verbose)):
        try:
            # A line search loops in Python then, so that the solver gets concrete values.
            with jax.disable_jit():
                updates, state = optimizer.update(
                    gradient, state, position, value=value, grad=gradient, value_fn=value_fn
                )
            position = optax.apply_updates(position, updates)
            value, gradient = objective.evaluate(position)
        except Unsolvable as error:
            message = f"tune stopped after {number} of {steps} steps. {error}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
            break
        visits.append((value, objective.held_out.steps, objective.setting(position)))
        bar.set_postfix_str(f"loss={value:.4g}", refresh=False)
    return visits


def _with_setting(estimator: BaseSVM, setting: Setting, per_column: bool) -> BaseSVM:
    """Return an unfitted copy. A kernel that was named stays so, if a name can describe it."""
    kernel = jax.tree.map(lambda leaf: leaf if np.ndim(leaf) else float(leaf), setting.kernel)
    is_named = isinstance(estimator.kernel, str) and not per_column
    params = kernel.get_params() if is_named else {"kernel": kernel}
    if hasattr(estimator, "C"):
        params["C"] = float(estimator.C * setting.C)
    model: BaseSVM = clone(estimator).set_params(**params)
    return model


def tune(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    optimizer: Any = None,
    steps: int = 40,
    cv: Any = 5,
    groups: Any = None,
    sample_weight: Any = None,
    per_column: bool = False,
    loss: Loss | None = None,
    verbose: bool = False,
    device: str | None = None,
    n_devices: int = 1,
) -> Tuned:
    """Learn the C and the kernel parameters of an `SVC`, `NuSVC`, `SVR` or `NuSVR`.

    `optimizer`, by default `optax.adam(0.2)`, moves their logarithms from the estimator's values.
    `per_column` learns a gamma for each column. `cv` and `groups` are as in scikit-learn.

    `loss(scores, targets)` gives each held-out row's loss in JAX; a classifier's targets are ±1 in
    each binary problem. The default is the squared error over the variance of y, or the logistic
    loss with a learned slope. It is what was minimised, so judge the result on other rows.
    """
    if not isinstance(estimator, BaseSVM) or not (
        is_classifier(estimator) or is_regressor(estimator)
    ):
        raise ValueError(f"estimator must be jaxsmo's SVC, NuSVC, SVR or NuSVR; got {estimator!r}.")
    estimator = placed(estimator, device, n_devices)
    if not isinstance(steps, Integral) or int(steps) < 0:
        raise ValueError(f"steps must be a whole number, not negative; got {steps!r}.")
    optimizer = optax.adam(_LEARNING_RATE) if optimizer is None else optimizer
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer must be like optax.adam(0.2); got {optimizer!r}.")
    if not (loss is None or callable(loss)):
        raise ValueError(f"loss must be a function of scores and targets; got {loss!r}.")
    model, classifies = clone(estimator), is_classifier(estimator)
    inputs.check_parameters(model)
    if classifies:
        model.set_params(probability=False)
    rows = inputs.check_rows(model, X, reset=True)
    weight = inputs.check_weights(sample_weight, row_count(rows))
    targets = inputs.check_targets(model, y, len(weight), None if classifies else np.float64)
    kernel, rows = _first_kernel(model, rows, weight, per_column), _dense(rows)
    splits = check_cv(cv, targets, classifier=classifies).split(rows, targets, groups)
    default = _logistic if classifies else _squared
    held_out = HeldOutLoss(model, kernel, (rows, targets, weight), splits, loss or default)

    has_slope, unit = classifies and loss is None, 1.0
    if not classifies and loss is None:
        deviations = targets - np.average(targets, 0, weight)
        unit = float(np.average(deviations**2, 0, weight).mean()) or 1.0
    start = Setting(np.float64(1), kernel, np.float64(_FIRST_SLOPE if has_slope else 1))
    is_learned = {"C": np.isfinite(getattr(model, "C", np.inf)), "slope": has_slope}
    position = {n: np.zeros_like(v) for n, v in _named(start).items() if is_learned.get(n, True)}
    with held_out.backend.precise.scope():
        visits = _descend(_Objective(held_out, start, unit), position, optimizer, steps, verbose)
    if held_out.shortfall:
        warnings.warn(held_out.shortfall, ConvergenceWarning, stacklevel=2)

    losses, work, settings = zip(*visits, strict=True)
    history = {"loss": np.array(losses), "smo_steps": np.array(work)}
    history |= {name: np.array([_named(s)[name] for s in settings]) for name in position}
    if "C" in history:
        history["C"] *= model.C
    best = _with_setting(estimator, settings[int(np.argmin(losses))], per_column)
    return Tuned(best.fit(X, y, sample_weight), history)
