"""Shows on a terminal that slow work is going on. Quick work, and any work in a pipe, prints nothing."""

import sys
import threading
import time
from typing import Self

DELAY = 1.5
"""Seconds before anything is shown."""
REFRESH = 0.25
_LINE = threading.Lock()
"""Held by the outermost work, which is the only one shown."""


class Progress:
    """A bar of `total` steps, or just a clock. A thread draws it, so that it moves during one long step."""

    def __init__(self, description: str, total: int | None = None) -> None:
        self._description, self._total = description, total
        self._begun, self._step = 0, ""
        self._finished = threading.Event()
        self._painter = threading.Thread(target=self._paint, daemon=True)

    def begin(self, step: str) -> None:
        self._begun, self._step = self._begun + 1, step

    def reach(self, done: int) -> None:
        self._begun = done + 1

    def __enter__(self) -> Self:
        if _on_terminal() and _LINE.acquire(blocking=False):
            self._painter.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        if self._painter.ident is not None:
            _LINE.release()
            self._painter.join()

    def _paint(self) -> None:
        start = time.time()
        if self._finished.wait(DELAY):
            return
        from tqdm import tqdm

        layout = "{desc} {bar:20} {elapsed}{postfix}" if self._total else "{desc} {elapsed}"
        with tqdm(desc=self._description, total=self._total, bar_format=layout, leave=False) as bar:
            bar.start_t = start
            while not self._finished.is_set():
                bar.n = max(self._begun - 1, 0)
                bar.set_postfix_str(self._step)
                self._finished.wait(REFRESH)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False
