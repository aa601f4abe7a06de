import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsmo.core.update import move_pair


def move(beta, room, slope, curvature):
    with jax.enable_x64():
        i, j, upper, lower = map(jnp.float64, (*beta, beta[0] + room[0], beta[1] - room[1]))
        slope, curvature = jnp.float64(slope), jnp.float64(curvature)
        moved = move_pair(i, j, upper_i=upper, lower_j=lower, slope=slope, curvature=curvature)
        return [float(value) for value in moved], float(upper), float(lower)


@settings(max_examples=100)
@given(
    beta=st.tuples(st.floats(-5, 5), st.floats(-5, 5)),
    room=st.tuples(st.floats(1e-3, 5), st.floats(1e-3, 5)),
    slope=st.floats(1e-3, 5),
    curvature=st.sampled_from([-2.0, 0.0, 1e-9, 0.3, 40.0]),
)
def test_the_move_is_the_best_on_its_segment(beta, room, slope, curvature):
    (i, j, shift), upper, lower = move(beta, room, slope, curvature)
    shifts = np.r_[np.linspace(0, min(room), 200), shift]
    changes = curvature * shifts**2 / 2 - slope * shifts
    assert changes[-1] <= changes.min() + 1e-9
    assert i <= upper and j >= lower and i + j == pytest.approx(sum(beta), abs=1e-12)
    assert curvature > 0 or i == upper or j == lower
