"""The models that `compress` returns. They predict as the fitted ones do, and cannot be fitted."""

from typing import Any, ClassVar, NoReturn

from sklearn.utils import Tags

from jaxsmo._util.arrays import Floats
from jaxsmo.estimators import inputs
from jaxsmo.estimators.answers import ClassPredictor, NoveltyPredictor, TargetPredictor
from jaxsmo.estimators.predictor import Predictor
from jaxsmo.models.compression.short import ShortExpansion


class Compressed(Predictor):
    """A kernel expansion that imitates a fitted model, in that model's layout.

    `support_vectors_` are learned points and not training rows, so there is no `support_`.
    docs/compression.md describes the attributes.
    """

    _is_balanced = False
    _expansion_class = ShortExpansion
    # It solves no SVM's problem, so it has no gap or objective either.
    converged_: ClassVar[bool] = False

    kernel: Any
    agreement_: float
    class_agreement_: Floats
    n_held_out_: int
    original_type_: str
    original_n_vectors_: int

    def __init__(self, *, kernel: Any = "rbf", device: str | None = None) -> None:
        inputs.store(self, locals())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> NoReturn:
        """Refuse: only `compress` makes such a model."""
        raise ValueError(
            "A compressed model cannot be fitted. Fit the original model, and compress it again."
        )


class CompressedClassifier(ClassPredictor, Compressed):
    """What `compress` makes of an `SVC` or a `NuSVC`."""

    def __init__(
        self,
        *,
        kernel: Any = "rbf",
        probability: bool = False,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        multi_class: str = "ovo",
        device: str | None = None,
    ) -> None:
        inputs.store(self, locals())


class CompressedRegressor(TargetPredictor, Compressed):
    """What `compress` makes of an `SVR` or a `NuSVR`."""


class CompressedOneClass(NoveltyPredictor, Compressed):
    """What `compress` makes of a `OneClassSVM`."""


def original_type(model: Any) -> str:
    """Name the class of ours that a fitted model has, or that it was compressed from."""
    if isinstance(model, Compressed):
        return model.original_type_
    return next(k.__name__ for k in type(model).__mro__ if k.__module__.startswith("jaxsmo."))
