import math
import re

import numpy as np
import pytest

from jaxsmo import SVC
from jaxsmo.estimators import progress
from jaxsmo.solvers import on_device
from jaxsmo.solvers.settings import Course, Settings
from tests.spies import spy


@pytest.mark.parametrize("solver", ["block", "device"])
def test_the_bar_moves_within_one_problem_and_ends_full(solver, monkeypatch, capsys):
    monkeypatch.setattr(on_device, "_FIRST_ROUNDS", 1)
    monkeypatch.setattr(on_device, "_MOST_ROUNDS", 1)
    updates = spy(monkeypatch, progress.tqdm, "update")
    X = np.random.default_rng(0).normal(size=(6000, 4))
    SVC(verbose=True, solver=solver).fit(X[:, :3], X[:, 0] * X[:, 1] > X[:, 3])
    gains = np.array([call.arguments[1] for call in updates])
    assert gains.min() >= 0 and gains.max() < 0.5 and np.count_nonzero(gains) > 5
    assert gains.sum() == 1
    assert re.search(r"100%.*<00:00, 1/1 problems", capsys.readouterr().err)


@pytest.mark.parametrize("gap", [math.nan, math.inf, -math.inf, 0.0, 1e-9, 1e9])
def test_an_open_problem_never_fills_the_bar_whatever_its_gap(gap, monkeypatch):
    updates = spy(monkeypatch, progress.tqdm, "update")
    with progress.showing_progress(Settings(), 1, True) as settings:
        for course in (Course(1.0, 0.0, gap), Course(1.0, 1.0, 2.0), Course(1.0, 1e12, gap)):
            settings.follow(0, course)
            settings.report(0, course.gap)
    assert 0 < sum(call.arguments[1] for call in updates) < 1
