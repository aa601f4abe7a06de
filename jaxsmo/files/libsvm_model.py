"""LIBSVM's model files, read and written.

LIBSVM subtracts `rho` where we add an intercept. With two classes its score is positive for the
first label, and ours for the second.
"""

import io
import re
import warnings
from collections.abc import Collection, Iterator
from numbers import Real
from typing import Any, BinaryIO

import numpy as np
from sklearn.base import is_classifier

from jaxsmo import kernels
from jaxsmo._util.arrays import Floats, as_dense
from jaxsmo.estimators.compressed import original_type
from jaxsmo.estimators.inputs import wants_probability
from jaxsmo.files import cells, libsvm_text, state, steps, words
from jaxsmo.files.attributes import Record
from jaxsmo.gram.sources import precomputed

_TYPES = {
    "SVC": "c_svc",
    "NuSVC": "nu_svc",
    "OneClassSVM": "one_class",
    "SVR": "epsilon_svr",
    "NuSVR": "nu_svr",
}
# LIBSVM's name, then ours, the class and the names of its hyperparameters.
_KERNELS: dict[str, tuple[str, Any, tuple[str, ...]]] = {
    "linear": ("linear", kernels.Linear, ()),
    "polynomial": ("poly", kernels.Polynomial, ("degree", "gamma", "coef0")),
    "rbf": ("rbf", kernels.RBF, ("gamma",)),
    "sigmoid": ("sigmoid", kernels.Sigmoid, ("gamma", "coef0")),
    "precomputed": ("precomputed", type(precomputed), ()),
}


# The keywords of svm-predict's header. ThunderSVM adds `coef`, the w that its vectors also give.
_KEYWORDS = (
    *("svm_type", "kernel_type", "degree", "gamma", "coef0", "nr_class", "total_sv", "rho"),
    *("label", "probA", "probB", "prob_density_marks", "nr_sv", "coef"),
)
# The header's lines may come in any order. A table may have a column named svm_type too.
SIGNATURE = re.compile(
    rb"\Asvm_type |^(\xef\xbb\xbf)?[ \t]*svm_type\s+(%b)\s" % "|".join(_TYPES.values()).encode(),
    re.MULTILINE,
)


class _Head(dict[str, list[str]]):
    """The values of each keyword."""

    def __missing__(self, name: str) -> list[str]:
        raise ValueError(f"it is damaged: it has no {name} line")

    def one(self, name: str, choices: Collection[str] = ()) -> str:
        if len(self[name]) != 1 or (choices and self[name][0] not in choices):
            wanted = f"one of {', '.join(choices)}" if choices else "one number"
            raise ValueError(f"its {name} must be {wanted}, and is {' '.join(self[name])[:40]!r}")
        return self[name][0]


def _read_head(lines: list[str]) -> tuple[_Head, int]:
    """Return the header and its number of lines. As in svm-predict, any white space parts words."""
    head, name = _Head(), ""
    for number, line in enumerate(lines, 1):
        for word in line.split():
            if word == "SV":
                return head, number
            if word in _KEYWORDS:
                head[name := word] = []
            elif name and (not head[name] if name.endswith("_type") else _is_number(word)):
                head[name].append(word)
            elif line.endswith("\n"):  # Otherwise the file was cut in this word.
                raise ValueError(
                    f"line {number}: {word[:40]!r} is not part of LIBSVM's models, and may change "
                    "the predictions. Use the program that wrote the file"
                )
    raise ValueError("it is truncated: the support vectors are missing")


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[-+]?nan", word)) or cells.is_number_like(word)


def _read_vectors(lines: list[str], rows: int, first_line: int) -> tuple[Floats, Any]:
    """Return the (rows, n) coefficients and the n vectors, with index i in column i."""
    fields = [line.split(None, rows) for line in lines]
    for number, line in enumerate(fields, first_line):
        if len(line) < rows:
            raise ValueError(f"line {number} has fewer than {rows} coefficients")
    coefficients = np.array([line[:rows] for line in fields], float).reshape(len(lines), rows)
    vectors = [f"0 {''.join(line[rows:]).strip()}\n" for line in fields]
    return coefficients.T, libsvm_text.parse(vectors, first_line)[0]


