"""A selection rule of one's own, beside two of the library's.

`BestOfSeveral` is the whole of what a researcher writes: the driver moves each pair, keeps the
errors, and decides when to stop.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.datasets import make_moons

import jaxsmo
from experiments import report
from jaxsmo import plots, rules


@dataclass
class BestOfSeveral(jaxsmo.Rule):
    """Try the few worst violators, and take the pair that really lowers the objective most."""

    tried: int = 8

    def pairs(self, view: rules.View) -> Iterator[tuple[int, int]]:
        while True:
            rising = np.flatnonzero(view.can_rise)
            worst = rising[np.argsort(view.errors[rising])[-self.tried :]]
            # From here on, one row for each violator i and one column for each partner j.
            slope = np.maximum(view.errors[worst, None] - view.errors, 0)
            kernel = np.stack([view.row(i) for i in worst])
            curvature = np.maximum(view.diagonal[worst, None] + view.diagonal - 2 * kernel, 1e-12)
            above, below = view.problem.upper - view.beta, view.beta - view.problem.lower
            shift = np.minimum(slope / curvature, np.minimum(above[worst, None], below))
            same_group = view.problem.groups[:, worst].T @ view.problem.groups
            gain = same_group * shift * (slope - curvature * shift / 2)
            i, j = divmod(int(gain.argmax()), len(view.beta))
            yield worst[i], j
            if not view.moved:
                return


def main(arguments: Sequence[str] | None = None) -> None:
    options = report.parser(__doc__).parse_args(arguments)
    X, y = make_moons(100 if options.quick else 1000, noise=0.25, random_state=options.seed)
    selections: dict[str, str | jaxsmo.Rule] = {
        "max_violating": "max_violating",
        "second_order": "second_order",
        "best of 1": BestOfSeveral(1),
        "best of 8": BestOfSeveral(8),
    }
    runs = {}
    for name, selection in selections.items():
        driver = jaxsmo.PairwiseSMO(selection, record=True, finish=False)
        runs[name] = driver.run(driver.init(X, 2 * y - 1, C=10.0, kernel=jaxsmo.kernels.RBF(2.0)))
    rows = [
        {
            "rule": name,
            "steps": run.steps,
            "objective": f"{run.objective:.3f}",
            "gap": run.gap,
            "status": run.status.name,
        }
        for name, run in runs.items()
    ]
    report.write_table(rows, options.out, "own_rule")
    picture, (ax,) = report.figure()
    plots.convergence(runs, ax=ax)
    report.write_figure(picture, options.out, "own_rule")


if __name__ == "__main__":
    main()
