"""Errors that point at the user's op, file and line."""

from collections.abc import Iterator
from typing import cast

from xdsl.dialects.builtin import ArrayAttr, CallSiteLoc, FileLineColLoc, FusedLoc, ModuleOp, NameLoc, StringAttr
from xdsl.ir import Attribute, Operation

from irflow_runtime.errors import CompileError

_WARNINGS = "flow.warnings"


def origins(location: Attribute, name: str = "") -> Iterator[tuple[str, FileLineColLoc]]:
    """The source ops that a location stands for: each one's name and position.

    Import gives every op a `NameLoc` of its own name around its position in the text.
    """
    if isinstance(location, FileLineColLoc):
        yield name, location
    elif isinstance(location, NameLoc):
        label, inner = location.parameters
        yield from origins(inner, name or getattr(label, "data", ""))
    elif isinstance(location, CallSiteLoc):
        yield from origins(location.parameters[0], name)
    elif isinstance(location, FusedLoc):
        for part in cast(ArrayAttr[Attribute], location.locations):
            yield from origins(part, name)


def describe(op: Operation) -> str:
    """`file:line:column: op`, for the source op that `op` came from."""
    for name, at in origins(op.location):
        return f"{at.filename.data}:{at.line.data}:{at.column.data}: {name or op.name}"
    parent = op.parent_op()
    return describe(parent) if parent is not None and any(origins(parent.location)) else op.name


def error_at(op: Operation, message: str) -> CompileError:
    return CompileError(f"{describe(op)}: {message}")


def warn(module: ModuleOp, message: str) -> None:
    """Keeps a warning in the IR. `irflow.compile` gives it, and gives it again when it reuses the module."""
    module.attributes[_WARNINGS] = ArrayAttr(map(StringAttr, (*warnings_of(module), message)))


def warnings_of(module: ModuleOp) -> tuple[str, ...]:
    return tuple(text.data for text in cast(ArrayAttr[StringAttr], module.attributes.get(_WARNINGS, ())))
