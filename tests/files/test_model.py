import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import preprocessing, svm
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, kernels, rules
from jaxsmo._util import archive

generator = np.random.default_rng(0)
X = generator.normal(size=(60, 3))
TARGET = X[:, 0] + 0.5 * generator.normal(size=60)
TWO, THREE = (TARGET > 0).astype(int), np.digitize(TARGET, [-0.5, 0.5])
FRAME = pd.DataFrame(X, columns=["a", "b", "ç"])
CSR = sparse.csr_matrix(X * (abs(X) > 0.5))
COMBINED = 2.0 * kernels.RBF(np.array([1.0, 0.5, 0.1])) + kernels.Polynomial(0.5, 1.0, 2)

CASES = {
    "binary": (SVC(C=3, class_weight={0: 2.0}, probability=True), X, TWO),
    "ovo": (NuSVC(probability=True, random_state=np.random.RandomState(1)), X, THREE),
    "ovr": (SVC(multi_class="ovr", probability=True, class_weight="balanced"), X, THREE),
    "multilabel": (SVC(), X, np.c_[TWO, THREE == 1].astype(bool)),
    "regression": (SVR(C=np.float32(2)), X, TARGET),
    "multi-output": (NuSVR(), X, np.c_[TARGET, X[:, 1]]),
    "one-class": (OneClassSVM(nu=0.2), X, None),
    "linear, far from zero": (SVC(kernel="linear"), X + 1e5, THREE),
    "hard margin": (SVC(C=np.inf, gamma=5.0), X, TWO),
    "sparse": (SVC(), CSR, THREE),
    "no support vectors": (SVR(), X, np.r_[np.zeros(59), 0.1]),
    "sparse with no support vectors": (SVR(), CSR, np.r_[np.zeros(59), 0.1]),
    "precomputed": (SVC(kernel="precomputed"), X @ X.T, THREE),
    "kernel objects": (SVC(kernel=COMBINED), X, TWO),
    "rule object": (SVC(selection=rules.Platt(seed=3)), X, TWO),
    "names and strings": (SVC(), FRAME, np.array(["né", "oui"])[TWO]),
    "object labels": (SVC(), X, pd.Series(["x", "y\0"], dtype=object)[TWO]),
    "boolean labels": (SVC(), X, TWO > 0),
    "huge labels": (SVC(), X, np.array([2**63 + 1, 2**63 + 2], np.uint64)[TWO]),
}


def assert_same(left, right):
    if sparse.issparse(left):
        assert type(left) is type(right)
        left, right = left.toarray(), right.toarray()
    if isinstance(left, np.random.RandomState):
        left, right = left.get_state(), right.get_state()
    if isinstance(left, kernels.Kernel):
        left, right = repr(left), repr(right)
    if isinstance(left, np.ndarray):
        assert left.dtype == right.dtype
    np.testing.assert_equal(left, right)


@pytest.mark.parametrize("name", CASES)
def test_everything_survives(name, tmp_path):
    model, rows, y = CASES[name]
    jaxsmo.save(model.fit(rows, y), tmp_path / "model")
    loaded = jaxsmo.load(tmp_path / "model")
    assert type(loaded) is type(model)
    assert vars(loaded).keys() == vars(model).keys()
    for attribute in vars(model).keys() - {"_expansion"}:
        assert_same(getattr(model, attribute), getattr(loaded, attribute))
    for method in ("predict", "decision_function", "predict_proba"):
        if hasattr(model, method):
            assert_same(getattr(model, method)(rows), getattr(loaded, method)(rows))
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize(
    "name", ["StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler", "Normalizer"]
)
@pytest.mark.filterwarnings("error")
def test_a_pipeline_takes_raw_rows(name, output, tmp_path):
    scaler = getattr(preprocessing, name)().set_output(transform=output)
    model = make_pipeline(scaler, "passthrough", SVC()).fit(FRAME * 50 + 7, THREE)
    jaxsmo.save(model, tmp_path / "model")
    loaded = jaxsmo.load(tmp_path / "model")
    assert_same(model.decision_function(FRAME), loaded.decision_function(FRAME))


@pytest.fixture(scope="module")
def fitted():
    return SVC().fit(CSR, THREE)


