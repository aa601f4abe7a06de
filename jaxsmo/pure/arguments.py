"""The arguments of the pure functions: their shapes, their dtype and the values they may take.

Each rule is written once. On concrete values it raises; on traced ones it gives a flag.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsmo import kernels
from jaxsmo.arrays import AnyArray, namespace
from jaxsmo.qp import formulations

# The pair search keeps a variable's number in the low bits of a float32, and needs some others.
MOST_ROWS = 1 << 18
# Steps allowed by default: a base for small hard problems, and a share for each row.
_BASE_STEPS, _STEPS_PER_ROW = 500_000, 100
PER_COLUMN = (kernels.RBF, kernels.Laplacian, kernels.ChiSquared)

Arguments = dict[str, Any]


class Rule(NamedTuple):
    names: tuple[str, ...]  # the arguments that `holds` takes; the first is the one to blame
    holds: Callable[..., AnyArray]
    demand: str


def _finite(value: AnyArray) -> AnyArray:
    return namespace(value).isfinite(value)


def _is_feasible(nu: AnyArray, y: AnyArray, weight: AnyArray) -> AnyArray:
    return nu <= formulations.largest_nu(y, weight) * (1 + 4 * np.finfo(nu.dtype).eps)


def _has_two_classes(y: AnyArray, weight: AnyArray) -> AnyArray:
    return ((y != y[weight.argmax()]) & (weight > 0)).any()


_COMMON = (
    Rule(("X",), _finite, "hold no NaN or infinity"),
    Rule(("y",), _finite, "hold no NaN or infinity"),
    Rule(("sample_weight",), lambda w: _finite(w) & (w >= 0), "be finite and not negative"),
    Rule(("sample_weight",), lambda w: (w > 0).any(), "hold a positive number"),
    Rule(("C",), lambda C: C > 0, "be positive"),
    Rule(("nu",), lambda nu: (nu > 0) & (nu <= 1), "be in the range (0, 1]"),
    Rule(("epsilon",), lambda e: _finite(e) & (e >= 0), "be finite and not negative"),
    Rule(("tol",), lambda tol: _finite(tol) & (tol > 0), "be positive and finite"),
    Rule(("max_steps",), lambda steps: steps >= 0, "not be negative"),
)
_TWO = Rule(("y", "sample_weight"), _has_two_classes, "hold two classes with positive weight")
SIGNS = (Rule(("y",), lambda y: abs(y) == 1, "hold only the labels -1 and +1"), _TWO)
CLASSES = (
    Rule(
        ("y", "classes"),
        lambda y, classes: (y >= 0) & (y < len(classes)) & (y.round() == y),
        "hold whole numbers from 0 to n_classes - 1",
    ),
    _TWO,
)
FEASIBLE_NU = Rule(
    ("nu", "y", "sample_weight"), _is_feasible, "be at most twice the lighter class's share"
)
FINITE_C = Rule(("C",), _finite, "be finite")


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
    with np.errstate(over="ignore"):  # the rules report what overflowed
        return array.astype(dtype)


def check_finite(name: str, array: AnyArray, dtype: Any) -> None:
    """Raise if a concrete array has a value that is not finite in `dtype`."""
    if not is_traced(array) and not np.isfinite(_cast(np.asarray(array), dtype)).all():
        raise ValueError(f"{name} must hold no NaN or infinity.")


def _working_dtype(X: AnyArray) -> Any:
    is_float = jnp.issubdtype(X.dtype, jnp.floating)
    return jax.dtypes.canonicalize_dtype(np.float32 if is_float and X.itemsize < 8 else np.float64)


def _coarseness(X: AnyArray, dtype: Any) -> float:
    """Return by how many times a cast blurs X more than it would blur rows about their mean."""
    if is_traced(X) or X.dtype == dtype or X.itemsize < np.dtype(dtype).itemsize:
        return 1.0
    X = np.asarray(X, np.float64)
    with np.errstate(all="ignore"):
        blur, extent = np.abs(X.astype(dtype) - X).max(0), np.ptp(X, axis=0)
        return float(np.max(blur / extent / np.finfo(dtype).eps, where=extent > 0, initial=1.0))


def _prepare_kernel(kernel: Any, width: int, dtype: Any) -> kernels.Kernel:
    if not callable(kernel) or isinstance(kernel, type):
        raise ValueError(
            f"kernel must be one of jaxsmo.kernels, like RBF(0.5), or a function; got {kernel!r}."
        )
    kernel = kernel if isinstance(kernel, kernels.Kernel) else kernels.Function(kernel)
    prepared: kernels.Kernel = jax.tree.map(
        lambda leaf: _cast(as_array("Each parameter of kernel", leaf), dtype),
        kernel,
        is_leaf=lambda node: isinstance(node, list | tuple),
    )
    for part in _own_parts(prepared):
        shapes = ((), (width,)) if isinstance(part, PER_COLUMN) else ((),)
        if any(leaf.shape not in shapes for leaf in jax.tree.leaves(part)):
            raise ValueError(f"The parameters of kernel {part!r} must have a shape in {shapes}.")
    return prepared


def _own_parts(kernel: Any) -> list[Any]:
    return [part for part in kernels.parts(kernel) if type(part).__module__ == kernels.__name__]


def _checks(rules: tuple[Rule, ...], arguments: Arguments) -> Iterator[tuple[Rule, list[Any]]]:
    """Pair each rule that applies with the values that it takes."""
    for rule in _COMMON + rules:
        if all(name in arguments for name in rule.names):
            yield rule, [arguments[name] for name in rule.names]
    for leaf in jax.tree.leaves(arguments["kernel"]):
        yield Rule(("kernel",), _finite, "have finite parameters"), [leaf]
    for part in _own_parts(arguments["kernel"]):
        if hasattr(part, "gamma"):
            yield Rule(("kernel",), lambda g: g >= 0, "have no negative gamma"), [part.gamma]
        if isinstance(part, kernels.ChiSquared):
            demand = "not be negative for the chi-squared kernel"
            yield Rule(("X",), lambda X: X >= 0, demand), [arguments["X"]]


def prepare(rules: tuple[Rule, ...], X: Any, kernel: Any, **given: Any) -> Arguments:
    """Return a fit's arguments as arrays of one dtype, or raise on what is plainly wrong.

    `coarseness` is added: see `_coarseness`. A `kernel` of `None` stays so.
    """
    X = as_array("X", X)
    if X.ndim != 2 or not X.size:
        raise ValueError(
            f"X must be 2-D, with at least one row and column; got shape {X.shape}. "
            "For many data sets use jax.vmap or jaxsmo.chunked."
        )
    (count, width), dtype = X.shape, _working_dtype(X)
    if count > MOST_ROWS:
        raise ValueError(f"X has {count:,} rows; the limit is {MOST_ROWS:,}. Use an estimator.")
    defaults = {"sample_weight": np.ones(count), "max_steps": _BASE_STEPS + _STEPS_PER_ROW * count}
    arguments: Arguments = {"X": _cast(X, dtype), "coarseness": dtype.type(_coarseness(X, dtype))}
    arguments["kernel"] = kernel if kernel is None else _prepare_kernel(kernel, width, dtype)
    for name, value in given.items():
        array = as_array(name, defaults.get(name) if value is None else value)
        shape = (count,) if name in ("y", "sample_weight") else ()
        if array.shape != shape and name != "classes":
            raise ValueError(f"{name} must have shape {shape}; got {array.shape}.")
        arguments[name] = _cast(array, dtype)
    for rule, values in _checks(rules, arguments):
        if not is_traced(values) and not np.all(rule.holds(*map(np.asarray, values))):
            got = f"; got {values[0]:g}" if not values[0].ndim else ""
            raise ValueError(f"{rule.names[0]} must {rule.demand}{got}.")
    return arguments


def are_valid(rules: tuple[Rule, ...], arguments: Arguments) -> jax.Array:
    """Return whether prepared arguments, traced or not, keep every rule."""
    checks = _checks(rules, arguments)
    return jnp.stack([jnp.all(rule.holds(*values)) for rule, values in checks]).all()
