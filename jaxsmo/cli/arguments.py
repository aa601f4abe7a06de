"""The grammar of the command line. It imports nothing heavy, so `--help` answers at once."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxsmo import __version__

# The first five types and kernels are in the order of svm-train's numbers for -s and -t.
TYPES = {
    "c-svc": "SVC",
    "nu-svc": "NuSVC",
    "one-class": "OneClassSVM",
    "epsilon-svr": "SVR",
    "nu-svr": "NuSVR",
    "linear-svc": "LinearSVC",
    "linear-svr": "LinearSVR",
}
_LOSSES = ("hinge", "squared_hinge", "epsilon_insensitive", "squared_epsilon_insensitive")
_KERNELS = ("linear", "poly", "rbf", "sigmoid", "precomputed")
_MORE_KERNELS = ("laplacian", "chi2", "cosine", "tanimoto")
_DATA = "LIBSVM text, delimited text, .xlsx, Parquet, ARFF or .npz"


class _Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, suggest_on_error=True, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxsmo: error: {message} (see {self.prog} --help)\n")


def _typed(convert: Callable[[str], Any], expected: str) -> Callable[[str], Any]:
    def parse_value(text: str) -> Any:
        try:
            return convert(text)
        except ValueError, LookupError, OverflowError:
            raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}") from None

    return parse_value


def _one_of(numbered: Sequence[str], *others: str) -> dict[str, Any]:
    names = {str(number): name for number, name in enumerate(numbered)}
    listing = ", ".join([*(f"{number} or {name}" for number, name in names.items()), *others])
    names |= {name: name for name in (*numbered, *others)}
    return {"type": _typed(lambda text: names[text.lower().replace("_", "-")], listing)}


def _at_least(low: int) -> Callable[[str], Any]:
    def convert(text: str) -> int:
        whole = int(re.sub(r"\.0*$", "", text))  # Scripts for svm-train write 3.0 too.
        if whole < low:
            raise ValueError
        return whole

    return _typed(convert, f"a whole number of at least {low}")


def _gamma(text: str) -> float | str:
    # To svm-train, zero means one over the number of columns.
    return text if text in ("scale", "auto") else float(text) or "auto"


def _weight(text: str) -> tuple[str, float]:
    label, weight = text.rsplit("=", 1)
    return label, float(weight)


def _grid(text: str) -> list[float]:
    values = [
        2.0 ** float(value[2:]) if value.startswith("2^") else float(value)
        for value in text.replace(" ", "").split(",")
    ]
    if not all(0 < value < math.inf for value in values):
        raise ValueError
    return sorted(set(values))


_SWITCH = _typed({"0": False, "1": True}.__getitem__, "0 or 1")


def _add_reading(parser: argparse.ArgumentParser, *, is_training: bool) -> None:
    add = parser.add_argument_group("reading DATA").add_argument
    add("--label", metavar="COLUMN", help="its name, or its number from 1 (default: the last)")
    add("--no-label", action="store_true", help="the table has no label column")
    if is_training:
        repeated: dict[str, Any] = {"metavar": "COLUMN", "action": "append"}
        add("--ignore", **repeated, help="leave a column out; may be repeated")
        add("--keep", **repeated, help="use a column that looks like an ID as a feature")
        add("--categorical", **repeated, help="read a column as categories, whatever it holds")
        gaps = "fill gaps with their column's median, or leave their rows out of training"
        add("--missing", choices=("median", "drop"), help=gaps)
    add("--header", action=argparse.BooleanOptionalAction, help="whether the columns have names")
    add("--delimiter", help="one character, 'tab' or 'space' (default: found from the file)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, '.' or ','")
    add("--encoding", help="the text's encoding (default: UTF-8)")
    add("--index-base", type=int, choices=(0, 1), help="the first column's index in LIBSVM text")
    add("--sheet", help="a workbook's sheet, by name or number (default: the only one)")
    add("--array", metavar="NAME", help="the rows' array in an .npz file (default: X)")


def _add_device(add: Callable[..., Any]) -> None:
    add("--device", choices=("cpu", "gpu", "tpu"), help="default: JAX's first choice")


def _add_fitting(parser: argparse.ArgumentParser) -> Callable[..., Any]:
    """Add what `train` and `search` share. Each `dest` is an estimator's parameter."""
    add = parser.add_argument_group("the model (defaults are the estimators')").add_argument
    types = "0 c-svc (default), 1 nu-svc, 2 one-class, 3 epsilon-svr, 4 nu-svr, "
    numbered, linear = list(TYPES)[:5], list(TYPES)[5:]
    types += ", ".join(linear)
    add("-s", "--type", **_one_of(numbered, *linear), default="c-svc", help=types)
    kernels = "0 linear, 1 poly, 2 rbf (default), 3 sigmoid, 4 precomputed, "
    add(
        "-t",
        "--kernel",
        **_one_of(_KERNELS, *_MORE_KERNELS),
        help=kernels + ", ".join(_MORE_KERNELS),
    )
    add("-d", "--degree", type=_at_least(0), help="of the polynomial kernel (default: 3)")
    add("-r", "--coef0", type=float, help="of the polynomial and sigmoid kernels (default: 0)")
    add("-p", "--epsilon", type=float, help="half the width of epsilon-svr's tube (default: 0.1)")
    add("-b", dest="probability", type=_SWITCH, metavar="0|1", help="1 is --probability")
    add("--probability", action="store_const", const=True, help="also fit class probabilities")
    weight: dict[str, Any] = {"type": _typed(_weight, "LABEL=WEIGHT"), "metavar": "LABEL=WEIGHT"}
    add("--weight", **weight, action="append", help="multiply C for one class; also -wLABEL WEIGHT")
    add("--balanced", action="store_true", help="weight classes by rarity; score them alike")
    add("--scoring", metavar="NAME", help="what folds are scored by, such as f1_macro or roc_auc")
    add("--multi-class", choices=("ovo", "ovr"), help="one-vs-one (default) or one-vs-rest")
    losses: dict[str, Any] = {"type": lambda text: text.replace("-", "_"), "choices": _LOSSES}
    add("--loss", **losses, metavar="LOSS", help="of the linear types: " + ", ".join(_LOSSES))
    intercept: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "dest": "fit_intercept"}
    add("--intercept", **intercept, help="whether a linear type has one (default: it has)")
    add("--intercept-scaling", type=float, help="of the linear types (default: 1)")
    add("--scaler", choices=("range", "standard"), help="scale to [-1, 1], or to unit variance")

    solver = parser.add_argument_group("the solver").add_argument
    solver("-e", "--tol", type=float, help="the gap to stop at (default: 0.001; linear 0.0001)")
    solver("-m", "--cache-size", type=float, metavar="MB", help="memory for kernel values")
    solver("--shrinking", type=_SWITCH, metavar="0|1", help="also -h 0 and -h 1 (default: 1)")
    solver("--solver", choices=("auto", "block", "device", "pairwise"))
    solver("--selection", choices=("second_order", "max_violating", "platt", "random"))
    solver("--max-iter", type=int, metavar="STEPS", help="limit on each problem's pair steps")
    solver("--max-time", type=float, metavar="SECONDS", help="limit on the solver's time")
    solver("--seed", type=_at_least(0), help="for folds and random selection (default: 0)")
    _add_device(solver)
    solver("--n-devices", type=int, metavar="N", help="share the work between N devices")
    parser.add_argument("--force", action="store_true", help="let MODEL replace any other file")
    _add_reading(parser, is_training=True)
    return add


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="default: DATA's name + .model")
    add = _add_fitting(parser)
    add("--scale", action="store_true", help="scale the columns, and keep that in the model")
    add("-c", "-C", "--cost", "--C", dest="C", type=float, help="the cost of errors (default: 1)")
    gamma = _typed(_gamma, "a number, scale or auto")
    add("-g", "--gamma", type=gamma, help="a number, scale (default), or auto for 1 / columns")
    add("-n", "--nu", type=float, help="of nu-svc, one-class and nu-svr (default: 0.5)")
    add("--checkpoint", metavar="FILE", help="keep progress there, and resume from it")
    add("--checkpoint-interval", type=float, metavar="SECONDS", help="between its writes")
    add("-v", "--folds", type=_at_least(2), metavar="N", help="cross-validate; MODEL is optional")


