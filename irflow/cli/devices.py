"""`irflow devices`."""

import argparse

from irflow.cli.streams import print_table
from irflow_runtime import devices


def devices_command(_: argparse.Namespace) -> None:
    rows = [
        (
            f"{d.index}{' (default)' * d.default}",
            d.name,
            d.kind,
            d.driver,
            d.vulkan_version,
            ", ".join(d.runtimes) or "none",
        )
        for d in devices()
    ]
    print_table(("Index", "Name", "Kind", "Driver", "Vulkan", "Runtimes"), rows)
