"""`jaxsmo export`."""

import re
from argparse import Namespace

from jaxsmo._util.writing import atomic
from jaxsmo.cli import paths
from jaxsmo.files import libsvm_model, roles, steps
from jaxsmo.files.model import SIGNATURE_BYTES, load
from jaxsmo.onnx.export import PRODUCER, to_onnx

# An ONNX file starts with its version and the name of the program that wrote it.
_OUR_ONNX = re.compile(rb"\x08.\x12.%b\x1a" % PRODUCER.encode(), re.DOTALL)


def _starts_with(path: str, pattern: re.Pattern[bytes]) -> bool:
    if not paths.holds(path):
        return False
    with open(path, "rb") as stream:
        return bool(pattern.match(stream.read(SIGNATURE_BYTES)))


def _check_range_file(path: str, options: Namespace) -> None:
    paths.check_output(path, options.model, options.output)
    if paths.holds(path) and not options.force and not _starts_with(path, re.compile(b"x\n")):
        raise ValueError(f"{path} exists and holds no ranges. To replace it, give --force.")


def _write_onnx(options: Namespace) -> None:
    if options.range_file is not None:
        raise ValueError("An ONNX model does its own scaling. Leave out --range-file.")
    try:
        exported = to_onnx(load(options.model))
    except ImportError as error:
        raise ValueError(error) from error
    with atomic(options.output) as stream:
        stream.write(exported.SerializeToString())


def _write_libsvm(options: Namespace) -> None:
    model = load(options.model)
    front, svm = steps.split(model)
    scalers = [step for step in front if not isinstance(step, steps.Columns)]
    if roles.expectations(model).categories:
        raise ValueError("This model cannot be a LIBSVM model: LIBSVM takes no text columns.")
    if steps.imputer(model) is not None:
        raise ValueError(
            "This model cannot be a LIBSVM model: LIBSVM fills no gaps. Give --format onnx."
        )
    ranges = []
    with atomic(options.output) as stream:
        stream.writelines(line.encode() for line in libsvm_model.model_lines(svm))
        if scalers:
            ranges = libsvm_model.range_lines(scalers, svm)
        if bool(scalers) != (options.range_file is not None):
            raise ValueError(
                "This model scales its rows, which a LIBSVM model cannot. Give --range-file FILE, "
                "and pass the rows through `svm-scale -r FILE` first."
                if scalers
                else "This model does not scale its rows. Leave out --range-file."
            )
        if ranges:
            _check_range_file(options.range_file, options)
            with atomic(options.range_file) as range_stream:
                range_stream.writelines(line.encode() for line in ranges)


def run(options: Namespace) -> None:
    paths.check_output(options.output, options.model)
    may_replace = options.force or _starts_with(options.output, _OUR_ONNX)
    paths.check_model_output(options.output, options.model, force=may_replace)
    usual = "onnx" if options.output.lower().endswith(".onnx") else "libsvm"
    write = _write_onnx if (options.format or usual) == "onnx" else _write_libsvm
    write(options)
