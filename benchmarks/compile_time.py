"""Compile time beside `iree-compile`, a cold start, and how both grow. Each figure comes from a new process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import irflow
from benchmarks import peers, workloads

COMPILE = """
import sys, time, pathlib, irflow, irflow_runtime.target
target = irflow_runtime.target.Target.from_json(sys.argv[2])
for _ in range(2):
    start = time.perf_counter()
    irflow.compile(pathlib.Path(sys.argv[1]), target, cache=False)
    print(time.perf_counter() - start)
"""
FIRST_RESULT = """
import sys, pathlib, numpy, irflow
device = irflow.Device(int(sys.argv[3]), sys.argv[4])
program = device.load(irflow.compile(pathlib.Path(sys.argv[1]), device.target))
numpy.asarray(program(*numpy.load(sys.argv[2]).values())[0])
"""


def _python(code: str, *arguments: object) -> tuple[float, str]:
    """The seconds that the process took with every cache empty, and what it printed."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"IRFLOW_CACHE_DIR": cache, "MESA_SHADER_CACHE_DISABLE": "true"}
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", code, *map(str, arguments)], env=environment, check=True, stdout=subprocess.PIPE
        )
        return time.perf_counter() - start, done.stdout.decode()


def report(device: irflow.Device, index: int, turns: int) -> None:
    target = device.target.to_json()
    with tempfile.TemporaryDirectory() as name:
        source, inputs = Path(name, "program.mlir"), Path(name, "inputs.npz")
        print("\n| compile, s | irflow, first in a process | irflow, later | iree-compile |\n|---|--:|--:|--:|")
        for workload in (make() for make in workloads.SUITES["regular"]):
            source.write_text(workload.text)
            times = []
            for _ in range(turns):
                first, later = map(float, _python(COMPILE, source, target)[1].split())
                times.append((first, later, peers.iree_compile(source, Path(name, "module.vmfb"))))
            medians = " | ".join(f"{statistics.median(side):.2f}" for side in zip(*times, strict=True))
            print(f"| {workload.name} | {medians} |", flush=True)

        encoder = workloads.encoder(6, 128, 384, 1536)
        source.write_text(encoder.text)
        np.savez(inputs, *encoder.inputs)
        cold = statistics.median(_python(FIRST_RESULT, source, inputs, index, device.runtime)[0] for _ in range(turns))
        print(f"\nThe encoder's first result, from a cold start: {cold:.1f} s")

        seconds = []
        for layers in (6, 60):
            source.write_text(workloads.encoder(layers, 128, 64, 256).text)
            seconds.append(min(float(_python(COMPILE, source, target)[1].split()[1]) for _ in range(turns)))
        print(f"Compiling 60 layers takes {seconds[1] / seconds[0]:.1f}× as long as 6, imports left out")

    for tokens in (2048, 4096):
        shape = jax.ShapeDtypeStruct((8, tokens, 64), np.float32)
        module = irflow.compile(jax.jit(workloads.attend).lower(shape, shape, shape).as_text(), device.target)
        print(f"Attention, {tokens} tokens: {module.dispatch_count} dispatch, {module.transient_bytes} transient bytes")
