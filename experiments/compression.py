"""What compression costs in time and test score, and what it gains in speed of prediction.

Each case is one of the benchmark's, as NAME or NAME=VECTORS. `noisy` is drawn from the seed.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import is_regressor

import jaxsmo
from experiments import report
from experiments.benchmark.cases import Case, select
from experiments.benchmark.data import Clusters

COUNTS = {
    "a9a": 200,
    "cod-rna": 250,
    "ijcnn1": 400,
    "letter": 800,
    "satimage": 200,
    "cadata": 200,
    "mnist": 200,
    "reuters": 100,
    "noisy": 100,
}
_NOISY = Case("noisy", Clusters(300_000, 20, distance=1.3), {})
_QUICK = Case("quick", Clusters(1000, 5, distance=2, test_rows=1000), {})
# A prediction takes milliseconds, so its time is the median of this many.
_REPEATS = 15


def _prediction_seconds(model: Any, X: Any) -> float:
    model.predict(X)
    seconds = [report.timed(lambda: model.predict(X), int)[0] for _ in range(_REPEATS)]
    return float(np.median(seconds))


def measure(case: Case, count: int, folder: Path, seed: int) -> dict[str, Any]:
    """Fit a case, compress it on its training rows, and compare the two on its test rows."""
    X, y, X_test, y_test = case.data.load(folder, seed)
    model = getattr(jaxsmo, case.model)(**case.params).fit(X, y)
    start = time.perf_counter()
    small = jaxsmo.compress(model, X, count, random_state=seed)
    seconds = time.perf_counter() - start
    before, after = (_prediction_seconds(each, X_test) for each in (model, small))
    return {
        "case": case.name,
        "vectors": small.original_n_vectors_,
        "kept": small.support_vectors_.shape[0],
        "time (s)": seconds,
        "score": "R2" if is_regressor(model) else "accuracy",
        "before": model.score(X_test, y_test),
        "after": small.score(X_test, y_test),
        "held-out agreement": small.agreement_,
        "test agreement": small.score(X_test, model.predict(X_test)),
        "predict (ms)": 1e3 * after,
        "speed-up": before / after,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("cases", nargs="*", default=list(COUNTS), metavar="CASE")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data sets' folder")
    options = parser.parse_args(arguments)
    jobs = [(_QUICK, 10)] if options.quick else []
    for name, _, count in (word.partition("=") for word in options.cases if not options.quick):
        try:
            case = _NOISY if name == _NOISY.name else select([name])[0]
            jobs.append((case, int(count or COUNTS.get(name, 200))))
        except ValueError as error:
            parser.error(str(error))
        if absent := [path for path in case.data.files(options.data) if not path.exists()]:
            parser.error(f"{absent[0]} is missing. Name the data sets' folder with --data.")
    rows = [measure(case, count, options.data, options.seed) for case, count in jobs]
    report.write_table(rows, options.out, "compression")


if __name__ == "__main__":
    main()
