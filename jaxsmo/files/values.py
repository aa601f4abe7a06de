"""Python values as JSON plus plain arrays. Only the classes listed here are ever built."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxsmo import kernels
from jaxsmo.core import rules

_OBJECTS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(kernels.Linear, kernels.Polynomial, kernels.RBF, kernels.Sigmoid, kernels.Laplacian),
        *(kernels.ChiSquared, kernels.Cosine, kernels.Tanimoto, kernels.Constant),
        *(kernels.Sum, kernels.Product),
        *(rules.MaxViolating, rules.SecondOrder, rules.Random, rules.Platt),
    )
}


def encode(value: Any, keep: Callable[[np.ndarray], str]) -> Any:
    """Return `value` as JSON, or raise a TypeError. `keep` stores an array and names it."""

    def each(items: Any) -> list[Any]:
        return [encode(item, keep) for item in items]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": [each(item) for item in value.items()]}
    if isinstance(value, np.ndarray | jax.Array):
        array = np.asarray(value)
        return {"objects": each(array)} if array.dtype.hasobject else {"array": keep(array)}
    if sparse.issparse(value):
        return {"csr": each([value.data, value.indices, value.indptr, value.shape])}
    if isinstance(value, np.random.RandomState):
        return {"random_state": each(value.get_state())}
    if type(value) in _OBJECTS.values():
        fields = {name: encode(field, keep) for name, field in vars(value).items()}
        return {"object": [type(value).__name__, fields]}
    name = getattr(value, "__name__", type(value).__name__)
    raise TypeError(f"{name} is code, and a model file holds only data")


def decode(node: Any, fetch: Callable[[str], np.ndarray]) -> Any:
    """Undo `encode`. `fetch` returns the array of a name."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "object":
        kind, fields = content
        return _OBJECTS[kind](**{name: decode(field, fetch) for name, field in fields.items()})
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "array": fetch,
        "objects": lambda items: np.fromiter(items, object),
        "csr": _csr,
        "random_state": _random_state,
    }
    return builders[tag](decode(content, fetch))


def _csr(parts: list[Any]) -> sparse.csr_array:
    matrix = sparse.csr_array(tuple(parts[:3]), shape=parts[3])
    matrix.check_format()  # SciPy's products would follow a wrong index out of the arrays
    matrix.sum_duplicates()
    return matrix


def _random_state(state: list[Any]) -> np.random.RandomState:
    if not 0 <= state[2] <= len(state[1]):  # NumPy would read at any position
        raise ValueError("the random state's position is out of range")
    generator = np.random.RandomState(0)
    generator.set_state(tuple(state))
    return generator
