"""Rows of LIBSVM text, whose width is just the largest index that they happen to use."""

import copy
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.utils import get_tags

from jaxsmo._util.arrays import Matrix, as_dense, is_sparse
from jaxsmo.estimators import pipelines
from jaxsmo.estimators.inputs import is_linear_model
from jaxsmo.files.steps import Columns, Scaler, resized
from jaxsmo.gram.sources import precomputed


def reconciled(model: Any, X: Matrix) -> tuple[Any, Matrix]:
    """Return an SVM and sparse rows of one width, which score as they would in LIBSVM.

    Absent columns are zero, on either side: one that training never saw still adds to distances.
    """
    width, X = model.n_features_in_, sparse.csr_array(X)
    if is_linear_model(model):  # an unknown column has no weight
        return model, resized(X, width)
    if model.kernel_ is precomputed:
        if X.shape[1] <= model.support_.max(initial=-1):
            raise ValueError(
                f"X has {X.shape[1]} kernel values a row, and the model needs {width}."
            )
        return model, resized(X, width).toarray()
    if X.shape[1] <= width:
        return model, resized(X, width)
    if any(np.ndim(leaf) for leaf in jax.tree.leaves(model.kernel_.astype(float))):
        raise ValueError(f"X has {X.shape[1]} columns, and the kernel has a gamma for {width}.")
    # The new columns are numbered without gaps, so that a vast index costs nothing.
    is_new, columns = X.indices >= width, X.indices.copy()
    new, numbers = np.unique(columns[is_new], return_inverse=True)
    columns[is_new] = width + numbers
    wider = copy.copy(model)
    wider.n_features_in_ = width = width + len(new)
    vars(wider).pop("feature_names_in_", None)
    vectors = resized(model.support_vectors_, width)
    if not is_sparse(model.support_vectors_) and len(new) <= model.n_features_in_:
        vectors = vectors.toarray()
    wider._assemble(model.kernel_, vectors, as_dense(model.dual_coef_), model.intercept_)
    wider._expansion.is_balanced = model._expansion.is_balanced
    return wider, sparse.csr_array((X.data, columns, X.indptr), shape=(X.shape[0], width))


def renumber_kernel_columns(model: Any, columns: np.ndarray, width: int) -> None:
    """Have an SVM that was fitted on these (n,) `columns` of a kernel matrix take all `width`."""
    model.support_, model.n_features_in_ = columns[model.support_].astype(np.int32), width
    model._assemble(precomputed, model.support_, as_dense(model.dual_coef_), model.intercept_)


def _was_sparse(front: list[Any], last: Any) -> bool:
    """Whether a pipeline is known to take sparse rows."""
    if is_linear_model(last):
        return all(get_tags(step).input_tags.sparse for step in front)
    return is_sparse(last.support_vectors_)


def matched(model: Any, X: Any) -> tuple[Any, Any]:
    """Like `reconciled`, for any model and any piece of a data file."""
    front, last = pipelines.split(model)
    if not is_sparse(X):
        return model, X
    if not front:
        return reconciled(last, X)
    # As in `svm-scale`, a column that the scaling does not know is dropped.
    X = resized(X, front[0].n_features_in_)
    takes_sparse = isinstance(front[-1], Scaler | Columns) or _was_sparse(front, last)
    return model, X if takes_sparse else X.toarray()


def any_width(model: Any, X: Any) -> tuple[Any, Any]:
    """Be the `_match_width` of an SVM that came from LIBSVM text."""
    # An `svm-train` model does not record its width: its last columns may all be zero.
    may_be_wider = not hasattr(model, "shape_fit_") and np.ndim(X) == 2
    if sparse.issparse(X) or (may_be_wider and np.shape(X)[1] > model.n_features_in_):
        return reconciled(model, X)
    return model, X
