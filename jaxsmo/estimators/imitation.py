"""Makes compressed models of a fitted one: with a given count of vectors, the least, or all."""

import copy
import math
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from tqdm import tqdm

from jaxsmo._util.arrays import Matrix, as_dense, is_sparse
from jaxsmo.estimators.agreement import Comparison, Reference
from jaxsmo.estimators.catalogue import COMPRESSED
from jaxsmo.estimators.compressed import original_type
from jaxsmo.models.compression.examples import Examples, Goal, sides_of
from jaxsmo.models.compression.learning import ROUNDS, Learner, Reduced
from jaxsmo.runtime.backend import Backend

# The search for a count starts here, and doubles it until `tol` is met.
_FIRST_COUNT = 16
# It then narrows the count down to within this factor.
_RESOLUTION = 1.25
# What a compressed model takes over as it is, if the original has it.
_INHERITED = (
    *("n_features_in_", "shape_fit_", "file_layout_", "_match_width"),
    *("classes_", "_coding", "_label_dtype", "probA_", "probB_", "epsilon_"),
)


def goal_of(svm: Any) -> Goal:
    if is_regressor(svm):
        return Goal()
    if not is_classifier(svm):
        return Goal(svm._clearance, has_margin=False)
    return Goal(svm._clearance, groups=len(svm.classes_) if svm._coding == "ovo" else 1)


def imitation(svm: Any, reduced: Reduced) -> Any:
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


def exact_form(svm: Any) -> Reduced:
    """Return the shortest known form that changes no score: a linear model needs just its w."""
    expansion, groups = svm._expansion, goal_of(svm).groups
    count, outputs = expansion.vectors.shape[0], len(expansion.intercept)
    if not (expansion._has_coef and outputs < count):
        sizes = svm.n_support_ if groups > 1 else np.array([count])
        return Reduced(expansion.vectors.copy(), as_dense(svm.dual_coef_).copy(), sizes)
    coef = expansion.coef.copy()
    vectors = sparse.csr_array(coef) if is_sparse(expansion.vectors) else coef
    if groups == 1:
        return Reduced(vectors, np.eye(outputs), np.array([outputs]))
    dual_coef = np.zeros((groups - 1, outputs))
    dual_coef[sides_of(groups)[1][:, 0], np.arange(outputs)] = 1
    return Reduced(vectors, dual_coef, np.arange(groups)[::-1])


class Attempts:
    """Compressions of one model, learned on the rows X and judged on the rows `judged`."""

    def __init__(
        self, svm: Any, X: Matrix, judged: Matrix, steps: int, seed: int, verbose: bool
    ) -> None:
        self._svm, self._steps, self._seed, self._verbose = svm, steps, seed, verbose
        self._reference = Reference(svm, judged)
        self.tried: dict[int, Comparison] = {}  # by the count of vectors
        if X.shape[1] > svm.n_features_in_:  # The vectors stay zero in columns that are new.
            X = X[:, : svm.n_features_in_]
        X = sparse.csr_array(X) if is_sparse(svm.support_vectors_) else as_dense(X)
        generator = np.random.default_rng([seed, 0])
        self._examples = Examples.of(svm._expansion, goal_of(svm), X, svm.device, generator)

    def best(self, count: int) -> Any:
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
        models = [imitation(svm, reduced) for reduced in rounds if reduced is not None]
        if not models:
            raise ValueError("The kernel's values on X are too large to square. Scale X.")
        comparisons = [*map(self._reference.compare, models)]
        # Later rounds tend to be better, so an earlier one must win by more than chance.
        allowed = min(comparisons[0].disagreement, *(each.upper_bound for each in comparisons))
        last = max(n for n, each in enumerate(comparisons) if each.disagreement <= allowed)
        self.tried[count] = comparisons[last]
        return models[last]

    def fewest(self, tol: float, least: int, most: int) -> Any:
        """Return a model of `least` to `most` vectors that meets `tol`, or else `None`."""
        found, failed, count = None, least - 1, min(max(_FIRST_COUNT, 2 * least), most)
        met = most + 1
        while failed < count < met:
            model = self.best(count)
            if self.tried[count].is_within(tol):
                found, met = model, count
            else:
                failed = count
            if found is None:
                count = min(2 * count, most)
            elif met > _RESOLUTION * failed:
                count = round((max(failed, 0.5) * met) ** 0.5)
        return found
