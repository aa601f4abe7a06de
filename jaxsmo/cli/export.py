"""`jaxsmo export`."""

from argparse import Namespace

from jaxsmo._util.writing import atomic
from jaxsmo.cli import paths
from jaxsmo.estimators import pipelines
from jaxsmo.files import libsvm_model, roles, steps
from jaxsmo.files.model import load
from jaxsmo.onnx.export import to_onnx

_NEEDS_ONNX = "This model cannot be a LIBSVM model: LIBSVM {}. Give --format onnx."


def _check_range_file(path: str, options: Namespace) -> None:
    paths.check_output(path, options.model, options.output)
    if paths.holds(path) not in (None, "ranges") and not options.force:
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
    svm, scalers = pipelines.split(model)[1], steps.scalers(model)
    if roles.expectations(model).categories:
        raise ValueError(_NEEDS_ONNX.format("takes no text columns"))
    if steps.imputers(model):
        raise ValueError(_NEEDS_ONNX.format("fills no gaps"))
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
    paths.check_model_output(options.output, options.model, force=options.force)
    usual = "onnx" if paths.has_suffix(options.output, ".onnx") else "libsvm"
    write = _write_onnx if (options.format or usual) == "onnx" else _write_libsvm
    write(options)
