"""Tasks for jaxsmo's other ways to train: the textbook call, pure functions, whole processes."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import pairwise_kernels
from sklearn.utils.parallel import Parallel, delayed

import jaxsmo
from experiments.benchmark.cases import TOL
from experiments.benchmark.check import true_gap
from experiments.benchmark.tasks import Unfloored

# Of a searchlight's models, about this many are checked and scored.
_JUDGED = 200
# A gradient is of the loss on at most this many test rows, and a quarter as many as were fitted.
_HELD_OUT = 2000
# A short script, and the number of test rows that it predicts.
_SCRIPT = """
import sys
import numpy as np
from {module} import SVC
data = np.load(sys.argv[1])
np.save(sys.argv[2], {model!r}.fit(data["X"], data["y"]).predict(data["X_test"]))
"""
_PREDICTED = 2000


class _Bare(Unfloored):
    """A task whose `result` is no estimator, but signed multipliers and an intercept."""

    result: tuple[Any, Any]

    def prepare(self) -> None:
        self.signs, self.test_signs = (
            np.where(y == self.y.max(), 1.0, -1.0) for y in (self.y, self.data.y_test)
        )

    def _solutions(self) -> Iterator[tuple[Any, Any, Any]]:
        """Yield the columns, multipliers and intercept of each model to judge."""
        yield slice(None), *self.result

    def score(self) -> float:
        kernel, gamma, accuracies = self.template.kernel, self.template.gamma, []
        for columns, beta, intercept in self._solutions():
            rows = self.X_test[:, columns], self.X[beta != 0][:, columns]
            values = pairwise_kernels(*rows, kernel, filter_params=True, gamma=gamma)
            accuracies.append(np.mean((values @ beta[beta != 0] + intercept) * self.test_signs > 0))
        return float(np.mean(accuracies))

    def gap(self) -> tuple[float, bool]:
        gaps = []
        for columns, beta, _ in self._solutions():
            model = SimpleNamespace(
                get_params=self.template.get_params,
                classes_=np.array([-1, 1]),
                support_=np.flatnonzero(beta),
                dual_coef_=beta[None, beta != 0],
            )
            gaps.append(true_gap(model, self.X[:, columns], self.signs))
        return max(gaps)


class Textbook(_Bare):
    """`jaxsmo.smo`, with the linear kernel."""

    def prepare(self) -> None:
        super().prepare()
        self.smo = jaxsmo.smo

    def run(self) -> None:
        alpha, intercept = self.smo(self.X, self.signs, self.template.C, TOL)
        self.result = alpha * self.signs, intercept


class Function(_Bare):
    """`jaxsmo.fit_svc`, in JAX's default of float32."""

    def prepare(self) -> None:
        super().prepare()
        self.fit_svc, self.kernel = jaxsmo.fit_svc, jaxsmo.kernels.RBF(self.template.gamma)
        self.call: Any = self._fit
        self.argument = self.X

    def _fit(self, X: Any) -> tuple[Any, Any]:
        fit = self.fit_svc(X, self.signs, self.template.C, self.kernel, tol=TOL)
        return fit.coefficients, fit.intercept

    def run(self) -> None:
        import jax

        with jax.default_device(self.contestant.device):
            self.result = jax.device_get(self.call(self.argument))


