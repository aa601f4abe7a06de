"""Blocks on a CPU, from each way of getting their values, against a NumPy kernel matrix."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics.pairwise import rbf_kernel

from jaxsmo.engines.blocks import Block, Call, solve
from jaxsmo.engines.cpu.cache import CachedGram
from jaxsmo.engines.cpu.store import SIDE
from jaxsmo.engines.source import Source
from jaxsmo.kernels import RBF
from jaxsmo.qp import formulations
from jaxsmo.runtime.backend import Backend
from tests.truth import box_gap

X = np.random.default_rng(0).normal(size=(2300, 5))
K = rbf_kernel(X, gamma=0.3)


@functools.cache
def gram_of(kind):
    empty = sparse.csr_array((len(X), 500))
    rows = {"narrow": X, "wide": np.pad(X, ((0, 0), (0, 60))), "sparse": sparse.hstack([X, empty])}
    form = rows[kind.split()[-1]]
    gram = Source(RBF(0.3), form.tocsr() if "sparse" in kind else form, Backend.named("cpu")).exact
    if " " in kind:
        gram = CachedGram(gram, np.arange(len(X)), 1 << 30 if "full" in kind else 0)
        gram.fetch(gram.rows)
    return gram


@pytest.mark.parametrize(
    "kind", ["narrow", "wide", "sparse", "full wide", "empty wide", "empty sparse"]
)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([128, 384, 1152, SIDE]),
    wants_matrix=st.booleans(),
    is_shared=st.booleans(),
    is_whole=st.booleans(),
)
def test_every_block_ends_at_its_optimum_with_its_true_errors(
    kind, seed, size, wants_matrix, is_shared, is_whole
):
    r, count = np.random.default_rng(seed), SIDE // size
    lengths = r.integers(size // 2, size + 1, r.integers(1, count + 1))
    samples = [r.choice(len(X), length, replace=False) for length in lengths]
    samples = samples[:1] * len(samples) if is_shared else samples
    blocks = []
    for sample in samples:
        problem = formulations.one_class(r.uniform(0.5, 2, len(sample)), 0.3).over(sample)
        errors = problem.target - K[np.ix_(sample, sample)] @ problem.start
        blocks.append(Block(problem, None if is_whole else errors, 0.0, 1e-4, 10**6, wants_matrix))
    call = Call(list(range(len(blocks))), len(blocks), size)
    _, end, matrices = solve(gram_of(kind), blocks, call)
    for place, (problem, *_) in enumerate(blocks):
        used, matrix = slice(len(problem.sample)), K[np.ix_(problem.sample, problem.sample)]
        beta, errors = end.beta[place, used], problem.target - matrix @ end.beta[place, used]
        assert_allclose(end.errors[place, used], errors, atol=1e-10)
        assert beta.sum() == pytest.approx(problem.start.sum(), rel=1e-12)
        assert box_gap(errors, beta, problem.lower, problem.upper) <= 1.01e-4
        if wants_matrix:
            assert_allclose(matrices[place], matrix, atol=1e-13)
