"""Validation of what the estimators are given, and the kernel that their parameters describe."""

import copy
import functools
import os
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array, column_or_1d

from jaxsmo import kernels
from jaxsmo._util.arrays import Floats, Matrix, is_sparse, row_squares
from jaxsmo.core.rules import as_rule
from jaxsmo.engines.source import Source
from jaxsmo.estimators.rows import check_rows as check_rows
from jaxsmo.estimators.rows import has_kernel_object as has_kernel_object
from jaxsmo.estimators.rows import is_clean
from jaxsmo.gram.remote import RemoteMatrix, on_host, row_moments
from jaxsmo.gram.sources import ASYMMETRY, AnyKernel, precomputed

_SCALED_KERNELS = {"rbf": kernels.RBF, "laplacian": kernels.Laplacian, "chi2": kernels.ChiSquared}
_PLAIN_KERNELS = {"linear": kernels.Linear, "cosine": kernels.Cosine, "tanimoto": kernels.Tanimoto}
KERNEL_NAMES = (*_PLAIN_KERNELS, *_SCALED_KERNELS, "poly", "sigmoid", "precomputed")

# scikit-learn's default for `probability`, which reaches us through its `get_params`.
_UNSET = "deprecated"
_CHUNK_VALUES = 1 << 18
# Squared norms within this factor of one keep their digits, and their sums cannot overflow.
_LARGEST_SQUARE = 1e300


def _is_number(value: Any, low: float, high: float = np.inf) -> bool:
    return isinstance(value, Real) and low <= float(value) < high


def _is_one_of(value: Any, options: Collection[str]) -> bool:
    return isinstance(value, str) and value in options


def _one_of(*options: str) -> tuple[Any, str]:
    return lambda value: _is_one_of(value, options), f"one of {options}"


_BOOLEAN = (lambda value: isinstance(value, bool | np.bool_), "True or False")
_OPTIONAL_POSITIVE = (
    lambda v: v is None or (isinstance(v, Real) and float(v) > 0),
    "positive or None",
)
_RULES: dict[str, tuple[Any, str]] = {
    "C": (lambda value: isinstance(value, Real) and float(value) > 0, "a positive number"),
    "nu": (lambda value: isinstance(value, Real) and 0 < float(value) <= 1, "in the range (0, 1]"),
    "epsilon": (lambda value: _is_number(value, 0), "a number that is not negative"),
    "tol": (lambda value: _is_number(value, 0) and value > 0, "a positive number"),
    "kernel": (
        lambda value: callable(value) or _is_one_of(value, KERNEL_NAMES),
        f"one of {KERNEL_NAMES}, a kernel object or a callable",
    ),
    "degree": (lambda value: isinstance(value, Integral) and int(value) >= 0, "a whole number"),
    "gamma": (
        lambda value: _is_number(value, 0) or _is_one_of(value, ("scale", "auto")),
        "'scale', 'auto' or a number that is not negative",
    ),
    "coef0": (
        lambda value: isinstance(value, Real) and np.isfinite(float(value)),
        "a finite number",
    ),
    "max_iter": (lambda value: isinstance(value, Integral) and int(value) >= -1, "-1 or a count"),
    "verbose": (lambda value: isinstance(value, Integral | np.bool_), "a boolean or a count"),
    "class_weight": (
        lambda value: value is None or isinstance(value, dict) or _is_one_of(value, ("balanced",)),
        "a dict, 'balanced' or None",
    ),
    "n_devices": (lambda v: isinstance(v, Integral) and (int(v) > 0 or v == -1), "-1 or a count"),
    "checkpoint": (lambda value: isinstance(value, str | os.PathLike | None), "a path or None"),
    "checkpoint_interval": (lambda value: _is_number(value, 0), "a number of seconds"),
    "cache_size": _OPTIONAL_POSITIVE,
    "max_time": _OPTIONAL_POSITIVE,
    "decision_function_shape": _one_of("ovr", "ovo"),
    "multi_class": _one_of("ovo", "ovr"),
    "solver": _one_of("auto", "block", "device", "pairwise"),
    "device": (
        lambda v: v is None or _is_one_of(v, ("cpu", "gpu", "tpu")),
        "None, 'cpu', 'gpu' or 'tpu'",
    ),
    "probability": (lambda v: _BOOLEAN[0](v) or _is_one_of(v, (_UNSET,)), _BOOLEAN[1]),
    **dict.fromkeys(("shrinking", "break_ties", "warm_start", "fit_intercept"), _BOOLEAN),
}
# Where the linear models differ.
_LINEAR_RULES: dict[str, tuple[Any, str]] = {
    "C": (lambda value: _is_number(value, 0) and value > 0, "a finite positive number"),
    "dual": (lambda v: _BOOLEAN[0](v) or _is_one_of(v, ("auto",)), "'auto', True or False"),
    "penalty": (_one_of("l2")[0], "'l2'. For penalty='l1', use scikit-learn's LinearSVC"),
    "multi_class": (
        _one_of("ovr")[0],
        "'ovr'. For 'ovo' use SVC(kernel='linear'), and for 'crammer_singer' scikit-learn's "
        "LinearSVC",
    ),
    "intercept_scaling": (lambda value: _is_number(value, 1e-100, 1e100), "a positive number"),
}


