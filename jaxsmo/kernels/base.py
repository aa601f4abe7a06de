"""What every kernel has, and the kernels that are made of other kernels or of a function."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from jax import Array

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.kernels.operations import dots, library

# NumPy arrays give NumPy values, and JAX arrays give JAX values.


@dataclass_transform(field_specifiers=(dataclasses.field,))
def kernel_class[K: "Kernel"](cls: type[K]) -> type[K]:
    """Make a `Kernel` subclass a dataclass and a pytree of its fields."""
    fields = dataclasses.fields(dataclasses.dataclass(cls))  # type: ignore[arg-type]
    if cls.__module__.startswith(f"{__package__}."):
        cls.__module__ = __package__  # pickles then name it by its public path
    static = [field.name for field in fields if field.metadata.get("static")]
    leaves = [field.name for field in fields if field.name not in static]

    def flatten(kernel: K) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(kernel, n) for n in leaves], tuple(getattr(kernel, n) for n in static)

    def unflatten(constants: tuple[Any, ...], values: Iterable[Any]) -> K:
        return cls(**dict(zip([*static, *leaves], [*constants, *values], strict=True)))

    # Not `register_dataclass`: its structures are equal for any two classes with as many fields,
    # so `jit` would now and then run one kernel's program for another.
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


class Kernel:
    """Base class. A subclass defines `__call__`, or `from_dots` if dot products suffice.

    It needs the decorator `kernel_class`, which makes its fields the leaves of a pytree.
    """

    # Moving every row by the same vector changes no value.
    is_stationary: ClassVar[bool] = False
    # A value takes a term from each column, which costs far more than a matrix product does.
    is_termwise: ClassVar[bool] = False

    def __call__[V: AnyArray](self, A: V, B: V) -> V:
        """Return the (a, b) kernel values between the rows of A (a, d) and B (b, d)."""
        dot: V = dots(A, B)
        return self.from_dots(dot, (A * A).sum(1)[:, None], (B * B).sum(1)[None, :])

    def from_dots[V: AnyArray](self, dot: V, left: AnyArray, right: AnyArray) -> V:
        """Return the values from dot products and the squared norms of both sides."""
        raise NotImplementedError

    def uses_dots(self) -> bool:
        """Whether `from_dots` gives this kernel. Sparse rows are fastest with one that does."""
        return type(self).from_dots is not Kernel.from_dots

    def diagonal(self, A: Array) -> AnyArray:
        """Return the (a,) values of each row with itself."""
        return jax.vmap(lambda row: self(row[None], row[None])[0, 0])(A)

    def magnitude(self, squares: AnyArray) -> AnyArray:
        """Return s (n,) such that value (i, j) is rounded by about epsilon · sᵢ · sⱼ.

        `squares` holds the squared norms of the rows. `None` means unknown: such a kernel
        is evaluated in float64 only.
        """
        return None

    def shift_invariant(self) -> bool:
        return self.is_stationary

    def without_cancellation(self) -> Kernel:
        """Return the same kernel by a slower formula that stays exact for far-flung rows."""
        return self

    def astype(self, dtype: Any) -> Self:
        """Return a copy whose hyperparameters are NumPy arrays of `dtype`."""
        leaves, tree = jax.tree.flatten(self, is_leaf=lambda node: isinstance(node, list | tuple))
        cast: Self = jax.tree.unflatten(tree, [np.asarray(leaf, dtype) for leaf in leaves])
        return cast

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = dict(vars(self))
        for name, part in vars(self).items():
            if deep and isinstance(part, Kernel):
                params |= {f"{name}__{key}": value for key, value in part.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        for key, value in sorted(params.items()):
            name, _, inner = key.partition("__")
            if name not in vars(self):
                raise ValueError(f"Invalid parameter {name!r} for kernel {self!r}.")
            if inner:
                getattr(self, name).set_params(**{inner: value})
            else:
                setattr(self, name, value)
        return self

    def __add__(self, other: Kernel | float) -> Sum:
        return Sum(self, other if isinstance(other, Kernel) else Constant(other))

    def __mul__(self, other: Kernel | float) -> Product:
        return Product(self, other if isinstance(other, Kernel) else Constant(other))

    __radd__ = __add__
    __rmul__ = __mul__


@kernel_class
class Constant(Kernel):
    """The same `value` for every pair: `2.0 * RBF()` is a product with one."""

    value: AnyArray = 1.0
    is_stationary: ClassVar[bool] = True

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        return library(dot).zeros_like(dot) + self.value

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return namespace(squares).ones_like(squares) * abs(self.value) ** 0.5


@dataclasses.dataclass
class _Combination(Kernel):
    first: Kernel
    second: Kernel

    def _combine(self, first: AnyArray, second: AnyArray) -> AnyArray:
        raise NotImplementedError

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        return self._combine(self.first(A, B), self.second(A, B))

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        parts = (part.from_dots(dot, left, right) for part in (self.first, self.second))
        return self._combine(*parts)

    def uses_dots(self) -> bool:
        return self.first.uses_dots() and self.second.uses_dots()

    def shift_invariant(self) -> bool:
        return self.first.shift_invariant() and self.second.shift_invariant()

    def without_cancellation(self) -> Kernel:
        return type(self)(self.first.without_cancellation(), self.second.without_cancellation())

    def magnitude(self, squares: AnyArray) -> AnyArray:
        first, second = self.first.magnitude(squares), self.second.magnitude(squares)
        if first is None or second is None:
            return None
        return self._combine(first**2, second**2) ** 0.5


@kernel_class
class Sum(_Combination):
    """first(x, z) + second(x, z)"""

    def _combine(self, first: AnyArray, second: AnyArray) -> AnyArray:
        return first + second


@kernel_class
class Product(_Combination):
    """first(x, z) · second(x, z)"""

    def _combine(self, first: AnyArray, second: AnyArray) -> AnyArray:
        return first * second


@kernel_class
class Function(Kernel):
    """A function `k(A, B)` that JAX can trace, as a kernel."""

    function: Callable[[Array, Array], Array] = dataclasses.field(metadata={"static": True})

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        with jax.default_matmul_precision("highest"):
            return self.function(A, B)


def is_built_in(kernel: Any) -> bool:
    """Whether a kernel is made of the built-in formulas alone.

    Their properties are known, and they run in NumPy too.
    """
    return all(
        type(part).__module__ == __package__ and not isinstance(part, Function)
        for part in parts(kernel)
    )


def parts(kernel: Any) -> list[Any]:
    """List the simple kernels of which `kernel` is a sum or product."""
    if isinstance(kernel, _Combination):
        return parts(kernel.first) + parts(kernel.second)
    return [kernel]
