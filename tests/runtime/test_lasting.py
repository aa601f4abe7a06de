"""Compiled programs last on the disk, do no harm there, and do not pile up in memory."""

import errno
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import config

import jaxsmo
from jaxsmo import kernels
from jaxsmo.runtime import disk, identity, program, programs
from jaxsmo.runtime.backend import Backend
from tests.spies import compilations

ROWS = np.arange(6.0).reshape(3, 2)
has_owners = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Switch the cache on, in a folder of the test's own."""
    monkeypatch.delenv(disk.SWITCH_OFF)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(disk.platformdirs, "user_cache_path", lambda name, **_: tmp_path / name)
    monkeypatch.setattr(programs, "_SHARED", programs.Programs())
    with config.enable_compilation_cache(True), config.compilation_cache_dir(None):
        yield tmp_path / "jaxsmo"


def compiles(rows=ROWS, *, is_new_process=True, function=jnp.sum, **static):
    """Run a sum, check it, and tell whether it had to be compiled."""
    if is_new_process:
        programs._SHARED.clear()
    with compilations() as names:
        result = Backend.named().run(function, rows, **static)
    np.testing.assert_array_equal(result, np.sum(np.asarray(rows), **static))
    return any(name.startswith("jit(sum") for name in names)


def test_a_loaded_programs_result_can_be_carried_by_a_loop_that_is_compiled_later():
    def doubled(rows):
        return jax.lax.fori_loop(0, 3, lambda _, rows: 2 * rows, rows)

    assert compiles(axis=0) and not compiles(axis=0)
    sums = Backend.named().run(jnp.sum, ROWS, axis=0)
    np.testing.assert_array_equal(Backend.named().run(doubled, sums), 8 * ROWS.sum(0))


FIT = """
import sys, jax, numpy as np, jaxsmo
from tests.spies import compilations
X = np.random.default_rng(0).normal(size=(300, 3))
before = dict(jax.config.values)
with compilations() as names:
    model = jaxsmo.SVC(solver=sys.argv[1], n_devices=int(sys.argv[2])).fit(X, X.prod(1) > 0)
assert before.items() <= jax.config.values.items()
print(len(names), model.dual_coef_.tobytes().hex())
"""


def fit_in_a_process(solver, devices, **variables):
    """Return the number of programs that it compiled, and its multipliers."""
    root = Path(jaxsmo.__file__).parents[1]
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": devices} | variables
    command = [sys.executable, "-c", FIT, solver, devices]
    return subprocess.check_output(command, cwd=root, env=environment, text=True).split()


@pytest.mark.parametrize(("solver", "devices"), [("auto", "1"), ("device", "2")])
def test_a_later_process_compiles_nothing_and_finds_the_same_model(solver, devices, home):
    first, later = (fit_in_a_process(solver, devices) for _ in range(2))
    assert int(first[0]) > 0 and later == ["0", first[1]]
    # No entry names the caller's files.
    assert not any(b"<string>" in entry.read_bytes() for entry in home.iterdir())


def test_a_program_that_jaxs_own_cache_has_met_is_still_stored_whole(tmp_path):
    named = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "named"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    _, model = fit_in_a_process("auto", "1", JAXSMO_NO_CACHE="1", **named)
    theirs = set(tmp_path.glob("named/*solve*"))
    assert theirs and fit_in_a_process("auto", "1", **named)[1] == model
    assert fit_in_a_process("auto", "1", **named) == ["0", model]
    assert set(tmp_path.glob("named/*solve*")) == theirs


def test_each_shape_dtype_and_keyword_has_its_own_entry(home):
    calls = [(ROWS, 0), (ROWS, 1), (ROWS[:2], 0), (ROWS.astype(np.float32), 0)]
    assert all(compiles(rows, axis=axis) for rows, axis in calls)
    assert not any(compiles(rows + 1, axis=axis) for rows, axis in calls)
    assert len(os.listdir(home)) == len(calls)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(identity, "_SOURCE", "another"),
        lambda patch: patch.setattr(jax, "__version__", "another"),
        lambda patch: patch.setattr(identity, "processor", lambda: ["another"]),
        lambda patch: patch.setattr(identity, "core_count", lambda: 999),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false"),
    ],
    ids=["source", "version", "processor", "cores", "flags"],
)
def test_an_entry_serves_only_the_same_source_version_options_and_hardware(change, monkeypatch):
    assert compiles() and not compiles()
    change(monkeypatch)
    assert compiles()


def test_nothing_is_stored_once_the_source_has_changed_under_the_process(monkeypatch, home):
    monkeypatch.setattr(identity, "_source_digest", lambda: "upgraded")
    assert compiles() and not os.listdir(home)


@kernels.kernel_class
class Own(kernels.RBF):
    pass


