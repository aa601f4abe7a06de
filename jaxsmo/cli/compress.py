"""`jaxsmo compress`."""

import sys
import time
from argparse import Namespace

from jaxsmo._util.arrays import is_sparse
from jaxsmo.cli import info, inputs, paths, report
from jaxsmo.estimators.compression import compress
from jaxsmo.files import data, steps, widths
from jaxsmo.files.model import save


def run(options: Namespace) -> None:
    paths.check_output(options.output, options.model)
    paths.check_model_output(options.output, options.data, force=options.force)
    model, svm = inputs.model_to_use(options)
    X, _ = data.joined(list(data.read_pieces(options.data, inputs.reading(options, svm), model)))
    if steps.split(model)[0]:
        X = widths.matched(model, X)[1]
    elif is_sparse(X):  # A model that is widened to suit these rows would suit no others.
        svm._match_width = widths.any_width
    start = time.perf_counter()
    verbose = sys.stderr.isatty() and not options.quiet
    small = compress(
        model, X, options.vectors, tol=options.tol, random_state=options.seed, verbose=verbose
    )
    seconds = time.perf_counter() - start
    save(small, options.output)
    report.show(info.describe(small) | {"seconds": seconds}, options)
