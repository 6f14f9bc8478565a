"""Runs random JAX programs on a device and compares the results with XLA's.

python -m tests.differential --count 2000
"""

import argparse
import sys
from pathlib import Path

import jax

import irflow
from tests.differential.programs import check, trial
from tests.differential.support import on_device

parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__.splitlines()[0])
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--device")
parser.add_argument("--runtime")
parser.add_argument("--target", help="compile for this target, not the device's own")
parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each failing program here")
options = parser.parse_args()

device = irflow.Device(options.device, runtime=options.runtime)
failures = 0
for seed in range(options.first, options.first + options.count):
    program = None
    try:
        program = trial(seed, f64=device.target.float64 and not options.target)
        check(program, on_device(device, program.text, program.inputs, options.target))
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
        if options.save and program:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{seed}.mlir").write_text(program.text)
    if seed % 100 == 99:
        print(f"up to seed {seed}: {failures} failed", file=sys.stderr, flush=True)
        jax.clear_caches()
print(f"{options.count - failures} of {options.count} programs agree with XLA")
sys.exit(failures > 0)
