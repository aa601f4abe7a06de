from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.model_selection import GridSearchCV, ParameterGrid
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from jaxsmo import PairwiseSMO, plots

X, y = make_moons(40, noise=0.3, random_state=0)


def run(selection, record=True):
    driver = PairwiseSMO(selection, record=record, finish=False)
    return driver.run(driver.init(X, 2 * y - 1))


def ticks(labels):
    return [label.get_text() for label in labels]


def results(grid, scores):
    return {"params": list(ParameterGrid(grid)), "mean_test_score": scores}


def test_convergence_draws_each_gap(ax, drawn):
    first, second = run("platt"), run("second_order")
    assert plots.convergence({"state": first, "trace": second.trace}, ax=ax) is ax
    assert drawn("state")[:, 1].tolist() == [record.gap for record in first.trace]
    assert drawn("trace")[-1].tolist() == [second.steps, second.gap]


def test_convergence_makes_its_own_axes_for_one_run():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    ax = plots.convergence(run("second_order"))
    pyplot.close(ax.figure)
    assert len(ax.lines) == 1 and ax.get_legend() is None


def test_a_run_that_was_not_recorded_is_refused(ax):
    with pytest.raises(ValueError, match="record=True"):
        plots.convergence(run("second_order", record=False), ax=ax)


def test_heat_map_of_a_pipeline_puts_each_score_in_its_cell(ax):
    grid = {"svc__C": [10, 0.1, 2], "svc__gamma": [5.0, 0.1]}
    search = GridSearchCV(make_pipeline(SVC()), grid, cv=2).fit(X, y)
    assert plots.search_heatmap(search, ax=ax) is ax
    scores = search.cv_results_["mean_test_score"].reshape(3, 2)
    np.testing.assert_array_equal(ax.images[0].get_array(), scores[[1, 2, 0], ::-1])
    assert (ax.get_xlabel(), ticks(ax.get_xticklabels())) == ("gamma", ["0.1", "5"])
    assert (ax.get_ylabel(), ticks(ax.get_yticklabels())) == ("C", ["0.1", "2", "10"])
    column, row = ax.lines[0].get_xydata()[:4].mean(0).astype(int)
    assert search.best_params_ == {"svc__C": [0.1, 2, 10][row], "svc__gamma": [0.1, 5][column]}


def test_further_parameters_are_maximised_over_and_failures_are_blank(ax):
    grid = {"C": [1, 2], "coef0": [0, 1], "gamma": [1, "scale"]}
    plots.search_heatmap(results(grid, [1, 2, 3, np.nan, 5, np.nan, 4, np.nan]), ax=ax)
    assert ax.images[0].get_array().tolist() == [[3, 2], [5, None]]
    assert ticks(ax.get_xticklabels()) == ["1", "scale"]
    assert ax.get_title("left") == "Each cell is the best over coef0"


@pytest.mark.parametrize(
    ("grid", "shape"), [({"C": [1, 2]}, (1, 2)), ([{"C": [1]}, {"gamma": [1]}], (2, 2))]
)
def test_one_parameter_and_lists_of_grids(ax, grid, shape):
    plots.search_heatmap(results(grid, [0.5, 0.5]), ax=ax)
    assert ax.images[0].get_array().shape == shape


def test_of_several_metrics_the_refit_one_is_drawn(ax):
    found = results({"C": [1, 2]}, [0, 1]) | {"mean_test_f1": [7, 6]}
    plots.search_heatmap(SimpleNamespace(cv_results_=found, refit="f1"), ax=ax)
    assert ax.images[0].get_array().tolist() == [[7, 6]]


def test_a_search_with_nothing_to_draw_is_refused(ax):
    with pytest.raises(ValueError, match="search must be a fitted search"):
        plots.search_heatmap(GridSearchCV(SVC(), {"C": [1]}), ax=ax)
    with pytest.raises(ValueError, match="no finite score"):
        plots.search_heatmap(results({"C": [1]}, [np.nan]), ax=ax)
