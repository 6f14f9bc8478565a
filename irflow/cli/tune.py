"""`irflow tune`."""

import argparse

from irflow.cli.request import Request
from irflow.cli.streams import duration, print_table
from irflow.tuning import tune


def tune_command(options: argparse.Namespace) -> None:
    request = Request(options, runs=True)
    request.require_program("tuning")
    records = tune(
        request.source, request.device, options.seconds, options.output, options.function, options.demote_f64
    )
    rows = [(r.kernel, duration(r.before), duration(r.after), f"{r.before / max(r.after, 1e-9):.2f}x") for r in records]
    print_table(("Kernel", "Before", "After", "Speed-up"), rows, numeric=True)
