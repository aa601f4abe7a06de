"""`compress`: its arguments, the rows that it holds out, and the search for a count."""

import copy
import math
import warnings
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from jaxsmo._util.arrays import Matrix, is_sparse
from jaxsmo._util.jax_settings import standard_settings
from jaxsmo.estimators import inputs
from jaxsmo.estimators.agreement import Comparison, Reference
from jaxsmo.estimators.catalogue import COMPRESSED
from jaxsmo.estimators.compressed import original_type
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.kernels import Kernel
from jaxsmo.models.compression.examples import MOST_ROWS, Examples, Goal, sides_of
from jaxsmo.models.compression.learning import ROUNDS, Learner, Reduced
from jaxsmo.runtime.backend import Backend

DEFAULT_TOL = 0.01
# One row in so many measures the agreement, and another chooses the count and the round.
_HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 10_000
# The search doubles the count within these bounds. A step's cost grows with the count's cube.
_FIRST_COUNT, _LAST_COUNT = 16, 2048
# It then narrows the count down to within this factor.
_RESOLUTION = 1.25
# What a compressed model takes over as it is, if the original has it.
_INHERITED = (
    *("n_features_in_", "shape_fit_", "file_layout_", "_match_width"),
    *("classes_", "_coding", "_label_dtype", "probA_", "probB_", "epsilon_"),
)


def _dense(matrix: Matrix) -> np.ndarray:
    return np.asarray(matrix.toarray() if is_sparse(matrix) else matrix)


def _goal(svm: Any) -> Goal:
    if is_regressor(svm):
        return Goal()
    if not is_classifier(svm):
        return Goal(svm._clearance, has_margin=False)
    return Goal(svm._clearance, groups=len(svm.classes_) if svm._coding == "ovo" else 1)


def _imitation(svm: Any, reduced: Reduced) -> Any:
    """Return the model that has these vectors and weights, and all else from `svm`."""
    kind = COMPRESSED[original_type(svm)]
    model = kind(**{name: copy.deepcopy(getattr(svm, name)) for name in kind().get_params()})
    vars(model).update(copy.deepcopy({k: v for k, v in vars(svm).items() if k in _INHERITED}))
    if hasattr(svm, "epsilon") and hasattr(svm, "shape_fit_"):
        model.epsilon_ = float(svm.epsilon)
    vectors, dual_coef, sizes = reduced
    if getattr(svm, "_coding", None) in ("binary", "ovr"):
        # As in a fitted model, the vectors are sorted by the class that each speaks for.
        owners = dual_coef.argmax(0) if svm._coding == "ovr" else (dual_coef[0] > 0).astype(int)
        order, sizes = (
            owners.argsort(kind="stable"),
            np.bincount(owners, minlength=len(svm.classes_)),
        )
        vectors, dual_coef = vectors[order], dual_coef[:, order]
    elif len(sizes) == 1:
        sizes = np.count_nonzero(dual_coef, axis=1)
    model.n_support_ = sizes.astype(np.int32)
    model.original_type_ = original_type(svm)
    model.original_n_vectors_ = svm.support_vectors_.shape[0]
    kernel = copy.deepcopy(svm.kernel_)
    model._assemble(kernel, vectors, np.ascontiguousarray(dual_coef), svm.intercept_.copy())
    return model


def _exact(svm: Any) -> Reduced:
    """Return the shortest known form that changes no score: a linear model needs just its w."""
    expansion, groups = svm._expansion, _goal(svm).groups
    count, outputs = expansion.vectors.shape[0], len(expansion.intercept)
    if not (expansion._has_coef and outputs < count):
        sizes = svm.n_support_ if groups > 1 else np.array([count])
        return Reduced(expansion.vectors.copy(), _dense(svm.dual_coef_).copy(), sizes)
    coef = expansion.coef.copy()
    vectors = sparse.csr_array(coef) if is_sparse(expansion.vectors) else coef
    if groups == 1:
        return Reduced(vectors, np.eye(outputs), np.array([outputs]))
    dual_coef = np.zeros((groups - 1, outputs))
    dual_coef[sides_of(groups)[1][:, 0], np.arange(outputs)] = 1
    return Reduced(vectors, dual_coef, np.arange(groups)[::-1])


