"""The three sources of kernel values: a formula, a user's function, and a precomputed matrix."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsmo._util.arrays import Floats, Indices, select
from jaxsmo.gram.remote import RemoteMatrix
from jaxsmo.kernels import Kernel

# A kernel object, or a function of two sets of rows that only the host can run.
type AnyKernel = Kernel | Callable[[Any, Any], Any]

# A caller's matrix counts as symmetric if it differs from its transpose by no more than this share
# of its largest value, which allows for the rounding of float32 sums.
ASYMMETRY = 1e-5


# Pickled estimators name this function by its module, so it must stay here.
def precomputed(values: Floats, columns: Indices) -> Floats:
    """The kernel of data that is already a kernel matrix, whose columns are known by number."""
    return values[:, columns]


def subset(X: Any, rows: Indices, kernel: AnyKernel) -> Any:
    """Return the training data restricted to some ascending rows."""
    if isinstance(X, RemoteMatrix):
        return X.subset(rows)
    return X[np.ix_(rows, rows)] if kernel is precomputed else select(X, rows)