@pytest.fixture(scope="module")
def content(fitted, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model"
    jaxsmo.save(fitted, path)
    return path.read_bytes()


def test_what_is_not_data_is_refused_by_name(tmp_path):
    def my_kernel(A, B):
        return A @ B.T

    for model, name in [
        (SVC(kernel=my_kernel), "'kernel' of SVC.*my_kernel"),
        (make_pipeline(PCA(), SVC()), "'pca' of model, a PCA"),
        (svm.SVC(), "sklearn.svm"),
    ]:
        with pytest.raises(ValueError, match=name):
            jaxsmo.save(model.fit(X, TWO), tmp_path / "model")
    with pytest.raises(NotFittedError):
        jaxsmo.save(SVC(), tmp_path / "model")
    assert not os.listdir(tmp_path)


def test_a_users_own_rule_is_left_out_with_a_warning(tmp_path):
    class Mine(rules.SecondOrder):
        pass

    with pytest.warns(UserWarning, match="'selection'.*Mine"):
        jaxsmo.save(SVC(selection=Mine()).fit(X, TWO), tmp_path / "model")
    assert jaxsmo.load(tmp_path / "model").selection == "second_order"


def test_a_checkpoints_path_is_not_kept(tmp_path):
    model = SVC(checkpoint=tmp_path / "progress").fit(X, TWO)
    jaxsmo.save(model, tmp_path / "model")
    assert b"progress" not in (tmp_path / "model").read_bytes()
    assert model.checkpoint and jaxsmo.load(tmp_path / "model").checkpoint is None


def test_a_failed_write_keeps_the_old_file(fitted, tmp_path, monkeypatch):
    def run_out_of_space(*_, **__):
        raise OSError("No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(np.lib.format, "write_array", run_out_of_space)
    with pytest.raises(OSError, match="No space"):
        jaxsmo.save(fitted, tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_write_keeps_links_and_permissions(fitted, content, tmp_path):
    (tmp_path / "model").touch(0o600)
    (tmp_path / "link").symlink_to("model")
    jaxsmo.save(fitted, tmp_path / "link")
    assert (tmp_path / "model").read_bytes() == content
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600


def npy(array, **keywords):
    np.save(stream := io.BytesIO(), array, **keywords)
    return stream.getvalue()


def altered(content, *, top=(), fitted=(), member=None, compression=zipfile.ZIP_STORED):
    """Rewrite a model file. `member` is the content of an array named "new.npy"."""
    with zipfile.ZipFile(io.BytesIO(content)) as old:
        members = {name: old.read(name) for name in old.namelist()}
    index = json.loads(members["model.json"]) | dict(top)
    index["steps"][-1]["fitted"].update(fitted)
    members |= {"model.json": json.dumps(index), "new.npy": member or b""}
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as new:
        for name, value in members.items():
            new.writestr(name, value)
    return stream.getvalue()


NEW = {"array": "new.npy"}
REFUSALS = {
    "not a model file": lambda content: pickle.dumps(SVC()),
    "not a model file of": lambda content: b"",
    "truncated": lambda content: content[:-30],
    "newer format version 5": lambda content: altered(content, top={"version": 5}),
    "oversized": lambda content: altered(content, member=bytes(10**6), compression=8),
    "pickled objects": lambda content: altered(
        content, fitted={"classes_": NEW}, member=npy(np.array([print], object), allow_pickle=True)
    ),
    "does not hold": lambda content: altered(
        content, fitted={"classes_": NEW}, member=npy(np.ones(3))[:-8]
    ),
    "intercept_ does not fit": lambda content: altered(
        content, fitted={"intercept_": NEW}, member=npy(np.array([0, np.nan, 0]))
    ),
    "support_vectors_ does not fit": lambda content: altered(content, fitted={"n_features_in_": 2}),
    "predict does not fit": lambda content: altered(content, fitted={"predict": 1}),
    "damaged.*Function": lambda content: altered(
        content, fitted={"kernel": {"object": ["Function", {}]}}
    ),
    "indices must be": lambda content: altered(
        content, fitted={"support_vectors_": {"csr": [[1.0], [7], [0, 1], {"tuple": [1, 3]}]}}
    ),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_bad_file_is_refused_by_name(reason, content, tmp_path):
    (tmp_path / "bad.model").write_bytes(REFUSALS[reason](content))
    with pytest.raises(ValueError, match=rf"bad\.model: .*{reason}"):
        jaxsmo.load(tmp_path / "bad.model")


@pytest.mark.parametrize("header", [b"(3,(, }", b"(3,), {", b"{[]:1}}", b"(3,), \0", b"'''3,)}"])
def test_a_damaged_array_header_is_refused_by_name(header, content, tmp_path):
    member = npy(np.ones(3)).replace(b"(3,), }", header)
    (tmp_path / "bad").write_bytes(altered(content, fitted={"intercept_": NEW}, member=member))
    with pytest.raises(ValueError, match=r"bad: .*header of new\.npy"):
        jaxsmo.load(tmp_path / "bad")


def test_a_file_too_large_for_the_memory_is_refused(content, tmp_path, monkeypatch):
    (tmp_path / "model").write_bytes(content)
    monkeypatch.setattr(archive, "host_memory", lambda: len(content))
    with pytest.raises(ValueError, match="oversized"):
        jaxsmo.load(tmp_path / "model")


@given(data=st.data())
def test_a_changed_byte_is_refused_or_harmless(fitted, content, tmp_path_factory, data):
    changed = bytearray(content)
    changed[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "changed"
    path.write_bytes(changed)
    try:
        loaded = jaxsmo.load(path)
    except ValueError as error:
        assert "changed" in str(error)
    else:
        assert_same(fitted.decision_function(CSR), loaded.decision_function(CSR))


VERSION_1 = Path(__file__).with_name("version1")


@pytest.mark.parametrize(
    "path",
    sorted(VERSION_1.parent.glob("version*/*.model")),
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_files_of_every_version_load_for_good(path):
    """These files are never written again: a change that breaks them needs a new version."""
    expected = json.loads(path.with_name("expected.json").read_text())[path.stem]
    model = jaxsmo.load(path)
    for method, values in expected["results"].items():
        result = getattr(model, method)(expected["rows"])
        assert result.ravel().tolist() == pytest.approx(values, abs=1e-9)


def test_version_1_gains_its_label_as_another_name():
    model = jaxsmo.load(VERSION_1 / "table.model")
    assert model[0].other_names == [model[-1].file_layout_["label_name"]]
