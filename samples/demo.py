"""Compiles a transformer block, runs it on a Vulkan device, and checks it against JAX."""

import argparse
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import irflow

TOKENS, WIDTH, HEADS, HIDDEN = 128, 384, 12, 1536


def normalized(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def block(x, qkv, out, up, down):
    q, k, v = (part.reshape(len(x), HEADS, -1) for part in jnp.split(x @ qkv, 3, -1))
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5)
    x = normalized(x + jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape) @ out)
    return normalized(x + jax.nn.gelu(x @ up) @ down)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="an index, or part of a device's name")
    device = irflow.Device(parser.parse_args().device)

    random = np.random.default_rng(0)
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    arrays = [random.standard_normal((TOKENS, WIDTH), np.float32)]
    arrays += [random.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]
    stablehlo = jax.jit(block).lower(*arrays).as_text()

    start = time.perf_counter()
    module = irflow.compile(stablehlo, target=device.target)
    program = device.load(module)
    inputs = [device.put(array) for array in arrays]
    [result] = program(*inputs)
    first = time.perf_counter() - start

    times = []
    for _ in range(5):
        start = time.perf_counter()
        program(*inputs)[0].block_until_ready()
        times.append(time.perf_counter() - start)

    error = np.abs(np.asarray(result) - jax.jit(block)(*arrays)).max()
    print(f"program     transformer block: {TOKENS} tokens, width {WIDTH}, {HEADS} heads")
    print(f"device      {device.name}, through {device.runtime}")
    print(f"dispatches  {module.dispatch_count}, of {len(module.kernels)} kernels")
    print(f"time        {statistics.median(times) * 1e3:.1f} ms a call; {first:.1f} s to compile and run once")
    print(f"check       {'ok' if error < 1e-3 else 'FAILED'}: at most {error:.1e} from JAX on the CPU")
    if not error < 1e-3:
        sys.exit(1)


if __name__ == "__main__":
    main()
