"""`jaxsmo export --format onnx`, and the manual's example of it."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

import jaxsmo
from jaxsmo.cli.main import main
from tests.onnx.serving import assert_agrees, blobs, served

X, y, T = blobs()


def run(line):
    return main(shlex.split(line))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty folder but for a headerless table and a model of it."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", np.column_stack([X, y]), delimiter=",")
    assert run("train -q rows.csv model --scale -b 1") == 0


@pytest.mark.parametrize("line", ["out.onnx", "OUT.ONNX", "out --format onnx"])
def test_the_format_follows_the_name_unless_it_is_given(line):
    assert run(f"export model {line}") == 0
    exported = onnx.load_model_from_string(Path(line.split()[0]).read_bytes())
    assert_agrees(jaxsmo.load("model"), T, exported)
    assert run("export model other.onnx --format libsvm --range-file ranges") == 0
    assert Path("other.onnx").read_text().startswith("svm_type")


def test_only_our_own_export_is_replaced_without_force(capsys):
    assert run("export model out.onnx") == 0
    first = Path("out.onnx").read_bytes()
    assert run("export model out.onnx") == 0
    assert Path("out.onnx").read_bytes() == first
    for name, reason in (("rows.csv", "--force"), ("model", "given twice")):
        before = Path(name).read_bytes()
        assert run(f"export model {name} --format onnx") == 1
        assert reason in capsys.readouterr().err
        assert Path(name).read_bytes() == before
    assert run("export model rows.csv --format onnx --force") == 0
    assert Path("rows.csv").read_bytes() == first


def test_predictions_do_not_replace_an_export(capsys):
    assert run("export model out --format onnx") == 0
    before = Path("out").read_bytes()
    assert run("predict rows.csv model out") == 1
    assert "is a model" in capsys.readouterr().err
    assert Path("out").read_bytes() == before


def test_other_spellings_are_served_as_their_category():
    towns, codes = ["north east", "south-west", "1-2"], ["3", "4.0", "007"]
    table = pd.DataFrame({"town": np.take(towns, y % 3), "code": np.resize(codes, len(y))})
    table.assign(label=X[:, 0]).to_csv("train.csv", index=False)
    assert run("train -q train.csv model -s 3 --categorical code --categorical town") == 0
    assert run("export model out.onnx") == 0
    spelt = {"town": ["NORTH-EAST", "southwest", "South West"], "code": ["3.0", "4", "007"]}
    meant = {"town": [towns[0], towns[1], towns[1]], "code": codes}
    unknown = {"town": ["12"], "code": ["7"]}
    for given, like in ((spelt, meant), (unknown, {"town": [""], "code": [""]})):
        pd.DataFrame(given).to_csv("new.csv", index=False)
        assert run("predict -q new.csv model expected") == 0
        for columns in (given, like):
            found, *_ = served(onnx.load("out.onnx"), pd.DataFrame(columns)).values()
            np.testing.assert_allclose(found, np.loadtxt("expected"), atol=1e-9)


def test_a_range_file_is_refused(capsys):
    assert run("export model out.onnx --range-file ranges") == 1
    assert "Leave out --range-file" in capsys.readouterr().err
    assert not Path("out.onnx").exists()


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    monkeypatch.delitem(sys.modules, "jaxsmo.onnx.converters", raising=False)
    assert run("export model out.onnx") == 1
    assert re.fullmatch(r"jaxsmo: error: .*needs skl2onnx.*\[onnx\].*\n", capsys.readouterr().err)


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("options", ["--scale -b 1", "-s linear-svc", "-s 3 --scaler standard"])
def test_gaps_and_text_are_served_as_the_command_line_predicts(options, has_header):
    for name, rows in (("train.csv", X), ("test.csv", T)):
        table = pd.DataFrame({"home": np.where(rows[:, 3] > 1, "own", "rent"), "a b": rows[:, 0]})
        table = table.mask(rows[:, 1:3] > 2).assign(c=rows[:, 1], label=y)
        table.to_csv(name, index=False, header=has_header)
    assert run(f"train -q train.csv model --missing median {options}") == 0
    assert run("predict -q test.csv model expected") == run("export model out.onnx") == 0
    table = table.fillna({"home": ""})
    table = table if has_header else table.set_axis(["x0", "x1", "x2", "label"], axis=1)
    found, *_ = served(onnx.load("out.onnx"), table).values()
    np.testing.assert_allclose(found, np.loadtxt("expected"), atol=1e-9)


def test_libsvm_text_is_served_as_a_matrix(tmp_path):
    Path("rows").write_text("1 1:1 40:2\n-1 2:1\n1 1:2\n-1 2:2 3:1\n")
    assert run("train -q rows model --scale") == run("export model out.onnx") == 0
    rows = np.random.default_rng(0).normal(size=(9, 40))
    assert_agrees(jaxsmo.load("model"), rows, onnx.load("out.onnx"))


def test_the_manuals_example_serves_what_the_command_line_predicts():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text("utf-8")
    namespace = {}
    # These blocks are not marked "python", as test_docs.py would run them without the commands.
    for language, block in re.findall(r"^```(py|sh)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "py":
            exec(block, namespace)
        else:
            assert not any(run(line.removeprefix("jaxsmo ")) for line in block.splitlines())
    labels, rows = namespace["labels"], namespace["rows"]
    written = pd.read_csv("predictions.csv")
    assert written["customer_id"].equals(rows["customer_id"])
    assert labels.tolist() == written["label"].tolist()
    assert list(namespace["feed"]) == ["monthly income", "debt", "home"]
    assert rows["debt"].isna().any()
    assert (rows["home"] == "").any()
    is_rare = rows["outcome"] == "default"
    assert is_rare.mean() < 0.1
    assert (labels[is_rare] == "default").mean() > 0.8
