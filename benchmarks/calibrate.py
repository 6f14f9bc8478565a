"""Fits the prices of `device/schedule_prices.py` to a software driver: python -m benchmarks.calibrate DEVICE.

It times random schedules near the model's choices, in processor time. The schedules of one program take turns, which
divides out the machine's changing speed. No program has the sizes of the benchmark's.
"""

import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple
from typing import NamedTuple

import jax
import numpy as np
from scipy.optimize import least_squares

import irflow
from benchmarks import workloads
from benchmarks.workloads import Workload
from irflow.api import compiling
from irflow.compiler.device.schedule_prices import CompileTerms, RunTerms, SoftwarePrices
from irflow.compiler.dialects import kernel
from irflow.compiler.dialects.kernel import Schedule
from irflow.compiler.ir.values import kernels_of
from irflow.compiler.kernel.structure import Structure
from irflow.compiler.schedule.search import Search

SAMPLES = 24
TURNS = 15
_SHARED_ERROR = 0.7
"""This share of an error that all of a program's schedules have is forgiven, since it changes no choice."""
_INERTIA = 0.1
"""Holds a price that the samples say little about near its present value."""


def _dense(m: int, k: int, n: int) -> Workload:
    inputs = [*workloads.matmul(m, k, n).inputs, np.ones(n, np.float32)]
    return Workload(f"dense {m}×{k}×{n}", lambda x, weights, bias: jax.nn.gelu(x @ weights + bias), inputs)


def _layer(side: int, inputs: int, outputs: int, window: int, stride: int = 1) -> Workload:
    """As PyTorch's vision models have it: channels first, after a norm, and with constant weights, which get packed."""
    random = np.random.default_rng(0)
    weights = random.standard_normal((outputs, inputs, window, window), np.float32)
    gain, bias = random.standard_normal((2, inputs, 1, 1), np.float32)

    def layer(x):
        return jax.lax.conv(x * gain + bias, weights, (stride, stride), "SAME", precision="highest")

    name = f"layer {window}×{window}/{stride} {side}×{side}, {inputs}→{outputs}"
    return Workload(name, layer, [np.ones((1, inputs, side, side), np.float32)])


WORKLOADS = (
    (workloads.matmul, 256, 384, 512),
    (workloads.matmul, 251, 263, 499),
    (workloads.matmul, 256, 64, 784),
    (workloads.matmul, 100, 1203, 300),
    (workloads.matmul, 8, 1536, 1536),
    (_dense, 96, 320, 1280),
    (_dense, 192, 768, 192),
    (workloads.convolution, 40, 48, 48),
    (workloads.convolution, 28, 96, 128),
    (workloads.convolution, 37, 43, 51),
    (workloads.convolution, 64, 32, 32),
    (_layer, 6, 384, 640, 3),
    (_layer, 15, 192, 192, 3),
    (_layer, 40, 48, 96, 3),
    (_layer, 30, 160, 192, 3, 2),
    (_layer, 160, 4, 64, 5, 2),
    (_layer, 7, 640, 1536, 1),
    (_layer, 6, 1536, 640, 1),
    (_layer, 13, 896, 224, 1),
    (_layer, 15, 192, 768, 1),
    (_layer, 36, 96, 384, 1),
    (workloads.attention, 6, 192, 64),
    (workloads.attention, 10, 150, 32),
    (workloads.attention, 5, 203, 57),
    (workloads.attention, 16, 256, 16),
    (workloads.matvec, 1024, 1024),
    (workloads.matvec, 1021, 1031),
    (workloads.gelu, 512, 1024),
    (workloads.gelu, 509, 1031),
    (workloads.softmax, 512, 1024),
    (workloads.softmax, 4096, 128),
    (workloads.layer_norm, 512, 768),
    (workloads.layer_norm, 509, 773),
)


class Sample(NamedTuple):
    program: str
    schedule: Schedule
    prices: SoftwarePrices
    """Those that the model uses for this kernel."""
    run: np.ndarray
    """The counts of `RunTerms`, over all subgroups."""
    nanoseconds: float
    code: np.ndarray
    compile_microseconds: float


def _candidates(structure: Structure, target: irflow.Target, rng: random.Random) -> list[Schedule]:
    """The choices for programs of few and of many kernels, and schedules a few steps from them."""
    searches = [Search(structure, target, kernels) for kernels in (1, 4, 64)]
    optima = [schedule for search in searches for schedule in search.optima()[:2]]
    found = dict.fromkeys(optima)
    for _ in range(20 * SAMPLES):
        search, schedule = rng.choice(searches), rng.choice(optima)
        for _ in range(rng.randint(1, 3)):
            schedule = rng.choice([*filter(search.is_legal, search.neighbours(schedule)[:14])] or [schedule])
        if len(found) < SAMPLES and searches[0].cost(schedule) < 1.5 * searches[0].cost(optima[0]):
            found[schedule] = None
    return list(found)


