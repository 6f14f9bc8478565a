import io
import sys
import threading

import numpy as np
import pytest

import irflow
from irflow_runtime import progress
from tests.programs import ADD


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.isatty, self.drawn = lambda: terminal, threading.Event()

    def write(self, text):
        if "fuse" in text:
            self.drawn.set()
        return super().write(text)


def test_slow_work_shows_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal=True))
    monkeypatch.setattr(progress, "DELAY", 0)
    with progress.Progress("compiling", total=3) as bar:
        bar.begin("fuse")
        assert stream.drawn.wait(60)
    assert "compiling" in stream.getvalue()


def test_only_the_outermost_work_is_shown(monkeypatch, device):
    monkeypatch.setattr(sys, "stderr", Stream(terminal=True))
    shown = []
    monkeypatch.setattr(progress.Progress, "_paint", lambda self: shown.append(self._description))
    x = np.ones((2, 2), np.float32)
    program = device.load(module := irflow.compile(ADD, cache=False))
    program(x, program(x, x)[0])
    with progress.Progress("tuning"):
        device.load(module)(x, x)
    assert shown == ["compiling", "loading", "first call", "tuning"]


@pytest.mark.parametrize(("terminal", "delay"), [(False, 0), (True, 600)])
def test_quick_work_and_pipes_are_silent(monkeypatch, terminal, delay):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(progress, "DELAY", delay)
    with progress.Progress("compiling", total=3) as bar:
        bar.begin("fuse")
    assert not stream.getvalue()
