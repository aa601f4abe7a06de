"""Brings X into the form that a model's kernel takes, and checks it against the fit."""

from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from jaxsmo import kernels
from jaxsmo._util.arrays import Matrix, is_sparse, row_count
from jaxsmo.gram.remote import DeviceMatrix, RemoteMatrix, accelerator_of, as_jax
from jaxsmo.runtime.backend import Backend

# Values up to which scikit-learn's validation costs more in overhead than in reading them.
_SMALL = 1 << 18


def _numeric_table(X: Any) -> np.ndarray | None:
    try:
        array = np.asarray(X)
    except ValueError:  # rows of different lengths
        return None
    return array if array.ndim == 2 and array.dtype.kind in "biuf" else None


def _canonical(X: Matrix) -> Matrix:
    if is_sparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _rows_for_callable(model: Any, X: Any, *, reset: bool) -> Any:
    """Return X with its own type and dtype, changed only as far as picking rows requires."""
    if sparse.issparse(X):
        X = _canonical(X.tocsr())
    elif isinstance(X, jax.Array) or (hasattr(X, "__array__") and not hasattr(X, "__getitem__")):
        X = np.asarray(X)
    elif not hasattr(X, "shape"):
        X = list(X)
    if not (getattr(X, "shape", True) and row_count(X)):
        raise ValueError("X has no rows.")
    if reset:
        for name in ("n_features_in_", "feature_names_in_"):
            vars(model).pop(name, None)
    shape: tuple[int, ...] = getattr(X, "shape", ())
    is_known = type(X) is np.ndarray and not hasattr(model, "feature_names_in_")
    if len(shape) == 2 and not (is_known and shape[1] == getattr(model, "n_features_in_", None)):
        validate_data(model, X, reset=reset, skip_check_array=True)  # the columns and their names
    vectors = None if reset or not hasattr(model, "_expansion") else model._expansion.vectors
    if isinstance(vectors, np.ndarray) and vectors.ndim == 2 and not hasattr(X, "dtype"):
        # A kernel that was fitted on an array is written for one, on both sides.
        table = _numeric_table(X)
        if table is not None and isinstance(X, list):
            validate_data(model, table, reset=False, skip_check_array=True)
        return X if table is None else table
    return X


def _unnamed(model: Any, X: Any, *, reset: bool) -> Any:
    """Return X without its column names if they are known to be right, and else `None`."""
    if not hasattr(model, "feature_names_in_"):
        return X
    is_small_frame = hasattr(X, "iloc") and X.ndim == 2 and X.size <= _SMALL
    if reset or not is_small_frame or X.columns.tolist() != model.feature_names_in_.tolist():
        return None
    return X.to_numpy()


def _without_validation(X: Any) -> Matrix | None:
    """Return a small, sound X as validation would, in a fraction of its time; else `None`."""
    if type(X) in (sparse.csr_matrix, sparse.csr_array):
        return X if X.ndim == 2 and is_clean(X.data, 1) else None
    if type(X) is list and len(X) == 1:
        X = _numeric_table(X)
    if type(X) is np.ndarray and X.dtype.kind in "biuf" and X.itemsize <= 8 and X.size <= _SMALL:
        X = np.asarray(X, np.float64, order="C")
    return X if is_clean(X, 2) else None


def is_clean(array: Any, dimensions: int) -> bool:
    """Recognise a small array that validation would return unchanged, in a fraction of its time."""
    return (
        type(array) is np.ndarray
        and array.dtype == np.float64
        and array.ndim == dimensions
        and 0 < array.size <= _SMALL
        and array.flags.c_contiguous
        and bool(np.isfinite(array).all())
    )


def has_kernel_object(model: Any) -> bool:
    """Whether the model's kernel is a formula in JAX: neither precomputed nor a plain function."""
    kernel = model.kernel
    return isinstance(kernel, kernels.Kernel) or not (callable(kernel) or kernel == "precomputed")


def _left_on_device(model: Any, X: Any, backend: Backend | None) -> Any:
    """Wrap a sound array that is on this accelerator, and bring any other to the host."""
    if accelerator_of(X) is None:
        return X
    X = as_jax(X)
    is_usable = X.ndim == 2 and X.size and has_kernel_object(model) and X.dtype.kind != "c"
    if is_usable and backend and not backend.is_cpu and X.devices() == {backend.device}:
        return DeviceMatrix(X, backend) if backend.run(_is_finite, X) else np.asarray(X)
    return np.asarray(X)


def _is_finite(X: jax.Array) -> jax.Array:
    return jax.numpy.isfinite(X).all()


def check_rows(model: Any, X: Any, *, reset: bool, stays_on: Backend | None = None) -> Any:
    """Return X as float64 rows or canonical CSR. A callable kernel gets any objects, as given.

    Rows that are on the accelerator `stays_on` are left there.
    """
    kernel = model.kernel
    if callable(kernel) and not isinstance(kernel, kernels.Kernel):
        return _rows_for_callable(model, X, reset=reset)
    X = _left_on_device(model, X, stays_on)
    if isinstance(X, RemoteMatrix):
        validate_data(model, X, reset=reset, skip_check_array=True)  # the number of columns
        return X
    if sparse.issparse(X) and kernel == "precomputed":
        raise TypeError("Sparse precomputed kernels are not supported: X must be dense.")
    clean = _without_validation(_unnamed(model, X, reset=reset))
    if clean is not None and reset:
        model.n_features_in_ = clean.shape[1]
    if clean is not None and clean.shape[1] == getattr(model, "n_features_in_", None):
        return _canonical(clean)
    try:
        X = validate_data(model, X, accept_sparse="csr", dtype=np.float64, order="C", reset=reset)
    except ValueError as error:
        if "X" in str(error):
            raise
        raise ValueError(f"X is not valid: {error}") from error
    return _canonical(X)
