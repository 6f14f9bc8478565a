"""Builds the random program of a seed, and compares irflow's results with XLA's."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np

from tests.differential.steps import STEPS
from tests.differential.values import Program, is_inexact
from tests.support import QUICKLY


@dataclass(frozen=True)
class Trial:
    steps: list[str]
    text: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]
    errors: list[float]


def _run(program):
    """The names of the steps, and the results: the last few values, and some of the earlier ones."""
    steps = [program.choice(STEPS) for _ in range(program.between(2, 7))]
    for step in steps:
        step(program)
    *earlier, last = program.outputs
    return [step.__name__ for step in steps], [*(value for value in earlier if program.chance(0.6)), last]


def trial(seed, f64=False):
    """The program is drawn twice: once to learn its inputs, and once with arguments in their place."""
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        first, found = Program(seed, f64), []
        jax.eval_shape(lambda: found.extend(_run(first)))
        steps, outputs = found

        def function(*arguments):
            return [value.array for value in _run(Program(seed, f64, arguments))[1]]

        lowered = jax.jit(function, keep_unused=True).lower(*first.inputs)
        expected = [np.asarray(result) for result in lowered.compile(QUICKLY)(*first.inputs)]
    return Trial(steps, lowered.as_text(), first.inputs, expected, [value.error for value in outputs])


def check(trial, results):
    assert len(results) == len(trial.expected)
    for number, (got, expected, error) in enumerate(zip(results, trial.expected, trial.errors, strict=True)):
        got, label = np.asarray(got), f"result {number} after {', '.join(trial.steps)}"
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), label
        if is_inexact(got.dtype):
            wide = np.complex128 if got.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), expected.astype(wide), 0, error, err_msg=label)
        else:
            np.testing.assert_array_equal(got, expected, label)
