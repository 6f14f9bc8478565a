"""Whether the programs of the comparison with IREE have become slower since a commit.

Each side has its own compiler and runtime, in its own process. They take short turns, so that both meet the same
machine. A process's luck with memory is worth several percent, so every round starts new ones. Fails if a row is
slower with 99% confidence. VK_DRIVER_FILES chooses the driver.
"""

import argparse
import io
import os
import pickle
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.models import MODELS
from benchmarks.speed import agrees
from benchmarks.workloads import SUITES

ROOT = Path(__file__).parents[1]
CONFIDENCE = 0.99
_MIN_TURNS = 3


class _Case(NamedTuple):
    name: str
    source: str | Path
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


class _Round(NamedTuple):
    before: float
    now: float
    ratio: float
    """The median over pairs of turns, which is steadier than `now / before`."""


class _Process:
    def __init__(self, child: subprocess.Popen[bytes]) -> None:
        assert child.stdin and child.stdout
        self._requests, self._answers = child.stdin, child.stdout

    def ask(self, method: str, *arguments: object) -> Any:
        pickle.dump((method, arguments), self._requests)
        self._requests.flush()
        return pickle.load(self._answers)


@contextmanager
def _started(tree: Path, runtime: str, cache: Path) -> Iterator[_Process]:
    packages = os.pathsep.join(str(tree / folder) for folder in (".", "runtime", "spirv"))
    environment = os.environ | {"PYTHONPATH": packages, "IRFLOW_CACHE_DIR": str(cache)}
    command = [sys.executable, "-P", ROOT / "benchmarks/timed_process.py", runtime]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        process = _Process(child)
        if (origin := process.ask("origin")) != tree:
            raise SystemExit(f"irflow was imported from {origin}, and not from {tree}")
        yield process


def _cases(suite: str) -> Iterator[_Case]:
    if suite == "models":
        yield from (_Case(name, *make()) for name, make in MODELS.items())
    else:
        for workload in (make() for make in SUITES[suite]):
            yield _Case(workload.name, workload.text, workload.inputs, [workload.expected()])


def _race(case: _Case, before: _Process, now: _Process, seconds: float) -> _Round:
    for side in (before, now):
        if not agrees(side.ask("load", case.source, case.inputs), case.expected):
            raise SystemExit(f"a result for {case.name} is wrong")
    turns: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < _MIN_TURNS or time.perf_counter() < end:
        turns.append((before.ask("turn"), now.ask("turn")))
    old_times, new_times = zip(*turns, strict=True)
    ratio = statistics.median(new / old for old, new in turns)
    return _Round(statistics.median(old_times), statistics.median(new_times), ratio)


def _rounds(cases: Sequence[_Case], options: argparse.Namespace) -> dict[str, list[_Round]]:
    rounds = defaultdict[str, list[_Round]](list)
    archive = subprocess.run(["git", "archive", options.commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "tree", filter="data")
        for _ in range(options.rounds):
            with (
                _started(folder / "tree", options.runtime, folder / "before") as before,
                _started(ROOT, options.runtime, folder / "now") as now,
            ):
                for case in cases:
                    rounds[case.name].append(_race(case, before, now, options.seconds))
    return rounds


def _report(name: str, rounds: Sequence[_Round]) -> bool:
    """Prints a row, and returns whether it is slower."""
    before, now, ratios = zip(*rounds, strict=True)
    low, high = np.exp(stats.ttest_1samp(np.log(ratios), 0).confidence_interval(CONFIDENCE))
    verdict = "slower" if low > 1 else "faster" if high < 1 else ""
    times = f"{statistics.median(before) * 1e3:.2f} | {statistics.median(now) * 1e3:.2f}"
    print(f"| {name} | {times} | {statistics.geometric_mean(ratios):.3f} | {low:.2f} to {high:.2f} | {verdict} |")
    return low > 1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regressions", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--suite", action="append", choices=(*SUITES, "models"), help="may be repeated")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the rows whose names have this text")
    parser.add_argument("--runtime", choices=("kompute", "vulkan"), default="kompute")
    parser.add_argument("--rounds", type=int, default=8, help="pairs of new processes (default: 8)")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row in each round (default: 1.5)")
    options = parser.parse_args()
    suites = options.suite or ("regular", "ragged", "decode")
    cases = [case for suite in suites for case in _cases(suite) if options.only in case.name]
    if not cases or options.rounds < 2:
        parser.error("it takes at least one row and two rounds")
    rounds = _rounds(cases, options)
    print(f"| | {options.commit}, ms | Now, ms | Ratio | {CONFIDENCE:.0%} interval | |\n|---|--:|--:|--:|--:|---|")
    slower = [name for name, results in rounds.items() if _report(name, results)]
    sys.exit(f"Slower: {'; '.join(slower)}" if slower else 0)


if __name__ == "__main__":
    main()
