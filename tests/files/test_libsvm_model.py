import pickle

import numpy as np
import pytest
from libsvm import svmutil
from scipy import sparse

import jaxsmo
from jaxsmo import SVC, SVR, NuSVC, NuSVR, OneClassSVM, kernels
from jaxsmo.files import libsvm_model

generator = np.random.default_rng(0)
X = generator.normal(size=(60, 3)) * (generator.random((60, 3)) < 0.8)
TEST = 1.5 * generator.normal(size=(60, 3))
TARGET = X[:, 0] + 0.5 * generator.normal(size=60)
TWO = np.where(TARGET > 0, 1, -1)
# Noise makes ties of votes, and the labels do not appear in order.
FOUR = np.r_[7, -2, 30, 0, generator.choice([7, -2, 30, 0], 56)]


def rows_of(X, base=1):
    return [{j + base: value for j, value in enumerate(row) if value} for row in X]


def libsvm_predict(path, rows, options=""):
    model = svmutil.svm_load_model(str(path))
    labels, _, values = svmutil.svm_predict([], rows, model, f"-q {options}")
    return np.array(labels), np.array(values), model.get_labels()


def assert_agree(model, path, X, rows):
    labels, scores, _ = libsvm_predict(path, rows)
    np.testing.assert_allclose(model.predict(X), labels, atol=1e-10)
    if hasattr(model, "decision_function_shape"):
        model.decision_function_shape = "ovo"
    if hasattr(model, "decision_function"):
        ours = model.decision_function(X).reshape(scores.shape)
        np.testing.assert_allclose(abs(ours), abs(scores), atol=1e-10)
    if getattr(model, "probability", False):
        _, shares, order = libsvm_predict(path, rows, "-b 1")
        columns = [order.index(label) for label in model.classes_]
        # LIBSVM couples several classes by an iteration that stops at about this error.
        allowed = 1e-6 if len(order) == 2 else 5e-3
        np.testing.assert_allclose(model.predict_proba(X), shares[:, columns], atol=allowed)


def export(model, path):
    path.write_text("".join(libsvm_model.model_lines(model)))
    return path


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (SVC(probability=True), TWO),
        (SVC(probability=True, C=10), FOUR),
        (SVC(kernel="linear"), TWO > 0),
        (SVC(kernel="poly", degree=2, coef0=1), FOUR.astype(float)),
        (NuSVC(), TWO),
        (SVR(kernel="sigmoid", coef0=-0.5), TARGET),
        (SVR(epsilon=10), TARGET),
        (NuSVR(), TARGET),
        (OneClassSVM(nu=0.3), None),
    ],
)
def test_libsvm_predicts_with_our_models(model, y, tmp_path):
    path = export(model.fit(X, y), tmp_path / "model")
    assert_agree(model, path, TEST, rows_of(TEST))
    back = jaxsmo.load(path)
    np.testing.assert_array_equal(back.dual_coef_, model.dual_coef_)
    np.testing.assert_array_equal(back.intercept_, model.intercept_)


def libsvm_train(y, rows, options, path):
    problem = svmutil.svm_problem(list(map(float, y)), rows, isKernel="-t 4" in options)
    svmutil.svm_save_model(str(path), svmutil.svm_train(problem, f"-q {options}"))
    return path


@pytest.mark.parametrize(
    ("options", "y", "kind"),
    [
        ("-b 1", TWO, SVC),
        ("-b 1", np.where(TWO[0] == TWO, 3, 5), SVC),
        ("-b 1", np.where(TWO[0] == TWO, 5, 3), SVC),
        ("-b 1 -c 10", FOUR, SVC),
        ("-t 0", FOUR, SVC),
        ("-s 1 -t 1 -d 2 -r 1", TWO, NuSVC),
        ("-s 2 -n 0.3", TWO, OneClassSVM),
        ("-s 3 -t 3 -r -0.5", TARGET, SVR),
        ("-s 3 -p 10", TARGET, SVR),
        ("-s 4 -b 1", TARGET, NuSVR),
    ],
)
def test_we_predict_with_libsvms_models(options, y, kind, tmp_path):
    path = libsvm_train(y, rows_of(X), options, tmp_path / "theirs")
    model = jaxsmo.load(path)
    assert type(model) is kind
    assert_agree(model, path, TEST, rows_of(TEST))
    jaxsmo.save(model, tmp_path / "ours")
    again = pickle.loads(pickle.dumps(jaxsmo.load(tmp_path / "ours")))
    assert_agree(again, export(again, tmp_path / "back"), TEST, rows_of(TEST))
    np.testing.assert_allclose(again.predict(TEST), model.predict(TEST))


@pytest.mark.parametrize("base", [0, 1])
def test_rows_of_any_width_score_as_in_libsvm(base, tmp_path):
    path = libsvm_train(TWO, rows_of(X, base), "", tmp_path / "model")
    model, wide = jaxsmo.load(path), np.c_[TEST, np.zeros(60), TARGET]
    for rows in (sparse.csr_array(TEST[:, :2]), sparse.csr_array(wide), wide):
        plain = rows.toarray() if sparse.issparse(rows) else rows
        assert_agree(model, path, rows, rows_of(plain, base))
    with pytest.raises(ValueError, match="2 features"):
        model.predict(TEST[:, :2])


