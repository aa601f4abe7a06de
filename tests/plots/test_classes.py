import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_blobs, make_moons
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from jaxsmo import SVC, SVR, OneClassSVM, plots
from jaxsmo.plots import scene

X, y = make_moons(90, noise=0.2, random_state=0)
BLOBS, LABELS = make_blobs(90, centers=[[0, 0], [4, 0], [2, 4]], random_state=0)
WIDE = np.hstack([BLOBS, np.random.default_rng(0).normal(size=(90, 3))])


def contour(ax, style):
    """Return the points of all the solid, or all the dashed, contour lines."""
    sets = [c for c in ax.collections if isinstance(c, ContourSet) and not c.filled]
    return np.vstack([c.get_paths()[0].vertices for c in sets if c.linestyles == [style]])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, np.ndarray.tolist])
def test_boundary_and_margins_lie_on_their_decision_values(ax, drawn, form):
    model = SVC(C=10).fit(X, y)
    assert plots.decision_boundary(model, form(X), y, ax=ax) is ax
    assert np.abs(model.decision_function(contour(ax, "-"))).max() < 0.01
    margins = model.decision_function(contour(ax, "--"))
    assert np.abs(np.abs(margins) - 1).max() < 0.01 and margins.min() < 0 < margins.max()
    np.testing.assert_array_equal(drawn("support vector"), X[np.sort(model.support_)])
    np.testing.assert_array_equal(drawn("class 1"), X[y == 1])


def test_a_pipeline_is_drawn_in_the_units_of_the_frame(ax, drawn):
    frame = pd.DataFrame(X * [1000, 1], columns=["$cost_$", "age"])
    names = np.array(["no", "yes"])[y]
    model = make_pipeline(StandardScaler(), make_pipeline("passthrough", SVC())).fit(frame, names)
    plots.decision_boundary(model, frame, names, ax=ax)
    line = pd.DataFrame(contour(ax, "-"), columns=frame.columns)
    assert np.abs(model.decision_function(line)).max() < 0.01
    support = np.sort(model[-1][-1].support_)
    np.testing.assert_array_equal(drawn("support vector"), frame.to_numpy()[support])
    assert ax.get_ylabel() == "age" and len(drawn("class yes")) == 45


@pytest.mark.parametrize("coding", ["ovo", "ovr"])
def test_margins_of_many_classes(ax, coding):
    model = SVC(C=10, multi_class=coding, decision_function_shape="ovo").fit(BLOBS, LABELS)
    plots.decision_boundary(model, BLOBS, LABELS, ax=ax)
    points = contour(ax, "--")
    scores, winner = model.decision_function(points), model.predict(points)
    if coding == "ovo":
        a, b, c = scores.T
        scores = np.min([[a, -a, -b], [b, c, -c]], axis=0).T
    assert np.abs(np.abs(scores - 1).min(1)).max() < 0.02
    assert set(winner) == {0, 1, 2}


def test_other_rows_do_not_pass_for_support_vectors(ax, drawn):
    model = SVC().fit(X, y)
    plots.decision_boundary(model, X[::-1] + 0.01, y[::-1], ax=ax)
    np.testing.assert_array_equal(drawn("support vector"), model.support_vectors_)
    ax.clear()
    plots.decision_boundary(make_pipeline(StandardScaler(), SVC()).fit(X, y), X + 0.01, y, ax=ax)
    assert "support vector" not in ax.get_legend_handles_labels()[1]


@pytest.mark.parametrize("rows", [WIDE, sparse.csr_array(WIDE), WIDE[:, :1]])
def test_without_a_plane_two_classes_stand_at_their_decision_values(ax, drawn, rows):
    model = SVC().fit(rows, LABELS == 0)
    plots.decision_boundary(model, rows, LABELS == 0, ax=ax)
    np.testing.assert_allclose(
        drawn("class True")[:, 1], model.decision_function(rows)[LABELS == 0]
    )
    assert len(drawn("support vector")) == len(model.support_)
    assert ax.get_title("left").startswith(f"{rows.shape[1]} column")


def test_a_precomputed_kernel_is_drawn_by_decision_values(ax, drawn):
    model = SVC(kernel="precomputed").fit(X @ X.T, y)
    plots.decision_boundary(model, X @ X.T, y, ax=ax)
    assert len(drawn("support vector")) == len(model.support_)


@pytest.mark.parametrize("kinds", [["a", "b"], [1, 2]])
def test_categories_make_no_plane(ax, kinds):
    frame = pd.DataFrame({"size": X[:, 0], "kind": np.array(kinds)[y]})
    encoder = make_column_transformer((OneHotEncoder(), ["kind"]), remainder="passthrough")
    plots.decision_boundary(make_pipeline(encoder, SVC()).fit(frame, y), frame, y, ax=ax)
    assert ax.get_ylabel() == "decision value"


def test_a_projection_marks_the_true_mistakes(ax, drawn):
    model = SVC(C=0.1).fit(WIDE, LABELS)
    plots.decision_boundary(model, WIDE, LABELS, ax=ax)
    assert len(drawn("misclassified")) == np.count_nonzero(model.predict(WIDE) != LABELS) > 0
    assert "5 columns, projected" in ax.get_title("left")


def test_many_rows_are_sampled_and_the_picture_says_so(ax, drawn, monkeypatch):
    monkeypatch.setattr(scene, "MOST_ROWS", 40)
    plots.decision_boundary(SVC().fit(X, y), X, y, ax=ax)
    assert len(drawn("class 0")) + len(drawn("class 1")) == 40
    assert set(map(tuple, drawn("class 1"))) <= set(map(tuple, X[y == 1]))
    assert ax.get_title("left") == "A random 40 of 90 rows"


def test_one_class_contour(ax, drawn):
    model = OneClassSVM(nu=0.2).fit(X)
    assert plots.one_class_contour(model, X, ax=ax) is ax
    assert np.abs(model.decision_function(contour(ax, "-"))).max() < 0.01
    np.testing.assert_array_equal(drawn("outlier"), X[model.predict(X) == -1])


def test_one_class_without_a_plane(ax, drawn):
    plots.one_class_contour(OneClassSVM(nu=0.2).fit(WIDE), WIDE, ax=ax)
    assert drawn("outlier")[:, 1].max() < 0 <= drawn("inlier")[:, 1].min()


def test_bad_input_is_named(ax):
    model = SVC().fit(X, y)
    for arguments, message in [
        ((model, X, y[1:]), "y must have one value"),
        ((model, X, y + 1), "y holds 2"),
        ((model, WIDE, y), "X has 5 features"),
        ((SVR().fit(X, y), X, y), "model must be a classifier"),
        ((StandardScaler().fit(X), X, y), "model must be an SVM"),
        ((SVC().fit(X, np.c_[y, 1 - y]), X, y), "model has 2 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            plots.decision_boundary(*arguments, ax=ax)
    with pytest.raises(ValueError, match="model must be a one-class"):
        plots.one_class_contour(model, X, ax=ax)
    with pytest.raises(NotFittedError):
        plots.decision_boundary(SVC(), X, y, ax=ax)


def test_without_matplotlib_the_import_works_and_a_plot_says_what_to_install():
    program = (
        "import sys; sys.modules['matplotlib'] = None; from jaxsmo import plots; "
        "plots.convergence([object()])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("ImportError: Plots need matplotlib: pip install matplotlib\n")
