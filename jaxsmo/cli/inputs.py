"""From the options to rows and labels."""

import dataclasses
from argparse import Namespace
from typing import Any

from sklearn.base import is_classifier, is_regressor

from jaxsmo.estimators import pipelines
from jaxsmo.files.model import load
from jaxsmo.files.reading import Reading
from jaxsmo.runtime.backend import Backend


def reading(options: Namespace, svm: Any) -> Reading:
    """Return how to read DATA for this SVM, fitted or not."""
    if options.no_label and options.label is not None:
        raise ValueError("--label and --no-label contradict each other.")
    names = {field.name for field in dataclasses.fields(Reading)}
    given = {name: value for name, value in vars(options).items() if name in names}
    if is_regressor(svm):
        given["labels_are"] = "numbers"
    elif not is_classifier(svm):
        given["labels_are"] = "unused"
    elif hasattr(svm, "classes_") and svm.classes_.dtype.kind not in "iuf":
        given["labels_are"] = "text"
    return Reading(**given, is_kernel_matrix=svm.kernel == "precomputed")


def model_to_use(options: Namespace) -> tuple[Any, Any]:
    """Load MODEL for the device that was asked for. Return it, and the SVM that it ends in."""
    model = load(options.model)
    svm = pipelines.split(model)[1]
    if options.device is not None:
        Backend.named(options.device)  # a prediction would fall back to another in silence
        svm.device = options.device
    return model, svm
