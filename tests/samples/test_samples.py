import re
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.spatial
import scipy.special
from numpy.testing import assert_allclose
from PIL import Image

import irflow
from samples import demo, simulate, train

SAMPLES = Path(demo.__file__).parent
PROGRAMS = {
    "dense": (lambda x, w, bias: np.maximum(x @ w + bias, 0), [(64, 128), (128, 32), (32,)]),
    "distances": (lambda a, b: scipy.spatial.distance.cdist(a, b, "sqeuclidean"), [(5, 3), (7, 3)]),
    "softmax": (lambda x: scipy.special.softmax(x, 1), [(256, 1000)]),
    "transformer_block": (jax.jit(demo.block), [(128, 384), (384, 1152), (384, 384), (384, 1536), (1536, 384)]),
}


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.mlir")), ids=lambda path: path.stem)
def test_programs(device, path):
    expected, shapes = PROGRAMS[path.stem]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) / 10 for shape in shapes]
    [result] = device.load(irflow.compile(path, device.target))(*arrays)
    assert_allclose(result, expected(*arrays), rtol=1e-4, atol=1e-5)


def test_demo(printed):
    assert re.search(r"^check +ok", printed(demo), re.M)


def test_training_separates_the_spirals(printed):
    assert float(re.search(r"new points: ([\d.]+)%", printed(train, "--steps", 100))[1]) > 95


def test_the_picture_is_the_one_that_jax_computes(printed, tmp_path, monkeypatch):
    printed(simulate, tmp_path / "ours.png", "--size", 40, "--steps", 200)
    for name in ("advance", "colours"):
        on_cpu = jax.jit(getattr(simulate, name).__wrapped__)
        monkeypatch.setattr(simulate, name, lambda x, on_cpu=on_cpu: on_cpu(jax.tree.map(np.asarray, x)))
    printed(simulate, tmp_path / "theirs.png", "--size", 40, "--steps", 200)
    ours, theirs = (np.asarray(Image.open(tmp_path / f"{name}.png"), int) for name in ("ours", "theirs"))
    assert theirs.std() > 20
    assert_allclose(ours, theirs, atol=1)
