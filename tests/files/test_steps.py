import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from jaxsmo.files.steps import Columns, Scaler

generator = np.random.default_rng(0)
X = generator.normal(size=(40, 4)) * [1, 10, 100, 1] + [0, 5, 0, 2000]


@pytest.mark.parametrize(
    ("method", "reference"), [("range", MinMaxScaler((-1, 1))), ("standard", StandardScaler())]
)
def test_dense_scaling_is_scikit_learns(method, reference):
    scaler, expected = Scaler(method).fit(X), reference.fit_transform(X)
    np.testing.assert_allclose(scaler.transform(X), expected, atol=1e-9)
    np.testing.assert_allclose(scaler.transform(sparse.csr_array(X)).toarray(), expected, atol=1e-9)
    np.testing.assert_allclose(scaler.inverse_transform(expected), X)


def test_sparse_rows_stay_sparse_and_only_full_columns_are_shifted():
    rows = sparse.csr_array(np.c_[X[:, :3] * (generator.random((40, 3)) < 0.2), X[:, 3]])
    scaled = Scaler().fit_transform(rows)
    assert scaled.nnz == rows.nnz
    expected = MaxAbsScaler().fit_transform(rows[:, :3]).toarray()
    expected = np.c_[expected, MinMaxScaler((-1, 1)).fit_transform(X[:, 3:])]
    np.testing.assert_allclose(scaled.toarray(), expected, atol=1e-9)


def test_a_constant_column_becomes_zero():
    assert not Scaler("standard").fit_transform(np.full((7, 1), 0.1)).round(12).any()


def test_columns_are_found_by_name_or_by_position():
    columns = Columns().fit(pd.DataFrame({"town": ["Oslo", "Bern"], "floor area": [1.0, 2.0]}))
    named = pd.DataFrame({"id": [0], "Floor_Area": [7], "town": [" oslo"]})
    assert columns.transform(named).tolist() == [[7, 0, 1]]
    assert columns.transform([["Bern", 3]]).tolist() == [[3, 1, 0]]
    with pytest.warns(UserWarning, match="did not see: 'Rome'"):
        assert columns.transform([["Rome", 3]]).tolist() == [[3, 0, 0]]
    with pytest.raises(ValueError, match="lacks the columns 'town'"):
        columns.transform(named[["Floor_Area"]])


def test_many_categories_are_coded_sparsely():
    coded = Columns().fit_transform(pd.DataFrame({"word": [f"w{n:02}" for n in range(50)]}))
    np.testing.assert_array_equal(coded.toarray(), np.eye(50))


def test_a_similar_name_stands_in_only_if_nothing_else_could_be_meant():
    columns = Columns(other_names=["P"]).fit(pd.DataFrame(X[:, :3], columns=["t", "T", "p"]))
    for names, fault in [("tp", "lacks the columns 'T'"), ("tTP", "lacks.*'p'"), ("tTpp", "named")]:
        with pytest.raises(ValueError, match=fault):
            columns.transform(pd.DataFrame(X[:, : len(names)], columns=list(names)))
