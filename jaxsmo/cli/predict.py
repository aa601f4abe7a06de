"""`jaxsmo predict`."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxsmo._util.writing import atomic
from jaxsmo.cli import inputs, paths, report
from jaxsmo.cli.quality import Tally
from jaxsmo.files import data, widths, words
from jaxsmo.models.multiclass import class_pairs

# A spreadsheet runs a cell that starts so, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]?[0-9.]+(e[-+]?[0-9]+)?$)(\s*[-+=@＝＋－＠].|[\t\r])", re.DOTALL)
# Where such a cell would start, if a spreadsheet split a text at any of the usual separators.
_INNER_FORMULA = re.compile(r'(?<=[,;|\t\r\n])(?=[\s"]*[-+=@＝＋－＠])')
# Scores that are held, as numbers and as text, at a time.
_VALUES_AT_ONCE = 1 << 20

Results = dict[str, np.ndarray]


def cell(value: Any) -> str:
    """Write a label as a CSV field that a spreadsheet shows and does not run."""
    text = words.plain(value)
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[,;|"\t\r\n]', text) else text


def _title(text: str) -> str:
    """Write a field of the header, whose quotes count only if commas are the separator."""
    return cell(_INNER_FORMULA.sub("'", text))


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


def _text(svm: Any, results: Results, *, is_first: bool) -> str:
    columns = []
    for values in results.values():
        for column in values.reshape(len(values), -1).T:
            distinct, codes = np.unique(column, return_inverse=True)
            write = words.plain if column.dtype.kind in "iuf" else cell
            columns.append(np.array([write(value) for value in distinct.tolist()], object)[codes])
    header = [map(_title, _header(svm, results))] if is_first and len(results) > 1 else []
    return "".join(",".join(row) + "\n" for row in [*header, *zip(*columns, strict=True)])


def _results(model: Any, svm: Any, tally: Tally, options: Namespace) -> Iterator[Results]:
    methods = {"predictions": "predict"}
    methods |= {"scores": "decision_function"} if options.scores else {}
    methods |= {"probabilities": "predict_proba"} if options.probabilities else {}
    step = max(_VALUES_AT_ONCE // (np.size(svm.intercept_) if len(methods) > 1 else 1), 1)
    for piece in data.read_rows(options.data, inputs.reading(options, svm), model):
        fitted, X = widths.matched(model, piece.X)
        for rows in piece._replace(X=X).in_steps(step):
            results = {name: getattr(fitted, method)(rows.X) for name, method in methods.items()}
            tally.add(results["predictions"], rows.y, rows.has_label)
            yield results


def run(options: Namespace) -> None:
    if options.output is not None:
        paths.check_output(options.output, options.data, options.model)
        if paths.holds(options.output) == "model":
            raise ValueError(f"{options.output} is a model, which predictions would overwrite.")
    model, svm = inputs.model_to_use(options)
    if options.scores and not hasattr(svm, "decision_function"):
        raise ValueError("A regression's predictions are its scores. Leave out --scores.")
    if options.probabilities and not is_classifier(svm):  # Scripts for svm-predict pass -b 1.
        warnings.warn("only a classifier has probabilities, so none are written", stacklevel=1)
        options.probabilities = False
    if options.probabilities and not (hasattr(svm, "predict_proba") and svm.probA_.size):
        raise ValueError(f"{options.model} has no probabilities. Train c-svc with -b 1.")
    tally, extras = Tally(svm), dict[str, list[Any]]()
    pieces = _results(model, svm, tally, options)
    texts = (_text(svm, results, is_first=not number) for number, results in enumerate(pieces))
    if options.output is not None:
        with atomic(options.output) as stream:
            stream.writelines(text.encode() for text in texts)
    elif options.json:
        for results in pieces:
            for name, values in results.items():
                extras.setdefault(name, []).extend(values.tolist())
        if len(extras) > 1 and is_classifier(svm):
            extras["classes"] = svm.classes_.tolist()
    else:
        sys.stdout.writelines(texts)
        sys.stdout.flush()
    report.show(tally.facts() | extras, options, sys.stderr if options.output is None else None)
