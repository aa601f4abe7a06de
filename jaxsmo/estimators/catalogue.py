"""Every estimator, by the name that model files and the command line know it by."""

from typing import Any

from jaxsmo.estimators.compressed import (
    CompressedClassifier,
    CompressedOneClass,
    CompressedRegressor,
)
from jaxsmo.estimators.linear import LinearSVC, LinearSVR
from jaxsmo.estimators.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

MODELS: dict[str, Any] = {
    kind.__name__: kind for kind in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, LinearSVC, LinearSVR)
}
# The class of what `compress` makes of each kernel model.
COMPRESSED: dict[str, Any] = {
    **dict.fromkeys(("SVC", "NuSVC"), CompressedClassifier),
    **dict.fromkeys(("SVR", "NuSVR"), CompressedRegressor),
    "OneClassSVM": CompressedOneClass,
}
# What a model file may end in.
STORED = MODELS | {kind.__name__: kind for kind in COMPRESSED.values()}
