"""Which paths the planner chooses, and that a fit tells the ones that it takes."""

import numpy as np
import pytest

from jaxsmo import SVC
from jaxsmo.engines.source import Source
from jaxsmo.kernels import RBF, Linear
from jaxsmo.qp.formulations import c_svc
from jaxsmo.runtime.backend import Backend
from jaxsmo.solvers.plan import Sharing, plan_fit, plan_search
from jaxsmo.solvers.settings import Settings

X = np.random.default_rng(0).normal(size=(3000, 4))
y = np.sign(X[:, 0] * X[:, 1])


def source_of(kernel):
    return Source(kernel, X, Backend.named("cpu"))


def problem_of(count, C=1.0):
    return c_svc(y[:count], np.full(count, C))


@pytest.mark.parametrize(
    ("kernel", "solver", "C", "expected"),
    [
        (RBF(1.0), "auto", 1, {"SMALL": [1, 2], "BLOCK": [0, 1]}),
        (Linear(), "auto", 1, {"SMALL": [1, 2], "LINEAR": [0], "BLOCK": [0, 1]}),
        (Linear(), "auto", np.inf, {"SMALL": [1, 2], "BLOCK": [0, 1]}),
        (Linear(), "block", 1, {"SMALL": [1, 2], "BLOCK": [0, 1]}),
        (Linear(), "device", 1, {"DEVICE": [0, 1], "BLOCK": [0, 1]}),
        (lambda A, B: A @ B.T, "device", 1, {"SMALL": [1, 2], "BLOCK": [0, 1]}),
        (RBF(1.0), "pairwise", 1, {"PAIRWISE": [0, 1], "SMALL": [1, 2], "BLOCK": [0, 1]}),
    ],
)
def test_the_stages_of_a_large_problem_and_many_small_ones(kernel, solver, C, expected):
    problems = [problem_of(3000, C)] + [problem_of(100, C)] * 12
    stages = plan_fit(source_of(kernel), problems, Settings(solver=solver))
    assert [(stage.path.name, stage.problems[:2]) for stage in stages] == list(expected.items())


def test_a_few_small_problems_go_with_a_large_one():
    stages = plan_fit(source_of(RBF(1.0)), [problem_of(3000), problem_of(100)], Settings())
    assert [(stage.path.name, stage.problems) for stage in stages] == [("BLOCK", [0, 1])]


@pytest.mark.parametrize(
    ("count", "solver", "may_warm_start", "expected"),
    [
        (200, "auto", True, Sharing.TINY),
        (10, "auto", True, Sharing.WARM),
        (10, "auto", False, Sharing.TOGETHER),
        (10, "device", True, Sharing.TOGETHER),
    ],
)
def test_how_a_search_shares_its_work(count, solver, may_warm_start, expected):
    work = [problem_of(100)] * count, [np.arange(5)] * count, Settings(solver=solver)
    assert plan_search(source_of(RBF(1.0)), *work, may_warm_start=may_warm_start) is expected


@pytest.mark.parametrize(
    ("params", "paths"),
    [
        ({}, ["the small-problem solver"]),
        ({"selection": "max_violating"}, ["the pairwise driver"]),
        ({"C": 1e7, "gamma": 0.002}, ["the small-problem solver", "the block driver"]),
    ],
)
def test_verbose_names_just_the_paths_that_were_taken(params, paths, capsys):
    solver = "auto" if "selection" in params else "block"
    SVC(verbose=True, solver=solver, device="cpu", **params).fit(X[:200], X[:200, 2] * y[:200] > 0)
    shown = capsys.readouterr().err
    assert "running on the CPU: it was asked for" in shown
    assert [line.partition(":")[0] for line in shown.split("SMO: 1 problem by ")[1:]] == paths
