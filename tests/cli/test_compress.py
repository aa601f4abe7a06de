import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from libsvm import svmutil
from sklearn.datasets import dump_svmlight_file

import jaxsmo
from experiments import compression

generator = np.random.default_rng(0)
X = generator.normal(size=(400, 2))
TARGET = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * generator.normal(size=400)
LABELS = {"two": np.where(TARGET > 0, 1, -1), "three": np.digitize(TARGET, [-0.5, 0.5]) * -3}


@pytest.mark.parametrize(
    ("flags", "y"),
    [("-s 1 -b 1", LABELS["two"]), ("", LABELS["three"]), ("-s 4", TARGET), ("-s 2", TARGET)],
)
def test_a_model_of_svm_train_goes_back_to_svm_predict(run, flags, y):
    rows = [dict(enumerate(row, 1)) for row in X.tolist()]
    svmutil.svm_save_model("big", svmutil.svm_train(y.tolist(), rows, f"-q {flags}"))
    original = svmutil.svm_load_model("big")
    # The last column, which the model never saw, must not widen it.
    dump_svmlight_file(np.c_[X, np.arange(400) == 7], y, "data", zero_based=False)
    facts = run("compress data big small -n 12 --json").facts
    assert (facts["support_vectors"], facts["compressed_from"]) == (12, original.get_nr_sv())
    assert run("export small text").status == run("plot data small picture.png").status == 0
    small, exported = jaxsmo.load("small"), svmutil.svm_load_model("text")
    assert small.n_features_in_ == 2 and exported.get_nr_sv() == 12
    before, after = (svmutil.svm_predict([], rows, m, "-q")[0] for m in (original, exported))
    np.testing.assert_allclose(after, small.predict(X), atol=1e-9)
    assert np.isclose(before, after, atol=0.3).mean() > 0.96
    if "-b" in flags:
        shares = np.array(svmutil.svm_predict([], rows, exported, "-q -b 1")[2])
        np.testing.assert_allclose(shares, small.predict_proba(X), atol=1e-6)


@pytest.fixture
def table(run):
    columns = {"a": np.where(np.arange(400) % 9, X[:, 0], np.nan), "b": X[:, 1]}
    columns |= {
        "kind": np.where(X[:, 0] > 0, "x", "y"),
        "label": np.where(TARGET > 0, "up", "down"),
    }
    pd.DataFrame(columns).to_csv("table.csv", index=False)
    assert run("train table.csv big --missing median").status == 0


@pytest.mark.usefixtures("table")
def test_a_table_with_gaps_and_text(run):
    facts = run("compress table.csv big small --tol 0.05 --json").facts
    assert facts["support_vectors"] < facts["compressed_from"] / 5
    assert facts.items() >= {"held_out_rows": 50, "is_an_optimum": False}.items()
    assert not facts.keys() & {"converged", "kkt_gap", "objective"}
    assert run("info small --json").facts["agreement"] == facts["agreement"]
    assert re.search("^is an optimum +no$", run("info small").out, re.MULTILINE)
    before, after = (run(f"predict table.csv {name}").out.split() for name in ("big", "small"))
    assert np.equal(before, after).mean() > 0.9


@pytest.mark.usefixtures("table")
def test_labels_make_no_difference(run):
    table = pd.read_csv("table.csv", dtype=str)
    table.assign(label=table["label"][::2]).to_csv("half.csv", index=False)
    for name in ("table", "half"):
        assert run(f"compress {name}.csv big {name}.model -n 5").status == 0
    assert Path("half.model").read_bytes() == Path("table.model").read_bytes()


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("line", ["train table.csv", "search table.csv", "compress table.csv big"])
def test_only_export_writes_a_file_named_as_onnx(run, line):
    assert "with jaxsmo export" in run(f"{line} small.ONNX").err
    assert not Path("small.ONNX").exists()


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("output", ["big", "table.csv", "notes"])
def test_no_input_or_other_file_is_overwritten(run, output):
    Path("notes").write_text("mine")
    before = Path(output).read_bytes()
    result = run(f"compress table.csv big {output} -n 5")
    assert result.status == 1 and output in result.err
    assert Path(output).read_bytes() == before


def test_the_experiment_writes_its_table(tmp_path):
    compression.main(["--quick", "--out", str(tmp_path)])
    lines = (tmp_path / "compression.md").read_text().splitlines()
    row = dict(zip(*([cell.strip() for cell in lines[n].split("|")] for n in (0, 2)), strict=True))
    assert row["kept"] == "10" and float(row["test agreement"]) > 0.95
