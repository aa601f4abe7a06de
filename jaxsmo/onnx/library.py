"""skl2onnx, imported in a way that works with scikit-learn 1.10.

skl2onnx 1.20 lists converters for two classes that scikit-learn has removed, and fails to import
without them. Empty classes of those names stand in for the length of the import.
"""

from typing import Any
from unittest import mock

from sklearn import linear_model

__all__ = ["skl2onnx"]

_STAND_INS: dict[str, Any] = {
    name: type(name, (), {})
    for name in ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor")
}

with mock.patch.multiple(linear_model, create=True, **_STAND_INS):
    import skl2onnx
