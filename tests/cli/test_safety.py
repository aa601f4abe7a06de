"""What a command writes, and what it leaves behind when it fails."""

import csv
import errno
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsmo
from jaxsmo.cli import fitting
from jaxsmo.cli.arguments import parse

X = np.random.default_rng(0).normal(size=(60, 2)).round(3)
TABLE = pd.DataFrame(X, columns=["a", "b"]).assign(y=np.where(X.prod(1) > 0, "yes", "no"))
has_descriptors = pytest.mark.skipif(sys.platform == "win32", reason="needs /dev/fd")


@pytest.fixture(autouse=True)
def table(run):
    TABLE.to_csv("rows", index=False)


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_the_checkpoint_goes_only_once_the_model_is_saved(run, monkeypatch):
    line = "train rows model --checkpoint progress"
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "save", raising(OSError(errno.ENOSPC, "No space left")))
        assert "No space left" in run(line).err
    assert sorted(os.listdir()) == ["progress", "rows"]
    assert run(line).status == 0
    assert sorted(os.listdir()) == ["model", "rows"]
    assert jaxsmo.load("model")[-1].n_iter_ == 0


@has_descriptors
@pytest.mark.parametrize("mode", ["ab", "r+b"])
@pytest.mark.parametrize("line", ["predict rows model", "train rows", "plot rows model"])
def test_a_stream_is_written_in_place(line, mode, run):
    run("train rows model")
    run(f"{line} expected")
    Path("log").write_bytes(b"before")
    with open("log", mode, buffering=0) as log:
        log.seek(0, os.SEEK_END)
        os.symlink(f"/dev/fd/{log.fileno()}", "stream")
        assert run(f"{line} stream").status == 0
        log.write(b"after")
    content = Path("log").read_bytes()
    assert (content[:6], content[-5:]) == (b"before", b"after")
    if line.startswith("train"):
        Path("piped").write_bytes(content[6:-5])
        assert run("predict rows piped --scores") == run("predict rows expected --scores")
    else:
        assert content[6:-5] == Path("expected").read_bytes()


@has_descriptors
def test_the_summary_stays_out_of_a_file_on_standard_output(run):
    run("train rows model")
    result = run("predict rows model /dev/stdout")
    assert (result.status, result.out) == (0, "") and "accuracy" in result.err


@has_descriptors
def test_a_stream_into_the_input_is_refused(run):
    run("train rows model")
    with open("rows", "ab") as rows:
        assert "given twice" in run(f"predict rows model /dev/fd/{rows.fileno()}").err


@pytest.mark.parametrize("label", ["x;=1+1;z", "x|@A1|z", 'x;"=1";z', "x, +A1", "=1;-A1"])
def test_no_cell_is_a_formula_whatever_the_separator(label, run):
    TABLE.replace("yes", label).to_csv("rows", index=False)
    run("train rows model -b 1")
    run("predict rows model out -b 1")
    lines = Path("out").read_text().splitlines()
    for separator in ",;|\t":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert {row[0].removeprefix("'") for row in csv.reader(lines[1:])} == {label, "no"}


def test_a_full_device_is_one_line(run, monkeypatch):
    text = "RESOURCE_EXHAUSTED: Out of memory allocating 8 GiB.\nBufferAssignment stats:"
    monkeypatch.setattr(jaxsmo.SVC, "fit", raising(jax.errors.JaxRuntimeError(text)))
    result = run("train rows model")
    (line,) = result.err.splitlines()
    assert result.status == 1 and line.startswith("jaxsmo: error: the device is out of memory")
    assert "--cache-size" in line and "8 GiB" in line and "stats" not in line
    monkeypatch.setattr(jaxsmo.SVC, "fit", raising(jax.errors.JaxRuntimeError("INTERNAL: a bug")))
    with pytest.raises(jax.errors.JaxRuntimeError):
        run("train rows model")


def test_the_device_solver_is_a_choice():
    assert parse(["train", "rows", "model", "--solver", "device"]).solver == "device"