def store(model: Any, arguments: dict[str, Any]) -> None:
    """Keep a constructor's arguments as they are, which is all that it may do."""
    vars(model).update({k: v for k, v in arguments.items() if k not in ("self", "__class__")})


def is_linear_model(model: Any) -> bool:
    """Whether it is a `LinearSVC` or a `LinearSVR`, and not a kernel model."""
    return hasattr(model, "losses")


def wants_probability(model: Any) -> bool:
    return getattr(model, "probability", False) not in (False, _UNSET)


def check_values(model: Any, parameters: dict[str, Any]) -> None:
    """Raise a ValueError that names the first parameter with an unusable value."""
    rules = _RULES
    if is_linear_model(model):
        rules = rules | _LINEAR_RULES | {"loss": _one_of(*model.losses)}
    for name, value in parameters.items():
        if name in rules and not rules[name][0](value):
            raise ValueError(
                f"The {name!r} parameter of {type(model).__name__} must be {rules[name][1]}. "
                f"Got {value!r} instead."
            )


def check_parameters(model: Any) -> None:
    """Check the model's values, and that they go together."""
    check_values(model, vars(model))
    if is_linear_model(model):
        return
    as_rule(model.selection)
    if model.checkpoint is not None and (
        model.solver == "pairwise" or model.selection != "second_order"
    ):
        raise ValueError("checkpoint needs the block solver or the device engine.")
    if model.solver in ("block", "device") and model.selection != "second_order":
        raise ValueError("selection applies to solver='pairwise'; blocks use 'second_order'.")


