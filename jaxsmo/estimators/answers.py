"""How the three kinds of kernel model turn scores into answers, whether fitted or compressed."""

from typing import Any

import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.base import ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators import inputs
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.models import multiclass, probability
from jaxsmo.models.expansion import Term

# Values of the coupling's linear systems held at a time.
_COUPLING_VALUES = 1 << 22


def _has_probability(model: Any) -> bool:
    if not inputs.wants_probability(model):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class ClassPredictor(ClassifierMixin, Predictor):  # type: ignore[misc]
    """Classes and their probabilities."""

    probability: bool
    decision_function_shape: str
    break_ties: bool
    # How the scores code the classes: "binary", "ovo", "ovr" or "multilabel".
    _coding: str

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    def _terms(self, dual_coef: Floats) -> list[Term]:
        if self._coding != "ovo":
            return super()._terms(dual_coef)
        members = np.split(np.arange(dual_coef.shape[1]), self.n_support_.cumsum()[:-1])
        return [
            Term(vectors, multiclass.pairs_of(label, len(members)), dual_coef[:, vectors].T)
            for label, vectors in enumerate(members)
        ]

    def _shape_scores(self, scores: Floats) -> Floats:
        if self._coding == "ovo" and self.decision_function_shape == "ovr":
            return multiclass.votes_with_confidence(scores, len(self.classes_))
        return scores[:, 0] if self._coding == "binary" else np.ascontiguousarray(scores)

    def _decide(self, scores: Floats) -> np.ndarray:
        if self._coding == "multilabel":
            return (scores > 0).astype(self._label_dtype)
        if self._coding == "binary":
            return np.asarray(self.classes_[(scores[:, 0] >= 0).astype(np.intp)])
        if self._coding == "ovo" and self.break_ties:
            scores = self._shape_scores(scores)
        elif self._coding == "ovo":
            scores = multiclass.count_votes(scores > 0, len(self.classes_))
        return np.asarray(self.classes_[scores.argmax(1)])

    def _clearance(self, scores: Floats) -> Floats:
        if self._coding != "ovr":
            return np.asarray(np.abs(scores).min(1))
        best = np.partition(scores, -2, axis=1)
        return np.asarray((best[:, -1] - best[:, -2]) / 2)

    def decision_function(self, X: Any) -> Floats:
        """Return (n,) scores for two classes, positive for `classes_[1]`, and otherwise (n, k).

        One-vs-one with `decision_function_shape="ovo"` gives one column for each pair instead.
        """
        return self._scores(X, self._shape_scores)

    def predict(self, X: Any) -> np.ndarray:
        """Return (n,) classes, or an (n, labels) matrix of 0 and 1 if y was one."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        return self._scores(X, self._decide, None if self.break_ties else self._clearance)

    def _probabilities(self, scores: Floats) -> Floats:
        if self._coding == "binary":
            first = self.probA_ * scores - self.probB_
            return np.asarray(expit(np.hstack([first, -first])))
        logits, count = -(self.probA_ * scores + self.probB_), len(self.classes_)
        if self._coding == "multilabel":
            return np.asarray(expit(logits))
        if self._coding == "ovr":
            return np.asarray(softmax(log_expit(logits), axis=1))
        pieces = np.array_split(expit(logits), -(-len(logits) * count**2 // _COUPLING_VALUES))
        return np.concatenate([probability.couple(piece, count) for piece in pieces])

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:
        """Return (n, k) probabilities. They may disagree with `predict` near a boundary."""
        check_is_fitted(self)
        if not self.probA_.size:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._scores(X, self._probabilities)

    @available_if(_has_probability)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Floats:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))


class TargetPredictor(RegressorMixin, Predictor):  # type: ignore[misc]
    """Numbers, which are the scores themselves."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> Floats:
        """Return (n,) predictions, or (n, outputs) if y had several columns."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores


class NoveltyPredictor(OutlierMixin, Predictor):  # type: ignore[misc]
    """Inliers and outliers."""

    @property
    def offset_(self) -> Floats:
        """The (1,) threshold on `score_samples` below which a row is an outlier."""
        return -self.intercept_

    def decision_function(self, X: Any) -> Floats:
        """Return (n,) scores that are negative for outliers."""
        return self._scores(X)[:, 0]

    def score_samples(self, X: Any) -> Floats:
        """Return (n,) raw scores: `decision_function` plus `offset_`."""
        return self.decision_function(X) + self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """Return +1 for inliers and −1 for outliers."""
        return self._scores(X, lambda s: np.where(s[:, 0] >= 0, 1, -1), self._clearance)

    def _clearance(self, scores: Floats) -> Floats:
        return np.asarray(np.abs(scores[:, 0]))
