"""Measures the most arithmetic and memory traffic per second that a device gives irflow's shaders."""

from typing import NamedTuple

import numpy as np

import irflow

CHAINS, STEPS = 8, 32
"""Independent chains of fused multiply-adds, and the length of each."""


class Ceilings(NamedTuple):
    flops: float
    bytes: float


def measure_ceilings(device: irflow.Device) -> Ceilings:
    target = device.target
    # Far larger than the caches, and enough to fill a GPU.
    count = min(1 << (23 if target.software else 26), target.max_buffer_bytes // 4)
    traffic = 8 * count / _seconds(device, count, ["%y = arith.addf %x, %x : f32"])

    body = [f"%k{chain} = arith.constant 0.{chain + 1} : f32" for chain in range(CHAINS)]
    last = [f"%k{chain}" for chain in range(CHAINS)]
    for step in range(STEPS):
        body += [f"%v{chain}_{step} = math.fma {last[chain]}, %x, %k{chain} : f32" for chain in range(CHAINS)]
        last = [f"%v{chain}_{step}" for chain in range(CHAINS)]
    total = last[0]
    for chain in range(1, CHAINS):
        name = "%y" if chain == CHAINS - 1 else f"%sum{chain}"
        body.append(f"{name} = arith.addf {total}, {last[chain]} : f32")
        total = name
    count //= 16 if target.software else 4
    return Ceilings(2 * CHAINS * STEPS * count / _seconds(device, count, body), traffic)


def _seconds(device: irflow.Device, count: int, body: list[str]) -> float:
    """The best time of a kernel that computes `%y` from each element `%x`."""
    vector, lines = f"tensor<{count}xf32>", "\n".join(body)
    text = f"""
    #each = affine_map<(i) -> (i)>
    func.func @main(%input: {vector}) -> {vector} {{
      %empty = tensor.empty() : {vector}
      %output = linalg.generic {{indexing_maps = [#each, #each], iterator_types = ["parallel"]}}
          ins(%input : {vector}) outs(%empty : {vector}) {{
      ^bb0(%x: f32, %unused: f32):
        {lines}
        linalg.yield %y : f32
      }} -> {vector}
      return %output : {vector}
    }}"""
    with device.load(irflow.compile(text, device.target)) as program:
        array = device.put(np.full(count, 0.5, np.float32))
        program(array)
        return max(min(sum(timing.seconds for timing in program.profile(array)) for _ in range(5)), 1e-9)
