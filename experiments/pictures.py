"""The two pictures of the README: `python -m experiments.pictures --out docs/images`."""

from collections.abc import Sequence

import numpy as np
from sklearn.datasets import make_moons

import jaxsmo
from experiments import report
from jaxsmo import plots


def main(arguments: Sequence[str] | None = None) -> None:
    options = report.parser(__doc__).parse_args(arguments)
    X, y = make_moons(100 if options.quick else 200, noise=0.2, random_state=options.seed)
    picture, (ax,) = report.figure(size=(5.0, 3.2))
    plots.decision_boundary(jaxsmo.SVC(C=10, gamma=1).fit(X, y), X, y, ax=ax)
    report.write_figure(picture, options.out, "boundary")

    generator = np.random.default_rng(options.seed)
    x = generator.uniform(0, 6, (100, 1))
    target = np.sin(x[:, 0]) + 0.15 * generator.normal(size=len(x))
    picture, (ax,) = report.figure(size=(5.0, 3.2))
    plots.regression_tube(jaxsmo.SVR(C=10, epsilon=0.2).fit(x, target), x, target, ax=ax)
    report.write_figure(picture, options.out, "tube")


if __name__ == "__main__":
    main()
