"""`jaxsmo info`, and the description of a model that `train` and `search` end with."""

from argparse import Namespace
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor

from jaxsmo.cli import report
from jaxsmo.cli.arguments import TYPES
from jaxsmo.estimators import pipelines
from jaxsmo.estimators.compressed import Compressed, original_type
from jaxsmo.estimators.inputs import is_linear_model
from jaxsmo.files import roles, steps
from jaxsmo.files.model import load
from jaxsmo.kernels import Kernel


def _kernel(svm: Any) -> dict[str, Any]:
    if is_linear_model(svm):
        return {"loss": svm.loss}
    if not isinstance(svm.kernel, str):
        return {"kernel": repr(svm.kernel_)}
    fields = vars(svm.kernel_) if isinstance(svm.kernel_, Kernel) else {}
    return {"kernel": svm.kernel, **fields}


def _compression(svm: Compressed) -> dict[str, Any]:
    is_regression = is_regressor(svm)
    return {
        "compressed_from": svm.original_n_vectors_,
        "held_out_rows": svm.n_held_out_,
        "agreement_r2" if is_regression else "agreement": svm.agreement_,
        "class_agreement": None if is_regression else svm.class_agreement_.round(4),
        "is_an_optimum": False,
    }


def describe(model: Any) -> dict[str, Any]:
    """Return what a model is and how its fit ended. What its file does not record is `None`."""
    svm = pipelines.split(model)[1]
    names, _, categories, width, *_ = roles.expectations(model)
    kind = next(name for name, kind in TYPES.items() if kind == original_type(svm))
    facts = {"type": kind, **_kernel(svm)}
    is_recorded = hasattr(svm, "shape_fit_")  # svm-train's files keep only what predicts
    if is_recorded:
        facts |= {name: getattr(svm, name, None) for name in ("C", "nu", "epsilon")}
    scalers = [
        step.method if isinstance(step, steps.Scaler) else type(step).__name__
        for step in steps.scalers(model)
    ]
    details = {
        "training_rows": svm.shape_fit_[0] if is_recorded else None,
        "columns": width,
        "text_columns": [names[place] if names else place + 1 for place in categories] or None,
        "label": getattr(svm, "file_layout_", {}).get("label_name"),
        "gaps_filled_with": ", ".join(step.strategy for step in steps.imputers(model)) or None,
        "scaling": ", ".join(scalers) or None,
        "classes": getattr(svm, "classes_", None),
        "multi_class": svm._coding if is_classifier(svm) and svm._coding != "binary" else None,
        "probabilities": bool(np.size(getattr(svm, "probA_", ()))) or None,
        "support_vectors": None if is_linear_model(svm) else svm.dual_coef_.shape[1],
    }
    if isinstance(svm, Compressed):
        return facts | details | _compression(svm)
    outcome = {
        "objective": float(np.sum(svm.objective_)) if is_recorded else None,
        "kkt_gap": getattr(svm, "kkt_gap_", None),
        "duality_gap": getattr(svm, "duality_gap_", None),
        "converged": getattr(svm, "converged_", None),
    }
    return facts | details | outcome


def run(options: Namespace) -> None:
    model = load(options.model)
    layout = getattr(pipelines.split(model)[1], "file_layout_", {})
    names = roles.expectations(model).names
    extras = {"column_names": names or None, "index_base": layout.get("index_base")}
    report.show(describe(model) | extras, options)
