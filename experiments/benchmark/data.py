"""The data sets: read from the data folder, or drawn from a seed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Scores are taken on at most this many test rows.
TEST_ROWS = 10_000
_SIZES = ("sizes", "sizes_test")


class Split(NamedTuple):
    """Training and test rows, in float64: dense, or CSR."""

    X: Any
    y: Any
    X_test: Any
    y_test: Any


def _scaling(name: str, X: Any) -> tuple[Any, Any]:
    """Return what to subtract from each column, and what to divide it by."""
    if name == "pm1":
        return (X.max(0) + X.min(0)) / 2, np.ptp(X, axis=0) / 2
    return (X.mean(0), X.std(0)) if name == "std" else (0.0, {"/255": 255.0}[name])


def _unit_rows(X: Any) -> Any:
    """Normalise each row in float32, so that a contestant given float32 loses nothing."""
    X = X.astype(np.float32)
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(float)


def _relabel(name: str, y: Any, training: Any) -> Any:
    if name == "largest class":
        classes, counts = np.unique(training, return_counts=True)
        return (y == classes[counts.argmax()]).astype(int)
    return y % 2 if name == "parity" else y / {"/1e5": 1e5}[name]


@dataclass(frozen=True)
class Stored:
    """`NAME.npz` with X, y, X_test and y_test, or `NAME.svm.gz` and `NAME.test.svm.gz`."""

    name: str
    scaling: str | None = None  # "pm1", "std", "tf-idf", "/255" or "unit"; learns from X alone
    rows: int | None = None  # keep only the first of the training rows
    target: str | None = None  # "parity", "largest class", "/1e5", or "size" from the array `sizes`
    is_sparse: bool = False
    includes_test: bool = False  # whether the test rows are training rows too

    def files(self, folder: Path) -> list[Path]:
        endings = (".svm.gz", ".test.svm.gz") if self.is_sparse else (".npz",)
        return [folder / f"{self.name}{ending}" for ending in endings]

    def load(self, folder: Path, seed: int = 0) -> Split:
        if self.is_sparse:
            from sklearn.datasets import load_svmlight_files

            X, y, X_test, y_test = load_svmlight_files(self.files(folder), zero_based=False)
            for matrix in (X, X_test):  # the peers refuse 64-bit indices
                matrix.indices, matrix.indptr = np.int32(matrix.indices), np.int32(matrix.indptr)
        else:
            with np.load(self.files(folder)[0]) as arrays:
                X, y, X_test, y_test = (arrays[field] for field in Split._fields)
                if self.target == "size":
                    y, y_test = (arrays[name][:, 0].astype(float) for name in _SIZES)
            if self.includes_test:
                X, y = np.concatenate([X, X_test]), np.concatenate([y, y_test])
        X, y = X[: self.rows].astype(float), y[: self.rows]
        X_test, y_test = X_test[:TEST_ROWS].astype(float), y_test[:TEST_ROWS]
        if self.scaling == "unit":
            X, X_test = _unit_rows(X), _unit_rows(X_test)
        elif self.scaling == "tf-idf":
            from sklearn.feature_extraction.text import TfidfTransformer

            X, X_test = map(TfidfTransformer().fit(X).transform, (X, X_test))
        elif self.scaling:
            centre, spread = _scaling(self.scaling, X)
            for matrix in (X, X_test):  # in place, so as not to count towards peak memory
                matrix -= centre
                matrix /= np.where(spread > 0, spread, 1)
        if self.target and self.target != "size":
            y, y_test = _relabel(self.target, y, y), _relabel(self.target, y_test, y)
        return Split(X, y, X_test, y_test)


@dataclass(frozen=True)
class Clusters:
    """Gaussian classes of unit variance, whose centres are about `distance` apart."""

    rows: int
    columns: int
    classes: int = 2
    distance: float = 3.5  # two classes this far apart have about a tenth support vectors
    test_rows: int = TEST_ROWS

    def files(self, folder: Path) -> list[Path]:
        return []

    def load(self, folder: Path = Path(), seed: int = 0) -> Split:
        generator = np.random.default_rng(seed)
        centres = generator.normal(size=(self.classes, self.columns))
        centres -= centres.mean(0)
        centres *= self.distance / np.sqrt(2 * centres.var(0, ddof=1).sum())
        parts = []
        for count in (self.rows, self.test_rows):
            y = np.arange(count) % self.classes
            X = generator.normal(size=(count, self.columns))
            for label, centre in enumerate(centres):
                X[label :: self.classes] += centre
            parts += [X, y]
        return Split(*parts)
