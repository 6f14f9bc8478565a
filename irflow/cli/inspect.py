"""`irflow inspect`."""

import argparse

from irflow.cli.request import Request
from irflow.cli.streams import counted, note, print_table, write
from irflow_runtime.module import Module


def inspect_command(options: argparse.Namespace) -> None:
    request = Request(options)
    if request.is_artifact:
        return _describe_artifact(request.module)
    from irflow import report
    from irflow.pipeline import STAGES

    with request.compilation() as compilation:
        history = report.Compilation(options.source, None, request.target)
        for stage in STAGES:
            history.record(stage, compilation.run(stage))
        history.module = compilation.emit()
    for message in compilation.warnings:
        note(f"warning: {message}")
    write(options.html, report.text_report(history) if options.html is None else report.html_report(history))


def _describe_artifact(module: Module) -> None:
    constants = sum(pool.size for pool in module.program.constants)
    print(module)
    print(
        f"{counted(module.dispatch_count, 'dispatch')}, {module.transient_bytes:,} transient bytes, "
        f"{constants:,} bytes of constants"
    )
    rows = [(k.name, "x".join(map(str, k.workgroup_size)), len(k.operands), len(k.spirv)) for k in module.kernels]
    print_table(("Kernel", "Workgroup", "Operands", "SPIR-V bytes"), rows, numeric=True)
