"""The built-in formulas.

The solvers trust each class here to be symmetric, to serve NumPy arrays and JAX arrays alike, and
to give the same values when the rows are padded with columns of zeros.
"""

import dataclasses
from typing import ClassVar

import numpy as np

from jaxsmo._util.arrays import AnyArray, namespace
from jaxsmo.kernels.base import Kernel, kernel_class
from jaxsmo.kernels.operations import absolute, dots, exp_of_negative, library, power, ratio, rsqrt
from jaxsmo.kernels.termwise import summed


@kernel_class
class Linear(Kernel):
    """x · z"""

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        return dot

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return squares**0.5


@kernel_class
class Polynomial(Kernel):
    """(gamma x · z + coef0) ^ degree"""

    gamma: AnyArray = 1.0
    coef0: AnyArray = 0.0
    degree: int = dataclasses.field(default=3, metadata={"static": True})

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        return power(self.gamma * dot + self.coef0, int(self.degree))

    def magnitude(self, squares: AnyArray) -> AnyArray:
        base = self.gamma * squares + abs(self.coef0)
        return (max(self.degree, 1) * base**self.degree) ** 0.5


@kernel_class
class Sigmoid(Kernel):
    """tanh(gamma x · z + coef0). It is not positive definite: a fit ends at a KKT point."""

    gamma: AnyArray = 1.0
    coef0: AnyArray = 0.0

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        inner = self.gamma * dot + self.coef0
        return library(inner).tanh(inner)

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return (1 + self.gamma * squares) ** 0.5


@kernel_class
class RBF(Kernel):
    """exp(−Σₖ gammaₖ (xₖ − zₖ)²), with one `gamma` or one per column."""

    gamma: AnyArray = 1.0
    is_stationary: ClassVar[bool] = True

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        if self.uses_dots():
            return super().__call__(A, B)
        scaled = A * self.gamma
        left, right = (scaled * A).sum(1), (B * self.gamma * B).sum(1)
        return RBF(1.0).from_dots(dots(scaled, B), left[:, None], right[None, :])

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        distance = left + right - 2 * dot
        # Rounding below zero is removed, but the NaN of an overflow must not pass for zero.
        return exp_of_negative(-self.gamma * library(distance).where(distance < 0, 0, distance))

    def uses_dots(self) -> bool:
        return np.ndim(self.gamma) == 0

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return (1 + 2 * namespace(squares).asarray(self.gamma).max() * squares) ** 0.5

    def without_cancellation(self) -> Kernel:
        return _RBFByDifferences(self.gamma)


@kernel_class
class _RBFByDifferences(Kernel):
    gamma: AnyArray
    is_stationary: ClassVar[bool] = True
    is_termwise: ClassVar[bool] = True

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        return exp_of_negative(-summed(lambda a, b: (a - b) ** 2, self.gamma, A, B))


@kernel_class
class Laplacian(Kernel):
    """exp(−Σₖ gammaₖ |xₖ − zₖ|), with one `gamma` or one per column."""

    gamma: AnyArray = 1.0
    is_stationary: ClassVar[bool] = True
    is_termwise: ClassVar[bool] = True

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        return exp_of_negative(-summed(lambda a, b: absolute(a - b), self.gamma, A, B))


@kernel_class
class ChiSquared(Kernel):
    """exp(−gamma Σₖ (xₖ − zₖ)² / (xₖ + zₖ)), for non-negative rows such as histograms."""

    gamma: AnyArray = 1.0
    is_termwise: ClassVar[bool] = True

    def __call__(self, A: AnyArray, B: AnyArray) -> AnyArray:
        total = summed(lambda a, b: ratio((a - b) ** 2, a + b), self.gamma, A, B)
        return library(total).exp(-total)


@kernel_class
class Cosine(Kernel):
    """x · z / (|x| |z|), and 0 for a row of zeros."""

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        def inverse_norm(squares: AnyArray) -> AnyArray:
            xp = library(squares)
            # A norm that has overflowed would otherwise make the row look like one of zeros.
            return xp.where(squares < np.inf, rsqrt(xp.where(squares > 0, squares, 1)), np.nan)

        return dot * inverse_norm(left) * inverse_norm(right)

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return namespace(squares).ones_like(squares)


@kernel_class
class Tanimoto(Kernel):
    """x · z / (|x|² + |z|² − x · z), and 0 between two rows of zeros."""

    def from_dots(self, dot: AnyArray, left: AnyArray, right: AnyArray) -> AnyArray:
        return ratio(dot, left + right - dot)

    def magnitude(self, squares: AnyArray) -> AnyArray:
        return namespace(squares).ones_like(squares)
