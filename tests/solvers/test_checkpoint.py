import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from jaxsmo import SVC, NuSVR
from jaxsmo.qp.formulations import c_svc
from jaxsmo.solvers.checkpoint import Checkpoint

_r = np.random.default_rng(0)
X = _r.normal(size=(2500, 3))
signal = X[:, 0] * X[:, 1] + 0.3 * _r.normal(size=len(X))

KILLED = """
import os, sys
import jaxsmo
from jaxsmo.solvers.decomposition import Decomposition
from tests.solvers.test_checkpoint import X, signal
Decomposition._check = lambda self, is_last: os._exit(9)
jaxsmo.SVC(C=10, checkpoint=sys.argv[1], checkpoint_interval=0).fit(X, signal > 0)
"""


def test_a_killed_fit_resumes_to_the_same_optimum(tmp_path):
    path, whole = tmp_path / "fit.npz", SVC(C=10).fit(X, signal > 0)
    command = [sys.executable, "-c", KILLED, path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 9
    assert list(tmp_path.iterdir()) == [path]
    resumed = SVC(C=10, checkpoint=path).fit(X, signal > 0)
    assert resumed.converged_ and resumed.n_iter_ < 0.6 * whole.n_iter_
    assert resumed.objective_ == pytest.approx(whole.objective_, rel=1e-6)
    assert not path.exists()


@pytest.mark.parametrize(("Model", "y"), [(SVC, np.digitize(signal, [-0.3, 0.3])), (NuSVR, signal)])
def test_a_fit_cut_short_keeps_its_checkpoint(tmp_path, Model, y):
    path = tmp_path / "fit"
    with pytest.warns(ConvergenceWarning):
        cut = Model(checkpoint=path, max_iter=200).fit(X, y)
    with pytest.warns(ConvergenceWarning):
        again = Model(checkpoint=path, max_iter=0).fit(X, y)
    assert again.objective_ == pytest.approx(cut.objective_, rel=1e-5)
    finished = Model(checkpoint=path).fit(X, y)
    assert finished.objective_ == pytest.approx(Model().fit(X, y).objective_, rel=1e-5)


def test_a_version_1_file_is_read():
    stored = Path(__file__).with_name("checkpoint-v1.npz")
    problems = [c_svc(np.array([-1.0, 1.0, 1.0]), np.ones(3))]
    (resumed,) = Checkpoint(stored, 60, problems).resume(problems)
    assert resumed.start.tolist() == [-0.5, 0.5, 0.0]


def test_other_files_are_refused_and_kept(tmp_path):
    path = tmp_path / "fit"
    with pytest.warns(ConvergenceWarning):
        SVC(checkpoint=path, max_iter=5).fit(X[:50], signal[:50] > 0)
    whole = path.read_bytes()
    for content, reason in (
        (whole, "another fit"),
        (whole[:200], "not a whole"),
        (b"notes", "not a whole"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=reason):
            SVC(C=2, checkpoint=path).fit(X[:50], signal[:50] > 0)
        assert path.read_bytes() == content
    with pytest.raises(FileNotFoundError):
        SVC(checkpoint=tmp_path / "missing" / "fit").fit(X[:50], signal[:50] > 0)


@pytest.mark.parametrize("shape", [b"(900,(", b"(100,)"])
def test_a_damaged_array_header_is_refused(shape, tmp_path):
    path, problems = tmp_path / "fit", [c_svc(np.tile([-1.0, 1.0], 450), np.ones(900))]
    Checkpoint(path, 0, problems).note(0, np.tile([-0.5, 0.5], 450))
    path.write_bytes(path.read_bytes().replace(b"(900,)", shape))
    with pytest.raises(ValueError, match="not a whole"):
        Checkpoint(path, 0, problems).resume(problems)
