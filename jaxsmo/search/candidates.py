"""One setting of an estimator's parameters, and what it may share with other settings."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Any

from sklearn import get_config
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from jaxsmo import kernels
from jaxsmo.estimators import inputs
from jaxsmo.estimators.base import BaseSVM
from jaxsmo.estimators.catalogue import MODELS
from jaxsmo.estimators.linear import BaseLinear
from jaxsmo.runtime.backend import Backend

# Parameters that change the dual problem, but neither the kernel nor how it is solved.
_PROBLEM_PARAMETERS = ("C", "nu", "epsilon", "class_weight")


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Gather the items that have the same key, keeping their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def final_step(estimator: Any) -> tuple[str, Any]:
    """Return the prefix of the last step's parameters, and that step or else the estimator."""
    if type(estimator) is Pipeline and estimator.steps:
        name, model = estimator.steps[-1]
        return f"{name}__", model
    return "", estimator


def is_ours(estimator: Any) -> bool:
    """Whether it is, or ends in, one of our models. A subclass may fit in another way."""
    return type(final_step(estimator)[1]) in MODELS.values()


def placed(estimator: Any, device: str | None, n_devices: int) -> Any:
    """Return a copy whose model runs on a search's devices. The defaults leave the model's own."""
    given: dict[str, Any] = {} if device is None else {"device": device}
    given |= {} if n_devices == 1 else {"n_devices": n_devices}
    if not given:
        return estimator
    prefix, model = final_step(estimator)
    if not isinstance(model, BaseSVM | BaseLinear):
        raise ValueError(f"device and n_devices are for jaxsmo's models, and not for {model!r}.")
    if isinstance(model, BaseLinear) and n_devices != 1:
        raise ValueError(f"{type(model).__name__} runs on one device. Leave out n_devices.")
    chosen: dict[str, Any] = {"device": model.device, "n_devices": getattr(model, "n_devices", 1)}
    chosen |= given
    inputs.check_values(model, chosen)
    Backend.named(chosen["device"], chosen["n_devices"])
    return clone(estimator).set_params(**{prefix + name: value for name, value in given.items()})


def _key(params: dict[str, Any], names: Iterable[str]) -> Hashable:
    """Plain values are compared by value, and all others by identity."""
    return frozenset(
        (name, type(value), value if isinstance(value, str | Real) else id(value))
        for name in names
        for value in [params[name]]
    )


def _can_batch(estimator: Any, model: BaseSVM | BaseLinear) -> bool:
    try:
        inputs.check_parameters(model)
    except TypeError, ValueError:
        return False  # an ordinary fit will raise it
    if isinstance(model, BaseLinear):
        return True
    is_pairwise = model.solver == "pairwise" or model.selection != "second_order"
    # In a pipeline such a matrix has other columns for each fold.
    is_unshared = model.kernel == "precomputed" and estimator is not model
    return not (is_pairwise or is_unshared)


class Candidate:
    """`estimator` with `params` set. Unless `is_batched`, it is fitted in the ordinary way.

    Candidates with the same `table_key` see the same rows. Those with the same `kernel_key` too
    have the same kernel parameters, and those with the same `path_key` differ only in `position`.
    """

    def __init__(
        self,
        number: int,
        estimator: Any,
        params: dict[str, Any],
        devices: tuple[str | None, int] = (None, 1),
    ) -> None:
        self.number = number
        self.estimator = placed(clone(estimator).set_params(**clone(params, safe=False)), *devices)
        prefix, self.model = final_step(self.estimator)
        model = self.model
        self.is_batched = is_ours(self.estimator) and _can_batch(self.estimator, model)
        if not self.is_batched:
            return
        earlier = {name for name in params if not name.startswith(prefix)}
        if not get_config()["enable_metadata_routing"]:  # under routing, models ask for metadata
            earlier.discard(prefix.removesuffix("__"))
        is_function = callable(model.kernel) and not isinstance(model.kernel, kernels.Kernel)
        self.is_linear = isinstance(model, BaseLinear)
        form: tuple[Any, ...] = is_function, model.kernel == "precomputed", self.is_linear
        form += model.device, getattr(model, "n_devices", 1)
        self.table_key = _key(params, earlier), form
        self.kernel_key = _key(params, params.keys() - {prefix + n for n in _PROBLEM_PARAMETERS})
        # A smaller nu is a weaker penalty, as a larger C is.
        name, self.position = ("C", model.C) if hasattr(model, "C") else ("nu", -model.nu)
        self.path_key = _key(params, params.keys() - {prefix + name})
        # With an indefinite kernel or a limit on the steps, the result would depend on the start.
        is_indefinite = model.kernel == "sigmoid" or any(
            isinstance(part, kernels.Sigmoid) for part in kernels.parts(model.kernel)
        )
        self.may_warm_start = not is_indefinite and model.max_iter == -1
        self.kernel_varies = (
            isinstance(model.kernel, str)
            and model.kernel not in ("linear", "cosine", "tanimoto", "precomputed")
            and model.gamma == "scale"
        )
