import numpy as np
import pytest
from sklearn import svm

import jaxsmo
from experiments import one_vs_rest, own_rule, pictures, report, selection_rules


def run(study, out):
    """Run a study's quick mode, and read back its table."""
    study.main(["--quick", "--out", str(out)])
    name = study.__name__.rpartition(".")[2]
    assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    lines = (out / f"{name}.md").read_text().splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_all_rules_and_the_block_driver_reach_one_objective(tmp_path):
    rows = [row for row in run(selection_rules, tmp_path) if row["n"] == "100"]
    assert [row["method"] for row in rows] == [*jaxsmo.rules.RULE_NAMES, "block"]
    assert np.ptp([float(row["objective"]) for row in rows]) < 0.002


def test_batched_and_looped_one_vs_rest_agree(tmp_path):
    rows = run(one_vs_rest, tmp_path)
    assert [row["classes"] for row in rows] == ["3", "4"] * 2
    assert all(float(row["largest score difference"]) < 0.005 for row in rows)


def test_the_example_rule_converges_by_itself(tmp_path):
    rows = run(own_rule, tmp_path)
    assert {row["status"] for row in rows} == {"CONVERGED"}
    assert np.ptp([float(row["objective"]) for row in rows]) < 0.002


def test_the_example_rule_keeps_to_the_groups_of_a_nu_model():
    X = np.random.default_rng(0).normal(size=(60, 2))
    y = X[:, 0] * X[:, 1] > 0
    model = jaxsmo.NuSVC(selection=own_rule.BestOfSeveral(), tol=1e-5).fit(X, y)
    expected = svm.NuSVC(tol=1e-8).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-3)


def test_the_readme_pictures_are_written(tmp_path):
    pictures.main(["--quick", "--out", str(tmp_path)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["boundary.png", "tube.png"]


def test_a_missing_data_folder_is_one_clear_error(tmp_path, capsys):
    with pytest.raises(SystemExit):
        selection_rules.main(["--data", str(tmp_path / "absent")])
    assert "--data" in capsys.readouterr().err.splitlines()[-1]


def test_a_table_is_aligned_and_allows_missing_cells():
    assert report.markdown([{"n": 12000, "gap": 0.00123456}, {"ok": True}]) == (
        "| n      | gap      | ok  |\n"
        "| ------ | -------- | --- |\n"
        "| 12,000 | 0.001235 | -   |\n"
        "| -      | -        | yes |\n"
    )
