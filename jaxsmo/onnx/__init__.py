"""Models as ONNX graphs. Importing this package loads neither `onnx` nor `skl2onnx`.

It has our converters registered with `skl2onnx` as soon as that is imported too. `skl2onnx` looks
a model's class up in a table and has no entry points, so only a hook on its import can do that.
"""

import copy
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jaxsmo._util.imports import imported


class _Finder:
    """Finds `skl2onnx` as the other finders do, with a loader that then imports our converters."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "skl2onnx":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or (loader := spec.loader) is None:
            return spec

        def execute(module: ModuleType) -> None:
            loader.exec_module(module)
            imported("onnx.converters")

        spec.loader = copy.copy(loader)  # A loader may serve other modules too.
        spec.loader.exec_module = execute  # type: ignore[method-assign]
        return spec


if sys.modules.get("skl2onnx"):
    imported("onnx.converters")
else:
    sys.meta_path.insert(0, _Finder())
