"""One fit over the rows of several processes."""

import json
from typing import Any

import numpy as np
from sklearn.base import is_outlier_detector

from jaxsmo._util.arrays import Floats
from jaxsmo.engines.several_hosts import HostsMatrix, exchange_any
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM

# What would need a clock, a file or a random state that the processes do not share.
_REQUIRED = {"max_time": None, "checkpoint": None, "selection": "second_order"}


def _check_own(model: BaseSVM, X: Any, y: Any, weight: Any) -> tuple[Floats, np.ndarray, Floats]:
    inputs.check_parameters(model)
    for name, value in _REQUIRED.items():
        if getattr(model, name) != value:
            raise ValueError(f"{name} must be {value!r} in a fit across hosts.")
    if model.solver in ("pairwise", "device") or not inputs.has_kernel_object(model):
        raise ValueError(
            "A fit across hosts needs the block solver and a named or built-in kernel."
        )
    if inputs.wants_probability(model) and not isinstance(model.random_state, int | None):
        raise ValueError("random_state must be an integer or None in a fit across hosts.")
    X = inputs.check_rows(model, X, reset=True)
    if not isinstance(X, np.ndarray):
        raise ValueError("X must be dense in a fit across hosts.")
    y = np.zeros(len(X)) if is_outlier_detector(model) else inputs.check_targets(model, y, len(X))
    weight = inputs.check_weights(weight, len(X), may_be_all_zero=True)
    return X, np.array(y.tolist()) if y.dtype == object else y, weight


def fit_across_hosts[Model: BaseSVM](
    model: Model, X: Any, y: Any = None, sample_weight: Any = None
) -> Model:
    """Fit `model` on the rows of all processes, each of which passes only its own.

    Call it in every process after `jax.distributed.initialize`, with the same parameters. Each gets
    the same fitted model; `support_` counts rows in the order of the processes. Bad input in one
    process raises in all. On CPUs, a process that dies raises `ConnectionError` in the others. On
    accelerators they wait for it, until JAX's heartbeat ends them.
    """
    checked = model.__sklearn_clone__()
    try:
        X, y, weight = _check_own(checked, X, y, sample_weight)
        own = {"width": X.shape[1], "outputs": y.shape[1:], "dtype": y.dtype.str}
    except (ValueError, TypeError) as error:
        own = {"error": str(error)}
    text = exchange_any(np.frombuffer(f"{json.dumps(own)}\n".encode(), np.uint8)).tobytes()
    reports = [json.loads(line) for line in text.splitlines()]
    for process, report in enumerate(reports):
        if "error" in report:
            raise ValueError(f"Process {process}: {report['error']}")
        if any(report[key] != reports[0][key] for key in ("width", "outputs")):
            raise ValueError(f"X or y has other columns in process {process} than in process 0.")
    labels = exchange_any(y.astype(np.result_type(*(report["dtype"] for report in reports))))
    model.fit(HostsMatrix(X), labels, exchange_any(weight))
    if hasattr(checked, "feature_names_in_"):
        model.feature_names_in_ = checked.feature_names_in_
    return model
