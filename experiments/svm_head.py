"""A small network trained with optax through an SVM head.

The network maps two spirals to 16 features. At each step a linear SVM is fitted to the features
of one random batch and scored on another, and the loss is differentiated through that fit. The
control treats the fitted SVM as a constant. Both run from the same few random networks.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxsmo
from experiments import report

NAME = "svm_head"
WIDTHS, BATCH, TRAIN_ROWS, LEARNING_RATE = (2, 32, 32, 16), 64, 512, 0.01
METHODS = {"through the fit": True, "fit held constant": False}
SMOOTHING = 50  # steps averaged into one point of a curve

Layers = list[tuple[Array, Array]]


def spirals(rows: int, generator: np.random.Generator) -> tuple[Any, Any]:
    """Return (rows, 2) points on two interleaved arms, and labels ±1 that alternate."""
    y, radius = np.resize([1.0, -1.0], rows), np.sqrt(generator.uniform(0.02, 1, rows))
    arm = 2 * radius * np.stack([np.cos(3 * np.pi * radius), np.sin(3 * np.pi * radius)])
    return (y * arm).T + 0.08 * generator.normal(size=(rows, 2)), y


def features(layers: Layers, X: Array) -> Array:
    for weights, bias in layers[:-1]:
        X = jnp.tanh(X @ weights + bias)
    return X @ layers[-1][0] + layers[-1][1]


def head(layers: Layers, X: Array, y: Array) -> jaxsmo.Fit:
    return jaxsmo.fit_svc(features(layers, X), y, kernel=jaxsmo.kernels.Linear())


def loss(layers: Layers, X: Array, y: Array, is_through: Array) -> tuple[Array, Array]:
    """Fit to the first half of a batch; return the second's loss, and whether the fit converged."""
    fitted = jax.tree.map(lambda p: jnp.where(is_through, p, jax.lax.stop_gradient(p)), layers)
    fit = head(fitted, X[:BATCH], y[:BATCH])
    scores = fit.decision_function(features(layers, X[BATCH:]))
    return jax.nn.softplus(-2 * y[BATCH:] * scores).mean(), fit.converged


@jax.jit
def train(layers: Layers, X: Array, y: Array, batches: Array, is_through: Array) -> Any:
    """Take one step for each batch of row numbers; return the layers and each step's record."""
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, len(batches)))

    def step(carry: Any, batch: Array) -> Any:
        layers, state = carry
        record, gradient = jax.value_and_grad(loss, has_aux=True)(
            layers, X[batch], y[batch], is_through
        )
        updates, state = optimizer.update(gradient, state)
        return (optax.apply_updates(layers, updates), state), record

    (layers, _), records = jax.lax.scan(step, (layers, optimizer.init(layers)), batches)
    return layers, records


@jax.jit
def scores_of(layers: Layers, X: Array, y: Array, rows: Array) -> Array:
    """Score `rows` by a head fitted to all the training rows."""
    return head(layers, X, y).decision_function(features(layers, rows))


def random_layers(generator: np.random.Generator) -> Any:
    return [
        (generator.normal(0, (2 / rows) ** 0.5, (rows, columns)), generator.normal(0, 0.5, columns))
        for rows, columns in pairwise(WIDTHS)
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    options = report.parser(__doc__).parse_args(arguments)
    generator = np.random.default_rng(options.seed)
    runs, steps = (1, 300) if options.quick else (5, 1000)
    (X, y), (test_X, test_y) = spirals(TRAIN_ROWS, generator), spirals(2500, generator)
    batches = np.stack([generator.permutation(TRAIN_ROWS)[: 2 * BATCH] for _ in range(steps)])
    starts = [random_layers(generator) for _ in range(runs)]
    picture, (curves, boundary) = report.figure(2)

    def judged(name: str, networks: Sequence[Layers]) -> dict[str, Any]:
        right = [np.mean(np.sign(scores_of(n, X, y, test_X)) == test_y) for n in networks]
        return {
            "network": name,
            "runs": runs,
            "median test accuracy": float(np.median(right)),
            "worst": float(np.min(right)),
        }

    table, trained = [judged("untrained", starts)], {}
    for number, (name, is_through) in enumerate(METHODS.items()):
        ends = [train(start, X, y, batches, is_through) for start in starts]
        trained[name] = [layers for layers, _ in ends]
        losses, converged = np.array([records for _, records in ends]).swapaxes(0, 1)
        means = losses.reshape(runs, -1, SMOOTHING).mean(2).T
        lines = curves.semilogy(np.arange(0, steps, SMOOTHING), means, f"C{number}", linewidth=1)
        lines[0].set_label(name)
        table.append(judged(name, trained[name]) | {"fits converged": float(converged.mean())})
    curves.set(xlabel="step", ylabel="loss on the scored batch", title="Training")
    curves.legend(title="gradient")

    axis = np.linspace(-2.3, 2.3, 50)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    scores = np.reshape(scores_of(trained["through the fit"][0], X, y, grid), (50, 50))
    boundary.contourf(axis, axis, scores.clip(-1, 1), [-1.1, 0, 1.1], cmap="coolwarm", alpha=0.4)
    boundary.scatter(*X.T, c=y, s=8, cmap="coolwarm")
    boundary.set(title="A linear SVM on the learned features", aspect="equal")
    report.write_table(table, options.out, NAME)
    report.write_figure(picture, options.out, NAME)


if __name__ == "__main__":
    main()
