"""Lowers a module of torch-mlir's own dialect to linalg on tensors."""

import io
import re
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from irflow_runtime.errors import CompileError

_TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_ERROR = re.compile(r"error: (.*)")


def require(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise CompileError(f"this needs {' and '.join(missing)}: pip install 'irflow[{extra}]'")


def new_context() -> Any:
    context = import_module("torch_mlir.ir").Context()
    import_module("torch_mlir.dialects.torch").register_dialect(context)
    return context


def to_linalg(module: Any, front_end: str) -> str:
    """`front_end` names the passes that come first. They run in a process of their own, since they may abort."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    folder = Path(import_module("torch_mlir._mlir_libs").__path__[0])
    command = [
        str(folder / "torch-mlir-opt"),
        f"--pass-pipeline=builtin.module({front_end},{_TO_LINALG})",
        "--mlir-print-op-on-diagnostic=false",
    ]
    try:
        done = subprocess.run(command, input=bytecode.getvalue(), capture_output=True, check=False)
    except OSError as error:
        raise CompileError(f"cannot start torch-mlir-opt: {error}") from None
    if done.returncode:
        causes = dict.fromkeys(cause[:400] for cause in _ERROR.findall(done.stderr.decode(errors="replace")))
        raise CompileError(f"torch-mlir cannot lower the model: {'; '.join([*causes][:5]) or 'it crashed'}")
    return done.stdout.decode()
