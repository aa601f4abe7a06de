"""Runs an exported model in ONNX Runtime, and compares it with the estimator."""

import numpy as np
import onnx
import onnxruntime
from scipy import sparse

import jaxsmo

METHODS = {
    "label": "predict",
    "prediction": "predict",
    "scores": "decision_function",
    "probabilities": "predict_proba",
}


def operands(graph):
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from operands(attribute.g)


def session_of(exported):
    onnx.checker.check_model(exported, full_check=True)
    # ONNX Runtime warns of each constant that no node uses.
    ours = {each.name for each in exported.graph.initializer if each.name.startswith("jaxsmo")}
    assert ours <= set(operands(exported.graph))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(exported.SerializeToString(), options)


def served(exported, X):
    """Return the outputs by name, having checked them against their declared shapes."""
    session = session_of(exported)
    names = [each.name for each in session.get_inputs()]
    if names == ["X"]:
        feed = {"X": X.toarray() if sparse.issparse(X) else np.asarray(X)}
    else:
        feed = {name: X[[name]].to_numpy() for name in names}
    results = dict(zip(session.get_outputs(), session.run(None, feed), strict=True))
    for output, values in results.items():
        if isinstance(values, np.ndarray) and output.name != "class_labels":
            assert list(values.shape) == [X.shape[0], *output.shape[1:]]
    return {output.name: values for output, values in results.items()}


def assert_agrees(model, X, exported=None, tolerance=1e-8):
    """Check that there is an output for each of the model's methods, and that it is the same."""
    results = served(exported or jaxsmo.to_onnx(model), X)
    methods = [m for m in dict.fromkeys(METHODS.values()) if hasattr(model, m)]
    assert [METHODS[name] for name in results] == methods
    for name, values in results.items():
        expected = getattr(model, METHODS[name])(X)
        assert values.shape == expected.shape
        if name == "label":
            assert values.tolist() == expected.tolist()
        else:
            np.testing.assert_allclose(values, expected, rtol=1e-12, atol=tolerance)
    return results


def blobs(classes=3, rows=90, columns=4, seed=0):
    """Return non-negative training rows, their overlapping classes, and test rows."""
    rng = np.random.default_rng(seed)
    y = np.arange(2 * rows) % classes
    X = abs(rng.normal(size=(classes, columns))[y] + rng.normal(size=(2 * rows, columns)))
    return X[:rows], y[:rows], X[rows:]
