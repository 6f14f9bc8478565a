"""What the cost model of the software drivers counts, against counts made by hand, and what its search reaches."""

import jax
import jax.numpy as jnp
import pytest

from irflow.compiler.dialects.kernel import INNER, Schedule
from irflow.compiler.schedule.search import Search
from irflow_runtime.target import NAMED_TARGETS
from tests.compiler.support import scheduled

CPU = NAMED_TARGETS["cpu"]


def search_of(fn, *shapes):
    return Search(scheduled(fn, *shapes, target=CPU)[0], CPU)


def attend(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


@pytest.mark.parametrize(
    ("fn", "shapes", "reuses"),
    [
        (jnp.matmul, [(64, 48), (48, 80)], True),
        (attend, [(96, 24)] * 3, True),
        (jnp.matmul, [(64, 48), (48,)], False),
        (jnp.outer, [(64,), (48,)], False),
        (jax.nn.softmax, [(64, 48)], False),
    ],
)
def test_only_a_kernel_that_reuses_every_load_has_the_prices_of_products(fn, shapes, reuses):
    assert search_of(fn, *shapes).workload.reuses_loads == reuses


@pytest.mark.parametrize(("workitems", "scattered"), [((1, 8), 0), ((8, 1), 48)])
def test_lanes_down_a_column_are_scattered(workitems, scattered):
    model = search_of(jnp.matmul, (64, 48), (48, 80)).model
    (run, _), _ = model.counts(Schedule(workitems, (1, 1), (1, 1), (0, 1, INNER), 1, (-1, -1), ((1,), ())))
    assert (run.gathers, run.broadcasts, run.scattered) == (48, 48, scattered)


def test_each_key_waits_for_the_steps_of_its_score():
    search = search_of(attend, *[(96, 24)] * 3)
    for keys_at_once in (1, 4):
        schedule = Schedule((8, 1), (1, 24), (1, 24), (0, 1, INNER), 1, (-1, -1), ((keys_at_once,), ()))
        (run, _), _ = search.model.counts(schedule)
        assert run.chained_steps == 96 // keys_at_once * 24


def test_overlapping_windows_share_their_inputs_arithmetic():
    work = search_of(lambda x, w: jax.lax.conv(abs(x), w, (1,), "VALID"), (1, 5, 42), (16, 5, 3)).workload.phases[0]
    assert work.extents == (16, 40, 3, 5)
    _, size = work.instructions([1, 8, 3, 1], [1, 1, 1, 5])
    assert size == 8 * 3 + (8 + 2)


def test_a_narrow_convolution_slides_its_window():
    """Unrolling the window pays only with neighbours in registers, and those pay little without it."""
    shapes = (1, 256, 9, 9), (256, 256, 3, 3)
    _, schedule = scheduled(lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID", precision="highest"), *shapes, target=CPU)
    _, rows, columns = schedule.registers
    _, row_taps, column_taps = schedule.unroll[0]
    assert (rows > 1 and row_taps == 3) or (columns > 1 and column_taps == 3)


def test_one_workgroup_can_cover_a_short_loop():
    model = search_of(jnp.add, (500, 67), (67,)).model
    one_subgroup = Schedule((1, 8), (1, 1), (1, 1), (0, 1, INNER), 1, (-1,), ((),))
    assert (1, 72) in [schedule.workitems for schedule in model.moves(one_subgroup)]