class _Attempts:
    """Compressions of one model, learned on the rows X and judged on the rows `judged`."""

    def __init__(
        self, svm: Any, X: Matrix, judged: Matrix, steps: int, seed: int, verbose: bool
    ) -> None:
        self._svm, self._steps, self._seed, self._verbose = svm, steps, seed, verbose
        self._reference = Reference(svm, judged)
        if X.shape[1] > svm.n_features_in_:  # The vectors stay zero in columns that are new.
            X = X[:, : svm.n_features_in_]
        X = sparse.csr_array(X) if is_sparse(svm.support_vectors_) else _dense(X)
        generator = np.random.default_rng([seed, 0])
        self._examples = Examples.of(svm._expansion, _goal(svm), X, svm.device, generator)

    def best(self, count: int) -> tuple[Any, Comparison]:
        """Return the model of the best round, which agrees no worse than the start does."""
        svm, vectors = self._svm, self._svm.support_vectors_
        learner = Learner(
            svm.kernel_,
            self._examples,
            count,
            # Classes of unequal size would otherwise leave much of a batch as padding.
            demands=np.sqrt(svm.n_support_),
            # A hundredth of the sparse vectors may hold a tenth of the non-zeros.
            entries=math.ceil(vectors.size * (count / vectors.shape[0]) ** 0.5),
            backend=Backend.available(svm.device).precise,
            generator=np.random.default_rng([self._seed, count]),
        )
        rounds = learner.models(self._steps)
        rounds = tqdm(rounds, f"{count:,} vectors", ROUNDS + 1) if self._verbose else rounds
        models = [_imitation(svm, reduced) for reduced in rounds if reduced is not None]
        if not models:
            raise ValueError("The kernel's values on X are too large to square. Scale X.")
        comparisons = [*map(self._reference.compare, models)]
        # Later rounds tend to be better, so an earlier one must win by more than chance.
        allowed = min(comparisons[0].disagreement, *(each.upper_bound for each in comparisons))
        last = max(n for n, each in enumerate(comparisons) if each.disagreement <= allowed)
        return models[last], comparisons[last]

    def fewest(self, tol: float, least: int, most: int) -> Any:
        """Return a model of `least` to `most` vectors that meets `tol`, or else `None`."""
        found, failed, count = None, least - 1, min(max(_FIRST_COUNT, 2 * least), most)
        met = most + 1
        while failed < count < met:
            model, comparison = self.best(count)
            if comparison.is_within(tol):
                found, met = model, count
            else:
                failed = count
            if found is None:
                count = min(2 * count, most)
            elif met > _RESOLUTION * failed:
                count = round((max(failed, 0.5) * met) ** 0.5)
        return found


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _check_arguments(n_vectors: Any, tol: Any, n_steps: Any, random_state: Any) -> None:
    if n_vectors is not None and tol is not None:
        raise ValueError("Give n_vectors or tol, and not both.")
    if not (n_vectors is None or _is_count(n_vectors, 1)):
        raise ValueError(f"n_vectors must be a whole number of at least 1; got {n_vectors!r}.")
    if not (tol is None or (isinstance(tol, Real) and 0 < float(tol) < 1)):
        raise ValueError(f"tol must be a share between 0 and 1, such as 0.01; got {tol!r}.")
    for name, value in (("n_steps", n_steps), ("random_state", random_state)):
        if not _is_count(value, 0):
            raise ValueError(f"{name} must be a whole number that is not negative; got {value!r}.")


def _check_model(svm: Any) -> None:
    if inputs.is_linear_model(svm):
        raise ValueError(f"A {type(svm).__name__} has no vectors to compress: it is just weights.")
    if not isinstance(svm, Predictor):
        hint = " Pass its best_estimator_." if hasattr(svm, "best_estimator_") else ""
        raise ValueError(
            "model must be, or end in, one of jaxsmo's kernel models; got "
            f"{type(svm).__module__}.{type(svm).__name__}.{hint}"
        )
    check_is_fitted(svm)
    if not isinstance(svm.kernel_, Kernel):
        raise ValueError(
            "Compression moves the vectors, which a precomputed kernel or a plain function does "
            "not allow. Use a named kernel, or wrap a function of JAX in kernels.Function."
        )


