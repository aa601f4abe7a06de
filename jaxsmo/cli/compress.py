"""`jaxsmo compress`."""

import time
from argparse import Namespace

from jaxsmo._util.arrays import is_sparse
from jaxsmo.cli import info, inputs, paths, report
from jaxsmo.estimators import pipelines
from jaxsmo.estimators.compression import compress
from jaxsmo.files import data, widths
from jaxsmo.files.model import save
from jaxsmo.files.reading import Piece


def run(options: Namespace) -> None:
    paths.check_output(options.output, options.model)
    paths.check_own_model_output(options.output, options.data, force=options.force)
    model, svm = inputs.model_to_use(options)
    pieces = data.read_rows(options.data, inputs.reading(options, svm), model)
    X = data.joined([Piece(rows.X, None) for rows in pieces]).X
    if pipelines.split(model)[0]:
        X = widths.matched(model, X)[1]
    elif is_sparse(X):  # A model that is widened to suit these rows would suit no others.
        svm._match_width = widths.any_width
    start, verbose = time.perf_counter(), report.shows_progress(options)
    small = compress(
        model, X, options.vectors, tol=options.tol, random_state=options.seed, verbose=verbose
    )
    seconds = time.perf_counter() - start
    save(small, options.output)
    report.show(info.describe(small) | {"seconds": seconds}, options)
