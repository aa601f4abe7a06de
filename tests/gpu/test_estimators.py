"""Every program that the estimators and searches send to a GPU compiles for the cards."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from scipy import sparse

import jaxsmo
from experiments.gpu_model.cards import A100, H100, T4, mesh_of, placed
from experiments.gpu_model.pretence import pretending
from experiments.gpu_model.program import signature
from jaxsmo import SVC, SVR, NuSVC
from jaxsmo.engines.device.target import target_for
from jaxsmo.runtime.xla import jitted
from tests.gpu.compiling import QUICK, holds_kernel

_r = np.random.default_rng(0)
# More rows than one working set takes, so that the choice of one is compiled too.
X = _r.normal(size=(1500, 5))
signal = X[:, 0] + 0.2 * _r.normal(size=len(X))
y, classes = signal > 0, np.digitize(signal, [-1, -0.3, 0.3, 1])
SMALL = slice(200)


def fitted(model, rows, labels):
    assert model.set_params(device="gpu").fit(rows, labels).converged_
    return model


def dense():
    assert fitted(SVC(), X, y).score(X, y) > 0.9


def stored():
    fitted(SVC(multi_class="ovr"), np.tile(X, 40), classes)


def sparse_with_two_groups():
    rows = sparse.hstack([X, sparse.random(len(X), 3000, 0.002, rng=0)], "csr")
    assert fitted(NuSVC(nu=0.3, gamma=0.2), rows, y).score(rows, y) > 0.9


def precomputed_with_two_copies():
    fitted(SVR(kernel="precomputed"), X[:600] @ X[:600].T, signal[:600])


def block_driver():
    fitted(SVC(solver="block"), X, y)


def search():
    options = {"n_permutations": 30, "device": "gpu"}
    assert jaxsmo.permutation_test_score(SVC(), X[:60], y[:60], **options)[0] > 0.7


def by_problem():
    fitted(SVC(n_devices=4), X[SMALL], classes[SMALL])


def by_rows():
    fitted(SVC(n_devices=4), X[SMALL], y[SMALL])


def linear_models():
    rows = sparse.hstack([X, sparse.random(len(X), 5000, 0.002, rng=0)], "csr")
    fitted(jaxsmo.LinearSVC(), rows, classes)
    fitted(jaxsmo.LinearSVR(), rows[SMALL].toarray(), signal[SMALL])


# Each call, with words from the programs' names and argument types that show which route it took.
# The A100 and the T4 get the same program, so they take turns.
CALLS = {
    dense: ("_stretch Computed", [A100, T4]),
    stored: ("_stretch _store Stored", [A100]),
    sparse_with_two_groups: ("_stretch Sparse", [T4]),
    precomputed_with_two_copies: ("_stretch Stored", [A100]),
    block_driver: ("solve_side_by_side", [T4]),
    search: ("_solve_all", [A100]),
    by_problem: ("_stretch Mesh", [T4]),
    by_rows: ("_stretch ByRows", [A100]),
}
_HERE, _COMPILED = {}, {}


def programs_of(call):
    """Make a call with a GPU's settings, and return each distinct program that it runs there."""
    programs = {}

    def run(backend, function, arguments, static):
        key, program = (
            signature(function, arguments, static),
            jitted(function, False, False, **static),
        )
        with backend.scope():
            shapes = placed(arguments, mesh_of(H100, len(backend.devices)))
            programs[key] = backend, function, shapes, static
            if key not in _HERE:
                _HERE[key] = jax.jit(program, compiler_options=QUICK)
            return _HERE[key](*arguments)

    with pretending(run):
        call()
    return programs


def compiled_for(card, backend, function, shapes, static):
    """Compile a program with the card's own mesh and inner loop; return if it holds the kernel."""
    mesh, inner = mesh_of(card, len(backend.devices)), target_for("gpu", card.name).inner

    def on_card(setting):
        return mesh if isinstance(setting, Mesh) else inner if setting == "launched" else setting

    program = jitted(function, False, False, **jax.tree.map(on_card, static))
    with backend.scope(), jax.default_device(None):
        return holds_kernel(program.lower(*placed(shapes, mesh)))


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_programs_compile_and_only_the_h100_gets_the_kernel(call):
    programs, (words, others) = programs_of(call), CALLS[call]
    for word in words.split():
        assert word in str(list(programs))
    for card in (H100, *others):
        for key, program in programs.items():
            if (card, key) not in _COMPILED:
                _COMPILED[card, key] = compiled_for(card, *program)
        assert any(_COMPILED[card, key] for key in programs) == (card == H100)


def test_the_linear_solvers_programs_compile():
    programs = programs_of(linear_models)
    assert "_steps" in str(list(programs))
    assert not any(compiled_for(H100, *program) for program in programs.values())