def _classes(head: _Head, fitted: dict[str, Any]) -> np.ndarray:
    """Add a classifier's attributes to `fitted`, and return the order of its support vectors."""
    labels, counts = np.array(head["label"], np.int64), np.array(head["nr_sv"], np.int32)
    slopes, biases = (np.array(head.get(name, []), float) for name in ("probA", "probB"))
    order = np.arange(int(head.one("total_sv")))
    if len(labels) == 1:  # With no pair to vote, one constant score stands for the class.
        fitted |= {"intercept_": np.ones(1), "scales": np.ones(1)}
        slopes = biases = np.zeros(int("probA" in head))
    if len(labels) == 2 and labels[0] > labels[1]:
        order, labels, counts, biases = (
            np.roll(order, counts[1]),
            labels[::-1],
            counts[::-1],
            -biases,
        )
    elif len(labels) == 2:
        fitted |= {name: -fitted[name] for name in ("dual_coef_", "intercept_")}
    # More than two classes stay in the file's order, because that order breaks ties of votes.
    fitted |= {"classes_": labels, "n_support_": counts, "probA_": slopes, "probB_": biases}
    fitted["coding"] = {1: "ovr", 2: "binary"}.get(len(labels), "ovo")
    return order


def read(stream: BinaryIO) -> Any:
    """Return the estimator that predicts as `svm-predict` does with this model file."""
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        return _from_lines(text.readlines())


def constant(svm: Any, label: int) -> Any:
    """Return the classifier that svm-train makes of rows that all have one label."""
    head = f"svm_type {_TYPES[type(svm).__name__]} kernel_type linear nr_class 1 total_sv 0 rho"
    return _from_lines(
        [f"{head} label {label} nr_sv 0 {'probA probB' * wants_probability(svm)} SV\n"]
    )


def _from_lines(lines: list[str]) -> Any:
    head, length = _read_head(lines)
    lines, count = lines[length:], int(head.one("total_sv"))
    while lines and not lines[-1].strip():
        lines.pop()
    if len(lines) != count:
        raise ValueError(f"it is truncated or damaged: {count} whole support vectors should follow")
    kinds = {theirs: ours for ours, theirs in _TYPES.items()}
    kind = kinds[head.one("svm_type", kinds)]
    name, kernel_class, names = _KERNELS[head.one("kernel_type", _KERNELS)]
    parameters = {key: (int if key == "degree" else float)(head.one(key)) for key in names}
    kernel = name if name == "precomputed" else kernel_class(**parameters)
    rows = max(int(head.one("nr_class")) - 1, 1)
    try:
        dual_coef, vectors = _read_vectors(lines, rows, length + 1)
    except ValueError as error:
        raise ValueError(f"it is truncated or damaged: {error}") from None
    if lines and not lines[-1].endswith("\n"):
        message = "the model's last line has no line end, so check that the file was not cut short"
        warnings.warn(message, stacklevel=4)
    intercept = -np.array(head["rho"], float)
    fitted: dict[str, Any] = {"kernel": kernel, "dual_coef_": dual_coef, "intercept_": intercept}
    fitted |= {"scales": np.ones(len(intercept)), "fitted_C": 1.0}
    order, fitted["n_support_"] = np.arange(count), np.array([count], np.int32)
    if kind.endswith("SVC"):
        order = _classes(head, fitted)
        parameters["probability"] = "probA" in head
    fitted["dual_coef_"], vectors = fitted["dual_coef_"][:, order], vectors[order]
    if name == "precomputed":
        base, support = 1, vectors[:, [0]].toarray()[:, 0].astype(np.int32) - 1
        fitted |= {"support_": support, "n_features_in_": int(support.max(initial=0)) + 1}
    else:
        base = int(vectors.indices.min(initial=1))
        vectors = steps.compact(libsvm_text.from_base(vectors, base))
        fitted |= {"support_": np.arange(count, dtype=np.int32), "support_vectors_": vectors}
        fitted["n_features_in_"] = vectors.shape[1]
    fitted["file_layout_"] = {"index_base": base}
    return state.build_svm(Record(kind, {"kernel": name, **parameters}, fitted))


