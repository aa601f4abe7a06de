"""The programs that test_scale.py runs in processes of their own. Each prints one JSON line."""

import collections
import itertools
import json
import os
import sys

import jax
import numpy as np
from jaxsmo.gram.paged import PagedGram
from jaxsmo.gram.sharded import ShardedRows
from jaxsmo.solvers.resident import SplitErrors
from sklearn.base import clone

from jaxsmo import SVC, SVR, NuSVC, fit_across_hosts
from jaxsmo.backend import Backend
from jaxsmo.solvers.settings import Settings
from tests.truth import true_gap

generator = np.random.default_rng(0)
X = generator.normal(size=(3000, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * generator.normal(size=len(X))
classes = np.digitize(signal, np.quantile(signal, np.arange(1, 8) / 8))


def compared(model, y, weight=None, X=X):
    single = clone(model).set_params(n_devices=1).fit(X, y, sample_weight=weight)
    model.gamma = getattr(model.kernel_, "gamma", 1.0)
    return [model.objective_.sum(), single.objective_.sum(), true_gap(model, X, y, weight)]


def devices():
    rows, lanes = collections.Counter(), collections.Counter()
    lay_out, run_split = ShardedRows.lay_out, Backend.run_split

    def count_rows(self, wanted):
        for places, picks, operand in lay_out(self, wanted):
            for shard in operand.addressable_shards:
                span = shard.index[0]
                rows[shard.device.id] += int(((picks >= span.start) & (picks < span.stop)).sum())
            yield places, picks, operand

    def count_lanes(self, function, *arguments, **static):
        result = run_split(self, function, *arguments, **static)
        for shard in result.steps.addressable_shards if hasattr(result, "steps") else ():
            lanes[shard.device.id] += int(np.count_nonzero(np.asarray(shard.data)))
        return result

    errors, returned, advance = collections.Counter(), [], SplitErrors.advance

    def count_errors(self, *arguments):
        candidates, values = advance(self, *arguments)
        returned.append(len(candidates))
        for shard in self.share.scores.addressable_shards:
            errors[shard.device.id] = int(np.count_nonzero(np.asarray(shard.data)))
        return candidates, values

    SplitErrors.advance = count_errors
    ShardedRows.lay_out, Backend.run_split = count_rows, count_lanes
    cases = [
        (SVC(n_devices=-1), signal > 0),
        (SVR(kernel="linear", solver="block", n_devices=4), signal),
        (SVC(n_devices=4), classes),
        (SVC(multi_class="ovr", n_devices=4), classes // 2),
    ]
    fits = [compared(model.fit(X, y), y) for model, y in cases]
    tall = generator.normal(size=(8000, 3))
    returned.clear()
    for model, y in ((NuSVC(nu=0.2), tall[:, 0] > tall[:, 1] ** 2), (SVR(), tall[:, 0] ** 2)):
        fits.append(compared(model.set_params(n_devices=4).fit(tall, y), y, X=tall))
    most_returned = max(returned)
    caches, build, held = [], PagedGram.__init__, collections.Counter()
    PagedGram.__init__ = lambda self, *args: caches.append(self) or build(self, *args)
    wide = np.hstack([X, 0.1 * generator.normal(size=(len(X), 450))])
    fits.append(compared(SVC(n_devices=4).fit(wide, signal > 0), signal > 0, X=wide))
    for values in itertools.chain(*caches[0].pages):
        held.update({shard.device.id: shard.data.size for shard in values.addressable_shards})
    assert not values.is_fully_replicated
    shares = {"rows": rows, "lanes": lanes, "cache": held, "errors": errors}
    return {"fits": fits, "returned": most_returned} | {
        name: list(share.values()) for name, share in shares.items()
    }


def hosts(address, process):
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    own = slice(1200, None) if process == "1" else slice(1200)
    weight = np.arange(len(X)) % 5.0
    names = np.array(["a", "bb", "ccc"])[classes // 3]
    cases = [(SVC(), names), (SVR(kernel="linear", C=0.1), signal)]
    fits = [compared(fit_across_hosts(m, X[own], y[own], weight[own]), y, weight) for m, y in cases]
    result = {"fits": fits}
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
