"""One side of `benchmarks.regressions`: a process that times programs with whichever irflow it imports.

It answers pickled requests on its standard streams, and uses only what every release exports.
"""

import pickle
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import irflow

_TURN_SECONDS = 0.03


class _Side:
    def __init__(self, runtime: str) -> None:
        self._device = irflow.Device(runtime=runtime)

    def origin(self) -> Path:
        return Path(irflow.__file__).parents[1]

    def load(self, source: str | Path, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the results of a first call."""
        self._program = self._device.load(irflow.compile(source, self._device.target))
        self._arrays = [self._device.put(array) for array in inputs]
        return [np.asarray(result) for result in self._program(*self._arrays)]

    def turn(self) -> float:
        """The median seconds of a few calls, after one that brings this side's data back into the caches."""
        self._call()
        taken = [self._call()]
        while sum(taken) < _TURN_SECONDS:
            taken.append(self._call())
        return statistics.median(taken)

    def _call(self) -> float:
        start = time.perf_counter()
        for result in self._program(*self._arrays):
            result.block_until_ready()
        return time.perf_counter() - start


def main() -> None:
    side = _Side(sys.argv[1])
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    while requests.peek():
        method, arguments = pickle.load(requests)
        pickle.dump(getattr(side, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    main()
