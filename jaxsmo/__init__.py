"""Support vector machines trained by Sequential Minimal Optimization, in JAX.

Names load on first use, so importing the package imports neither JAX nor scikit-learn.
"""

from typing import TYPE_CHECKING, Any

from jaxsmo._util.imports import imported as _imported

__version__ = "0.1.0"

_HOMES = {
    "SVC": "estimators.svm",
    "NuSVC": "estimators.svm",
    "SVR": "estimators.svm",
    "NuSVR": "estimators.svm",
    "OneClassSVM": "estimators.svm",
    "LinearSVC": "estimators.linear",
    "LinearSVR": "estimators.linear",
    "smo": "models.textbook",
    "PairwiseSMO": "solvers.pairwise",
    "Rule": "core.rules",
    "Status": "qp.solution",
    "fit_svc": "pure.fit",
    "fit_ovr": "pure.fit",
    "fit_svr": "pure.fit",
    "fit_nu_svc": "pure.fit",
    "fit_nu_svr": "pure.fit",
    "fit_one_class": "pure.fit",
    "solve_dual": "pure.fit",
    "chunked": "pure.chunks",
    "Fit": "pure.fitted",
    "fit_across_hosts": "estimators.several_hosts",
    "compress": "estimators.compression",
    "tune": "search.tuning",
    "GridSearchCV": "search.grid",
    "cross_val_score": "search.validation",
    "cross_val_predict": "search.validation",
    "permutation_test_score": "search.validation",
    "regularization_path": "search.validation",
    "save": "files.model",
    "load": "files.model",
    "to_onnx": "onnx.export",
}
_MODULES = {"kernels": "kernels", "rules": "core.rules", "plots": "plots"}
__all__ = [*_HOMES, *_MODULES]

if TYPE_CHECKING:
    from jaxsmo import kernels as kernels
    from jaxsmo import plots as plots
    from jaxsmo.core import rules as rules
    from jaxsmo.core.rules import Rule as Rule
    from jaxsmo.estimators.compression import compress as compress
    from jaxsmo.estimators.linear import LinearSVC as LinearSVC
    from jaxsmo.estimators.linear import LinearSVR as LinearSVR
    from jaxsmo.estimators.several_hosts import fit_across_hosts as fit_across_hosts
    from jaxsmo.estimators.svm import SVC as SVC
    from jaxsmo.estimators.svm import SVR as SVR
    from jaxsmo.estimators.svm import NuSVC as NuSVC
    from jaxsmo.estimators.svm import NuSVR as NuSVR
    from jaxsmo.estimators.svm import OneClassSVM as OneClassSVM
    from jaxsmo.files.model import load as load
    from jaxsmo.files.model import save as save
    from jaxsmo.models.textbook import smo as smo
    from jaxsmo.onnx.export import to_onnx as to_onnx
    from jaxsmo.pure.chunks import chunked as chunked
    from jaxsmo.pure.fit import fit_nu_svc as fit_nu_svc
    from jaxsmo.pure.fit import fit_nu_svr as fit_nu_svr
    from jaxsmo.pure.fit import fit_one_class as fit_one_class
    from jaxsmo.pure.fit import fit_ovr as fit_ovr
    from jaxsmo.pure.fit import fit_svc as fit_svc
    from jaxsmo.pure.fit import fit_svr as fit_svr
    from jaxsmo.pure.fit import solve_dual as solve_dual
    from jaxsmo.pure.fitted import Fit as Fit
    from jaxsmo.qp.solution import Status as Status
    from jaxsmo.search.grid import GridSearchCV as GridSearchCV
    from jaxsmo.search.tuning import tune as tune
    from jaxsmo.search.validation import cross_val_predict as cross_val_predict
    from jaxsmo.search.validation import cross_val_score as cross_val_score
    from jaxsmo.search.validation import permutation_test_score as permutation_test_score
    from jaxsmo.search.validation import regularization_path as regularization_path
    from jaxsmo.solvers.pairwise import PairwiseSMO as PairwiseSMO


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return _imported(_MODULES[name])
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    raise AttributeError(f"module 'jaxsmo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
