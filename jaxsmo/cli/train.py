"""`jaxsmo train`."""

import time
from argparse import Namespace
from typing import Any

from jaxsmo.cli import fitting, folds, info, paths, report, scoring
from jaxsmo.solvers import checkpoint


def _cross_validate(job: fitting.Job, options: Namespace) -> dict[str, Any]:
    metric = scoring.metric(options, job.svm, job.y) if options.scoring else None
    scores = folds.held_out(job, job.folds(options), options, metric)
    if options.model is None:  # Otherwise the model's own fit tells.
        never = [
            entry["label"] for entry in scores.get("cv_per_class", ()) if not entry["predicted"]
        ]
        fitting.warn_of_unused_classes(never, "held-out row", options)
    if options.quiet and not options.json:
        scores.pop("cv_per_class", None)
    return {"folds": options.folds, **(metric.facts() if metric else {}), **scores}


def run(options: Namespace) -> None:
    if options.checkpoint is not None:
        if options.model is None:
            raise ValueError("--checkpoint is for the fit that MODEL gets, and not for the folds.")
        if options.type.startswith("linear"):
            raise ValueError(f"{options.type} takes no --checkpoint.")
        paths.check_output(options.checkpoint, options.data, options.model)
    scoring.check_name(options)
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
