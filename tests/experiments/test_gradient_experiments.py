from matplotlib.image import imread

from experiments import gradient_tuning, svm_head


def run(experiment, folder):
    """Run in quick mode; return the table's rows."""
    experiment.main(["--quick", "--out", str(folder)])
    assert imread(folder / f"{experiment.NAME}.png").std() > 0
    lines = (folder / f"{experiment.NAME}.md").read_text(encoding="utf-8").splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def test_gradient_tuning_compares_three_methods(tmp_path):
    rows = run(gradient_tuning, tmp_path)
    assert len(rows) == 3 and all(float(row["test score"]) > 0.75 for row in rows)


def test_the_network_learns_through_the_svm_head(tmp_path):
    untrained, through, _ = run(svm_head, tmp_path)
    assert float(through["worst"]) > max(0.9, float(untrained["worst"]))
    assert float(through["fits converged"]) == 1
