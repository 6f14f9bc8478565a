"""The `irflow` command."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from irflow.cli.options import parse
from irflow.cli.streams import note
from irflow_runtime.errors import Error

BROKEN_PIPE = 141
"""The status that a shell reports for a process killed by SIGPIPE."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Without `arguments`, this is the whole process, and takes them from the command line."""
    if arguments is None:
        arguments = sys.argv[1:]
        # Collecting while xDSL is imported, and again on exit, would be a third of a small compile.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # The shell closed it.
            setattr(sys, name, io.TextIOWrapper(io.BytesIO(), errors="backslashreplace"))
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            options = parse(arguments)
            options.command(options)
        sys.stdout.flush()
    except Error as error:
        note(f"error: {error}")
    except MemoryError:
        note("error: this machine is out of memory")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return BROKEN_PIPE
    except OSError as error:
        _discard_output()
        note(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error.strerror or error}")
    except Exception as error:
        if os.environ.get("IRFLOW_TRACEBACK"):
            raise
        note(f"internal error: {type(error).__name__}: {error}")
        note("this is a bug in irflow; IRFLOW_TRACEBACK=1 shows where")
    else:
        return 0
    return 1


def _discard_output() -> None:
    """Python flushes the standard output as it exits, and would complain if that failed again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
