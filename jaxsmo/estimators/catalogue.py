"""Every estimator, by the name that model files and the command line know it by."""

from typing import Any

from jaxsmo.estimators.linear import LinearSVC, LinearSVR
from jaxsmo.estimators.svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM

MODELS: dict[str, Any] = {
    kind.__name__: kind for kind in (SVC, NuSVC, SVR, NuSVR, OneClassSVM, LinearSVC, LinearSVR)
}
