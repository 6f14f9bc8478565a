"""A small SPIR-V 1.3 builder for compute shaders."""

from irflow_spirv.builder import Builder
from irflow_spirv.enums import (
    BuiltIn,
    Capability,
    Decoration,
    Glsl,
    GroupOperation,
    MatrixLayout,
    MatrixUse,
    MemoryAccess,
    MemorySemantics,
    Op,
    Scope,
    StorageClass,
)
from irflow_spirv.tools import ToolError, disassemble, validate

__all__ = [
    "Builder",
    "BuiltIn",
    "Capability",
    "Decoration",
    "Glsl",
    "GroupOperation",
    "MatrixLayout",
    "MatrixUse",
    "MemoryAccess",
    "MemorySemantics",
    "Op",
    "Scope",
    "StorageClass",
    "ToolError",
    "disassemble",
    "validate",
]
