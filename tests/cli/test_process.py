"""What shows only in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import jaxsmo


@pytest.fixture
def start(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    environment["PYTHONPATH"] = str(Path(jaxsmo.__file__).parents[1])
    environment |= dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path / "cache"))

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
def test_a_second_run_compiles_nothing(start, tmp_path):
    programs = []
    for _ in range(2):
        result = start("-m", "jaxsmo", "train", "/dev/stdin", "model", input="1 1:1\n0 1:-1\n")
        assert (result.returncode, result.stderr) == (0, "")
        cached = (tmp_path / "cache" / "jaxsmo").glob("*-cache")
        programs.append({path.name: path.stat().st_mtime_ns for path in cached})
    assert programs[0] and programs[0] == programs[1]
