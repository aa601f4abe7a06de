"""The kernels that only the pure functions have."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxsmo._util.arrays import AnyArray
from jaxsmo.kernels import Kernel, Product, Sum, is_built_in, kernel_class


@kernel_class
class Precomputed(Kernel):
    """Stands for `kernel="precomputed"`, with which a row holds its kernel values already."""


@kernel_class
class DotsOrDifferences(Kernel):
    """A kernel by dot products about a `centre` if they `suffice`, and else by differences."""

    kernel: Kernel
    centre: AnyArray
    suffice: AnyArray

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        def by_dots(A: AnyArray, B: AnyArray) -> AnyArray:
            return self.kernel(A - self.centre, B - self.centre)

        return jax.lax.cond(
            self.suffice, by_dots, self.kernel.without_cancellation().__call__, A, B
        )


@kernel_class
class Closed(Kernel):
    """A user's kernel, with the traced values that it closed over among its leaves.

    A closure would keep them past the end of their trace, and could then never be called again.
    """

    program: Any = dataclasses.field(metadata={"static": True})  # for one pair of rows
    constants: list[AnyArray]
    parameters: list[AnyArray]

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        function = jaxpr_as_fun(self.program.with_consts(self.constants))

        def value(a: AnyArray, b: AnyArray) -> AnyArray:
            return function(*self.parameters, a[None], b[None])[0][0, 0]

        return jax.vmap(jax.vmap(value, (None, 0)), (0, None))(A, B)


def without_closures(kernel: Kernel, X: AnyArray) -> Kernel:
    """Return the same kernel as a pytree that holds every traced value on which it depends."""
    if isinstance(kernel, Sum | Product):
        return type(kernel)(without_closures(kernel.first, X), without_closures(kernel.second, X))
    if is_built_in(kernel) or isinstance(kernel, Precomputed):
        return kernel
    with jax.default_matmul_precision("highest"):
        traced = jax.make_jaxpr(lambda kernel, a, b: kernel(a, b))(kernel, X[:1], X[:1])
    if not any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
        return kernel
    constants = list(map(jnp.asarray, traced.consts))
    return Closed(traced.with_consts([]), constants, jax.tree.leaves(kernel))
