"""The four selection rules and the block driver: steps, time and gap, and growth with n.

The rows are the first n of a9a if --data names its folder, and otherwise Gaussian classes.
Each rule runs alone, without the usual handing over, so one that gives up shows its true gap.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxsmo
from experiments import report
from experiments.benchmark.data import Clusters, Stored
from jaxsmo import plots

C, GAMMA = 1.0, 0.05
# Pairs that a rule may propose: enough for the random rule to end by itself at these sizes.
_MOST_PROPOSALS = 300_000


def pairwise(rule: str, X: Any, y: Any, seed: int, proposals: int = _MOST_PROPOSALS) -> Any:
    driver = jaxsmo.PairwiseSMO(rule, finish=False, record=True, seed=seed, max_proposals=proposals)
    return driver.run(driver.init(X, y, C, jaxsmo.kernels.RBF(GAMMA)))


def compare(X: Any, y: Any, seed: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return a row for each rule and for the block driver, and each rule's run."""
    runs, results = {}, []
    for rule in jaxsmo.rules.RULE_NAMES:
        call = functools.partial(pairwise, rule, X, y, seed)
        seconds, run = report.timed(call, warm_up=functools.partial(call, proposals=10))
        results.append((rule, run.steps, seconds, run.gap, run.objective, run.status.name))
        runs[rule] = run
    seconds, model = report.timed(lambda: jaxsmo.SVC(C=C, gamma=GAMMA, solver="block").fit(X, y))
    status = "CONVERGED" if model.converged_ else "NOT CONVERGED"
    steps, objective = int(model.n_iter_[0]), model.objective_[0]
    results.append(("block", steps, seconds, model.kkt_gap_, objective, status))
    headings = ("method", "steps", "seconds", "gap", "objective", "status")
    rows = [{"n": len(y)} | dict(zip(headings, result, strict=True)) for result in results]
    return [row | {"objective": f"{row['objective']:.3f}"} for row in rows], runs


def main(arguments: Sequence[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder with a9a.npz")
    options = parser.parse_args(arguments)
    sizes = (50, 100) if options.quick else (250, 500, 1000, 2000, 4000)
    data = Stored("a9a", rows=sizes[-1]) if options.data else Clusters(sizes[-1], 20, distance=2)
    try:
        X, y, _, _ = data.load(options.data, options.seed)
    except OSError as error:
        parser.error(f"--data: {error}")
    rows = []
    for count in sizes:
        found, runs = compare(X[:count], np.where(y[:count] > 0, 1, -1), options.seed)
        rows += found
    report.write_table(rows, options.out, "selection_rules")
    picture, (traces, *growth) = report.figure(3)
    picture.suptitle("a9a" if options.data else "Gaussian classes")
    plots.convergence(runs, ax=traces).set_title(f"n = {sizes[-1]:,}")
    for ax, quantity in zip(growth, ("steps", "seconds"), strict=True):
        for method in [*runs, "block"]:
            values = [row[quantity] for row in rows if row["method"] == method]
            ax.loglog(sizes, values, "o-", label=method)
        ax.set(xlabel="n", ylabel=quantity)
        report.label_ticks(ax, sizes)
        ax.legend(fontsize="small")
    report.write_figure(picture, options.out, "selection_rules")


if __name__ == "__main__":
    main()
