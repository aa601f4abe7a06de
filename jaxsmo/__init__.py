"""Support vector machines trained by Sequential Minimal Optimization, in JAX.

Names load on first use, so importing the package imports neither JAX nor scikit-learn.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "SVC": "estimators.svm",
    "NuSVC": "estimators.svm",
    "SVR": "estimators.svm",
    "NuSVR": "estimators.svm",
    "OneClassSVM": "estimators.svm",
    "smo": "models.textbook",
    "PairwiseSMO": "solvers.pairwise",
    "Rule": "pairs.rules",
    "Status": "qp.solution",
}
_MODULES = {"kernels": "kernels", "rules": "pairs.rules"}
__all__ = [*_HOMES, *_MODULES]

if TYPE_CHECKING:
    from jaxsmo import kernels as kernels
    from jaxsmo.estimators.svm import SVC as SVC
    from jaxsmo.estimators.svm import SVR as SVR
    from jaxsmo.estimators.svm import NuSVC as NuSVC
    from jaxsmo.estimators.svm import NuSVR as NuSVR
    from jaxsmo.estimators.svm import OneClassSVM as OneClassSVM
    from jaxsmo.models.textbook import smo as smo
    from jaxsmo.pairs import rules as rules
    from jaxsmo.pairs.rules import Rule as Rule
    from jaxsmo.qp.solution import Status as Status
    from jaxsmo.solvers.pairwise import PairwiseSMO as PairwiseSMO


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxsmo.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxsmo.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxsmo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
