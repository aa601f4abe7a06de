"""Each package imports only from those before it, so the library can be read in this order."""

import ast
import pickle
from pathlib import Path

import pytest

import jaxsmo

ROOT = Path(jaxsmo.__file__).parent
LAYERS = (
    *("_util", "kernels", "qp", "core", "runtime", "gram", "engines", "solvers"),
    *("models", "pure", "estimators", "search", "files", "onnx", "plots", "cli"),
)


def imported_by(path):
    """Yield the dotted name of everything that a file imports, in functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_place_in_the_order():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_none_that_comes_after_it(layer):
    later = tuple(f"jaxsmo.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    upward = [
        (str(path.relative_to(ROOT)), name)
        for path in (ROOT / layer).rglob("*.py")
        for name in imported_by(path)
        if f"{name}.".startswith(later)
    ]
    assert not upward


@pytest.mark.parametrize(
    "name",
    [
        "estimators.svm.SVC",
        "gram.sources.precomputed",
        "kernels.RBF",
        "models.expansion.Expansion",
        "models.expansion.Term",
        "pairs.rules.Platt",
        "search.grid.GridSearchCV",
    ],
)
def test_the_names_in_released_pickles_still_lead_somewhere(name):
    module, _, attribute = name.rpartition(".")
    assert pickle.loads(f"cjaxsmo.{module}\n{attribute}\n.".encode()).__name__ == attribute
