"""A few random programs. `python -m tests.differential` runs as many as are asked for."""

import pytest

from tests.differential.programs import check, trial
from tests.differential.support import SET_UPS, on_device


@pytest.mark.parametrize("seed", range(12))
def test_random_program(open_device, seed):
    driver, runtime, target = list(SET_UPS.values())[seed % len(SET_UPS)]
    device = open_device(driver, runtime)
    program = trial(seed, f64=device.target.float64 and not target)
    check(program, on_device(device, program.text, program.inputs, target))
