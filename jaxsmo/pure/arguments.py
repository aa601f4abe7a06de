"""The arguments of the pure functions: their shapes, their dtype and the values they may take.

Each requirement is written once. On concrete values it raises; on traced ones it gives a flag.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmo import kernels
from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.gram.sources import ASYMMETRY
from jaxsmo.pure.kernels import Closed, Precomputed
from jaxsmo.qp import formulations

# The default limit on the steps has a base for small, hard problems and a share for each row.
_BASE_STEPS, _STEPS_PER_ROW = 500_000, 100
PER_COLUMN = (kernels.RBF, kernels.Laplacian, kernels.ChiSquared)
_MAY_BE_SCALAR = ("target", "lower", "upper")
_BY_ROW = ("y", "sample_weight", *_MAY_BE_SCALAR)

Arguments = dict[str, Any]


class Requirement(NamedTuple):
    names: tuple[str, ...]  # the arguments that `holds` takes; the first is the one to blame
    holds: Callable[..., AnyArray]
    demand: str


def _finite(value: AnyArray) -> AnyArray:
    return namespace(value).isfinite(value)


def _is_feasible(nu: AnyArray, y: AnyArray, weight: AnyArray) -> AnyArray:
    return nu <= formulations.largest_nu(y, weight) * (1 + 4 * np.finfo(nu.dtype).eps)


def _has_two_classes(y: AnyArray, weight: AnyArray) -> AnyArray:
    return ((y != y[weight.argmax()]) & (weight > 0)).any()


def _is_symmetric(K: AnyArray) -> AnyArray:
    return abs(K - K.T).max() <= ASYMMETRY * abs(K).max()


def _is_within_box(total: AnyArray, lower: AnyArray, upper: AnyArray) -> AnyArray:
    slack = 4 * np.finfo(total.dtype).eps * abs(total)
    return _finite(total) & (lower.sum() <= total + slack) & (total - slack <= upper.sum())


_COMMON = (
    Requirement(("X",), _finite, "hold no NaN or infinity"),
    Requirement(("y",), _finite, "hold no NaN or infinity"),
    Requirement(("sample_weight",), lambda w: _finite(w) & (w >= 0), "be finite and not negative"),
    Requirement(("sample_weight",), lambda w: (w > 0).any(), "hold a positive number"),
    Requirement(("C",), lambda C: C > 0, "be positive"),
    Requirement(("nu",), lambda nu: (nu > 0) & (nu <= 1), "be in the range (0, 1]"),
    Requirement(("epsilon",), lambda e: _finite(e) & (e >= 0), "be finite and not negative"),
    Requirement(("tol",), lambda tol: _finite(tol) & (tol > 0), "be positive and finite"),
    Requirement(("max_steps",), lambda steps: steps >= 0, "not be negative"),
)
_TWO = Requirement(
    ("y", "sample_weight"), _has_two_classes, "hold two classes with positive weight"
)
SIGNS = (Requirement(("y",), lambda y: abs(y) == 1, "hold only the labels -1 and +1"), _TWO)
CLASSES = (
    Requirement(
        ("y", "classes"),
        lambda y, classes: (y >= 0) & (y < len(classes)) & (y.round() == y),
        "hold whole numbers from 0 to n_classes - 1",
    ),
    _TWO,
)
FEASIBLE_NU = Requirement(
    ("nu", "y", "sample_weight"), _is_feasible, "be at most twice the lighter class's share"
)
BOX = (
    Requirement(("target",), _finite, "hold no NaN or infinity"),
    Requirement(
        ("lower", "upper"),
        lambda low, up: (low <= up) & (low < np.inf) & (up > -np.inf),
        "be at most upper",
    ),
    Requirement(
        ("total", "lower", "upper"), _is_within_box, "lie between the sums of lower and upper"
    ),
)
FINITE_C = Requirement(("C",), _finite, "be finite")


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation, so that its value is not to be had."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_array(name: str, value: Any) -> AnyArray:
    """Return `value` as a NumPy or JAX array of real numbers."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:  # a list of traced numbers
        array = jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a dense array of real numbers.") from error
    if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must be a dense array of real numbers; got {value!r:.60}.")
    return array


def _cast(array: AnyArray, dtype: Any) -> AnyArray:
    with np.errstate(over="ignore"):  # the requirements report what overflowed
        return array.astype(dtype)