@pytest.mark.parametrize(
    "kernel",
    [kernels.Function(lambda A, B: A @ B.T + ROWS[1, 1]), Own(), kernels.RBF() + Own()],
    ids=["function", "subclass", "sum"],
)
def test_no_program_of_a_users_kernel_is_stored(kernel, home):
    def run(kernel):
        values = Backend.named().run(kernels.Kernel.diagonal, kernel.astype(float), ROWS)
        np.testing.assert_allclose(values, np.diag(kernel(ROWS, ROWS)))
        return len(list(home.glob("*")))

    assert run(kernel) == 0
    assert run(kernels.RBF()) == 1


def test_no_program_of_a_users_function_is_stored_even_under_a_known_name(home):
    assert compiles(function=functools.wraps(jnp.sum)(lambda rows: rows.sum()))
    jax.jit(jnp.sum)(ROWS)
    assert not list(home.glob("*"))


def test_a_program_that_needs_routines_linked_by_jax_is_not_stored(home):
    factor = Backend.named("cpu").run(jnp.linalg.cholesky, 4 * np.eye(2))
    np.testing.assert_allclose(factor, 2 * np.eye(2))
    assert not os.listdir(home)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: entry.write_bytes(b""),
        lambda entry, other: entry.write_bytes(entry.read_bytes()[:-9] + bytes(9)),
        lambda entry, other: entry.write_bytes(other.read_bytes()),
        lambda entry, other: disk.write(entry, b"whole, but not a program"),
        pytest.param(lambda entry, other: entry.chmod(0o666), marks=has_owners),
    ],
    ids=["empty", "changed", "another's", "unloadable", "writable"],
)
def test_a_damaged_entry_is_replaced(damage, home):
    compiles(axis=0)
    (entry,) = home.iterdir()
    compiles(axis=1)
    (other,) = set(home.iterdir()) - {entry}
    damage(entry, other)
    assert compiles(axis=0) and not compiles(axis=0)


def test_a_loaded_program_that_refuses_to_run_is_replaced(home):
    compiles()
    (entry,) = home.iterdir()
    compiles(ROWS[:1])
    (other,) = set(home.iterdir()) - {entry}
    disk.write(entry, disk.read(other))
    assert compiles() and not compiles()


@has_owners
def test_only_a_folder_that_the_user_alone_can_write_is_used(monkeypatch, home):
    assert compiles() and home.stat().st_mode & 0o777 == 0o700
    home.chmod(0o770)
    assert compiles() and compiles(axis=0) and len(os.listdir(home)) == 1
    home.chmod(0o755)
    assert not compiles()
    monkeypatch.setattr(os, "geteuid", lambda: home.stat().st_uid + 1)
    assert compiles()


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (os, "fsync", OSError(errno.ENOSPC, "No space left")),
        (os, "replace", OSError(errno.EROFS, "Read-only file system")),
        (Path, "mkdir", PermissionError()),
        (program.serialize_executable, "serialize", ValueError("not on this back end")),
    ],
)
def test_a_failure_to_store_is_silent_and_leaves_nothing(owner, name, error, monkeypatch, home):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(owner, name, fail)
    assert compiles() and not compiles(is_new_process=False)
    assert not list(home.glob("*"))


def test_the_variable_switches_the_cache_off(monkeypatch, home):
    assert compiles()
    monkeypatch.setenv(disk.SWITCH_OFF, "1")
    assert compiles() and compiles(axis=0) and len(os.listdir(home)) == 1


def test_a_reader_among_several_writers_never_gets_a_mixture(home):
    entry, contents = disk.entry_for("f", ""), [bytes([n]) * 100_000 for n in range(40)]

    def write_and_read(content):
        disk.write(entry, content)
        return disk.read(entry)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents)) <= {None, *contents}
    assert disk.read(entry) in contents and os.listdir(home) == [entry.name]


def test_the_entries_used_last_are_kept_within_the_size(monkeypatch, home):
    entries = [disk.entry_for("f", str(number)) for number in range(4)]
    (other := home / "not-our-cache").write_bytes(bytes(5000))
    monkeypatch.setattr(disk, "LARGEST_SIZE", 3500)
    for age, entry in enumerate(entries[:3]):
        disk.write(entry, bytes(1000))
        os.utime(entry, (age, age))
    disk.read(entries[0])
    disk.write(entries[3], bytes(1000))
    assert set(home.iterdir()) == {entries[0], *entries[2:], other}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the mappings")
def test_old_programs_are_freed_when_mappings_run_short(monkeypatch):
    def alive():
        return len(Backend.named().device.client.live_executables())

    monkeypatch.setenv(disk.SWITCH_OFF, "1")
    monkeypatch.setattr(programs, "_ALWAYS_KEPT", 2)
    for width in range(2, 8):
        compiles(np.ones(width), is_new_process=False)
    assert not compiles(np.ones(2), is_new_process=False)
    programs.gc.collect()
    before = alive()
    monkeypatch.setattr(programs, "_MAPPINGS_SHARE", 0)
    assert compiles(np.ones(8), is_new_process=False) and alive() == before - 3 + 1
    assert not compiles(np.ones(2), is_new_process=False)
    assert compiles(np.ones(3), is_new_process=False)
