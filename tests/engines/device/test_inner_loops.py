"""Which inner loop a card gets, and that the plain ones agree."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest

from jaxsmo.engines.device import blocks, target
from tests.spies import spy


@dataclass(eq=False)
class Card:
    compute_capability: str
    device_kind: str = "NVIDIA H100"


@pytest.fixture
def loop_on(monkeypatch):
    """Return the inner loop of an attached card, whose check runs on the CPU."""
    cpu = jax.devices("cpu")[0]
    monkeypatch.delenv(target.PLAIN_LOOP, raising=False)
    monkeypatch.setattr(target, "pallas_agrees", lambda card: blocks.pallas_agrees(cpu))

    def inner(capability):
        card = Card(capability)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "local_devices", lambda: [card])
            return target.target_for("gpu", card.device_kind).inner

    return inner


def with_kernel(monkeypatch, change):
    """Stand in for both loops, with a kernel whose answer is a `change` of the plain loop's."""

    def solve(sets, inner):
        beta = sets.problem.upper
        return change(beta) if inner == "launched" else beta, sets.goal.max_steps

    monkeypatch.setattr(blocks, "solve_blocks", solve)


def refusing(beta):
    raise NotImplementedError("Mosaic cannot lower this.")


def test_a_card_that_passes_the_check_gets_the_kernel(monkeypatch, loop_on):
    with_kernel(monkeypatch, lambda beta: beta)
    assert loop_on("9.0") == "launched"


@pytest.mark.parametrize("change", [refusing, lambda beta: 0.9 * beta, lambda beta: np.nan * beta])
def test_a_failed_check_warns_and_leaves_the_plain_loop(monkeypatch, loop_on, change):
    with_kernel(monkeypatch, change)
    with pytest.warns(UserWarning, match="failed its check"):
        assert loop_on("9.0") == "counted"


def test_other_cards_get_the_plain_loop_without_a_check(monkeypatch, loop_on):
    checks = spy(monkeypatch, blocks, "pallas_agrees")
    assert {loop_on(capability) for capability in ("7.5", "12.1", "gfx942", "")} == {"counted"}
    monkeypatch.setenv(target.PLAIN_LOOP, "1")
    assert loop_on("9.0") == "counted" and not checks


def test_the_counted_loop_gives_the_tested_loops_answer():
    trial, solve = blocks._trial(), jax.jit(blocks.solve_blocks, static_argnums=1)
    with jax.enable_x64(True):
        (counted, steps), (tested, _) = (
            jax.device_get(solve(trial, i)) for i in ("counted", "tested")
        )
    assert 100 < steps[0] < trial.goal.max_steps[0]
    # Each is within its goal of the optimum, but rounding may lead them there by other pairs.
    np.testing.assert_allclose(
        counted @ trial.K[0], tested @ trial.K[0], atol=2 * trial.goal.floor[0]
    )
