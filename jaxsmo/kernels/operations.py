"""The operations of kernel formulas that NumPy and JAX spell differently.

Each one runs in JAX if any operand is JAX's. Otherwise it runs in NumPy and never enters XLA.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsmo._util.arrays import AnyArray
from jaxsmo.kernels.exponential import decay


def library(*operands: Any) -> Any:
    """Return `jax.numpy` if any operand is a JAX array or a tracer, and else `numpy`."""
    return jnp if any(isinstance(operand, Array) for operand in operands) else np


def dots(A: AnyArray, B: AnyArray) -> AnyArray:
    """Return A Bᵀ at full precision; accelerators default to fewer bits."""
    if library(A, B) is np:
        return A @ B.T
    return lax.dot_general(A, B, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)


def exp_of_negative(x: AnyArray) -> AnyArray:
    """Return eˣ for x ≤ 0."""
    return decay(x) if isinstance(x, Array) else np.exp(x)


def power(x: AnyArray, degree: int) -> AnyArray:
    """Return x to a whole power."""
    if isinstance(x, Array):
        return lax.integer_pow(x, degree)
    if degree <= 2:
        return x**degree
    # NumPy's general power takes many times as long as repeated squaring.
    square = power(x, degree // 2) ** 2
    return square * x if degree % 2 else square


def rsqrt(x: AnyArray) -> AnyArray:
    return lax.rsqrt(x) if isinstance(x, Array) else 1 / np.sqrt(x)


def ratio(top: AnyArray, bottom: AnyArray) -> AnyArray:
    """Divide, with 0 / 0 = 0 in both the value and the gradient. A NaN stays a NaN."""
    xp, is_zero = library(top, bottom), bottom <= 0
    return xp.where(is_zero, 0, top / xp.where(is_zero, 1, bottom))


@jax.custom_jvp
def _absolute(x: Array) -> Array:
    return jnp.abs(x)


_absolute.defjvps(lambda tangent, _, x: jnp.sign(x) * tangent)


def absolute(x: AnyArray) -> AnyArray:
    """Return |x|. Unlike `abs` it has slope 0 at a tie, as central differences do."""
    return _absolute(x) if isinstance(x, Array) else np.abs(x)
