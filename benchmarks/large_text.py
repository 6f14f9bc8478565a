"""Compiles a text of hundreds of megabytes, nearly all weights, and reports time and peak memory.

    python -m benchmarks.large_text [--megabytes 500]

The targets are 60 s for 500 MB, and a peak below three times the file.
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import irflow

WIDTH = 1024
ROW, MATRIX = f"tensor<8x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"


def write_program(path: Path, megabytes: int, inline: bool) -> None:
    """A stack of dense layers, each with 8 MB of hexadecimal weights. One name is outside Latin-1."""
    layers = range(max(1, round(megabytes * 1e6 / (8 * WIDTH * WIDTH))))
    rng = np.random.default_rng(0)

    def weights() -> str:
        return rng.standard_normal((WIDTH, WIDTH), np.float32).tobytes().hex().upper()

    with path.open("w", encoding="utf-8") as file:
        file.write(f'func.func @main(%x0: {ROW} {{name = "入力"}}) -> {ROW} {{\n')
        for n in layers:
            literal = f'dense<"0x{weights()}">' if inline else f"dense_resource<w{n}>"
            file.write(f"  %w{n} = stablehlo.constant {literal} : {MATRIX}\n")
            file.write(f"  %y{n} = stablehlo.dot %x{n}, %w{n} : ({ROW}, {MATRIX}) -> {ROW}\n")
            file.write(f"  %x{n + 1} = stablehlo.tanh %y{n} : {ROW}\n")
        file.write(f"  return %x{len(layers)} : {ROW}\n}}\n")
        if not inline:
            file.write("{-#\n  dialect_resources: { builtin: {\n")
            file.writelines(f'    w{n}: "0x04000000{weights()}"{"," * (n != layers[-1])}\n' for n in layers)
            file.write("  } }\n#-}\n")


def measure(path: Path) -> tuple[float, int]:
    """Seconds, and this process's peak resident bytes."""
    start = time.perf_counter()
    irflow.compile(path, cache=False).save(path.with_suffix(".irfb"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    megabytes = parser.parse_args().megabytes
    print("| Weights | File | Compile and save | Peak memory |\n|---|---|---|---|")
    for inline, label in ((False, "`dense_resource`"), (True, "inline hexadecimal")):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            path = Path(folder, "large.mlir")
            write_program(path, megabytes, inline)
            seconds, peak = fresh.submit(measure, path).result()
            size = path.stat().st_size
            print(f"| {label} | {size / 1e6:.0f} MB | {seconds:.1f} s | {peak / size:.2f}× the file |")


if __name__ == "__main__":
    main()
