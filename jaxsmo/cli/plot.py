"""`jaxsmo plot`."""

from argparse import Namespace

from sklearn.base import is_classifier, is_regressor

from jaxsmo import plots
from jaxsmo._util.arrays import is_sparse
from jaxsmo.cli import inputs, paths, pictures
from jaxsmo.cli.quality import as_known
from jaxsmo.files import data, steps, widths


def run(options: Namespace) -> None:
    pictures.picture_format(options.output)
    paths.check_output(options.output, options.data, options.model)
    if paths.holds(options.output) == "model":
        raise ValueError(f"{options.output} is a model, which the picture would overwrite.")
    model, svm = inputs.model_to_use(options)
    X, y = data.joined(list(data.read_pieces(options.data, inputs.reading(options, svm), model)))
    model, X = widths.matched(model, X)
    X = steps.compact(X) if is_sparse(X) else X
    with pictures.picture(options.output) as ax:
        if is_classifier(svm):
            labels = model.predict(X) if y is None else as_known(y, svm.classes_)
            plots.decision_boundary(model, X, labels, ax=ax)
        elif not is_regressor(svm):
            plots.one_class_contour(model, X, ax=ax)
        elif y is None:
            raise ValueError(f"{options.data} has no targets, and a regression's plot needs them.")
        else:
            plots.regression_tube(model, X, y, ax=ax)
