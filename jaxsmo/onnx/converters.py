"""What skl2onnx calls for our classes. Importing this module registers them.

A *parser* declares an operator's outputs, a *shape calculator* types them, and a *converter* adds
the nodes that compute them.
"""

import math
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np
import skl2onnx
from onnx import helper
from sklearn import model_selection
from sklearn.base import is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from jaxsmo.estimators.catalogue import STORED
from jaxsmo.files import words
from jaxsmo.files.steps import Columns, Scaler
from jaxsmo.onnx import steps, svm
from jaxsmo.onnx.graph import OLDEST_OPSET, Graph, Tensor, joined
from jaxsmo.search.grid import GridSearchCV

_registration, data_types = skl2onnx.common._registration, skl2onnx.common.data_types

# The operator whose outputs are shaped as the estimator's methods return them.
_METHODS = "JaxsmoMethods"
_CLASSIFIER_OPTIONS = {
    "zipmap": [True, False, "columns"],
    "nocl": [True, False],
    "output_class_labels": [False, True],
    "raw_scores": [True, False],
}
# The first version of ai.onnx.ml whose LabelEncoder takes keys and values.
_ML_OPSET = 2


def tensor_type(dtype: Any, width: int | None) -> Any:
    """Return skl2onnx's type for (n, width) values, or for (n,) if the width is `None`."""
    return data_types._guess_numpy_type(np.dtype(dtype), [None] if width is None else [None, width])


def _dtype(variable: Any) -> Any:
    return helper.tensor_dtype_to_np_dtype(variable.type.to_onnx_type().tensor_type.elem_type)


def _width(variable: Any) -> int:
    shape = variable.type.shape
    return int(shape[1] or 0) if shape and len(shape) == 2 else 0


def _float_dtype(operator: Any) -> Any:
    return np.float32 if all(_dtype(v) == np.float32 for v in operator.inputs) else np.float64


def _add(
    scope: Any, operator: Any, container: Any, build: Callable[[list[Tensor]], Sequence[Tensor]]
) -> None:
    """Add the nodes by which `build` turns the operator's inputs into its outputs."""
    opset = container.target_opset_onnx
    if opset < OLDEST_OPSET:
        raise ValueError(f"target_opset must be at least {OLDEST_OPSET}; got {opset}.")
    size = sum(8 * math.prod(constant.dims) for constant in container.initializers)
    graph = Graph(scope.get_unique_variable_name("jaxsmo"), size)
    results = build([Tensor(graph, v.full_name, _dtype(v)) for v in operator.inputs])
    for result, variable in zip(results, operator.outputs, strict=True):
        result.cast(_dtype(variable)).op("Identity")
        graph.nodes[-1].output[0] = variable.full_name
    # `add_initializer` would keep a second copy of each, and cannot take strings from a tensor.
    container.initializers.extend(graph.constants)
    for node in graph.nodes:
        container.add_node(
            node.op_type,
            list(node.input),
            list(node.output),
            op_domain=node.domain,
            op_version=_ML_OPSET if node.domain else opset,
            name=node.name,
            **{each.name: helper.get_attribute_value(each) for each in node.attribute},
        )


def _rows(operator: Any, inputs: list[Tensor]) -> Tensor:
    # Some of skl2onnx's steps declare float64 and give float32.
    return joined([tensor.always_cast(_float_dtype(operator)) for tensor in inputs])


def _results(
    operator: Any, inputs: list[Tensor], methods: Sequence[str], labels: np.ndarray
) -> list[Tensor]:
    """Return the prediction, as one of the `labels` unless it is a regression's, and the rest."""
    model, widths = operator.raw_operator, [_width(variable) for variable in operator.inputs]
    width = sum(widths) if all(widths) else model.n_features_in_
    first, *rest = svm.results(model, _rows(operator, inputs), width, methods)
    if not is_regressor(model):
        first = first.graph.constant(labels, labels.dtype).take(first, axis=0)
    return [first, *rest]


def _outputs(model: Any) -> dict[str, str]:
    """Return the name of each method's output."""
    if is_regressor(model):
        return {"predict": "prediction"}
    names = {"predict": "label", "decision_function": "scores"}
    return names | ({"predict_proba": "probabilities"} if svm.has_probabilities(model) else {})


