"""What the tests of whole programs share."""

import jax
import numpy as np

import irflow
from irflow.api import compiling
from irflow.compiler.dialects import kernel
from irflow.compiler.ir.values import kernels_of
from irflow.compiler.kernel.legality import schedule_of
from irflow.compiler.kernel.structure import Structure
from irflow_runtime.target import NAMED_TARGETS
from tests.support import jax_text, lowered

_RANDOM = np.random.default_rng(0)


def normal(*shape):
    return _RANDOM.standard_normal(shape, np.float32)


def integers(below, *shape):
    return _RANDOM.integers(0, below, shape, np.int32)


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-3, atol=1e-3, strict=True)


def check_program(device, text, arrays, expected, target=None):
    """Compiles and runs the program, compares its results, and returns the module."""
    module = irflow.compile(text, target or device.target)
    assert_close(device.load(module)(*arrays), expected if isinstance(expected, list) else [expected])
    return module


def compile_with(text, target, choose):
    """`choose` gives the schedule of each kernel, from its `Structure`."""
    with compiling(text, target) as compilation:
        for function in kernels_of(compilation.run("bufferize")):
            function.attributes[kernel.SCHEDULE] = kernel.ScheduleAttr(choose(Structure.of(function)))
            print(function.attributes[kernel.SCHEDULE])
        return compilation.emit()


def scheduled(fn, *shapes, target=NAMED_TARGETS["gpu"], dtype=np.float32):
    """The structure and the chosen schedule of a program that is one kernel."""
    text = jax_text(fn, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    [function] = kernels_of(lowered(text, "schedule", target))
    structure = Structure.of(function)
    return structure, schedule_of(structure, target)