def _add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the file to write")
    _add_fitting(parser)
    add = parser.add_argument_group("the search").add_argument
    grid: dict[str, Any] = {"type": _typed(_grid, "positive numbers such as 0.5,2,2^3")}
    add("-c", "-C", "--cost", "--C", dest="C", **grid, metavar="LIST", help="such as 0.5,2,2^3")
    add("-g", "--gamma", **grid, metavar="LIST", help="default: a range that suits the data")
    add("-n", "--nu", **grid, metavar="LIST", help="for nu-svc and nu-svr")
    add("-v", "--folds", type=_at_least(2), default=5, metavar="N", help="default: 5")
    scale: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    add("--scale", **scale, help="scale the columns first, which is the default")
    add("--plot", metavar="PICTURE", help="draw the heat map of the scores")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", metavar="OUTPUT", nargs="?", help="CSV, or .xlsx (default: standard output)")
    keep = "copy a column of DATA beside the predictions; may be repeated"
    add("--keep", dest="copied", metavar="COLUMN", action="append", help=keep)
    add("--scores", action="store_true", help="add the decision function's values")
    add("--probabilities", "--probability", action="store_true", help="add each class's")
    add("-b", dest="probabilities", type=_SWITCH, metavar="0|1", help="1 is --probabilities")


def _add_compress(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output", metavar="OUT", help="the file to write")
    size = parser.add_mutually_exclusive_group().add_argument
    size("-n", "--vectors", type=_at_least(1), metavar="N", help="how many to keep")
    size("-e", "--tol", type=float, help="or the disagreement with MODEL to allow (default: 0.01)")
    add("--seed", type=_at_least(0), default=0, help="for the start and the held-out rows")
    add("--force", action="store_true", help="let OUT replace a file that is not a model")


def _commands() -> tuple[_Parser, dict[str, argparse.ArgumentParser]]:
    description = "Train, tune, inspect and use support vector machines."
    parser = _Parser(prog="jaxsmo", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jaxsmo {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands: dict[str, argparse.ArgumentParser] = {
        name: subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in {
            "train": "Train a model on a data file.",
            "search": "Find the best C and gamma by cross-validation, and train with them.",
            "predict": "Write a prediction for each row of a data file.",
            "compress": "Write a model with far fewer vectors that predicts nearly the same.",
            "plot": "Draw a model over a data file.",
            "info": "Describe a model file.",
            "export": "Write a model for ONNX Runtime, or for LIBSVM's svm-predict.",
            "demo": "Train ten one-vs-rest SVMs on bundled digits, and draw a small example.",
        }.items()
    }
    for name, command in commands.items():
        command.set_defaults(command=name)
        if name in ("train", "search", "predict", "compress", "plot"):
            command.add_argument("data", metavar="DATA", help=_DATA)
        if name in ("predict", "compress", "plot", "info", "export"):
            command.add_argument("model", metavar="MODEL", help="ours, or one from svm-train")
        if name in ("predict", "compress", "plot", "demo"):
            _add_device(command.add_argument)
        if name in ("predict", "compress", "plot"):
            _add_reading(command, is_training=False)
        if name in ("train", "search", "predict", "compress"):
            command.add_argument("-q", "--quiet", action="store_true", help="print no summary")
        if name not in ("plot", "export"):
            command.add_argument("--json", action="store_true", help="report as one JSON object")
    _add_train(commands["train"])
    _add_search(commands["search"])
    _add_predict(commands["predict"])
    _add_compress(commands["compress"])
    commands["plot"].add_argument("output", metavar="PICTURE", help="a .png, .svg or .pdf file")
    add = commands["export"].add_argument
    add("output", metavar="OUT", help="the file to write")
    add("--format", choices=("libsvm", "onnx"), help="default: onnx if OUT ends in .onnx")
    add("--range-file", metavar="FILE", help="write the model's scaling for svm-scale -r")
    add("--force", action="store_true", help="let OUT replace a file that is not a model")
    return parser, commands


def _from_svm_train(words: Sequence[str]) -> list[str]:
    """Respell what argparse cannot parse: `-w1 5`, `-h 0` and `-r -1e-3`."""
    rest, respelled = list(words), []
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if rest and word.startswith("-w"):
            word = f"--weight={word[2:] or 0}={rest.pop(0)}"
        elif word == "-h" and rest[:1] in (["0"], ["1"]):
            word = f"--shrinking={rest.pop(0)}"
        elif rest and word in ("-r", "--coef0", "--weight"):
            word = f"{word}={rest.pop(0)}"
        respelled.append(word)
    return respelled + rest


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Return the options, or exit with the help or a one-line error."""
    parser, commands = _commands()
    if not words or words[0] not in commands:
        return parser.parse_args(words or ["--help"])
    command, rest = commands[words[0]], _from_svm_train(words[1:])
    # Options may stand between the file names, which argparse cannot combine with "--".
    options = command.parse_args(rest) if "--" in rest else command.parse_intermixed_args(rest)
    if options.command == "train" and options.model is None and options.folds is None:
        options.model = f"{os.path.basename(options.data)}.model"  # svm-train writes it here too.
    return options
