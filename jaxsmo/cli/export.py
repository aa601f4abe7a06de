"""`jaxsmo export`."""

from argparse import Namespace

from jaxsmo._util.writing import atomic
from jaxsmo.cli import paths
from jaxsmo.files import libsvm_model, roles, steps
from jaxsmo.files.model import load


def _check_range_file(path: str, options: Namespace) -> None:
    paths.check_output(path, options.model, options.output)
    if paths.holds(path) and not options.force:
        with open(path, "rb") as stream:
            if stream.read(2) != b"x\n":
                raise ValueError(f"{path} exists and holds no ranges. To replace it, give --force.")


def run(options: Namespace) -> None:
    paths.check_model_output(options.output, options.model, force=options.force)
    model = load(options.model)
    front, svm = steps.split(model)
    scalers = [step for step in front if not isinstance(step, steps.Columns)]
    if roles.expectations(model).categories:
        raise ValueError("This model cannot be a LIBSVM model: LIBSVM takes no text columns.")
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
