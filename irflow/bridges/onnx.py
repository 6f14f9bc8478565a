"""Reads ONNX models, through torch-mlir. The libraries are optional and untyped, so they are imported by name."""

from importlib import import_module
from pathlib import Path
from typing import Any

from irflow.bridges import torch_mlir
from irflow_runtime.errors import CompileError

_OLDEST_OPSET = 17
"""torch-mlir knows many ops only in this form or later ones."""


def to_mlir(data: bytes, path: Path | None) -> str:
    """The model as linalg on tensors. Weights in other files are looked for beside `path`."""
    torch_mlir.require("onnx", "onnx", "torch_mlir")
    try:
        module = _imported(_prepared(data, path))
    except (CompileError, MemoryError):
        raise
    except Exception as error:
        # protobuf, onnx and torch-mlir each raise errors of their own.
        raise CompileError(str(error).strip()[:800] or type(error).__name__) from error
    return torch_mlir.to_linalg(module, "torch-onnx-to-torch-backend-pipeline")


def _prepared(data: bytes, path: Path | None) -> Any:
    onnx = import_module("onnx")
    model = onnx.load_model_from_string(data)
    external = any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer))
    if external and path is None:
        raise CompileError("its weights are in other files: give the model as a path, so that they can be found")
    # Older exporters list the weights among the inputs too, where they would become arguments.
    weights = {initializer.name for initializer in model.graph.initializer}
    for entry in [entry for entry in model.graph.input if entry.name in weights]:
        model.graph.input.remove(entry)
    model.ir_version = max(model.ir_version, 4)
    if model.functions:
        model = import_module("onnx.inliner").inline_local_functions(model)
    if path is not None:
        onnx.load_external_data_for_model(model, str(path.parent))
    if any(opset.domain in ("", "ai.onnx") and opset.version < _OLDEST_OPSET for opset in model.opset_import):
        model = import_module("onnx.version_converter").convert_version(model, _OLDEST_OPSET)
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _imported(model: Any) -> Any:
    importer = import_module("torch_mlir.extras.onnx_importer")
    info = importer.ModelInfo(model)
    module = info.create_module(context=torch_mlir.new_context())
    importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    return module
