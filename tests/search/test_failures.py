"""Only a fit's own failure gets `error_score` or a second attempt."""

import jax
import numpy as np
import pytest
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxsmo

X = np.random.default_rng(0).normal(size=(30, 2))
y = np.arange(30) % 2
OUT_OF_MEMORY = [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 9 GiB")]
SHARED_WORK = [
    "tables.Table.__init__",
    "batches.Poser.pose",
    "batches.Batch.__init__",
    "batches.Batch.solve",
]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("error", [*OUT_OF_MEMORY, IndexError("bug"), TypeError("bug")], ids=repr)
@pytest.mark.parametrize("place", SHARED_WORK)
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_bugs_and_exhausted_memory_surface(monkeypatch, place, error, is_pipeline):
    model = make_pipeline(FunctionTransformer(), jaxsmo.SVC()) if is_pipeline else jaxsmo.SVC()
    monkeypatch.setattr(f"jaxsmo.search.{place}", raising(error))
    with pytest.raises(type(error)) as caught:
        jaxsmo.cross_val_score(model, X, y)
    assert caught.value is error


@pytest.mark.parametrize("place", SHARED_WORK)
def test_a_refusal_of_the_shared_work_is_retried(monkeypatch, place):
    expected = jaxsmo.cross_val_score(jaxsmo.SVC(), X, y)
    monkeypatch.setattr(f"jaxsmo.search.{place}", raising(ValueError("refused")))
    np.testing.assert_array_equal(jaxsmo.cross_val_score(jaxsmo.SVC(), X, y), expected)


def with_callers_code(function):
    return [
        jaxsmo.SVC(kernel=lambda A, B: function(A) @ function(B).T),
        make_pipeline(FunctionTransformer(function), jaxsmo.SVC()),
    ]


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=repr)
def test_exhausted_memory_is_no_score(error):
    for model in with_callers_code(raising(error)):
        for settings in ({}, {"solver": "pairwise"}):  # that driver takes each fit by itself
            getattr(model, "named_steps", {"svc": model})["svc"].set_params(**settings)
            with pytest.raises(type(error)):
                jaxsmo.cross_val_score(model, X, y)


def test_whatever_the_callers_code_raises_fails_only_its_fits():
    def without_the_first_row(rows):
        if (np.asarray(rows) == X[0]).all(1).any():
            raise KeyError("unknown row")
        return np.asarray(rows)

    rows = np.arange(30)
    folds = [(rows[:20], rows[20:]), (rows[10:], rows[2:10])]
    for model in with_callers_code(without_the_first_row):
        with pytest.warns(FitFailedWarning, match="unknown row"):
            assert np.isnan(jaxsmo.cross_val_score(model, X, y, cv=folds)).tolist() == [True, False]


def test_input_of_the_wrong_type_fails_as_in_a_fit():
    with pytest.raises(ValueError, match=r"(?s)All the 5 fits failed.*TypeError"):
        jaxsmo.cross_val_score(jaxsmo.SVC(), X, y, params={"unknown": 1})
