"""`irflow run`."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from irflow.cli.arrays import Array, arguments_for, check_output, print_results, save_results
from irflow.cli.request import Request
from irflow.cli.streams import note
from irflow.progress import Progress
from irflow_runtime.dtypes import type_text
from irflow_runtime.errors import ExecutionError

TOLERANCES = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-3, "float64": 1e-9}
"""Relative to an element's size plus its neighbours' typical size, since sums are reordered and may cancel."""


def run_command(options: argparse.Namespace) -> None:
    request = Request(options, runs=True)
    ports = request.module.program
    if options.output is not None:
        check_output(options.output, len(ports.results))
    arguments = arguments_for(ports.arguments, options)
    program = request.load()
    with Progress("running"):
        results = [np.asarray(result) for result in program(*arguments)]
    if options.check:
        _check(request, arguments, results)
    if options.output is None:
        print_results(results)
    else:
        save_results(options.output, results)


def _check(request: Request, arguments: Sequence[Any], results: Sequence[Array]) -> None:
    from irflow.reference.evaluate import evaluate

    with request.compilation() as compilation:
        unfused = compilation.run("lower")
    with Progress("checking"):
        expected = evaluate(unfused, arguments)
    for number, (got, want) in enumerate(zip(results, expected, strict=True)):
        if difference := mismatch(got, want):
            raise ExecutionError(f"check failed: result {number} {difference}")
    note("check passed: the results match NumPy's")


def mismatch(got: Array, want: Array) -> str | None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"is {type_text(got.dtype.name, got.shape)}, but NumPy's is {type_text(want.dtype.name, want.shape)}"
    if want.dtype.kind in "biu":
        wrong = got != want
    else:
        tolerance, wide = TOLERANCES[np.real(want).dtype.name], np.complex128 if want.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            sizes = np.abs(want.astype(wide))
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            floor = max(tolerance * float(np.median(sizes)) if sizes.size else 0, float(np.finfo(np.float32).tiny))
            wrong = ~np.isclose(got.astype(wide), want.astype(wide), tolerance, floor, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"differs in {np.count_nonzero(wrong)} of {want.size} elements: "
        f"at {list(first)} the device gives {got[first]} and NumPy {want[first]}"
    )
