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
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from jaxsmo._util.arrays import Floats, Indices, Mask
from jaxsmo.engines.source import Source
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.estimators.fitting import Task
from jaxsmo.models import multiclass, probability
from jaxsmo.models.expansion import Term
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution

MOST_CLASSES = {"ovo": 1_000, "ovr": 10_000}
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

    def _class_weights(self, classes: np.ndarray, labels: Indices, weight: Floats) -> Floats:
        if self.class_weight is None:
            return np.ones(len(classes))
        if self.class_weight == "balanced":
            totals = np.bincount(labels, weight, len(classes))
            mean = totals.sum() / np.count_nonzero(totals)
            return np.asarray(np.divide(mean, totals, np.zeros(len(totals)), where=totals > 0))
        # scikit-learn's compute_class_weight would look the class "007" up under 7.
        names = classes.tolist()
        unweighted = [name for name in names if name not in self.class_weight]
        if unweighted and len(names) - len(unweighted) != len(self.class_weight):
            raise ValueError(f"The classes, {unweighted}, are not in class_weight")
        weights = np.array([self.class_weight.get(name, 1.0) for name in names], np.float64)
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(
                f"class_weight must be finite and not negative; got {self.class_weight}."
            )
        return np.asarray(weights)

    def _split_labels(self, y: np.ndarray, weight: Floats) -> Iterator[_Split]:
        if not np.isin(y, (0, 1)).all():
            raise ValueError(
                "Unknown label type: a 2-D y must hold 0 and 1, one column for each label."
            )
        refuse_if_too_large(y.size, y.shape[1])
        self._coding, self.classes_, self._label_dtype = (
            "multilabel",
            np.arange(y.shape[1]),
            y.dtype.str,
        )
        columns = y.T.astype(np.intp)
        self.class_weight_ = np.array(
            [self._class_weights(np.arange(2), c, weight) for c in columns]
        )
        for column, class_weight in zip(columns, self.class_weight_, strict=True):
            rows = np.flatnonzero(total := weight * class_weight[column])
            yield _Split(rows, column[rows] == 1, total[rows])

    def _encode(self, y: np.ndarray) -> Indices:
        try:
            self.classes_, labels = np.unique(y, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"y holds labels that cannot be ordered: {error}") from error
        count = len(self.classes_)
        is_whole = y.dtype == np.float64 and np.array_equal(
            self.classes_, np.fmod(self.classes_, 2**53) // 1
        )
        if y.dtype.kind not in "biuU" and not is_whole:
            try:
                check_classification_targets(np.repeat(self.classes_, 3))
            except ValueError as error:
                raise ValueError(f"y does not hold classes. {error}") from error
        if count > MOST_CLASSES[self.multi_class]:
            raise ValueError(
                f"y has {count:,} classes, and the limit for multi_class={self.multi_class!r} is "
                f"{MOST_CLASSES[self.multi_class]:,}. Is y an ID column or a regression target?"
            )
        self._coding = "binary" if count == 2 else self.multi_class
        return labels

    def _split_classes(self, labels: Indices, weight: Floats) -> Iterator[_Split]:
        count = len(self.classes_)
        self.class_weight_ = self._class_weights(self.classes_, labels, weight)
        weight = weight * self.class_weight_[labels]
        rows = np.flatnonzero(weight)
        sizes = np.bincount(labels[rows], minlength=count)
        if np.count_nonzero(sizes) < 2:
            raise ValueError(
                "The number of classes in y has to be greater than one; got "
                f"{np.count_nonzero(sizes)} class with a positive weight."
            )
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
