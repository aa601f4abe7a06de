"""What the two classifiers share: classes, their weights, and scikit-learn's layout."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from jaxsmo._util.arrays import Floats, Indices, Mask, slices
from jaxsmo._util.threads import free_cores, mapper
from jaxsmo.engines.source import Source
from jaxsmo.estimators import inputs
from jaxsmo.estimators.answers import ClassPredictor
from jaxsmo.estimators.base import BaseSVM, refuse_if_too_large
from jaxsmo.estimators.fitting import Task
from jaxsmo.estimators.labels import class_weights, encode, label_columns, require_two_classes
from jaxsmo.gram.base import MatVec, merged
from jaxsmo.models import multiclass, probability
from jaxsmo.qp.joined import Problems, edges_of
from jaxsmo.qp.problem import DualProblem
from jaxsmo.qp.solution import Solution

# The one-vs-rest score of a class with no weight: below any real one, yet safe in arithmetic.
_NEVER = -1e30
# Problems are posed as one batch unless padding would make it this many times as large.
_MOST_PADDING = 3
# Sigmoids are fitted together on about so many rows, which stay in the processor's cache.
_CALIBRATED_ROWS = 1 << 14


class _Split(NamedTuple):
    """The rows of one binary problem, or those of several, one problem after another."""

    rows: Indices
    is_positive: Mask
    weight: Floats

    def take(self, some: slice | Indices) -> _Split:
        return _Split(self.rows[some], self.is_positive[some], self.weight[some])


class BaseClassifier(ClassPredictor, BaseSVM):
    class_weight: Any
    random_state: Any
    multi_class: str
    # Whether each variable is posed without regard to the others. A part of a problem is then the
    # problem of that part's rows.
    _is_separable: ClassVar[bool] = False

    @abstractmethod
    def _binary(self, signs: Floats, weight: Floats, *, is_fold: bool = False) -> DualProblem:
        """Build the problem for (n,) labels ±1 and positive weights.

        Unless it `_is_separable`, this must also take (p, n) arrays that are padded with zeros.
        """

    def _split_labels(self, y: np.ndarray, weight: Floats) -> tuple[_Split, Indices]:
        """Return the rows of all the problems, and how many each has."""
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
        total = weight * np.take_along_axis(self.class_weight_, columns, 1)
        is_used = total != 0
        return _Split(is_used.nonzero()[1], columns[is_used] == 1, total[is_used]), is_used.sum(1)

    def _encode(self, y: np.ndarray) -> Indices:
        self.classes_, labels = encode(y, self.multi_class)
        self._coding = "binary" if len(self.classes_) == 2 else self.multi_class
        return labels

    def _split_classes(self, labels: Indices, weight: Floats) -> tuple[_Split, Indices]:
        """Return the rows of all the problems, and how many each has."""
        count = len(self.classes_)
        self.class_weight_ = class_weights(self.class_weight, self.classes_, labels, weight)
        weight = weight * self.class_weight_[labels]
        rows = np.flatnonzero(weight)
        require_two_classes(labels[rows])
        if self._coding == "ovo":
            positives, negatives = multiclass.class_pairs(count)
            refuse_if_too_large(len(rows) * (count - 1), len(positives))
            sizes = np.bincount(labels[rows], minlength=count)
            lengths = sizes[positives] + sizes[negatives]
            rows = rows[multiclass.rows_of_pairs(labels[rows], count)]
        else:
            positives = np.arange(self._coding == "binary", count)
            refuse_if_too_large(len(rows) * len(positives), len(positives))
            lengths, rows = np.full(len(positives), len(rows)), np.tile(rows, len(positives))
        return _Split(rows, labels[rows] == positives.repeat(lengths), weight[rows]), lengths

    def _problem(self, split: _Split, *, is_fold: bool = False) -> DualProblem:
        signs = 2.0 * split.is_positive - 1
        return self._binary(signs, split.weight, is_fold=is_fold).over(split.rows)

    def _joined(self, splits: _Split, lengths: Indices) -> DualProblem:
        """Pose problems of these lengths as one padded batch, and return them end to end."""
        is_used = np.arange(lengths.max()) < lengths[:, None]
        signs, weight = np.zeros((2, *is_used.shape))
        signs[is_used], weight[is_used] = 2.0 * splits.is_positive - 1, splits.weight
        batch = self._binary(signs, weight)
        fields = (field[..., is_used] for field in batch[:5])
        return DualProblem._make([*fields, splits.rows, *batch[6:]])

    def _pose(self, y: Any, weight: Floats) -> Task:
        y = inputs.check_targets(self, y, len(weight))
        labels = self._encode(y) if y.ndim == 1 else None
        splits, lengths = (
            self._split_labels(y, weight) if labels is None else self._split_classes(labels, weight)
        )
        edges = edges_of(lengths)
        positives = np.diff(splits.is_positive.nonzero()[0].searchsorted(edges))
        constants = np.where(positives > 0, 1.0, _NEVER if self._coding == "ovr" else -1.0)
        outputs = ((positives > 0) & (positives < lengths)).nonzero()[0]
        if not len(outputs):
            raise ValueError("Every label of y has only one class with a positive weight.")

        def own() -> list[_Split]:
            return [splits.take(slice(edges[output], edges[output + 1])) for output in outputs]

        problems: Sequence[DualProblem]
        has_all = len(outputs) == len(lengths)
        if has_all and self._is_separable:
            problems = Problems.cut(self._problem(splits), edges)
        elif has_all and lengths.max() <= _MOST_PADDING * lengths.mean():
            problems = Problems.cut(self._joined(splits, lengths), edges)
        else:
            problems = [*map(self._problem, own())]
        task = Task(problems, outputs.tolist(), constants, labels)
        if inputs.wants_probability(self):
            self._pose_folds(task, own())
        self.probA_ = self.probB_ = np.empty(0)
        return task

    def _pose_folds(self, task: Task, splits: list[_Split]) -> None:
        """Add the problems whose held-out scores calibrate the probabilities."""
        generator, task.context = check_random_state(self.random_state or 0), []
        for problem, split in zip(task.problems, splits, strict=True):
            fold, first = probability.deal_folds(split.is_positive, generator), len(task.extras)
            for rest in ((fold != held).nonzero()[0] for held in range(fold.max() + 1)):
                task.extras.append(
                    problem.take(rest)
                    if self._is_separable
                    else self._problem(split.take(rest), is_fold=True)
                )
            task.context.append((split, fold, range(first, len(task.extras))))

    def _use_extras(
        self, source: Source, places: Indices, task: Task, ends: Sequence[Solution]
    ) -> None:
        """Fit each output's sigmoid to the scores that its folds give their held-out rows."""

        def held_out_scores(split: _Split, fold: Indices, numbers: range) -> Floats:
            tested = {n: fold == held for held, n in enumerate(numbers) if np.isfinite(ends[n].gap)}
            products = [
                MatVec(
                    places[split.rows[is_held]],
                    *merged(places[task.extras[number].sample], ends[number].coefficients),
                )
                for number, is_held in tested.items()
            ]
            scores = np.zeros(len(fold))
            found = (source.stored or source.exact).times_each(products)
            for (number, is_held), values in zip(tested.items(), found, strict=True):
                scores[is_held] = values + ends[number].intercept
            return scores

        def sigmoids(part: slice) -> tuple[Floats, Floats]:
            splits = [split for split, *_ in task.context[part]]
            _, is_positive, weight = map(np.concatenate, zip(*splits, strict=True))
            scores = np.concatenate([held_out_scores(*folds) for folds in task.context[part]])
            edges = edges_of([len(split.rows) for split in splits])
            return probability.fit_sigmoids(scores, is_positive, weight, edges)

        slopes = np.zeros(len(task.constants))
        biases = -40.0 * np.sign(task.constants)  # an output with one class is certain
        longest = max(len(fold) for _, fold, _ in task.context)
        parts = list(slices(len(task.context), max(_CALIBRATED_ROWS // longest, 1)))
        # Values that are not stored come from programs that use the cores themselves.
        with mapper(min(free_cores(source.workers), len(parts)) if source.stored else 1) as each:
            slopes[task.outputs], biases[task.outputs] = np.hstack([*each(sigmoids, parts)])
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