def check_rows(X: AnyArray, dtype: Any) -> None:
    """Raise if concrete rows to be scored, or their squared norms, are not finite in `dtype`."""
    if is_traced(X):
        return
    rows = _cast(np.asarray(X), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        if not np.isfinite(np.einsum("...d,...d->...", rows, rows)).all():
            raise ValueError("X must hold no NaN or infinity, nor a value too large to square.")


def _working_dtype(X: AnyArray) -> Any:
    is_float = jnp.issubdtype(X.dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(np.float32 if is_float and X.itemsize < 8 else np.float64)


def _lost(X: AnyArray, cast: AnyArray) -> AnyArray:
    """Return what the `cast` has taken from X, or `None` if that is nothing."""
    if is_traced([X, cast]) or X.dtype == cast.dtype or X.itemsize < cast.itemsize:
        return None
    with np.errstate(all="ignore"):
        lost = np.subtract(np.asarray(X), np.asarray(cast), dtype=np.float64).astype(cast.dtype)
    return lost if lost.any() else None


def _prepare_kernel(kernel: Any, width: int, dtype: Any) -> kernels.Kernel:
    if isinstance(kernel, str) and kernel == "precomputed":
        return Precomputed()
    if not callable(kernel) or isinstance(kernel, type):
        raise ValueError(
            "kernel must be one of jaxsmo.kernels, like RBF(0.5), a function or 'precomputed'; "
            f"got {kernel!r}."
        )
    kernel = kernel if isinstance(kernel, kernels.Kernel) else kernels.Function(kernel)

    def cast(leaf: Any) -> Any:
        is_ready = isinstance(leaf, Closed)  # its program fixes the dtypes of its leaves
        return leaf if is_ready else _cast(as_array("Each parameter of kernel", leaf), dtype)

    prepared: kernels.Kernel = jax.tree.map(
        cast, kernel, is_leaf=lambda node: isinstance(node, list | tuple | Closed)
    )
    for part in _own_parts(prepared):
        shapes = ((), (width,)) if isinstance(part, PER_COLUMN) else ((),)
        if any(leaf.shape not in shapes for leaf in jax.tree.leaves(part)):
            raise ValueError(f"The parameters of kernel {part!r} must have a shape in {shapes}.")
    return prepared


def _own_parts(kernel: Any) -> list[Any]:
    return [part for part in kernels.parts(kernel) if type(part).__module__ == kernels.__name__]


def _checks(
    requirements: tuple[Requirement, ...], arguments: Arguments
) -> Iterator[tuple[Requirement, list[Any]]]:
    """Pair each requirement that applies with the values that it takes."""
    for requirement in _COMMON + requirements:
        if all(name in arguments for name in requirement.names):
            yield requirement, [arguments[name] for name in requirement.names]
    for leaf in jax.tree.leaves(arguments["kernel"]):
        yield Requirement(("kernel",), _finite, "have finite parameters"), [leaf]
    if isinstance(arguments["kernel"], Precomputed):
        yield (
            Requirement(("X",), _is_symmetric, "be symmetric if it is precomputed"),
            [arguments["X"]],
        )
    for part in _own_parts(arguments["kernel"]):
        if hasattr(part, "gamma"):
            yield Requirement(("kernel",), lambda g: g >= 0, "have no negative gamma"), [part.gamma]
        if isinstance(part, kernels.ChiSquared):
            demand = "not be negative for the chi-squared kernel"
            yield Requirement(("X",), lambda X: X >= 0, demand), [arguments["X"]]


def prepare(
    requirements: tuple[Requirement, ...], X: Any, kernel: Any, start: Any, **given: Any
) -> Arguments:
    """Return a fit's arguments as arrays of one dtype, or raise on what is plainly wrong.

    `lost` is added: see `_lost`. A `kernel` of `None` stays so. `start` holds another fit's
    coefficients, or is `None`.
    """
    X = as_array("X", X)
    if X.ndim != 2 or not X.size:
        raise ValueError(
            f"X must be 2-D, with at least one row and column; got shape {X.shape}. "
            "For many data sets use jax.vmap or jaxsmo.chunked."
        )
    (count, width), dtype = X.shape, _working_dtype(X)
    defaults = {"sample_weight": np.ones(count), "max_steps": _BASE_STEPS + _STEPS_PER_ROW * count}
    arguments: Arguments = {"X": _cast(X, dtype), "lost": None, "start": None}
    arguments["kernel"] = kernel if kernel is None else _prepare_kernel(kernel, width, dtype)
    if not isinstance(arguments["kernel"], Precomputed):
        arguments["lost"] = _lost(X, arguments["X"])
    elif count != width:
        raise ValueError(f"A precomputed kernel X must be a square matrix; got shape {X.shape}.")
    for name, value in given.items():
        array = as_array(name, defaults.get(name) if value is None else value)
        shape = (count,) if name in _BY_ROW else ()
        if name in _MAY_BE_SCALAR and not array.ndim:
            array = namespace(array).broadcast_to(array, shape)
        if array.shape != shape and name != "classes":
            raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
        arguments[name] = _cast(array, dtype)
    if start is not None:
        shape = (count, *np.shape(given.get("classes", 0)))
        if start.shape != shape:
            raise ValueError(
                f"start must be a fit over the same rows and classes, with coefficients of shape "
                f"{shape}; got {start.shape}."
            )
        arguments["start"] = _cast(start, dtype)
    for requirement, values in _checks(requirements, arguments):
        if not is_traced(values) and not np.all(requirement.holds(*map(np.asarray, values))):
            got = f"; got {values[0]:g}" if not values[0].ndim else ""
            raise ValueError(f"{requirement.names[0]} must {requirement.demand}{got}.")
    return arguments


def are_valid(requirements: tuple[Requirement, ...], arguments: Arguments) -> jax.Array:
    """Return whether prepared arguments, traced or not, keep every requirement."""
    checks = _checks(requirements, arguments)
    return jnp.stack([jnp.all(requirement.holds(*values)) for requirement, values in checks]).all()
