"""What `train` and `search` share: the estimator, its data, and the model that they save."""

import warnings
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import Pipeline

from jaxsmo._util.arrays import is_sparse
from jaxsmo.cli import inputs, paths, report
from jaxsmo.cli.arguments import TYPES
from jaxsmo.cli.quality import class_places
from jaxsmo.estimators.catalogue import MODELS
from jaxsmo.estimators.inputs import check_parameters, is_linear_model
from jaxsmo.files import data, gaps, identifiers, libsvm_model, widths, words
from jaxsmo.files.model import save
from jaxsmo.files.reading import Layout
from jaxsmo.files.steps import Columns, Scaler

_PARAMETERS = (
    *("kernel", "degree", "gamma", "coef0", "C", "nu", "epsilon", "probability", "multi_class"),
    *("tol", "cache_size", "shrinking", "solver", "selection", "max_iter", "max_time"),
    *("device", "n_devices", "checkpoint_interval", "loss", "fit_intercept", "intercept_scaling"),
)
# The rows that are predicted first, to see whether each class comes up. Mostly they settle it.
_FIRST_ROWS = 256


def estimator(options: Namespace, *, but: tuple[str, ...] = ()) -> Any:
    """Build the estimator from the options that were given, `but` for some."""
    svm = MODELS[TYPES[options.type]]()
    known = svm.get_params()
    given = {name: value for name in _PARAMETERS if (value := vars(options).get(name)) is not None}
    if options.weight and options.balanced:
        raise ValueError("--weight and --balanced contradict each other.")
    if options.weight or options.balanced:
        given["class_weight"] = "balanced"  # until the labels are known
    for name, value in given.items():
        if name in known and name not in but:
            svm.set_params(**{name: value})
        elif name == "kernel" and value != svm.kernel:
            raise ValueError(f"{options.type} has only the linear kernel; got {value}.")
        elif name not in (*known, "kernel") and (value is not False or name == "fit_intercept"):
            # Scripts for svm-train pass all of its options.
            warnings.warn(f"{options.type} has no {name}, so it is ignored", stacklevel=1)
    if options.seed is not None and "random_state" in known:
        svm.random_state = options.seed
    check_parameters(svm)
    report.device_name(options.device)
    return svm


def _as_classes(y: np.ndarray, path: str, *, may_be_one: bool) -> np.ndarray:
    if (y == y.flat[0]).all() and not may_be_one:
        raise ValueError(
            f"{path}: every row has the label {words.listed([y.flat[0]])}. If another column holds "
            "the label, name it with --label; for rows of one kind, give --type one-class."
        )
    remedy = "For regression, give --type epsilon-svr; to name another column, --label."
    if y.dtype.kind == "f" and (y % 1).any():
        example = words.plain(y[y % 1 != 0][0])
        raise ValueError(f"{path}: labels such as {example} are not classes. {remedy}")
    if y.ndim == 1 and len(y) >= identifiers.FEWEST_ROWS and identifiers.hardly_repeats(y):
        counts = f"{len(np.unique(y)):,} classes in {len(y):,} rows"
        raise ValueError(f"{path}: the labels make {counts}, as IDs would. {remedy}")
    return y.astype(np.int64) if y.dtype.kind == "f" and np.abs(y).max() < 2**63 else y


def _class_weight(weights: list[tuple[str, float]], y: np.ndarray) -> dict[Any, float]:
    """As in svm-train, weights for one label multiply, and one for an absent label only warns."""
    classes, found = np.unique(y), dict[Any, float]()
    for label, weight in weights:
        if (place := class_places([label], classes)[0]) < 0:
            known = words.listed(classes)
            message = f"no row has the label {label!r}, only {known}, so its weight is ignored"
            warnings.warn(message, stacklevel=1)
        else:
            key = classes.tolist()[place]
            found[key] = found.get(key, 1.0) * weight
    return found


def _unused_classes(svm: Any, X: Any, y: np.ndarray) -> list[Any]:
    """Return the classes that a fitted classifier predicts for none of its training rows."""
    # The classes take turns, so that a rare one's rows come early.
    order = np.argsort(pd.Series(y).groupby(y).cumcount().to_numpy(), kind="stable")
    unused, start = dict.fromkeys(svm.classes_.tolist()), 0
    while unused and start < len(y):
        rows = order[start : 2 * start + _FIRST_ROWS]
        for label in np.unique(svm.predict(X[rows])).tolist():
            unused.pop(label, None)
        start += len(rows)
    return list(unused)


def _is_scaled(options: Namespace) -> bool:
    return bool(options.scale or options.scaler)


def warn_of_unused_classes(labels: list[Any], rows: str, options: Namespace) -> None:
    if labels:
        remedy = "Try a larger C" if options.balanced else "If it is rare, try --balanced"
        remedy += "" if _is_scaled(options) else ". The columns may also need --scale"
        message = f"the model never predicts {words.listed(labels)}, for any {rows}. {remedy}"
        warnings.warn(message, stacklevel=1)


