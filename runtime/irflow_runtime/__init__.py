"""Loads and runs compiled modules on Vulkan devices, without the compiler."""

from irflow_runtime.array import DeviceArray
from irflow_runtime.device import Device, DeviceInfo, devices
from irflow_runtime.errors import ArgumentError, ArtifactError, CompileError, DeviceError, Error, ExecutionError
from irflow_runtime.executor import Timing
from irflow_runtime.module import Module, load
from irflow_runtime.program import Program
from irflow_runtime.target import Target

__all__ = [
    "ArgumentError",
    "ArtifactError",
    "CompileError",
    "Device",
    "DeviceArray",
    "DeviceError",
    "DeviceInfo",
    "Error",
    "ExecutionError",
    "Module",
    "Program",
    "Target",
    "Timing",
    "devices",
    "load",
]