def _parse_methods(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    operator = scope.declare_local_operator(_METHODS, model)
    operator.inputs = inputs
    for method, name in _outputs(model).items():
        dtype = svm.labels_of(model).dtype if name == "label" else np.float64
        kind = tensor_type(dtype, svm.width_of(model, method))
        operator.outputs.append(scope.declare_local_variable(name, kind))
    return operator.outputs


def _convert_methods(scope: Any, operator: Any, container: Any) -> None:
    model = operator.raw_operator
    methods = list(_outputs(model))

    def build(inputs: list[Tensor]) -> list[Tensor]:
        results = _results(operator, inputs, methods, svm.labels_of(model))
        return [
            result if svm.width_of(model, method) else result.indexed("Squeeze", [1])
            for method, result in zip(methods, results, strict=True)
        ]

    _add(scope, operator, container, build)


def _parse_classifier(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    check_is_fitted(model)
    if not svm.has_probabilities(model) or svm.is_multilabel(model):
        # As for scikit-learn's SVMs, only probabilities are mapped from their classes.
        scope.add_options(id(model), {"zipmap": False})
    return skl2onnx._parse._parse_sklearn_classifier(scope, model, inputs, custom_parsers)


def _type_svm(operator: Any) -> None:
    """Type the outputs as skl2onnx's ensembles and options expect them."""
    model = operator.raw_operator
    check_is_fitted(model)
    first, second = operator.outputs[0], operator.outputs[-1]
    width = svm.width_of(model, "decision_function")
    # ZipMap takes float32 only.
    is_mapped = any(user.type == "SklearnZipMap" for user in second.operators_inputs_)
    dtype = np.float32 if is_mapped else _dtype(second)
    second.set_type(tensor_type(dtype, width or (2 if is_classifier(model) else 1)))
    if not is_regressor(model):
        dtype = object if svm.labels_of(model).dtype == object else np.int64
        width = svm.width_of(model, "predict") if is_classifier(model) else 1
        first.set_type(tensor_type(dtype, width))


def _convert_svm(scope: Any, operator: Any, container: Any) -> None:
    model = operator.raw_operator
    methods = list(_outputs(model))[:2]
    _add(
        scope,
        operator,
        container,
        lambda inputs: _results(operator, inputs, methods, svm.labels_of(model)),
    )


def _convert_classifier(scope: Any, operator: Any, container: Any) -> None:
    model, (label, second) = operator.raw_operator, operator.outputs
    options = container.get_options(model, {"raw_scores": False, "nocl": False})
    is_raw = options["raw_scores"] or not svm.has_probabilities(model)
    method, labels = "decision_function" if is_raw else "predict_proba", svm.labels_of(model)
    if options["nocl"]:
        labels = np.arange(len(labels))
        label.set_type(tensor_type(np.int64, svm.width_of(model, "predict")))
    second.set_type(tensor_type(_dtype(second), svm.width_of(model, method) or 2))

    def build(inputs: list[Tensor]) -> list[Tensor]:
        first, values = _results(operator, inputs, ["predict", method], labels)
        return [
            first if svm.is_multilabel(model) else first.indexed("Squeeze", [1]),
            values if svm.width_of(model, method) else joined([-values, values]),
        ]

    _add(scope, operator, container, build)


def _is_ours(operator: Any) -> bool:
    """Whether a step is converted here. Imputing text or whole numbers is left to skl2onnx."""
    is_own_class = isinstance(operator.raw_operator, Columns | Scaler)
    return is_own_class or all(_dtype(variable).kind == "f" for variable in operator.inputs)


def _type_step(operator: Any) -> None:
    step = operator.raw_operator
    if not _is_ours(operator):
        _registration.get_shape_calculator(operator.type)(operator)
        return
    dtype = np.float64 if isinstance(step, Columns | Scaler) else _float_dtype(operator)
    operator.outputs[0].set_type(tensor_type(dtype, steps.width_after(step)))


def _type_operator(operator: Any) -> None:
    """Type an operator that stands for no step. skl2onnx would join mixed columns in float32."""
    operator.infer_types()
    if operator.type == "SklearnConcat":
        (output,), double = operator.outputs, data_types.DoubleTensorType
        has_double = any(isinstance(variable.type, double) for variable in operator.inputs)
        if has_double and isinstance(output.type, data_types.FloatTensorType):
            output.type = double(output.type.shape)


def _convert_step(scope: Any, operator: Any, container: Any) -> None:
    step = operator.raw_operator
    if not _is_ours(operator):
        _registration.get_converter(operator.type)(scope, operator, container)
        return
    transform = steps.TRANSFORMS[type(step)]
    _add(scope, operator, container, lambda inputs: [transform(step, _rows(operator, inputs))])


def _parse_columns(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> Any:
    """Put the inputs in the order of the fit, by name if both sides have names."""
    if hasattr(model, "feature_names_in_") and (len(inputs) > 1 or model.categories_):
        names = model.feature_names_in_
        places = words.find_columns(names, [each.raw_name for each in inputs], model.other_names)
        if (places < 0).any():
            raise ValueError(f"X lacks the columns {words.listed(names[places < 0])}.")
        inputs = [inputs[place] for place in places]
    if model.categories_ and len(inputs) != model.n_features_in_:
        raise ValueError(f"This model needs an input for each of {model.n_features_in_} columns.")
    operator = scope.declare_local_operator(skl2onnx.get_model_alias(Columns), model)
    operator.inputs = inputs
    operator.outputs.append(scope.declare_local_variable("rows", tensor_type(np.float64, None)))
    return operator.outputs


def _convert_columns(scope: Any, operator: Any, container: Any) -> None:
    _add(scope, operator, container, lambda inputs: [steps.coded(operator.raw_operator, inputs)])


def _restore_names(graph: Any, inputs: Sequence[Any]) -> None:
    """Give the inputs their own names back, which skl2onnx has made unique identifiers."""
    names = {variable.onnx_name: variable.raw_name for variable in inputs}
    # An output gives way to a column of the same name.
    names = {name: f"{name}.output" for name in names.values()} | names
    for end in (*graph.input, *graph.output):
        end.name = names.get(end.name, end.name)
    for node in graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]


def convert(model: Any, inputs: dict[str, Any], options: Any, target_opset: int) -> Any:
    """Convert a pipeline with exact steps, and an output for each method of its SVM."""
    exported, topology = skl2onnx.convert_sklearn(
        model,
        "jaxsmo",
        list(inputs.items()),
        target_opset=target_opset,
        options=options,
        custom_parsers=dict.fromkeys(STORED.values(), _parse_methods),
        custom_shape_calculators=dict.fromkeys(steps.TRANSFORMS, _type_step)
        | {NoneType: _type_operator},
        custom_conversion_functions=dict.fromkeys(steps.TRANSFORMS, _convert_step),
        intermediate=True,
    )
    _restore_names(exported.graph, topology.scopes[0].input_variables)
    return exported


def _register(kind: type, *functions: Any, **rest: Any) -> None:
    skl2onnx.update_registered_converter(kind, f"Jaxsmo{kind.__name__}", *functions, **rest)


def _register_all() -> None:
    for kind in STORED.values():
        if is_classifier(kind()):
            functions = _type_svm, _convert_classifier
            _register(kind, *functions, parser=_parse_classifier, options=_CLASSIFIER_OPTIONS)
        else:
            _register(kind, _type_svm, _convert_svm)
    _registration.register_shape_calculator(_METHODS, lambda operator: None, overwrite=True)
    _registration.register_converter(_METHODS, _convert_methods, overwrite=True)
    _register(Scaler, _type_step, _convert_step)
    _register(Columns, _type_step, _convert_columns, parser=_parse_columns)
    search = skl2onnx.get_model_alias(model_selection.GridSearchCV)
    skl2onnx._supported_operators.sklearn_operator_name_map[GridSearchCV] = search
    skl2onnx.update_registered_parser(GridSearchCV, skl2onnx._parse._parse_sklearn_grid_search_cv)


_register_all()
