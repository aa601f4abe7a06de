"""Each of XLA's internal flags still has its effect, and the loss of one spoils no other.

A failure here after an upgrade of JAX means that fits have become slower, though not wrong.
"""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsmo
from jaxsmo.engines.cpu import sweeps
from jaxsmo.runtime import programs, xla
from jaxsmo.runtime.backend import HOST
from tests.truth import true_gap

FLAGS = [name for name, value in vars(xla).items() if isinstance(value, xla.Flag)]
FLAGS.remove("SHORT_VECTORS")  # Only the sweeps have it, and they have a test of their own.
MATRIX = np.ones((512, 1024), np.float32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def lose(monkeypatch, name):
    """Make a flag one that XLA does not know, as a later release may."""
    monkeypatch.setattr(xla, name, xla.Flag(f"xla_gone_{name.lower()}", getattr(xla, name).value))
    xla.is_accepted.cache_clear()
    with pytest.warns(UserWarning, match=f"xla_gone_{name.lower()}.*slower"):
        xla.cpu_options(one_core=True)


def compiled(program, arguments, folder):
    """Return a program's optimised HLO and its LLVM code, and how many routines it has."""
    dump = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "llvm"}
    text = program.lower(*arguments).compile(dump).as_text()
    text += "".join(path.read_text() for path in folder.glob("*.ll"))
    return text, len(list(folder.glob("*.o")))


def effects(folder):
    """Tell for each flag whether a program of sums and elementwise work shows its effect."""
    # No library takes the division of integers, so XLA has a loop of its own in any case.
    program = xla.jitted(lambda A: (jnp.exp(A).sum(1), A.max(), A.astype(int) // 3), True, True)
    text, _ = compiled(program, [MATRIX], folder)
    return {
        "PLAIN_REDUCTIONS": "reduce-window(" not in text,
        "FUSED_SUMS": "__ynn_fusion" not in text,
        "WIDE_VECTORS": '"prefer-vector-width"="512"' in text,
        "ONE_CORE": not re.search(r'"outer_dimension_partitions":\["', text),
    }


def test_every_flag_has_its_effect(tmp_path):
    assert effects(tmp_path) == dict.fromkeys(FLAGS, True)


@pytest.mark.parametrize("lost", FLAGS)
def test_a_lost_flag_takes_away_its_own_effect_and_no_other(lost, monkeypatch, tmp_path):
    if lost == "ONE_CORE" and HOST.workers == 1:
        pytest.skip("XLA spreads nothing on one core")
    lose(monkeypatch, lost)
    assert effects(tmp_path) == {name: name != lost for name in FLAGS}


@pytest.fixture
def fit_and_count(monkeypatch, tmp_path):
    """Fit a small problem with new programs, and return how many routines each compiles to."""
    counts, jitted = {}, xla.jitted

    def recording(function, *options, **static):
        program = jitted(function, *options, **static)

        def run(*arguments):
            folder = tmp_path / function.__name__
            counts[function.__name__] = compiled(program, arguments, folder)[1]
            return program(*arguments)

        return run

    def fit():
        monkeypatch.setattr(programs, "_SHARED", programs.Programs())
        monkeypatch.setattr(programs, "jitted", recording)
        X = np.random.default_rng(0).normal(size=(100, 3))
        y = X[:, 0] * X[:, 1] > 0
        model = jaxsmo.SVC(gamma=0.5, device="cpu", solver="block").fit(X, y)
        assert true_gap(model, X, y) <= model.tol
        return max(counts.values())

    return fit


# A tagged solver is one routine, beside which XLA may put a few copies. Untagged, it has hundreds.
FEW = 5


@pytest.mark.parametrize("lost", [None, *(name for name in FLAGS if name != "FUSED_SUMS")])
def test_the_solver_is_one_routine_whichever_other_flag_is_lost(lost, monkeypatch, fit_and_count):
    if lost:
        lose(monkeypatch, lost)
    assert 1 <= fit_and_count() <= FEW


def test_without_its_tags_the_solver_is_many_routines(monkeypatch, fit_and_count):
    monkeypatch.setattr(xla, "ONE_KERNEL_TAGS", {"unknown_tag": True})
    assert fit_and_count() > FEW


def test_a_fit_is_still_right_where_sums_go_to_the_library(monkeypatch, fit_and_count):
    lose(monkeypatch, "FUSED_SUMS")
    assert fit_and_count() > FEW


def test_a_sweep_is_one_vectorised_routine_that_copies_no_large_array(tmp_path):
    def compile_sweep(function, folder):
        count, few = 1 << 17, np.zeros(16, np.float32)
        state = sweeps._State(np.zeros((count, 16), np.float32), np.zeros((count, 48), np.float32))
        order = np.zeros(count, np.int32)
        nonzeros = sweeps._Nonzeros(order, order.astype(np.float32))
        arguments = state, nonzeros, order, np.int32(0), few, sweeps.Pace(few, few)
        return compiled(xla.jitted(function, True, True), arguments, folder)

    def unmarked(spare, *arguments):
        return sweeps._sweep(spare, *arguments)

    text, routines = compile_sweep(sweeps._sweep, tmp_path / "marked")
    assert routines <= FEW
    assert not re.search(r"f32\[131072\S* copy\(", text)
    unrolled, _ = compile_sweep(unmarked, tmp_path / "unmarked")
    assert text.count("store float") < unrolled.count("store float")


def test_a_function_is_not_tagged_in_a_program_that_lacks_our_options():
    function = xla.as_one_routine(lambda A: A.sum(1))
    assert "small_call" not in jax.jit(function).lower(MATRIX).as_text()
    assert "small_call" in xla.jitted(function, True, True).lower(MATRIX).as_text()


def test_no_other_file_names_a_flag():
    root, flag = Path(jaxsmo.__file__).parent, re.compile(r"xla_(cpu|gpu|disable|backend|metadata)")
    naming = [path for path in root.rglob("*.py") if flag.search(path.read_text(encoding="utf-8"))]
    assert naming == [Path(xla.__file__)]
