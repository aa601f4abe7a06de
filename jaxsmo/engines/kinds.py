"""Picks what computes a kernel's values on rows of a given form, on a given device."""

import numpy as np

from jaxsmo._util.arrays import Matrix, is_sparse
from jaxsmo.engines.cpu.dense import DenseGram
from jaxsmo.engines.cpu.sparse import SparseRows
from jaxsmo.engines.cpu.threaded import SparseGram
from jaxsmo.engines.cpu.wide import WideGram
from jaxsmo.engines.tiled import FEW, Rows, TiledGram
from jaxsmo.engines.tuning import CPU_COSTS
from jaxsmo.kernels import Kernel, is_built_in, parts
from jaxsmo.runtime.backend import Backend


def tiled_gram(kernel: Kernel, left: Rows, right: Rows) -> TiledGram:
    """Return the matrix of `kernel` between `left` rows and `right` columns."""
    kind: type[TiledGram] = TiledGram
    if WideGram.suits(kernel, left) and WideGram.suits(kernel, right):
        kind = WideGram
    elif DenseGram.suits(left):
        kind = DenseGram
    elif isinstance(left, SparseRows):
        kind = SparseGram
    return kind(kernel, left, right)


def numpy_cost(kernel: Kernel, vectors: Matrix) -> float:
    """Return about how many nanoseconds `DirectValues` takes for a row, or infinity if it cannot.

    NumPy cannot run a user's kernel object.
    """
    if not is_built_in(kernel):
        return np.inf
    costs, terms = CPU_COSTS, sum(part.is_termwise for part in parts(kernel))
    if is_sparse(vectors):
        per_entry = costs.numpy_nonzero if kernel.uses_dots() else costs.numpy_densified
    else:
        per_entry = costs.numpy_term * terms or costs.numpy_column
    return float(vectors.shape[0] * costs.numpy_value + vectors.size * per_entry)


def is_memory_bound(kernel: Kernel, count: int, backend: Backend) -> bool:
    """Whether reading the support vectors is most of the work, which NumPy does as fast as XLA."""
    return count <= FEW and backend.is_cpu and is_built_in(kernel) and kernel.uses_dots()
