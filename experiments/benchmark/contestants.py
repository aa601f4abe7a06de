"""jaxsmo and its peers, each set up to do its best."""

import importlib
import importlib.util
import shutil
from dataclasses import dataclass
from typing import Any

from experiments.benchmark.cases import TOL, Case

# A peer's kernel cache, in megabytes: more makes none of them faster.
_CACHE_SIZE = 2000
_ALL_MODELS = ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM")
# These keep their default `tol`, and are judged by their objective.
_LINEAR_MODELS = ("LinearSVC", "LinearSVR")


@dataclass(frozen=True)
class Contestant:
    """A library with scikit-learn's estimators."""

    name: str
    module: str
    dtype: str = "float64"  # of the rows that it is given
    jobs: int | None = None  # `n_jobs` for scikit-learn's wrappers round it
    models: tuple[str, ...] = _ALL_MODELS
    device: str = "cpu"
    program: str | None = None  # a command that trains in place of the library

    @property
    def is_ours(self) -> bool:
        return self.module == "jaxsmo"

    def can_run(self, case: Case, device: str) -> bool:
        """Whether it is installed, has the case's model, and needs no other accelerator."""
        is_installed = importlib.util.find_spec(self.module.partition(".")[0]) is not None
        if self.program:
            is_installed = shutil.which(self.program) is not None
        return is_installed and case.model in self.models and self.device in ("cpu", device)

    def estimator(self, case: Case) -> Any:
        """Build the case's unfitted model."""
        library, params = importlib.import_module(self.module), case.params
        if case.model in _LINEAR_MODELS and not self.is_ours:
            is_dual = self.name.endswith("dual")
            return getattr(library, case.model)(**params, dual=is_dual, random_state=0)
        params = params if case.model in _LINEAR_MODELS else params | {"tol": TOL}
        if self.is_ours:
            return getattr(library, case.model)(**params, **case.own, device=self.device)
        if self.name == "LinearSVC":
            return library.LinearSVC(loss="hinge", C=params["C"], tol=TOL, random_state=0)
        is_ovr = params.pop("multi_class", None) == "ovr"
        model = getattr(library, case.model)(**params, cache_size=_CACHE_SIZE)
        if not is_ovr:
            return model
        from sklearn.multiclass import OneVsRestClassifier

        return OneVsRestClassifier(model, n_jobs=self.jobs)

    def model_selection(self) -> Any:
        """Return the module that has `GridSearchCV` and the functions that cross-validate."""
        return importlib.import_module("jaxsmo" if self.is_ours else "sklearn.model_selection")


def ours(device: str) -> Contestant:
    return Contestant("jaxsmo", "jaxsmo", device=device)


# In the order in which their test scores are trusted as the reference.
PEERS = {
    peer.name: peer
    for peer in (
        Contestant("scikit-learn", "sklearn.svm", jobs=2),
        Contestant("svm-train", "sklearn.svm", models=("SVC",), program="svm-train"),
        Contestant("intelex float64", "sklearnex.svm", models=_ALL_MODELS[:4]),
        Contestant("intelex", "sklearnex.svm", "float32", models=_ALL_MODELS[:4]),
        Contestant("intelex 2 jobs", "sklearnex.svm", "float32", 2, _ALL_MODELS[:4]),
        Contestant("cuML", "cuml.svm", "float32", models=("SVC", "SVR"), device="gpu"),
        Contestant("LinearSVC", "sklearn.svm", models=("SVC",)),
        Contestant("LIBLINEAR dual", "sklearn.svm", jobs=2, models=_LINEAR_MODELS),
        Contestant("LIBLINEAR primal", "sklearn.svm", jobs=2, models=_LINEAR_MODELS),
    )
}
