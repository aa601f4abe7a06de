"""What the folds of `train -v` and `search` are scored by."""

import difflib
import warnings
from argparse import Namespace
from typing import Any, NamedTuple

import numpy as np
from sklearn import metrics
from sklearn.base import is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor

from jaxsmo.files import words

# The starts of the names of scikit-learn's scorers that take probabilities.
_OF_PROBABILITIES = ("neg_log_loss", "neg_brier", "d2_log_loss", "d2_brier", "roc_auc_ov")
# Scores of one class out of two. By their names, scikit-learn gives only those of the label 1.
_OF_ONE_CLASS = {
    "precision": (metrics.precision_score, "predict"),
    "recall": (metrics.recall_score, "predict"),
    "f1": (metrics.f1_score, "predict"),
    "jaccard": (metrics.jaccard_score, "predict"),
    "average_precision": (metrics.average_precision_score, "decision_function"),
}


class Metric(NamedTuple):
    name: str
    scoring: Any  # for scikit-learn's argument of that name
    needs_probabilities: bool = False
    positive_class: Any = None

    def facts(self) -> dict[str, Any]:
        return {"scoring": self.name, "positive_class": self.positive_class}


def usual_name(svm: Any) -> str:
    return "accuracy" if is_classifier(svm) else "r2"


def check_name(options: Namespace) -> None:
    """Refuse what can be refused before DATA is read."""
    name, names = options.scoring, metrics.get_scorer_names()
    if name is None:
        return
    if options.folds is None:
        raise ValueError("--scoring is for cross-validation. Give -v 5 too.")
    if name not in names:
        alike = difflib.get_close_matches(name, names) or ["balanced_accuracy", "f1_macro", "r2"]
        raise ValueError(
            f"--scoring {name}: scikit-learn has no such scorer. It has {words.listed(alike)} and "
            "the others of sklearn.metrics.get_scorer_names()."
        )


def _try_out(metric: Metric, svm: Any, y: np.ndarray) -> None:
    """Score a trivial model, since a scorer that does not suit the labels would fail every fold."""
    rows = np.zeros((len(y), 1))
    trivial = DummyRegressor() if is_regressor(svm) else DummyClassifier()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            metrics.get_scorer(metric.name)(trivial.fit(rows, y), rows, y)
    except (ValueError, TypeError, AttributeError) as error:
        reason = "It is for classifiers." if isinstance(error, AttributeError) else str(error)
        if is_classifier(svm) and metric.name in (*_OF_ONE_CLASS, "roc_auc"):
            reason = "It is for two classes. Try f1_macro, recall_macro or roc_auc_ovr."
        raise ValueError(f"--scoring {metric.name} does not suit these labels. {reason}") from None


def metric(options: Namespace, svm: Any, y: np.ndarray) -> Metric:
    """Return what `--scoring` names, or else what suits the model."""
    if (name := options.scoring) is None:
        is_balanced = options.balanced and is_classifier(svm) and y.ndim == 1
        name = "balanced_accuracy" if is_balanced else usual_name(svm)
        return Metric(name, name)
    if not is_classifier(svm) and not is_regressor(svm):
        raise ValueError("--scoring is for classifiers and regressions, and not for one-class.")
    found = Metric(name, name, name.startswith(_OF_PROBABILITIES))
    if found.needs_probabilities and not (is_classifier(svm) and hasattr(svm, "probability")):
        raise ValueError(f"--scoring {name} needs probabilities, and {options.type} has none.")
    if name in _OF_ONE_CLASS and is_classifier(svm) and y.ndim == 1:
        classes, counts = np.unique(y, return_counts=True)
        if len(classes) == 2 and 1 in classes.tolist():
            return found._replace(positive_class=1)
        if len(classes) == 2:
            (function, method), rare = _OF_ONE_CLASS[name], classes.tolist()[counts.argmin()]
            scorer = metrics.make_scorer(function, response_method=method, pos_label=rare)
            return found._replace(scoring=scorer, positive_class=rare)
    _try_out(found, svm, y)
    return found
