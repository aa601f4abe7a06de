import itertools

import numpy as np

from tests.random_problems import draw, outcome


def test_a_singular_step_ends_the_restart_and_not_the_fit(monkeypatch):
    calls, solve = itertools.count(1), np.linalg.solve

    def singular_at_times(matrix, vector):
        return solve(matrix * (next(calls) % 25 != 0), vector)

    assert outcome(*draw(1260)) == "converged"
    monkeypatch.setattr(np.linalg, "solve", singular_at_times)
    assert outcome(*draw(1260)) == "converged" and next(calls) > 25
