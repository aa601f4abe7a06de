import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxsmo import SVC, SVR, NuSVR, plots

generator = np.random.default_rng(0)
X = generator.uniform(0, 6, (60, 2))
x, y = X[:, :1], np.sin(X[:, 0]) + 0.2 * generator.normal(size=60)


def tube(ax):
    (band,) = (c for c in ax.collections if c.get_label().startswith("tube"))
    return band.get_paths()[0].vertices


def test_the_tube_is_epsilon_either_side_of_the_curve(ax, drawn):
    model = make_pipeline(StandardScaler(), SVR(epsilon=0.25)).fit(x, y)
    assert plots.regression_tube(model, x, pd.Series(y, name="height"), ax=ax) is ax
    across, up = tube(ax).T
    np.testing.assert_allclose(np.abs(up - model.predict(across[:, None])), 0.25, atol=1e-4)
    np.testing.assert_array_equal(drawn("support vector"), np.c_[x, y][model[-1].support_])
    assert ax.get_ylabel() == "height"


def test_the_tube_of_a_nu_model_is_the_epsilon_that_gives_the_same_fit(ax):
    model = NuSVR(nu=0.4, tol=1e-6).fit(X, y)
    plots.regression_tube(model, X, y, ax=ax)
    width = np.abs(np.diff(tube(ax))).max()
    same = SVR(epsilon=width, tol=1e-6).fit(X, y)
    np.testing.assert_allclose(same.predict(X), model.predict(X), atol=1e-4)


def test_a_nu_model_on_other_rows_has_no_tube_and_says_so(ax):
    plots.regression_tube(NuSVR().fit(x, y), x + 0.1, y, ax=ax)
    assert "No tube" in ax.get_title("left")
    assert ax.get_legend_handles_labels()[1] == ["model", "row"]


def test_with_more_columns_targets_stand_against_predictions(ax, drawn):
    model = SVR().fit(X, y)
    plots.regression_tube(model, X, y, ax=ax)
    np.testing.assert_allclose(drawn("row"), np.c_[model.predict(X), y])
    assert "2 columns" in ax.get_title("left")


def test_a_constant_model_is_drawn(ax, drawn):
    plots.regression_tube(SVR(epsilon=10).fit(X, y), X, y, ax=ax)
    assert np.ptp(drawn("row")[:, 0]) == 0 < np.ptp(ax.get_xlim())


def test_a_classifier_is_refused(ax):
    with pytest.raises(ValueError, match="model must be a regressor"):
        plots.regression_tube(SVC().fit(X, y > 0), X, y, ax=ax)
