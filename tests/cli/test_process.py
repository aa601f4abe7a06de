"""What shows only in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsmo


@pytest.fixture
def environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    del environment["JAXSMO_NO_CACHE"]
    environment["PYTHONPATH"] = str(Path(jaxsmo.__file__).parents[1])
    environment |= dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path / "cache"))
    return environment


@pytest.fixture
def start(tmp_path, environment):
    def start_python(*words, **keywords):
        command = [sys.executable, *words]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, **keywords
        )

    return start_python


def test_help_imports_no_library(start):
    result = start("-X", "importtime", "-m", "jaxsmo", "train", "--help", check=True)
    assert "--multi-class" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "sklearn", "pandas"}


@pytest.mark.skipif(sys.platform == "win32", reason="reads /dev/stdin")
def test_a_bad_cache_entry_is_replaced_and_the_next_run_compiles_nothing(start, tmp_path):
    def train():
        """Return each entry's inode, which changes when the entry is written again."""
        result = start("-m", "jaxsmo", "train", "/dev/stdin", "model", input="1 1:1\n0 1:-1\n")
        assert (result.returncode, result.stderr) == (0, "")
        cached = (tmp_path / "cache" / "jaxsmo").glob("*-cache")
        return {path: path.stat().st_ino for path in cached}

    largest = max(train(), key=os.path.getsize)
    os.truncate(largest, 100)
    programs = train()
    assert os.path.getsize(largest) > 100
    assert train() == programs


def test_jaxs_two_variables_move_the_cache_and_switch_it_off(start, tmp_path, environment):
    (tmp_path / "rows").write_text("1 1:1\n0 1:-1\n")
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "named")
    for is_on in (False, True):
        environment["JAX_ENABLE_COMPILATION_CACHE"] = str(is_on).lower()
        start("-m", "jaxsmo", "train", "rows", "model", check=True)
        assert any(tmp_path.glob("named/jaxsmo/*-cache")) == is_on
    assert not (tmp_path / "cache").exists()


# Without O_TMPFILE the draft has a name from the start, as on systems other than Linux.
TERMINATED = """
import os, signal, sys
from jaxsmo.cli import main
from jaxsmo._util.writing import atomic

class command:
    def run(options):
        with atomic("out") as stream:
            stream.write(b"half")
            assert len(os.listdir()) == 2
            signal.raise_signal(getattr(signal, options.model))

vars(os).pop("O_TMPFILE", None)
main._import_command = lambda name: command
main.run_process()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_terminated_command_leaves_nothing(name, start, tmp_path):
    (tmp_path / "out").write_text("old")
    default = f"import signal; signal.signal(signal.{name}, signal.SIG_DFL)"
    assert start("-c", default + TERMINATED, "info", name).returncode == 128 + signal.Signals[name]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


KILLED = """
import signal
from jaxsmo._util.writing import atomic

with atomic("out"):
    signal.raise_signal(signal.SIGKILL)
"""


def test_a_killed_program_leaves_nothing(start, tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_WRONLY | os.O_TMPFILE))
    except AttributeError, OSError:
        pytest.skip("needs files without names")
    assert start("-c", KILLED).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)