class Transformed(Function):
    """The same inside a caller's `jax.jit`: alone, for several values of C, or with a gradient."""

    def prepare(self) -> None:
        import jax

        super().prepare()
        held = self.X_test[: min(len(self.X) // 4, _HELD_OUT)], self.test_signs
        settings = np.float32(self.template.C), np.float32(self.template.gamma)

        def fit(settings: Any, X: Any, signs: Any) -> Any:
            return self.fit_svc(X, signs, settings[0], jaxsmo.kernels.RBF(settings[1]), tol=TOL)

        def loss(settings: Any, X: Any, signs: Any, rows: Any, labels: Any) -> Any:
            end = fit(settings, X, signs)
            return jax.nn.softplus(-labels[: len(rows)] * end.decision_function(rows)).mean(), end

        def program(settings: Any, X: Any, signs: Any, *held: Any) -> Any:
            if count := self.case.options.get("values_of_C"):
                # These are about equally hard, and the first is the case's own.
                Cs = settings[0] * (1 + np.arange(count) / 100)
                ends = jax.vmap(lambda C: fit((C, settings[1]), X, signs))(Cs)
                return ends.coefficients[0], ends.intercept[0], ends.intercept
            if self.case.options.get("has_gradient"):
                gradient, end = jax.grad(loss, has_aux=True)(settings, X, signs, *held)
                return end.coefficients, end.intercept, gradient
            end = fit(settings, X, signs)
            return end.coefficients, end.intercept

        jitted = jax.jit(program)
        self.call = lambda X: jax.device_get(jitted(settings, X, self.signs, *held))[:2]


def _fit_peer(model: Any, X: Any, signs: Any) -> tuple[Any, Any]:
    model, beta = clone(model).fit(X, signs), np.zeros(len(signs))
    beta[model.support_] = model.dual_coef_[0]
    return beta, model.intercept_[0]


class Searchlight(Function):
    """Many small fits, each on its own columns: `jaxsmo.chunked`, or a peer's loop."""

    def prepare(self) -> None:
        if self.contestant.is_ours:
            super().prepare()
            self.call = jaxsmo.chunked(self._fit)
        else:
            _Bare.prepare(self)
        draws = np.random.default_rng(0).random((self.case.options["count"], self.X.shape[1]))
        self.columns = draws.argsort(1)[:, : self.case.options["columns"]]
        self.argument = np.stack([self.X[:, columns] for columns in self.columns])

    def run(self) -> None:
        if self.contestant.is_ours:
            super().run()
        else:
            calls = (delayed(_fit_peer)(self.template, X, self.signs) for X in self.argument)
            betas, intercepts = zip(*Parallel(self.contestant.jobs)(calls), strict=True)
            self.result = np.array(betas), np.array(intercepts)

    def _solutions(self) -> Iterator[tuple[Any, Any, Any]]:
        step = len(self.columns) // _JUDGED or 1
        return zip(*(part[::step] for part in (self.columns, *self.result)), strict=True)

    def gap(self) -> tuple[float, bool]:
        return super().gap()[0], len(self.columns) < 2 * _JUDGED


class Script(Unfloored):
    """A whole Python process that imports the library, fits, and predicts 2,000 rows."""

    is_a_process = True

    def prepare(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        rows, self.output = (Path(self._scratch.name, name) for name in ("rows.npz", "labels.npy"))
        np.savez(rows, X=self.X, y=self.y, X_test=self.X_test[:_PREDICTED])
        code = _SCRIPT.format(module=self.contestant.module, model=self.template)
        self.command = [sys.executable, "-c", code, str(rows), str(self.output)]

    def run(self) -> None:
        subprocess.run(self.command, check=True)

    def score(self) -> float:
        return float(np.mean(np.load(self.output) == self.data.y_test[:_PREDICTED]))

    def gap(self) -> None:
        return None


class Command(Unfloored):
    """A whole `jaxsmo train` or `svm-train` process, from LIBSVM text to a model file.

    The first call finds the compilation cache empty, and the warm ones find it full.
    """

    is_a_process = True

    def prepare(self) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        folder, model = Path(self._scratch.name), self.template
        dump_svmlight_file(self.X, self.y, str(folder / "rows"), zero_based=False)
        if self.contestant.is_ours:
            program = [sys.executable, "-m", "jaxsmo", "train", "--device", self.contestant.device]
        else:
            program = [str(self.contestant.program), "-m", model.cache_size]
        self.output = folder / "model"
        settings = ["-q", "-c", model.C, "-g", model.gamma, "-e", TOL]
        self.command = [str(word) for word in (*program, *settings, folder / "rows", self.output)]

    def run(self) -> None:
        subprocess.run(self.command, check=True)

    def score(self) -> float:
        self.model = jaxsmo.load(self.output)
        return super().score()
