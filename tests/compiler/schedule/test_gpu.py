"""GPU schedules, judged from their index maps and run on the software drivers."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import irflow
from irflow.compiler.dialects.kernel import INNER, Schedule
from irflow.compiler.schedule.metrics import measure
from irflow.compiler.schedule.search import Search
from irflow_runtime.target import NAMED_TARGETS, MatrixType
from tests.compiler.jax_programs import (
    assert_matches,
    grouped_attention,
    half,
    half_product,
    integer_product,
    layer_norm,
    normal,
    small_integers,
)
from tests.compiler.support import compile_with, scheduled
from tests.support import jax_text

GPU = NAMED_TARGETS["gpu"]


def test_figures_of_known_access_patterns():
    """32 lanes that each move one float touch 4 sectors along a row, and 32 down a column."""
    structure, _ = scheduled(lambda x, y: x + y, (512, 512), (512,))
    along = Schedule((1, 32), (1, 1), (1, 1), (0, 1, INNER), 1, (-1,), ((),))
    figures = measure(structure, along, GPU)
    assert (figures.transactions, figures.efficiency) == (4, 1)
    assert measure(structure, replace(along, workitems=(32, 1)), GPU).transactions == pytest.approx((32 + 1 + 32) / 3)
    structure, _ = scheduled(jnp.matmul, (512, 512), (512, 512))
    tiled = Schedule((16, 16), (4, 4), (4, 4), (0, 1, INNER), 1, (-1, -1), ((1,), ()))
    assert measure(structure, tiled, GPU).fmas_per_load == 16 / 8
    assert measure(structure, replace(tiled, promote=8), GPU).fmas_per_load == 64 * 64 / 128


def convolution(layout):
    return lambda x, w: jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (jnp.matmul, [(2048, 2048), (2048, 2048)]),
        (lambda a, b: a @ b.T, [(2048, 2048), (2048, 2048)]),
        (lambda a, b: a.T @ b, [(2048, 2048), (2048, 2048)]),
        (jnp.matmul, [(2039, 2053), (2053, 2027)]),
        (convolution(("NHWC", "HWIO", "NHWC")), [(16, 56, 56, 64), (3, 3, 64, 64)]),
        (convolution(("NCHW", "OIHW", "NCHW")), [(16, 64, 56, 56), (64, 64, 3, 3)]),
    ],
)
def test_contractions_reuse_shared_tiles(fn, shapes):
    figures = measure(*scheduled(fn, *shapes), GPU)
    assert figures.fmas_per_load >= 16
    assert 0 < figures.shared_bytes <= GPU.max_shared_bytes
    assert figures.bank_conflicts == 0


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, b: jax.nn.gelu(x + b), [(4096, 4096), (4096,)]),
        (lambda x, b: jax.nn.gelu(x + b), [(4093, 4099), (4099,)]),
        (jax.nn.softmax, [(4096, 4096)]),
        (layer_norm, [(8192, 768)]),
        (jnp.matmul, [(4096, 4096), (4096,)]),
        (jnp.matmul, [(4096,), (4096, 4096)]),
        (lambda x: x.sum(0), [(4096, 4096)]),
        (jnp.transpose, [(4096, 4096)]),
    ],
)
def test_streaming_kernels_are_coalesced(fn, shapes):
    structure, schedule = scheduled(fn, *shapes)
    assert measure(structure, schedule, GPU).efficiency >= 0.9
    assert np.prod(schedule.workitems) * schedule.inner_workitems >= 64


@pytest.mark.parametrize("target", ["gpu", "portable"])
def test_a_promoted_product_is_right(target, any_device):
    arrays = normal(256, 130), normal(130, 250)
    module = irflow.compile(jax_text(jnp.matmul, *arrays), target)
    assert module.kernels[0].shared_bytes > 0
    assert_matches(any_device.load(module)(*arrays), jnp.matmul, arrays)


@pytest.mark.parametrize("shape", [(16, 16, 16), (16, 8, 16), (8, 8, 8)])
def test_half_products_use_the_devices_matrix_shape(shape):
    target = replace(GPU, float16=True, storage16=True, cooperative_matrices=(shape,))
    target = replace(target, subgroup_sizes=(32,), max_subgroups=32)
    _, schedule = scheduled(half_product, (1024, 1024), (1024, 1024), target=target, dtype=np.float16)
    assert schedule.matrix == shape


def cheapest_with_matrices(structure, target):
    """With subgroups of only 8, the search itself may prefer scalars."""
    search = Search(structure, target)
    seeds = [seed for seed in search.model.candidates if seed.matrix]
    seeds += [replace(seed, promote=seed.matrix[2]) for seed in seeds]
    return min(filter(search.is_legal, map(search.model.adapt, seeds)), key=search.cost)


@pytest.mark.parametrize(("dtype", "wide"), [(np.float16, np.float32), (np.int8, np.int32)])
def test_factors_that_the_program_widens_reach_the_matrix_units(dtype, wide):
    name = np.dtype(dtype).name
    matrices = (MatrixType(16, 16, 16, name, name, np.dtype(wide).name),)
    target = replace(GPU, float16=True, storage16=True, storage8=True, keeps_subnormals16=True)
    target = replace(target, matrix_types=matrices, subgroup_sizes=(32,), max_subgroups=32)
    shapes = [(1024, 1024)] * 2
    _, schedule = scheduled(lambda a, b: a.astype(wide) @ b.astype(wide), *shapes, target=target, dtype=dtype)
    assert schedule.matrix == (16, 16, 16)


def check_cooperative_matrices():
    device = irflow.Device(runtime="vulkan")
    cases = [(half_product, [half(m, k), half(k, n)], 2e-5) for m, k, n in ((256, 128, 256), (250, 131, 243))]
    cases.append((grouped_attention, [half(150, 2, 2, 32), half(150, 2, 32), half(150, 2, 32)], 3e-3))
    cases.append((integer_product, [small_integers(70, 130), small_integers(130, 90)], 0))
    target = replace(device.target, software=False)
    for fn, arrays, tolerance in cases:
        module = compile_with(jax_text(fn, *arrays), target, partial(cheapest_with_matrices, target=target))
        [kernel] = module.kernels
        assert kernel.matrices
        assert_matches(device.load(module)(*arrays), fn, arrays, tolerance)


@pytest.mark.ci
def test_cooperative_matrices_on_lavapipe_26(validated_lavapipe26):
    code = "from tests.compiler.schedule.test_gpu import check_cooperative_matrices as check; check()"
    subprocess.run([sys.executable, "-c", code], env=validated_lavapipe26, check=True, cwd=Path(__file__).parents[3])


@pytest.mark.parametrize(("dtype", "feature"), [(np.float16, "storage16"), (np.int8, "storage8")])
def test_narrow_elements_use_native_storage_where_there_is_some(dtype, feature, open_device):
    x = (9 * normal(13, 7)).astype(dtype)
    for runtime in ("vulkan", "kompute"):
        device = open_device("llvmpipe", runtime)
        module = irflow.compile(jax_text(lambda x: x.T + x.T, x), replace(device.target, software=False))
        assert (feature in module.kernels[0].features) == (runtime == "vulkan")
        np.testing.assert_array_equal(np.asarray(device.load(module)(x)[0]), x.T + x.T)