def _is_int(label: Any) -> bool:
    return isinstance(label, Real) and float(label).is_integer() and abs(float(label)) < 2**31


def _obstacle(svm: Any) -> str | None:
    """Say why LIBSVM cannot hold this SVM, if that is so."""
    if not hasattr(svm, "support_vectors_"):
        return "LIBSVM needs support vectors. Train c-svc or epsilon-svr with --kernel linear"
    kernel = svm.kernel_
    if type(kernel) not in [kind for _, kind, _ in _KERNELS.values()]:
        return f"LIBSVM has no {type(kernel).__name__} kernel"
    if np.ndim(getattr(kernel, "gamma", 0)):
        return "LIBSVM has one gamma, and not one for each column"
    if not is_classifier(svm):
        return "LIBSVM has one output, and not several" if len(svm.intercept_) > 1 else None
    if svm._coding not in ("binary", "ovo") and len(svm.classes_) > 1:
        return "LIBSVM has only one-vs-one voting. Train without --multi-class ovr"
    if svm.break_ties and svm._coding == "ovo":
        return "LIBSVM cannot break ties by confidence. Set break_ties=False"
    if others := [label for label in svm.classes_.tolist() if not _is_int(label)]:
        return f"LIBSVM's labels are 32-bit integers, and this model has {words.listed(others)}"
    return None


def index_base(svm: Any) -> int:
    return int(getattr(svm, "file_layout_", {}).get("index_base", 1))


def model_lines(svm: Any) -> Iterator[str]:
    """Yield the lines of an SVM's model file. Every number reads back to the same float64."""
    if reason := _obstacle(svm):
        raise ValueError(f"This model cannot be a LIBSVM model: {reason}.")
    kernel, sign = svm.kernel_, -1 if getattr(svm, "_coding", None) == "binary" else 1
    name, names = next((n, row[2]) for n, row in _KERNELS.items() if row[1] is type(kernel))
    head: dict[str, Any] = {"svm_type": [_TYPES[original_type(svm)]], "kernel_type": [name]}
    head |= {key: [float(getattr(kernel, key))] for key in names}
    head["nr_class"] = [len(svm.classes_) if is_classifier(svm) else 2]
    head |= {"total_sv": [svm.dual_coef_.shape[1]], "rho": -sign * svm.intercept_}
    if is_classifier(svm):
        head["label"] = map(int, svm.classes_)
        if svm.probA_.size:
            head |= {"probA": svm.probA_, "probB": svm.probB_}
        head["nr_sv"] = svm.n_support_
        if len(svm.classes_) == 1:  # These have a value for each pair of classes.
            head |= {key: [] for key in ("rho", "probA", "probB") if key in head}
    yield from (f"{key} {' '.join(map(words.plain, fields))}\n" for key, fields in head.items())
    yield "SV\n"
    if kernel is precomputed:
        vectors: Iterator[str] = (f"0:{row + 1}" for row in svm.support_)
    else:
        vectors = libsvm_text.pairs(svm.support_vectors_, index_base(svm))
    for coefficients, vector in zip(sign * as_dense(svm.dual_coef_).T, vectors, strict=True):
        yield f"{' '.join(map(words.plain, coefficients.tolist()))} {vector} \n"


def range_lines(scalers: list[Any], svm: Any) -> list[str]:
    """Return the lines of the file with which `svm-scale -r` does the work of these scalers."""
    if index_base(svm) == 0:
        raise ValueError("svm-scale takes indices from 1, and this model's start at 0.")
    # The raw values that come out as −1 and +1 define a scaling that is linear in each column.
    ends = np.outer([-1.0, 1.0], np.ones(svm.n_features_in_))
    for scaler in reversed(scalers):
        if not hasattr(scaler, "inverse_transform") or getattr(scaler, "clip", False):
            raise ValueError(f"svm-scale cannot do what this model's {scaler!r} does.")
        ends = np.asarray(scaler.inverse_transform(ends))
    ranges = (f"{index} {low!r} {high!r}\n" for index, (low, high) in enumerate(ends.T.tolist(), 1))
    return ["x\n", "-1 1\n", *ranges]
