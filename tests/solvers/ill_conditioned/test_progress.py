import numpy as np

from jaxsmo.solvers.ill_conditioned.progress import Progress


def after(gains):
    progress = Progress(100, None, 0)
    for gain in gains:
        progress.record(256, 10, gap=1.0, gain=gain)
    return progress


def test_gains_that_are_as_often_losses_end_in_a_stall():
    assert after(np.random.default_rng(0).normal(size=70)).has_stalled


def test_small_steady_gains_after_a_loss_are_progress():
    assert not after([-1.0] + [1e-3] * 200).has_stalled
