"""The direct runtime's pipelines, and their cache on disk."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irflow_runtime.drivers.backend import Shader
from irflow_runtime.drivers.loader import check, structure
from irflow_runtime.drivers.logical import LogicalDevice
from irflow_runtime.errors import ArtifactError
from irflow_runtime.files import cache_folder, write_atomically
from irflow_runtime.target import MIB

MAX_CACHE_BYTES = 256 * MIB
_EMPTY_CACHE_BYTES = 32
_DIGEST_BYTES = 32


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any


class Pipelines:
    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        self._layouts: dict[int, tuple[Any, Any]] = {}
        self.built: dict[Shader, Pipeline] = {}

    def build(self, shaders: Sequence[Shader]) -> None:
        """Compiles on all cores, through one cache file for this set of shaders on this driver."""
        missing = [shader for shader in shaders if shader not in self.built]
        if not missing:
            return
        device = self._device
        for shader in missing:
            if len(shader.bindings) not in self._layouts:
                self._layouts[len(shader.bindings)] = self._create_layouts(len(shader.bindings))
        key = [device.description.name.encode(), device.description.cache_uuid, *(s.kernel.spirv for s in shaders)]
        path = cache_folder() / "pipelines" / hashlib.sha256(b"".join(key)).hexdigest()[:32]
        saved = read_cache(path)
        data = device.ffi.from_buffer(saved)
        cache = device.create("PipelineCache", initialDataSize=len(saved), pInitialData=data)
        pool = ThreadPoolExecutor(min(len(missing), os.cpu_count() or 1))
        try:
            list(pool.map(lambda shader: self._compile(shader, cache), missing))
            if len(contents := self._contents(cache)) > max(len(saved), _EMPTY_CACHE_BYTES):
                write_cache(path, contents)
        finally:
            pool.shutdown(cancel_futures=True)
            device.destroy("PipelineCache", cache)

    def _create_layouts(self, bindings: int) -> tuple[Any, Any]:
        device = self._device
        vk, ffi = device.vk, device.ffi
        entries = [
            (n, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, vk.VK_SHADER_STAGE_COMPUTE_BIT) for n in range(bindings)
        ]
        array = ffi.new("VkDescriptorSetLayoutBinding[]", entries)
        set_layout = device.create("DescriptorSetLayout", bindingCount=bindings, pBindings=array)
        push = (vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, device.description.max_push_constant_bytes)
        layout = device.create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=ffi.new("VkDescriptorSetLayout[]", [set_layout]),
            pushConstantRangeCount=1,
            pPushConstantRanges=ffi.new("VkPushConstantRange[]", [push]),
        )
        return layout, set_layout

    def _compile(self, shader: Shader, cache: Any) -> None:
        device, spirv = self._device, shader.kernel.spirv
        vk, ffi = device.vk, device.ffi
        layout, set_layout = self._layouts[len(shader.bindings)]
        module = device.create("ShaderModule", codeSize=len(spirv), pCode=ffi.from_buffer("uint32_t[]", spirv))
        try:
            name, made = ffi.new("char[]", b"main"), ffi.new("VkPipeline*")
            stage = structure(
                "VkPipelineShaderStageCreateInfo", stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName=name
            )
            info = structure("VkComputePipelineCreateInfo", stage=stage[0], layout=layout, basePipelineIndex=-1)
            result = device.lib.vkCreateComputePipelines(device.handle, cache, 1, info, ffi.NULL, made)
            check(result, f"compiling kernel {shader.kernel.name}")
            self.built[shader] = Pipeline(made[0], layout, set_layout)
        finally:
            device.destroy("ShaderModule", module)

    def _contents(self, cache: Any) -> bytes:
        device, ffi = self._device, self._device.ffi
        size = ffi.new("size_t*")
        check(device.lib.vkGetPipelineCacheData(device.handle, cache, size, ffi.NULL), "reading the pipeline cache")
        data = ffi.new("char[]", size[0])
        check(device.lib.vkGetPipelineCacheData(device.handle, cache, size, data), "reading the pipeline cache")
        return ffi.buffer(data)[: size[0]]

    def forget(self, shaders: set[Shader]) -> None:
        for shader in shaders & self.built.keys():
            self._device.destroy("Pipeline", self.built.pop(shader).handle)

    def close(self) -> None:
        self.forget(set(self.built))
        for layout, set_layout in self._layouts.values():
            self._device.destroy("PipelineLayout", layout)
            self._device.destroy("DescriptorSetLayout", set_layout)


def read_cache(path: Path) -> bytes:
    """Empty if the file is missing or damaged. Drivers trust this data, so it carries a checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    with contextlib.suppress(OSError):
        os.utime(path)
    contents = stored[_DIGEST_BYTES:]
    return contents if hashlib.sha256(contents).digest() == stored[:_DIGEST_BYTES] else b""


def write_cache(path: Path, contents: bytes) -> None:
    """Also deletes the least recently used files beyond the limit. A cache that cannot be written costs only time."""
    with contextlib.suppress(OSError, ArtifactError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, [hashlib.sha256(contents).digest(), contents])
        total = 0
        for status, file in sorted(((f.stat(), f) for f in path.parent.iterdir()), key=lambda p: -p[0].st_mtime):
            total += status.st_size
            if total > MAX_CACHE_BYTES:
                file.unlink()
