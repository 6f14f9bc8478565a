"""Turns the forms that only jaxlib can read into MLIR text."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from irflow_runtime.errors import CompileError, Error

_INSTALL = "pip install 'irflow[jax]'"


def from_bytecode(data: bytes, name: str) -> str:
    """MLIR bytecode, of which a StableHLO portable artifact is one kind."""
    with _reading(name, "MLIR bytecode"):
        ir = importlib.import_module("jaxlib.mlir.ir")
        context = _context()
        if b"StableHLO_v" in data[:32]:
            module = importlib.import_module("jaxlib.mlir.dialects.stablehlo").deserialize_portable_artifact(
                context, data
            )
        else:
            module = ir.Module.parse(data, context)
        return module.operation.get_asm(enable_debug_info=False)


def from_jax_export(data: bytes, name: str) -> str:
    """What `jax.export.Exported.serialize` gives."""
    with _reading(name, "a jax.export serialisation"):
        importlib.import_module("flatbuffers")
        exported = importlib.import_module("jax.export").deserialize(bytearray(data))
        return from_bytecode(exported.mlir_module_serialized, name)


def from_hlo_text(data: bytes, name: str) -> str:
    raise NotImplementedError


def _context() -> Any:
    return importlib.import_module("jax._src.interpreters.mlir").make_ir_context()


@contextmanager
def _reading(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CompileError(f"{name}: this is {form}, and reading it needs {error.name}: {_INSTALL}") from None
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{name}: this looks like {form}, but cannot be read: {str(error).strip()[:600]}") from None
