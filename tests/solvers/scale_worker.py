"""The programs that test_scale.py runs in processes of their own. Each prints one JSON line."""

import collections
import json
import os
import sys

import jax
import numpy as np
import pytest
from sklearn.base import clone

from jaxsmo import SVC, SVR, NuSVC, fit_across_hosts
from jaxsmo.engines.cpu import workspace
from jaxsmo.engines.device.stretches import Run
from jaxsmo.engines.several_hosts import exchange_any
from jaxsmo.solvers import block
from jaxsmo.solvers.settings import Settings
from tests.spies import spy
from tests.truth import true_gap

generator = np.random.default_rng(0)
X = generator.normal(size=(3000, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * generator.normal(size=len(X))
classes = np.digitize(signal, np.quantile(signal, np.arange(1, 8) / 8))


def compared(model, y, weight=None, X=X):
    single = clone(model).set_params(n_devices=1).fit(X, y, sample_weight=weight)
    model.gamma = getattr(model.kernel_, "gamma", 1.0)
    return [model.objective_.sum(), single.objective_.sum(), true_gap(model, X, y, weight)]


def shares(array):
    """Count the rows of an array that each device holds, and that are not all zero."""
    counts = collections.Counter()
    for shard in array.addressable_shards:
        counts[shard.device.id] += int(
            np.asarray(shard.data).reshape(len(shard.data), -1).any(1).sum()
        )
    return list(counts.values())


def devices():
    patch = pytest.MonkeyPatch()
    runs, handed_over = spy(patch, Run, "__init__"), spy(patch, block, "solve")
    tall = generator.normal(size=(4000, 3))
    cases = [
        (NuSVC(nu=0.2, n_devices=-1), tall, tall[:, 0] > tall[:, 1] ** 2),
        (SVR(kernel="linear", solver="device", n_devices=4), tall, tall[:, 0] ** 2),
        (SVC(n_devices=4), X, classes),
    ]
    for model, rows, y in cases:
        model.fit(rows, y)
    assert len(runs) == len(cases) and not handed_over
    *by_rows, by_problem = (run.arguments[0] for run in runs)
    work = [shares(values.own.table.rows) for run in by_rows for values in run._values]
    work.append(shares(by_problem._state.steps))
    cases.append((SVC(solver="block", n_devices=4).fit(X, signal > 0), X, signal > 0))
    fits = [compared(model.set_params(solver="auto"), y, X=rows) for model, rows, y in cases]
    return {"fits": fits, "shares": work}


def with_other_rounding(solve):
    """Move each block's result by one ulp, as another card's choice of kernels could."""

    def solving(*arguments, **keywords):
        values, end = solve(*arguments, **keywords)
        errors = np.asarray(end.errors)
        return values, end._replace(errors=np.nextafter(errors, np.full_like(errors, np.inf)))

    return solving


def hosts(address, process):
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    own = slice(1200, None) if process == "1" else slice(1200)
    weight = np.arange(len(X)) % 5.0
    if process == "1":
        workspace.solve = with_other_rounding(workspace.solve)
    names = np.array(["a", "bb", "ccc"])[classes // 3]
    cases = [(SVC(), names), (SVR(kernel="linear", C=0.1), signal)]
    fits = [compared(fit_across_hosts(m, X[own], y[own], weight[own]), y, weight) for m, y in cases]
    both = [exchange_any(model.intercept_[:1]).tolist() for model, _ in cases]
    result = {"fits": fits, "intercepts": both}
    try:
        fit_across_hosts(SVC(), X[own] * (np.nan if process == "1" else 1), names[own])
    except ValueError as error:
        result["bad input"] = str(error)
    if process == "1":
        Settings.limit_reached = lambda self, steps: os._exit(1)
    try:
        fit_across_hosts(SVC(), X[own], signal[own] > 0)
    except ConnectionError as error:
        result["death"] = str(error)
    return result


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)  # an orderly shutdown would wait for the dead process
