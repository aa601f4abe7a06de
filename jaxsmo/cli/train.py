"""`jaxsmo train`."""

import time
from argparse import Namespace
from typing import Any

import jaxsmo
from jaxsmo.cli import fitting, info, paths, report
from jaxsmo.cli.quality import Tally
from jaxsmo.solvers import checkpoint


def _cross_validate(job: fitting.Job, options: Namespace) -> dict[str, Any]:
    """Score each row by the fit, medians and scaling included, that held it out."""
    model, folds = job.model_for_folds(), job.folds(options)
    verbose = int(fitting.shows_progress(options))
    tally = Tally(job.svm)
    tally.add(jaxsmo.cross_val_predict(model, job.X, job.y, cv=folds, verbose=verbose), job.y)
    facts = {f"cv_{name}": value for name, value in tally.facts().items()}
    return {"folds": len(folds), **facts}


def run(options: Namespace) -> None:
    if options.checkpoint is not None:
        if options.model is None:
            raise ValueError("--checkpoint is for the fit that MODEL gets, and not for the folds.")
        if options.type.startswith("linear"):
            raise ValueError(f"{options.type} takes no --checkpoint.")
        paths.check_output(options.checkpoint, options.data, options.model)
    job = fitting.prepare(options, fitting.estimator(options))
    start, facts = time.perf_counter(), {"device": report.device_name(options.device)}
    scores = {} if options.folds is None else _cross_validate(job, options)
    if options.model is not None:
        with checkpoint.kept(options.checkpoint) as job.svm.checkpoint:
            job.fit_and_save(job.transformed(), options)
        facts |= info.describe(job.model())
    # With -v the score is the result, which svm-train prints under -q too.
    options.quiet &= not scores
    report.show(
        {**facts, **job.gap_facts, **scores, "seconds": time.perf_counter() - start}, options
    )
