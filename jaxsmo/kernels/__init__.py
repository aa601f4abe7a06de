"""Kernel formulas.

A kernel is a pytree whose leaves are its hyperparameters, so `jit`, `vmap` and `grad` see through
it and a new `gamma` compiles nothing. It also has `get_params` and `set_params`, so a grid search
reaches `kernel__gamma`. Add or multiply kernels with `+` and `*`.

A built-in kernel computes in NumPy if its rows and hyperparameters are all NumPy's, else in JAX.
"""

from jaxsmo.kernels.base import (
    Constant,
    Function,
    Kernel,
    Product,
    Sum,
    is_built_in,
    kernel_class,
    parts,
)
from jaxsmo.kernels.formulas import (
    RBF,
    ChiSquared,
    Cosine,
    Laplacian,
    Linear,
    Polynomial,
    Sigmoid,
    Tanimoto,
)
from jaxsmo.kernels.operations import dots

__all__ = [
    "RBF",
    "ChiSquared",
    "Constant",
    "Cosine",
    "Function",
    "Kernel",
    "Laplacian",
    "Linear",
    "Polynomial",
    "Product",
    "Sigmoid",
    "Sum",
    "Tanimoto",
    "dots",
    "is_built_in",
    "kernel_class",
    "parts",
]
