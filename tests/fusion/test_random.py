"""Fused and unfused programs agree with NumPy, and every kernel keeps the code generator's contract."""

import numpy as np
import pytest
from xdsl.dialects.builtin import StringAttr

from irflow.dialects import flow
from irflow.ir.context import new_context
from irflow.ir.verify import verify
from irflow.pipeline import run_stages
from irflow.reference.evaluate import evaluate
from irflow_runtime.target import resolve_target
from tests.fusion.graphs import random_program


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(np.asarray(result), wanted, rtol=1e-3, atol=1e-3, strict=True)


def check(seed):
    module, arguments, expected = random_program(seed, dynamic=seed % 4 == 0)
    module.attributes[flow.TARGET] = StringAttr(resolve_target("portable" if seed % 3 == 0 else "cpu").to_json())
    assert_close(evaluate(module, arguments), expected)
    for stage in ("fuse", "dispatch"):
        run_stages(new_context(), module, stage, stage)
        verify(module)
        assert_close(evaluate(module, arguments), expected)


@pytest.mark.parametrize("seed", range(200))
def test_fused_equals_unfused_and_numpy(seed):
    check(seed)