def test_precomputed_models_pass_both_ways(tmp_path):
    train, test = (
        [{0: number, **dict(enumerate(row, 1))} for number, row in enumerate(K, 1)]
        for K in (X @ X.T, TEST @ X.T)
    )
    ours = SVC(kernel="precomputed").fit(X @ X.T, FOUR)
    theirs = libsvm_train(FOUR, train, "-t 4", tmp_path / "theirs")
    for model, path in [(ours, export(ours, tmp_path / "ours")), (jaxsmo.load(theirs), theirs)]:
        assert_agree(model, path, TEST @ X.T, test)


def test_a_linear_model_reduced_to_its_weights(tmp_path):
    head = "svm_type epsilon_svr\nkernel_type linear\nnr_class 2\ntotal_sv 1\nrho 1\nSV\n"
    (tmp_path / "model").write_text(head + "1 1:2 2:-3\n")
    assert jaxsmo.load(tmp_path / "model").predict([[10.0, 1.0]]).tolist() == [16.0]


@pytest.mark.parametrize(
    ("model", "y", "reason"),
    [
        (SVC(multi_class="ovr"), FOUR, "one-vs-one"),
        (SVC(break_ties=True), FOUR, "break_ties"),
        (SVC(), np.where(TWO > 0, "yes", "no"), "32-bit integers.*'no'"),
        (SVC(), TWO * 2**40, "32-bit integers"),
        (SVC(kernel="laplacian"), TWO, "Laplacian"),
        (SVC(kernel=kernels.RBF(np.ones(3))), TWO, "one gamma"),
        (SVR(), np.c_[TARGET, TARGET], "one output"),
    ],
)
def test_a_model_that_libsvm_cannot_hold_says_why(model, y, reason):
    with pytest.raises(ValueError, match=reason):
        list(libsvm_model.model_lines(model.fit(X, y)))


@pytest.mark.filterwarnings("error")
def test_a_model_cut_short_anywhere_is_refused_or_warned_of(tmp_path):
    content = libsvm_train(TWO[:6], rows_of(X[:6]), "", tmp_path / "model").read_bytes()
    last_line = content.rindex(b"\n", 0, -1) + 1
    for length in range(len(content)):
        (tmp_path / "short").write_bytes(content[:length])
        # A cut in the last line may leave what svm-predict reads.
        kinds = ValueError if length <= last_line else (ValueError, UserWarning)
        with pytest.raises(kinds, match=r"short: it is|not cut short"):
            jaxsmo.load(tmp_path / "short")


LINEAR = (
    "svm_type c_svc\nkernel_type linear\nnr_class 2\ntotal_sv 2\nrho 5\nlabel 1 -1\nnr_sv 1 1\n"
    "SV\n0.5 1:6 \n-0.5 1:4 \n"
)
SAME_MODEL = {
    "no last line end": LINEAR.rstrip(),
    "from Windows": "\ufeff" + LINEAR.replace("\n", "\r\n"),
    "tabs and blank lines": "\n" + LINEAR.replace(" ", "\t").replace("rho", "\n rho"),
    "another order": "rho 5\n" + LINEAR.replace("rho 5\n", ""),
    "values on the next line": LINEAR.replace("label ", "label\n"),
    "spaces after colons": LINEAR.replace(":", ": "),
    "ThunderSVM's w": LINEAR.replace("SV\n", "coef \n1 -2.5e-3 \nSV\n"),
}


@pytest.mark.filterwarnings("ignore:the model's last line")
@pytest.mark.parametrize("name", SAME_MODEL)
def test_a_model_as_other_programs_write_it(name, tmp_path):
    (tmp_path / "model").write_bytes(SAME_MODEL[name].encode())
    assert jaxsmo.load(tmp_path / "model").decision_function([[8], [2]]).tolist() == [3, -3]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("SV\n", "scaling 1:0.1\nSV\n", "line 8: 'scaling' is not part"),
        ("SV\n", "coef\n1\nmean 3\nSV\n", "line 10: 'mean' is not part"),
        ("SV\n", "1:0.1\nSV\n", "line 8: '1:0.1' is not part"),
        ("linear\n", "linear\nnormalise\n", "line 3: 'normalise' is not part"),
        ("1:4 \n", "1:4 \nscaling 1:0.1\n", "2 whole support vectors"),
        ("linear", "chi2", "kernel_type must be one of linear.*'chi2'"),
        ("linear", "rbf", "no gamma line"),
    ],
)
def test_what_svm_predict_does_not_know_is_refused(old, new, reason, tmp_path):
    (tmp_path / "model").write_text(LINEAR.replace(old, new))
    with pytest.raises(ValueError, match=reason):
        jaxsmo.load(tmp_path / "model")


@pytest.mark.parametrize("options", ["", "-b 1", "-s 1 -t 0"])
def test_a_model_of_one_class(options, tmp_path):
    model = jaxsmo.load(libsvm_train([3] * 60, rows_of(X), options, tmp_path / "theirs"))
    jaxsmo.save(model, tmp_path / "ours")
    model = jaxsmo.load(tmp_path / "ours")
    assert model.predict(TEST).tolist() == [3] * 60
    assert libsvm_predict(export(model, tmp_path / "back"), rows_of(TEST))[0].tolist() == [3] * 60
    if "-b" in options:
        assert model.predict_proba(TEST).tolist() == [[1]] * 60
