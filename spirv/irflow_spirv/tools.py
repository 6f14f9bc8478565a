"""Runs Khronos's SPIRV-Tools, which must be on the PATH."""

import shutil
import subprocess


class ToolError(Exception):
    """A tool is missing, or rejects a module."""


def _run(tool: str, spirv: bytes, *options: str) -> str:
    path = shutil.which(tool)
    if path is None:
        raise ToolError(f"{tool} is not on the PATH: install SPIRV-Tools")
    done = subprocess.run([path, *options, "-"], input=spirv, capture_output=True, check=False)
    if done.returncode:
        raise ToolError(f"{tool}: {(done.stderr or done.stdout).decode(errors='replace').strip()}")
    return done.stdout.decode()


def validate(spirv: bytes) -> None:
    """Raises ToolError unless the module is valid for Vulkan 1.1."""
    _run("spirv-val", spirv, "--target-env", "vulkan1.1")


def disassemble(spirv: bytes) -> str:
    return _run("spirv-dis", spirv, "--no-color")
