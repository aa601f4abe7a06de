import subprocess
import sys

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