def _checked_rows(svm: Any, X: Any) -> Matrix:
    wider, X = (svm, X) if svm._match_width is None else svm._match_width(svm, X)
    X = inputs.check_rows(wider, X, reset=False)
    inputs.check_domain(svm.kernel_, X)
    if X.shape[0] < _HELD_OUT_EVERY:
        raise ValueError(f"Compression needs at least {_HELD_OUT_EVERY} rows; X has {X.shape[0]}.")
    return X


def _compress_svm(
    original: Any, X: Any, count: int | None, tol: float, steps: int, seed: int, verbose: bool
) -> Any:
    X, svm = _checked_rows(original, X), copy.copy(original)
    names = vars(svm).pop("feature_names_in_", None)  # The checked rows have none.
    order = np.random.default_rng(seed).permutation(X.shape[0])
    size = min(len(order) // _HELD_OUT_EVERY, _MOST_HELD_OUT)
    held_out, judged, fitted = np.split(order, [size, 2 * size])
    exact, groups, model = _exact(svm), _goal(svm).groups, None
    full = exact.vectors.shape[0]

    def attempts() -> _Attempts:
        return _Attempts(svm, X[fitted[:MOST_ROWS]], X[judged], steps, seed, verbose)

    if count is not None and count < full:
        if count < groups:
            raise ValueError(
                f"A one-vs-one model needs a vector for each of its {groups:,} classes, so "
                f"{count:,} are too few."
            )
        model = attempts().best(count)[0]
    # A linear model predicts by its w, so fewer vectors would gain it nothing.
    elif count is None and full > groups and not svm._expansion._has_coef:
        most = max(min(full // 2, _LAST_COUNT), groups)
        if (model := attempts().fewest(tol, groups, most)) is None:
            message = (
                f"no model of up to {most:,} vectors met tol={tol:g}, so all {full:,} are kept"
            )
            warnings.warn(message, stacklevel=3)
    model = _imitation(svm, exact) if model is None else model
    comparison = Reference(svm, X[held_out]).compare(model)
    model.agreement_, model.n_held_out_ = 1 - comparison.disagreement, size
    model.class_agreement_ = comparison.class_agreement
    if count is None and comparison.disagreement > tol:
        warnings.warn(
            f"tol={tol:g} was met on the rows that chose the count, but the disagreement on the "
            f"{size:,} held-out rows is {comparison.disagreement:.3g}",
            stacklevel=3,
        )
    if names is not None:
        model.feature_names_in_ = names.copy()
    return model


def compress(
    model: Any,
    X: Any,
    n_vectors: int | None = None,
    *,
    tol: float | None = None,
    n_steps: int = 400,
    random_state: int = 0,
    verbose: bool = False,
) -> Any:
    """Return a model with at most `n_vectors` vectors that predicts nearly as `model` does.

    `model` is a fitted kernel model or a `Pipeline` that ends in one, and X holds rows like those
    that it will predict. Without `n_vectors`, the count is about the least whose disagreement with
    `model` is within `tol`, by default 0.01. The result's `agreement_` is measured on rows of X
    that had no part in making it: the share of equal predictions, or R² for a regression.

    >>> from jaxsmo import SVC
    >>> X = np.random.default_rng(0).normal(size=(800, 2))
    >>> small = compress(SVC().fit(X, X[:, 0] * X[:, 1] > 0), X, n_vectors=8)
    >>> small.support_vectors_.shape, small.agreement_ > 0.95
    ((8, 2), True)
    """
    _check_arguments(n_vectors, tol, n_steps, random_state)
    pipelines, svm = [], model
    while isinstance(svm, Pipeline):
        pipelines.append(svm)
        svm = svm.steps[-1][1]
    _check_model(svm)
    for pipeline in pipelines:
        for _, step in pipeline.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
    with standard_settings():
        count, allowed = n_vectors and int(n_vectors), float(tol or DEFAULT_TOL)
        result = _compress_svm(svm, X, count, allowed, n_steps, int(random_state), verbose)
    for pipeline in reversed(pipelines):
        *front, (name, _) = pipeline.steps
        pipeline, result = copy.copy(pipeline), [*copy.deepcopy(front), (name, result)]
        pipeline.steps, result = result, pipeline
    return result
