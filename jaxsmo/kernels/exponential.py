"""The exponential of the RBF kernel, on which narrow rows spend most of their time.

XLA's, on a CPU, takes about twice as many instructions, for a range and a precision in the
argument that a squared distance does not have.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The degrees at which the polynomial is as accurate as each dtype.
_DEGREES = {np.dtype(np.float32): 6, np.dtype(np.float64): 11}


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """Return those of a polynomial for (2ᶠ − 1) / f on [−½, ½], highest first."""
    powers = np.arange(1, 2 * degree + 1)
    taylor = np.polynomial.Polynomial(np.cumprod(np.log(2) / powers))
    # Dropping the last terms of a Chebyshev series spreads the error evenly.
    series = taylor.convert([-0.5, 0.5], np.polynomial.Chebyshev).truncate(degree)
    return [*series.convert(kind=np.polynomial.Polynomial).coef[:0:-1].tolist(), float(np.log(2))]


def _by_polynomial(x: Array) -> Array:
    limits, integer = np.finfo(x.dtype), jnp.dtype(f"int{8 * x.dtype.itemsize}")
    bias, power = limits.maxexp - 1, x * float(1 / np.log(2))
    power = jnp.where(power < -bias, -bias, power)
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = power - whole
    value: Any
    value, *rest = _coefficients(_DEGREES[x.dtype])
    for coefficient in rest:
        value = value * fraction + coefficient
    # The sum holds the biased exponent in its lowest bits. At the lower limit that makes a zero.
    bits = lax.bitcast_convert_type(whole + (2.0**limits.nmant + bias), integer) << limits.nmant
    return lax.mul(1 + fraction * value, lax.bitcast_convert_type(bits, x.dtype))


@jax.custom_jvp
def decay(x: Array) -> Array:
    """Return eˣ for x ≤ 0, with an error of about epsilon · (1 + |x|) of the result."""
    if x.dtype not in _DEGREES:
        return jnp.exp(x)
    value: Array = lax.platform_dependent(x, cpu=_by_polynomial, default=jnp.exp)
    return value


decay.defjvps(lambda tangent, value, _: tangent * value)
