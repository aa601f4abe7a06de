"""What the two classifiers share: classes, their weights, and scikit-learn's layout."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.engines.source import Source
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.estimators.fitting import Task
from jaxsmo.estimators.labels import class_weights, encode, label_columns, require_two_classes
from jaxsmo.models import multiclass, probability
from jaxsmo.models.expansion import Term
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution

# The one-vs-rest score of a class with no weight: below any real one, yet safe in arithmetic.
_NEVER = -1e30
# Values of the coupling's linear systems held at a time.
_COUPLING_VALUES = 1 << 22


class _Split(NamedTuple):
    """The rows of one binary problem."""

    rows: Indices
    is_positive: Mask
    weight: Floats


def _has_probability(model: Any) -> bool:
    if not inputs.wants_probability(model):
        raise AttributeError("predict_proba is not available when probability=False")
    return True


class BaseClassifier(ClassifierMixin, BaseSVM):  # type: ignore[misc]
    probability: bool
    class_weight: Any
    decision_function_shape: str
    break_ties: bool
    random_state: Any
    multi_class: str
    # How the scores code the classes: "binary", "ovo", "ovr" or "multilabel".
    _coding: str

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = tags.target_tags.multi_output = True
        return tags

    @abstractmethod
    def _binary(self, signs: Floats, weight: Floats, *, is_fold: bool = False) -> DualProblem:
        """Build the problem for (n,) labels ±1 and positive weights."""

    def _split_labels(self, y: np.ndarray, weight: Floats) -> Iterator[_Split]:
        columns = label_columns(y)
        refuse_if_too_large(y.size, y.shape[1])
        self._coding, self.classes_, self._label_dtype = (
            "multilabel",
            np.arange(y.shape[1]),
            y.dtype.str,
        )
        self.class_weight_ = np.array(
            [class_weights(self.class_weight, np.arange(2), c, weight) for c in columns]
        )
        for column, class_weight in zip(columns, self.class_weight_, strict=True):
            rows = np.flatnonzero(total := weight * class_weight[column])
            yield _Split(rows, column[rows] == 1, total[rows])

    def _encode(self, y: np.ndarray) -> Indices:
        self.classes_, labels = encode(y, self.multi_class)
        self._coding = "binary" if len(self.classes_) == 2 else self.multi_class
        return labels

    def _split_classes(self, labels: Indices, weight: Floats) -> Iterator[_Split]:
        count = len(self.classes_)
        self.class_weight_ = class_weights(self.class_weight, self.classes_, labels, weight)
        weight = weight * self.class_weight_[labels]
        rows = np.flatnonzero(weight)
        sizes = np.bincount(labels[rows], minlength=count)
        require_two_classes(labels[rows])
        if self._coding != "ovo":
            positives = range(count) if self._coding == "ovr" else [1]
            refuse_if_too_large(len(rows) * len(positives), len(positives))
            yield from (_Split(rows, labels[rows] == label, weight[rows]) for label in positives)
            return
        refuse_if_too_large(len(rows) * (count - 1), count * (count - 1) // 2)
        members = np.split(rows[np.argsort(labels[rows], kind="stable")], sizes.cumsum()[:-1])
        for first, second in zip(*multiclass.class_pairs(count), strict=True):
            pair = np.sort(np.concatenate([members[first], members[second]]))
            yield _Split(pair, labels[pair] == first, weight[pair])

    def _problem(self, split: _Split, *, is_fold: bool = False) -> DualProblem:
        signs = 2.0 * split.is_positive - 1
        return self._binary(signs, split.weight, is_fold=is_fold).over(split.rows)

    def _pose(self, y: Any, weight: Floats) -> Task:
        y = inputs.check_targets(self, y, len(weight))
        labels = self._encode(y) if y.ndim == 1 else None
        splits = (
            self._split_labels(y, weight) if labels is None else self._split_classes(labels, weight)
        )
        task, constants, folds = Task([], [], np.zeros(0), labels), [], []
        generator = (
            check_random_state(self.random_state or 0) if inputs.wants_probability(self) else None
        )
        for output, split in enumerate(splits):
            has_positive, has_negative = split.is_positive.any(), not split.is_positive.all()
            constants.append(1.0 if has_positive else _NEVER if self._coding == "ovr" else -1.0)
            if not (has_positive and has_negative):
                continue
            task.problems.append(self._problem(split))
            task.outputs.append(output)
            if generator is not None:
                fold = probability.deal_folds(split.is_positive, generator)
                folds.append((split, fold))
                for held in range(fold.max() + 1):
                    rest = _Split(*(part[fold != held] for part in split))
                    task.extras.append(self._problem(rest, is_fold=True))
        if not task.problems:
            raise ValueError("Every label of y has only one class with a positive weight.")
        task.constants, task.context = np.array(constants), folds
        self.probA_ = self.probB_ = np.empty(0)
        return task

    def _use_extras(
        self, source: Source, places: Indices, task: Task, ends: list[Solution]
    ) -> None:
        """Fit each output's sigmoid to the scores that its folds give their held-out rows."""
        slopes = np.zeros(len(task.constants))
        biases = -40.0 * np.sign(task.constants)  # an output with one class is certain
        solved = zip(task.extras, ends, strict=True)
        for output, (split, fold) in zip(task.outputs, task.context, strict=True):
            scores = np.zeros(len(fold))
            for held, (problem, end) in zip(range(fold.max() + 1), solved, strict=False):
                tested, trained = places[split.rows[fold == held]], places[problem.sample]
                if np.isfinite(end.gap):
                    scores[fold == held] = (
                        source.expand(tested, trained, end.coefficients) + end.intercept
                    )
            slopes[output], biases[output] = probability.fit_sigmoid(scores, *split[1:])
        # LIBSVM's binary sigmoid is for the first class, on a score of the opposite sign.
        self.probA_, self.probB_ = slopes, -biases if self._coding == "binary" else biases

    def _arrange(self, weights: Floats, outputs: Indices, vectors: Indices, task: Task) -> Floats:
        if task.classes is None:
            return super()._arrange(weights, outputs, vectors, task)
        count, labels = len(self.classes_), task.classes[self.support_]
        if self._coding == "ovo":  # a support vector has one row for each other class
            first, second = (side[outputs] for side in multiclass.class_pairs(count))
            dual_coef = np.zeros((count - 1, len(labels)))
            dual_coef[np.where(labels[vectors] == first, second - 1, first), vectors] = weights
        else:
            dual_coef = super()._arrange(weights, outputs, vectors, task)
        self.n_support_ = np.bincount(labels, minlength=count).astype(np.int32)
        return dual_coef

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