def check_weights(sample_weight: Any, count: int, *, may_be_all_zero: bool = False) -> Floats:
    """Return (n,) weights, with negative ones at zero."""
    if sample_weight is None:
        return np.ones(count)
    if isinstance(sample_weight, Real):
        sample_weight = np.full(count, sample_weight)
    weight = check_array(
        on_host(sample_weight),
        ensure_2d=False,
        dtype=np.float64,
        ensure_min_samples=0,
        input_name="sample_weight",
    )
    if weight.shape != (count,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {count} rows.")
    if not (may_be_all_zero or (weight > 0).any()):
        raise ValueError("sample_weight must contain at least one positive, non-zero number.")
    return np.asarray(np.maximum(weight, 0))


def _variance(X: Matrix, weight: Floats) -> float:
    """Return the variance of all entries, with each row counted `weight` times."""
    total = weight.sum() * X.shape[1]
    if is_sparse(X):
        lengths = np.diff(X.indptr)
        counts = np.repeat(weight, lengths)
        values, counts = X.data[counts > 0], counts[counts > 0]
        zeros = (weight * (X.shape[1] - lengths)).sum()
        values = values if zeros else values - values[0]
        mean = (counts * values).sum() / total
        return float(((counts * (values - mean) ** 2).sum() + zeros * mean**2) / total)
    # Measured from one of the entries, a constant X has a variance of exactly zero.
    origin, step = X[np.array([weight.argmax()])][0, 0], max(_CHUNK_VALUES // X.shape[1], 1)
    if isinstance(X, RemoteMatrix):
        moments = np.array(X.moments(origin))
    else:
        moments = np.hstack(
            [row_moments(X[at : at + step], origin) for at in range(0, len(X), step)]
        )
    mean, square = (np.where(weight > 0, moments, 0) * weight).sum(1) / total
    return float(square - mean**2)


def make_kernel(model: Any, X: Any, weight: Floats) -> AnyKernel:
    """Build the kernel that the parameters describe; `gamma="scale"` honours the weights."""
    name, gamma = model.kernel, model.gamma
    if isinstance(name, kernels.Kernel):
        _check_kernel_object(name, X.shape[1])
        kernel = copy.deepcopy(name)
        for part in kernels.parts(kernel):
            if isinstance(part, kernels.Function):  # an old trace would keep what it closed over
                part.function = functools.partial(part.function)
            elif kernels.is_built_in(part):  # a forked child could not fetch them from a device
                fields = vars(part)
                fields |= {k: np.asarray(v) for k, v in fields.items() if isinstance(v, jax.Array)}
        return kernel
    if callable(name):
        return name  # type: ignore[no-any-return]
    if name == "precomputed":
        if X.shape[0] != X.shape[1]:
            raise ValueError(
                f"A precomputed kernel X must be a square matrix; got shape {X.shape}."
            )
        return precomputed
    if name in _PLAIN_KERNELS:
        return _PLAIN_KERNELS[name]()
    if isinstance(gamma, str):
        with np.errstate(all="ignore"):
            variance = _variance(X, weight) if gamma == "scale" else 1.0
        if not np.isfinite(variance):
            raise ValueError("X holds values too large to square in float64. Scale X.")
        gamma = 1 / (X.shape[1] * variance) if variance > 0 else 1.0
    if name == "poly":
        return kernels.Polynomial(float(gamma), float(model.coef0), int(model.degree))
    if name == "sigmoid":
        return kernels.Sigmoid(float(gamma), float(model.coef0))
    return _SCALED_KERNELS[name](float(gamma))


def _check_kernel_object(kernel: kernels.Kernel, width: int) -> None:
    for part in kernels.parts(kernel):
        if isinstance(part, kernels.Polynomial) and not _RULES["degree"][0](part.degree):
            raise ValueError(f"The degree of kernel {part!r} must be a whole number.")
        if not kernels.is_built_in(part) or not hasattr(part, "gamma"):
            continue
        gamma = np.asarray(part.gamma)
        shapes = ((), (width,)) if isinstance(part, tuple(_SCALED_KERNELS.values())) else ((),)
        is_numeric = gamma.dtype.kind in "iuf" and gamma.shape in shapes
        if not is_numeric or not (np.isfinite(gamma) & (gamma >= 0)).all():
            raise ValueError(
                f"The gamma of kernel {part!r} must be finite, at least 0, of a shape in {shapes}."
            )


def check_domain(kernel: AnyKernel, X: Any) -> None:
    """Refuse rows on which the kernel is not defined, or would hide an overflow or underflow."""
    kinds = {type(part) for part in kernels.parts(kernel)}
    if any(issubclass(kind, kernels.ChiSquared) for kind in kinds) and X.min() < 0:
        raise ValueError("Negative values in data X: the chi-squared kernel takes none.")
    divides = not kinds.isdisjoint((kernels.Cosine, kernels.Tanimoto))
    if not (divides or kernels.Sigmoid in kinds):
        return
    with np.errstate(all="ignore"):
        squares = X.moments(0.0)[1] if isinstance(X, RemoteMatrix) else row_squares(X)
    if not squares.max() < _LARGEST_SQUARE:
        raise ValueError("X holds values too large to square in float64. Scale X.")
    tiny = np.flatnonzero(squares < 1 / _LARGEST_SQUARE)
    if divides and len(tiny) and abs(X[tiny]).max() > 0:
        raise ValueError("X holds rows too small to square in float64. Scale X.")


def check_symmetry(source: Source) -> None:
    """Test all of a precomputed matrix, and a sample of a user's kernel's values."""
    if kernels.is_built_in(source.kernel):
        return
    K = source.X
    if source.kernel is not precomputed:
        rows = np.arange(0, source.count, max(source.count // 64, 1))
        K = source.exact.columns(rows, rows)
    allowed = ASYMMETRY * max(K.max(), -K.min())
    for start in range(0, len(K), 256):
        if (
            np.abs(K[start : start + 256, start:] - K[start:, start : start + 256].T).max()
            > allowed
        ):
            raise ValueError("The kernel matrix of X is not symmetric: K[i, j] must equal K[j, i].")


def check_targets(model: Any, y: Any, count: int, dtype: Any = None) -> np.ndarray:
    """Return y as (n,), or as (n, outputs) if it has several columns."""
    if y is None:
        raise ValueError(
            f"{type(model).__name__} requires y to be passed, but the target y is None."
        )
    y = y.toarray() if sparse.issparse(y) else on_host(y)
    try:
        is_plain = type(y) is np.ndarray and y.dtype.kind in "biu" and y.ndim in (1, 2) and y.size
        if not (is_plain and dtype is None) and not is_clean(y, 1):
            y = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
    except (ValueError, TypeError) as error:
        raise ValueError(f"y is not valid: {error}") from error
    if len(y) != count:
        raise ValueError(f"X and y have inconsistent numbers of samples: {count} and {len(y)}.")
    return np.asarray(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y)
