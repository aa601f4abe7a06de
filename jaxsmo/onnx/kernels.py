"""The built-in kernels' values between a tile's rows and the support vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from jaxsmo import kernels
from jaxsmo._util.arrays import AnyArray, Matrix, is_sparse, row_squares
from jaxsmo.gram.centres import centred, find_centre
from jaxsmo.gram.precision import cancelling_magnitudes, needs_differences
from jaxsmo.gram.sources import precomputed
from jaxsmo.onnx.graph import Tensor, joined
from jaxsmo.onnx.matrices import as_array, products, summed


def _squared(x: Tensor) -> Tensor:
    return x * x


def _times(vectors: Matrix, factors: AnyArray) -> Matrix:
    """Multiply entry by entry. A sparse product with an array would not be CSR."""
    return sparse.csr_array(vectors * factors) if is_sparse(vectors) else vectors * factors


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Divide, with 0 / 0 = 0. The bottom is never negative, and zero only with the top."""
    return top / bottom.op("Max", np.finfo(np.float64).tiny)


def _rbf(kernel: kernels.RBF, rows: Tensor, vectors: Matrix) -> Tensor:
    centre, root = find_centre(vectors), np.sqrt(kernel.gamma)
    near = _times(centred(vectors, centre), root)
    squares = row_squares(near)
    if needs_differences(cancelling_magnitudes(kernels.RBF(1.0), squares)):
        distances = summed(
            lambda x, z: _squared(x - z), -kernel.gamma, rows, as_array(rows, vectors)
        )
        return distances.op("Exp")
    rows = (rows if centre is None else rows - centre) * root
    # With two more columns on each side, one product gives 2 x · z − |x|² − |z|².
    blocks = [2 * near, np.column_stack([-np.ones(len(squares)), -squares])]
    matrix = sparse.hstack(blocks, format="csr") if is_sparse(near) else np.hstack(blocks)
    return products(joined([rows, _squared(rows).sum().extended(1, 1.0)]), matrix).op("Exp")


def _laplacian(kernel: kernels.Laplacian, rows: Tensor, vectors: Matrix) -> Tensor:
    return summed(lambda x, z: abs(x - z), -kernel.gamma, rows, vectors).op("Exp")


def _chi_squared(kernel: kernels.ChiSquared, rows: Tensor, vectors: Matrix) -> Tensor:
    is_negative = rows.op("Min", 0).op("ReduceSum", keepdims=0).test("Less", 0)
    rows = rows.refusing(is_negative, "The chi-squared kernel takes no negative values")
    total = summed(lambda x, z: _ratio(_squared(x - z), x + z), -kernel.gamma, rows, vectors)
    return total.op("Exp")


def _affine(kernel: kernels.Polynomial | kernels.Sigmoid, rows: Tensor, vectors: Matrix) -> Tensor:
    return products(rows, vectors * kernel.gamma).op("Add", kernel.coef0)


def _cosine(kernel: kernels.Cosine, rows: Tensor, vectors: Matrix) -> Tensor:
    squares = row_squares(vectors)
    units = _times(vectors, np.where(squares > 0, squares, 1)[:, None] ** -0.5)
    return products(_ratio(rows, _squared(rows).sum().op("Sqrt")), units)


def _tanimoto(kernel: kernels.Tanimoto, rows: Tensor, vectors: Matrix) -> Tensor:
    dots = products(rows, vectors)
    return _ratio(dots, _squared(rows).sum() + row_squares(vectors) - dots)


def _constant(kernel: kernels.Constant, rows: Tensor, vectors: Matrix) -> Tensor:
    # ONNX Runtime would round a scalar factor of a matrix product to float32.
    return rows.take([0]) * 0 + np.full(vectors.shape[0], kernel.value)


_FORMULAS: dict[type, Callable[[Any, Tensor, Matrix], Tensor]] = {
    kernels.Linear: lambda kernel, x, z: products(x, z),
    kernels.Polynomial: lambda kernel, x, z: _affine(kernel, x, z).op("Pow", int(kernel.degree)),
    kernels.Sigmoid: lambda kernel, x, z: _affine(kernel, x, z).op("Tanh"),
    kernels.RBF: _rbf,
    kernels.Laplacian: _laplacian,
    kernels.ChiSquared: _chi_squared,
    kernels.Cosine: _cosine,
    kernels.Tanimoto: _tanimoto,
    kernels.Constant: _constant,
    kernels.Sum: lambda kernel, x, z: values(kernel.first, x, z) + values(kernel.second, x, z),
    kernels.Product: lambda kernel, x, z: values(kernel.first, x, z) * values(kernel.second, x, z),
}


def check_exportable(kernel: Any) -> None:
    """Raise, naming the first part of the kernel that is the user's own code."""
    for part in [kernel, *kernels.parts(kernel)]:
        if type(part) not in _FORMULAS and part is not precomputed:
            code = part.function if type(part) is kernels.Function else part
            name = getattr(code, "__name__", type(code).__name__)
            raise ValueError(
                f"The kernel {name!r} cannot be exported to ONNX. Only the built-in kernels can, "
                "with their sums and products."
            )


def values(kernel: kernels.Kernel, rows: Tensor, vectors: Matrix) -> Tensor:
    """Return the (n, m) float64 values for m vectors, which are an array or a `csr_array`."""
    return _FORMULAS[type(kernel)](kernel, rows, vectors)
