"""The GPU model's counting and prices. What needs JAX's CUDA compiler is in tests/gpu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

from experiments.gpu_model.__main__ import main
from experiments.gpu_model.costs import Cost
from experiments.gpu_model.loops import Sites, Trips
from experiments.gpu_model.program import Structure, longest_chain

LOOPS = """
%body (p: f32[250]) -> f32[250] {
  %p = f32[250]{0} parameter(0)
  ROOT %copy = f32[250]{0} copy(%p)
}
%test (p: f32[250]) -> pred[] {
  %p = f32[250]{0} parameter(0)
  ROOT %flag = pred[] fusion(), kind=kLoop, calls=%true
}
%true () -> pred[] {
  ROOT %true = pred[] constant(true)
}
%outer (p: f32[250]) -> f32[250] {
  %p = f32[250]{0} parameter(0)
  ROOT %fixed = f32[250]{0} while(%p), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"5"}}
}
ENTRY %main (p: f32[250]) -> f32[250] {
  %p = f32[250]{0} parameter(0)
  ROOT %open = f32[250]{0} while(%p), condition=%test, body=%outer, metadata={op_name="jit(f)/vmap(site_0)/while"}
}
"""  # noqa: E501


def total(text, trips=None, thunks=""):
    found = Cost()
    for cost in Structure("f", text, thunks, ["a loop"]).costs(trips or Trips()).values():
        found.add(cost)
    return found


def fused(*lines, thunks=""):
    """Return the cost of a fusion whose inputs are a large table and 100 numbers."""
    inputs = ["%table = f32[1000,1000]{1,0} parameter(0)", "%index = s32[100]{0} parameter(1)"]
    call = "ROOT %fusion = f32[] fusion(%table, %index), kind=kLoop, calls=%fused"
    inner, outer = ("\n  ".join(["{", *inputs, *rest]) for rest in (lines, [call]))
    return total(f"%fused () {inner}\n}}\nENTRY %main () {outer}\n}}", thunks=thunks)


def test_only_a_loop_of_unknown_length_waits():
    trips = Trips()
    trips.entries[0], trips.bodies[0, 0] = 1, 3
    cost = total(LOOPS, trips)
    assert (cost["waits"], cost["launches"]) == (4, 4 + 3 * 5)
    assert cost.seconds == pytest.approx(4 * 20e-6 + 19 * 4e-6 + (15 * 2000 + 4) / 2.5e12)


def test_a_loop_whose_trips_were_not_counted_is_refused():
    with pytest.raises(NotImplementedError, match="trips"):
        total(LOOPS.replace("site_0", "other"))


def test_at_most_132_blocks_run_at_once_and_large_ones_take_longer():
    assert longest_chain([10] * 132) == 10 and longest_chain([10] * 133) == 20
    assert longest_chain([30, *[10] * 200]) == 30
    cost = total(LOOPS, Trips(kernels=[(128, [100, 7]), (2048, [50])]))
    assert cost["steps"] == 150 and cost.parts()["steps"] == pytest.approx(200 * 2.5e-6)


@pytest.mark.parametrize(
    ("result", "nbytes"),
    [
        ("f32[1000,1000]{1,0} negate(%table)", 8_000_000),
        ("f32[2,1000]{1,0} slice(%table), slice={[0:2], [0:1000]}", 16_000),
        ("f32[100,1000]{1,0} gather(%table, %index), slice_sizes={1,1000}", 800_400),
        # Each lone element takes a sector of 32 bytes.
        ("f32[100]{0} gather(%table, %index), slice_sizes={1,1}", 3200 + 800),
        ("f32[1000,1000]{1,0} dynamic-update-slice(%table, %index)", 800),
        ("f32[1000,1000]{1,0} scatter(%table, %index, %index), inserted_window_dims={0,1}", 6800),
    ],
)
def test_an_operation_is_charged_for_what_it_touches(result, nbytes):
    assert fused(f"ROOT %result = {result}")["memory_bytes"] == nbytes


def test_products_and_float64_are_priced():
    product = "ROOT %dot = f32[1000,1000]{1,0} dot(%table, %table), lhs_contracting_dims={1}"
    assert fused(product)["product_flops"] == 2e9
    single, double = (fused(f"ROOT %x = {t}[1000,1000] convert(%table)") for t in ("s32", "f64"))
    assert double["other_flops"] == 2 * single["other_flops"] > 0


def test_a_sort_takes_a_launch_for_each_pass():
    sort = "ROOT %sort.2 = f32[1000,1000]{1,0} sort(%table), dimensions={1}"
    cost = fused(sort, thunks="sort_2 sort_2__1 sort_2__2 sort_21")
    assert (cost["launches"], cost["memory_bytes"]) == (3, 3 * 8e6)


def test_trips_are_counted_through_nested_programs():
    def halved(x):
        return lax.while_loop(lambda x: x > 1, lambda x: x // 2, x)

    def function(numbers):
        return lax.map(lambda x: lax.cond(x > 4, jax.jit(halved), jnp.negative, x), numbers)

    numbers = np.int32([8, 3, 32])
    sites = Sites(jax.make_jaxpr(function)(numbers), counts=True)
    (result,) = jax.jit(jaxpr_as_fun(sites.program))(numbers)
    jax.effects_barrier()
    assert result.tolist() == [1, -3, 1]
    assert sites.trips.entries == {0: 3, 1: 2}
    assert sites.trips.bodies == {(0, 0): 1, (0, 1): 2, (1, 0): 3 + 5}


@pytest.mark.parametrize(
    ("case", "message"), [("a9a", "--data"), ("nothing", "No case"), ("smo-small", "is not an")]
)
def test_a_case_that_cannot_be_estimated_is_refused(case, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main([case, "--data", str(tmp_path)])
    assert message in capsys.readouterr().err
