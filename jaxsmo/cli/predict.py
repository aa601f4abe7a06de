"""`jaxsmo predict`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from jaxsmo._util.arrays import is_sparse
from jaxsmo._util.writing import atomic
from jaxsmo.cli import inputs, output, paths, report
from jaxsmo.cli.quality import Tally
from jaxsmo.files import data, gaps, stored, widths, words
from jaxsmo.models.multiclass import class_pairs

# Scores that are held, as numbers and as text, at a time.
_VALUES_AT_ONCE = 1 << 20

# What each method gave for some rows, and the DataFrame of their kept cells, if there are any.
Results = dict[str, np.ndarray]
Predicted = tuple[Results, pd.DataFrame | None]


def _header(svm: Any, results: Results) -> list[str]:
    count = results["predictions"][:1].size
    titles = ["label"] if count == 1 else [f"label {number}" for number in range(count)]
    classes = [words.plain(label) for label in getattr(svm, "classes_", ())]
    if "scores" in results:
        titles += ["score"] if results["scores"].ndim == 1 else _score_titles(svm, classes)
    if "probabilities" in results:
        titles += [f"probability {label}" for label in classes]
    return titles


def _score_titles(svm: Any, classes: list[str]) -> list[str]:
    if svm._coding == "ovo" and svm.decision_function_shape == "ovo":
        pairs = zip(*class_pairs(len(classes)), strict=True)
        return [f"score {classes[first]} against {classes[second]}" for first, second in pairs]
    return [f"score {label}" for label in classes]


def _blocks(svm: Any, pieces: Iterator[Predicted]) -> Iterator[output.Block]:
    for number, (results, kept) in enumerate(pieces):
        titles = _header(svm, results)
        columns = [c for values in results.values() for c in values.reshape(len(values), -1).T]
        if kept is not None:
            titles = [f"given {name}" if name in titles else name for name in kept] + titles
            columns = [*kept.to_numpy().T, *columns]
        has_header = not number and (len(results) > 1 or kept is not None)
        yield titles if has_header else None, columns


def _as_json(svm: Any, pieces: Iterator[Predicted]) -> dict[str, Any]:
    lists, copies = dict[str, Any](), dict[str, list[str]]()
    for results, kept in pieces:
        for name, values in results.items():
            lists.setdefault(name, []).extend(values.tolist())
        for name, texts in () if kept is None else kept.items():
            copies.setdefault(name, []).extend(texts)
    if len(lists) > 1 and is_classifier(svm):
        lists["classes"] = svm.classes_.tolist()
    return lists | {"kept": copies or None}


def _results(model: Any, svm: Any, tally: Tally, options: Namespace) -> Iterator[Predicted]:
    methods = {"predictions": "predict"}
    methods |= {"scores": "decision_function"} if options.scores else {}
    methods |= {"probabilities": "predict_proba"} if options.probabilities else {}
    step = max(_VALUES_AT_ONCE // (np.size(svm.intercept_) if len(methods) > 1 else 1), 1)
    for piece in data.read_rows(options.data, inputs.reading(options, svm), model):
        if not is_sparse(piece.X):
            tally.filled += int(gaps.rows_with_gaps(piece.X).sum())
        fitted, X = widths.matched(model, piece.X)
        for rows in piece._replace(X=X).in_steps(step):
            results = {name: getattr(fitted, method)(rows.X) for name, method in methods.items()}
            tally.add(results["predictions"], rows.y, rows.has_label)
            yield results, rows.copied


def _check_output(path: str, options: Namespace) -> None:
    paths.check_output(path, options.data, options.model)
    if (content := paths.holds(path)) == "model":
        raise ValueError(f"{path} is a model, which predictions would overwrite.")
    if paths.has_suffix(path, ".parquet", ".onnx"):
        raise ValueError(f"{path}: predictions are written as CSV or xlsx. Name the file so.")
    if paths.has_suffix(path, ".xlsx"):
        stored.require("openpyxl", "Workbooks")
        if content and (others := sorted({*stored.sheet_names(path)} - {output.SHEET})):
            raise ValueError(
                f"{path} has the sheets {words.listed(others)}, which would be lost. Name "
                "another file."
            )


def run(options: Namespace) -> None:
    if options.output is not None:
        _check_output(options.output, options)
    model, svm = inputs.model_to_use(options)
    if options.scores and not hasattr(svm, "decision_function"):
        raise ValueError("A regression's predictions are its scores. Leave out --scores.")
    if options.probabilities and not is_classifier(svm):  # Scripts for svm-predict pass -b 1.
        warnings.warn("only a classifier has probabilities, so none are written", stacklevel=1)
        options.probabilities = False
    if options.probabilities and not (hasattr(svm, "predict_proba") and svm.probA_.size):
        raise ValueError(f"{options.model} has no probabilities. Train c-svc with -b 1.")
    tally, extras = Tally(svm), dict[str, Any]()
    pieces = _results(model, svm, tally, options)
    if options.output is not None:
        with atomic(options.output) as stream:
            if paths.has_suffix(options.output, ".xlsx"):
                output.write_workbook(_blocks(svm, pieces), stream)
            else:
                stream.writelines(text.encode() for text in output.csv_texts(_blocks(svm, pieces)))
    elif options.json:
        extras = _as_json(svm, pieces)
    else:
        sys.stdout.writelines(output.csv_texts(_blocks(svm, pieces)))
        sys.stdout.flush()
    report.show(tally.facts() | extras, options, sys.stderr if options.output is None else None)
