import pickle

import numpy as np
import pytest
from scipy import sparse

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM

generator = np.random.default_rng(0)
X, FRESH = generator.normal(size=(2, 800, 3))
TARGET = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * generator.normal(size=800)
TWO, THREE = (TARGET > 0).astype(int), np.digitize(TARGET, [-0.5, 0.5])
CASES = {
    "binary": (SVC(probability=True), X, np.array(["no", "yes"])[TWO]),
    "ovo": (NuSVC(probability=True), X, THREE),
    "ovr": (SVC(multi_class="ovr", probability=True), X, THREE),
    "multilabel": (SVC(), X, np.c_[TWO, THREE == 2].astype(bool)),
    "regression": (SVR(), X, TARGET),
    "multi-output": (NuSVR(), X, np.c_[TARGET, 100 + X[:, 2] / 10]),
    "one-class": (OneClassSVM(nu=0.2), X, None),
    "sparse": (SVC(), sparse.csr_array(X), THREE),
}


@pytest.fixture(scope="module", params=CASES)
def pair(request):
    model, rows, y = CASES[request.param]
    before = pickle.dumps(model.fit(rows, y))
    small = jaxsmo.compress(model, rows, 24, n_steps=60)
    assert pickle.dumps(model) == before
    return model, small


def agreement(model, small, rows):
    expected, found = (m.predict(rows).reshape(rows.shape[0], -1) for m in (model, small))
    if expected.dtype.kind == "f":
        return 1 - np.mean((found - expected) ** 2 / expected.var(0))
    return np.mean((found == expected).all(1))


def test_few_vectors_predict_as_the_original_does(pair):
    model, small = pair
    assert small.support_vectors_.shape == (24, 3) and small.original_n_vectors_ > 150
    assert agreement(model, small, FRESH) > 0.96
    assert small.agreement_ > 0.9 and small.n_held_out_ == 100
    if hasattr(model, "predict_proba"):
        assert abs(small.predict_proba(FRESH) - model.predict_proba(FRESH)).mean() < 0.02


def test_it_claims_no_optimum(pair):
    small = pair[1]
    assert not small.converged_ and not small.as_fit().converged
    assert not any(hasattr(small, name) for name in ("kkt_gap_", "objective_", "support_"))
    with pytest.raises(ValueError, match="cannot be fitted"):
        small.fit(X, TWO)


def test_it_survives_a_file_and_a_pickle(pair, tmp_path):
    small = pair[1]
    jaxsmo.save(small, tmp_path / "model")
    for other in (jaxsmo.load(tmp_path / "model"), pickle.loads(pickle.dumps(small))):
        assert type(other) is type(small) and vars(other).keys() == vars(small).keys()
        assert other.agreement_ == small.agreement_
        for method in ("predict", "decision_function", "predict_proba"):
            if hasattr(small, method):
                np.testing.assert_equal(
                    getattr(other, method)(FRESH), getattr(small, method)(FRESH)
                )