@dataclass
class Job:
    """A training file, coded as numbers, and the steps that lead from it to the SVM."""

    svm: Any
    X: Any  # after `columns`, before `imputer` and `scaler`
    y: Any
    layout: Layout
    columns: Columns | None
    imputer: SimpleImputer | None
    scaler: Scaler | None
    # For a precomputed kernel: each row's own column in the file, and the file's count of columns.
    kernel_columns: tuple[np.ndarray, int] | None
    gap_facts: dict[str, Any]  # what `--missing` did, for the summary

    def transformed(self) -> Any:
        """Fit the steps after `columns` to all the rows, and return those as the SVM takes them."""
        X = self.X
        for step in filter(None, (self.imputer, self.scaler)):
            X = step.fit_transform(X)
        return X

    def _pipeline(self, **front: Any) -> Any:
        steps = [(name, step) for name, step in front.items() if step is not None]
        return Pipeline([*steps, ("svm", self.svm)]) if steps else self.svm

    def model(self) -> Any:
        return self._pipeline(columns=self.columns, imputer=self.imputer, scaler=self.scaler)

    def model_for_folds(self) -> Any:
        """Return what takes `X`. Each fold fits its steps, so held-out rows have no say in them."""
        # An imputer with nothing to fill would only keep the folds from sharing their rows.
        has_gaps = self.imputer and np.isnan(self.X.data if is_sparse(self.X) else self.X).any()
        return self._pipeline(imputer=self.imputer if has_gaps else None, scaler=self.scaler)

    def folds(self, options: Namespace) -> list[tuple[np.ndarray, np.ndarray]]:
        """Deal the rows into shuffled folds, with the classes spread evenly where they can be."""
        count, splitter = self.X.shape[0], KFold
        if count < 2:
            raise ValueError(f"{options.data} has one row, and cross-validation needs more.")
        if options.folds > count:
            message = (
                f"--folds {options.folds} is more than the {count} rows, so each row is a fold"
            )
            warnings.warn(message, stacklevel=1)
            options.folds = count
        has_classes = is_classifier(self.svm) and self.y.ndim == 1
        if has_classes and np.unique(self.y, return_counts=True)[1].max() >= options.folds:
            splitter = StratifiedKFold
        dealer = splitter(options.folds, shuffle=True, random_state=options.seed or 0)
        return list(dealer.split(np.zeros(count), self.y))

    def fit_and_save(self, X: Any, options: Namespace) -> None:
        """Train on the `transformed` rows, and write MODEL."""
        if is_classifier(self.svm) and (self.y == self.y.flat[0]).all():
            label = int(self.y[0])
            message = f"every row has the label {label}, so the model predicts nothing else"
            warnings.warn(f"{message}. To find outliers, give --type one-class", stacklevel=1)
            self.svm, self.scaler = libsvm_model.constant(self.svm, label), None
        else:
            self.svm.set_params(verbose=report.shows_progress(options)).fit(X, self.y)
            if is_classifier(self.svm) and self.y.ndim == 1:
                unused = _unused_classes(self.svm, X, self.y)
                warn_of_unused_classes(unused, "training row", options)
        if self.kernel_columns is not None and self.svm.kernel == "precomputed":
            widths.renumber_kernel_columns(self.svm, *self.kernel_columns)
        self.svm.set_params(verbose=False).file_layout_ = self.layout
        save(self.model(), options.model)


def prepare(options: Namespace, svm: Any) -> Job:
    """Check the output's path, read DATA, and fit the estimator's weights to its labels."""
    if options.model is not None:
        paths.check_own_model_output(options.model, options.data, force=options.force)
    is_scaled = _is_scaled(options)
    if is_scaled and svm.kernel == "precomputed":
        raise ValueError("A precomputed kernel cannot be scaled.")
    if options.missing and svm.kernel == "precomputed":
        raise ValueError("A precomputed kernel cannot have gaps. Leave out --missing.")
    if is_scaled and svm.kernel == "chi2":
        raise ValueError("Scaling makes negative values, which the chi2 kernel does not take.")
    (X, y), layout = data.read_whole(options.data, inputs.reading(options, svm))
    if y is None and (is_classifier(svm) or is_regressor(svm)):
        raise ValueError(f"{options.data} has no labels, and {options.type} needs them.")
    if is_classifier(svm):
        # svm-train makes a model of one class, which scripts that train on subsets rely on.
        may_be_one = "index_base" in layout and options.folds is None and not is_linear_model(svm)
        y = _as_classes(np.asarray(y), options.data, may_be_one=may_be_one)
        if options.weight:
            svm.class_weight = _class_weight(options.weight, y) or None
    imputer, gap_facts, columns = None, {}, None
    if options.missing and "index_base" in layout:
        message = "in LIBSVM text an absent value is zero and not a gap, so --missing is ignored"
        warnings.warn(message, stacklevel=1)
    elif options.missing:
        # A fold may have no value in some column, and must still have that column.
        imputer = SimpleImputer(strategy="median", keep_empty_features=True)
        gap_facts = {
            "dropped_rows": layout.pop("dropped_rows"),
            "filled_rows": int(gaps.rows_with_gaps(X).sum()),
        }
    if isinstance(X, pd.DataFrame):
        columns = Columns(layout.pop("other_names", ()), allows_gaps=imputer is not None)
        X = columns.fit(X).transform(X)
    scaler = Scaler(options.scaler or "range") if is_scaled else None
    kernel_columns = layout.pop("kernel_columns", None)
    return Job(svm, X, y, layout, columns, imputer, scaler, kernel_columns, gap_facts)
