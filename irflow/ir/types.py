"""Element types, and how they are stored."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, cast

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    BFloat16Type,
    ComplexType,
    Float16Type,
    Float32Type,
    Float64Type,
    IndexType,
    IntegerType,
    Signedness,
    TensorType,
)
from xdsl.ir import Attribute, SSAValue

I1, I8, I16, I32, I64 = (IntegerType(bits) for bits in (1, 8, 16, 32, 64))
F16, BF16, F32, F64 = Float16Type(), BFloat16Type(), Float32Type(), Float64Type()
C64, C128 = ComplexType(F32), ComplexType(F64)
INDEX = IndexType()
"""64 bits on the host and 32 on the device, where a tensor of them is stored as i32."""

DTYPES: dict[Attribute, np.dtype[Any]] = {
    I1: np.dtype(np.bool_),
    **{IntegerType(bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{IntegerType(bits, Signedness.UNSIGNED): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    F16: np.dtype(np.float16),
    BF16: np.dtype(ml_dtypes.bfloat16),
    F32: np.dtype(np.float32),
    F64: np.dtype(np.float64),
    C64: np.dtype(np.complex64),
    C128: np.dtype(np.complex128),
}
_TYPES = {dtype: type_ for type_, dtype in DTYPES.items()}
DTYPES |= {IntegerType(bits, Signedness.SIGNED): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)}
DTYPES[INDEX] = np.dtype(np.int32)

Size = int | SSAValue
"""A dimension: a number, or the host's index value that holds it."""


def type_of_dtype(dtype: np.dtype[Any]) -> Attribute:
    return _TYPES[dtype]


def byte_size(element: Attribute) -> int:
    return DTYPES[element].itemsize


def bit_width(element: Attribute) -> int:
    return element.bitwidth if isinstance(element, IntegerType) else 8 * byte_size(element)


def is_float(element: Attribute) -> bool:
    return isinstance(element, Float32Type | Float64Type | Float16Type | BFloat16Type)


def is_integer(element: Attribute) -> bool:
    return isinstance(element, IntegerType | IndexType)


def is_unsigned(element: Attribute) -> bool:
    return isinstance(element, IntegerType) and element.signedness.data is Signedness.UNSIGNED


def signless(element: Attribute) -> Attribute:
    return IntegerType(element.bitwidth) if isinstance(element, IntegerType) else element


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def element_type(value: SSAValue) -> Attribute:
    """The element type of a tensor or memref."""
    return cast(TensorType[Attribute], value.type).element_type


def static_shape(value: SSAValue) -> tuple[int | None, ...]:
    """The shape that the type gives, with None for `?`."""
    shape = cast(TensorType[Attribute], value.type).get_shape()
    return tuple(None if size == DYNAMIC_INDEX else size for size in shape)


def tensor_type(shape: Iterable[Size | None], element: Attribute) -> TensorType[Attribute]:
    return _tensor_type(tuple(size if isinstance(size, int) else DYNAMIC_INDEX for size in shape), element)


@lru_cache(maxsize=4096)
def _tensor_type(shape: tuple[int, ...], element: Attribute) -> TensorType[Attribute]:
    return TensorType(element, shape)


def dynamic_sizes(shape: Iterable[Size]) -> list[SSAValue]:
    return [size for size in shape if not isinstance(size, int)]