def _compiled(text: str, target: irflow.Target, schedule: Schedule) -> irflow.Module:
    with compiling(text, target) as compilation:
        [function] = kernels_of(compilation.run("bufferize"))
        function.attributes[kernel.SCHEDULE] = kernel.ScheduleAttr(schedule)
        return compilation.emit()


def _seconds(program: irflow.Program, arrays: Sequence[irflow.DeviceArray]) -> float:
    start = time.process_time()
    program(*arrays)[0].block_until_ready()
    return time.process_time() - start


def samples(device: irflow.Device, workload: Workload, rng: random.Random) -> list[Sample]:
    """Empty for a program that is several kernels on this device."""
    text = workload.text
    with compiling(text, device.target) as compilation:
        [function, *others] = kernels_of(compilation.run("bufferize"))
    if others:
        return []
    structure = Structure.of(function)
    modules = {s: _compiled(text, device.target, s) for s in _candidates(structure, device.target, rng)}
    # Two schedules may give one shader, which the driver would compile once.
    schedules = list({module.kernels[0].spirv: schedule for schedule, module in modules.items()}.values())
    arrays = [device.put(array) for array in workload.inputs]
    with ExitStack() as stack:
        programs, first_results = list[irflow.Program](), list[float]()
        for schedule in schedules:
            start = time.process_time()
            programs.append(stack.enter_context(device.load(modules[schedule])))
            _seconds(programs[-1], arrays)
            first_results.append(time.process_time() - start)
        turns = np.array([[_seconds(program, arrays) for program in programs] for _ in range(TURNS)])
    typical = np.median(turns, axis=1, keepdims=True)
    calls = np.median(turns / typical, axis=0) * typical.min()

    search = Search(structure, device.target)
    found = []
    for schedule, call, first in zip(schedules, calls, first_results, strict=True):
        subgroups = search.model.subgroups(schedule) * search.workload.workgroups(schedule)
        run, code = (
            np.sum([*map(astuple, terms)], axis=0) for terms in zip(*search.model.counts(schedule), strict=True)
        )
        timed = subgroups * run, 1e9 * call, code, 1e6 * (first - call)
        found.append(Sample(workload.name, schedule, search.model.prices, *timed))
        print(f"{workload.name}: {call * 1e3:.2f} ms, {first:.2f} s, {schedule}", flush=True)
    return found


def fit(
    counts: np.ndarray, times: np.ndarray, programs: np.ndarray, present: Sequence[float]
) -> tuple[list[float], float]:
    """Prices that minimise the relative error, and the median error between the schedules of a program."""
    same_program = programs[:, None] == programs
    mean_of_program = same_program / same_program.sum(axis=1, keepdims=True)
    # The last price is what every call or compile costs, whatever its schedule.
    counts = np.c_[counts, np.ones(len(counts))]
    start = np.log([*np.maximum(present, 0.1), times.min() / 10])

    def errors(logarithms: np.ndarray, forgiven: float) -> np.ndarray:
        error = np.log(counts @ np.exp(logarithms) / times)
        return error - forgiven * mean_of_program @ error

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        return np.r_[errors(logarithms, _SHARED_ERROR), _INERTIA * (logarithms - start)]

    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.1).x
    return [float(f"{price:.2g}") for price in np.exp(best[:-1])], statistics.median(abs(errors(best, 1)))


def report(taken: Sequence[Sample]) -> None:
    by_prices = defaultdict[SoftwarePrices, list[Sample]](list)
    for sample in taken:
        by_prices[sample.prices].append(sample)
    for present, group in by_prices.items():
        programs = np.array([sample.program for sample in group])
        print(f"\nFor {'; '.join(dict.fromkeys(programs))}:")
        slowdowns = np.array([present.rolled_stores if sample.schedule.store_run else 1 for sample in group])
        times = np.array([sample.nanoseconds for sample in group]) / slowdowns
        prices, error = fit(np.array([sample.run for sample in group]), times, programs, astuple(present.run))
        print(f"{RunTerms(*prices)}, median error {error:.0%}")
        times = np.array([sample.compile_microseconds for sample in group])
        prices, error = fit(np.array([sample.code for sample in group]), times, programs, astuple(present.compile))
        print(f"{CompileTerms(*prices)}, median error {error:.0%}")


def main() -> None:
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"
    device = irflow.Device(sys.argv[1], "kompute")
    rng = random.Random(0)
    report([sample for make, *sizes in WORKLOADS for sample in samples(device, make(*sizes), rng)])


if __name__ == "__main__":
    main()
