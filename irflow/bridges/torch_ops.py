"""ATen ops that torch-mlir lacks or gets wrong, written with ops that it has.

A function that returns NotImplemented leaves its op as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from irflow_runtime import CompileError

torch: Any = import_module("torch")
aten = torch.ops.aten

_LARGEST_POWER = 64


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """torch-mlir's own maximum and minimum lose a NaN."""

    def pick(x: Any, y: Any) -> Any:
        return torch.where(beats(x, y) | (x != x), x, y) if x.is_floating_point() else NotImplemented

    return pick


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """torch-mlir's own turns a NaN into a bound."""
    if not x.is_floating_point():
        return NotImplemented
    for bound, beyond in ((min, torch.lt), (max, torch.gt)):
        if isinstance(bound, torch.Tensor):
            x = torch.where(beyond(x, bound) | (bound != bound), bound, x)
        elif bound is not None:
            x = torch.where(beyond(x, bound), bound, x)
    return x


def _power(x: Any, exponent: Any) -> Any:
    if x.is_floating_point() or not isinstance(exponent, int) or not 0 <= exponent <= _LARGEST_POWER:
        return NotImplemented
    return math.prod([x] * exponent, start=torch.ones_like(x))


def _magnitude(z: Any) -> Any:
    return torch.view_as_real(z).square().sum(-1).sqrt() if z.is_complex() else NotImplemented


def _widened(op: Any) -> Callable[..., Any]:
    """torch-mlir cannot find the extremes of unsigned integers."""

    def reduce(x: Any, *args: Any, **kwargs: Any) -> Any:
        return op(x.int(), *args, **kwargs).to(x.dtype) if x.dtype == torch.uint8 else NotImplemented

    return reduce


def _index(x: Any, indices: Sequence[Any]) -> Any:
    """torch-mlir never finishes lowering an index that is a mask."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if not any(index.dtype in (torch.bool, torch.uint8) for _, index in given):
        return NotImplemented
    if len(given) > 1:
        raise CompileError("torch-mlir cannot index with a mask and another tensor at once: index in two steps")
    [(axis, mask)] = given
    return x.flatten(axis, axis + mask.dim() - 1).index_select(axis, mask.flatten().nonzero().squeeze(1))


def _distances(x: Any, y: Any, p: float, _mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _median(x: Any, dim: int, keepdim: bool = False) -> Any:
    """The lower of the two middle elements, or a NaN, which sorts last."""
    size = x.shape[dim]
    ordered = x.sort(dim)
    last = ordered[0].narrow(dim, size - 1, 1)
    picked = (torch.where(last != last, y.narrow(dim, size - 1, 1), y.narrow(dim, (size - 1) // 2, 1)) for y in ordered)
    return tuple(y if keepdim else y.squeeze(dim) for y in picked)


def _adaptive_max_pool(x: Any, sizes: Sequence[int]) -> Any:
    """torch-mlir needs windows of one size. Here a short window repeats its last element."""
    height, width = x.shape[-2:]
    if not isinstance(height, int) or not isinstance(width, int):
        return NotImplemented

    def windows(size: int, count: int) -> Any:
        number = torch.arange(count)[:, None]
        first, end = number * size // count, ((number + 1) * size + count - 1) // count
        return torch.minimum(first + torch.arange(-(-size // count) + 1), end - 1)

    rows, columns = windows(height, sizes[0]), windows(width, sizes[1])
    places = (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2)
    best, which = x.flatten(-2)[..., places].max(-1)
    return best, places.expand(*which.shape, -1).gather(-1, which[..., None]).squeeze(-1)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    extremes = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)
    return import_module("torch_mlir.extras.fx_decomp_util").get_decomposition_table() | {
        # torch-mlir's own reciprocal fails on 0, where PyTorch gives infinity.
        aten.reciprocal.default: lambda x: torch.ones_like(x) / x,
        aten.maximum.default: _extreme(torch.gt),
        aten.minimum.default: _extreme(torch.lt),
        aten.clamp.default: _clamp,
        aten.clamp.Tensor: _clamp,
        aten.hardtanh.default: lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
        aten.pow.Tensor_Scalar: _power,
        aten.abs.default: _magnitude,
        **{op: _widened(op) for op in extremes},
        aten.index.Tensor: _index,
        aten._cdist_forward.default: _distances,
        aten.median.dim: _median,
        aten.median.default: lambda x: _median(x.flatten(), 0)[0],
        aten.adaptive_max_pool2d.default: _adaptive_max_pool,
    }
