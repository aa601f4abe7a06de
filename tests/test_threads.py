import subprocess
import sys
import threading

import joblib
import numpy as np
import pytest

from jaxsmo._util import threads as module
from jaxsmo._util.threads import Pool, free_cores, raise_if_cancelled, side_by_side
from jaxsmo.runtime.backend import HOST

SCRIPT = """
import threading
import numpy as np
from scipy import sparse
from jaxsmo import SVC, cross_val_score

def work():
    threading.main_thread().join()
    X, y = sparse.random_array((1200, 5000), density=0.004, format="csr", rng=0), np.arange(1200)
    model = SVC(C=100).fit(X, y % 3)
    print(model.score(X, y % 3), cross_val_score(SVC(), y[:60, None] % 2, y[:60] % 2).mean())

threading.Thread(target=work).start()
"""


def test_a_thread_that_outlives_the_main_one_can_fit_predict_and_search():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.split() == ["1.0", "1.0"], done.stderr


@pytest.mark.parametrize(("count", "threads"), [(0, 2), (3, 1), (2, 3), (9, 2)])
def test_pieces_come_back_in_order_under_the_callers_error_state(count, threads):
    with np.errstate(divide="raise"):
        found = list(side_by_side(lambda n: (n, np.geterr()["divide"]), range(count), threads))
    assert found == [(number, "raise") for number in range(count)]


def test_a_core_is_not_free_while_another_thread_works(monkeypatch):
    monkeypatch.setattr("jaxsmo._util.threads._busy", set())  # another test's threads may linger
    has_begun, may_end = threading.Event(), threading.Event()
    with Pool(1) as pool:
        own = pool.submit(lambda: (free_cores(99), has_begun.set(), may_end.wait(30))[0])
        assert has_begun.wait(30)
        during = free_cores(99), free_cores(1)
        may_end.set()
    assert (own.result(), *during, free_cores(99)) == (99, 98, 1, 99)


def test_leaving_a_pool_drops_waiting_work_and_cancels_nested_work():
    has_begun, has_left = threading.Event(), threading.Event()

    def inner():
        raise_if_cancelled()
        has_begun.set()
        has_left.wait(30)
        raise_if_cancelled()

    def outer():
        with Pool(1) as pool:
            pool.submit(inner).result()

    with Pool(1) as pool:
        running, waiting = pool.submit(outer), pool.submit(outer)
        assert has_begun.wait(30)
    has_left.set()
    assert waiting.cancelled() and isinstance(running.exception(30), InterruptedError)
    raise_if_cancelled()


def test_the_threads_keep_to_a_containers_quota(monkeypatch, request):
    request.addfinalizer(module.core_count.cache_clear)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 3)
    module.core_count.cache_clear()
    assert HOST.workers == 3
