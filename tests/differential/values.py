"""The values of a random program, each with a bound on how far two correct compilers may differ on it.

A float is *exact* when it is a multiple of 1/4 within ±LIMIT, which every type holds, and whose sums and
products f32 computes without rounding. Only exact values reach comparisons, sorts and conversions.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

LIMIT = 8.0
SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, *(f"u{name}" for name in SIGNED))
FLOATS = ("float32", "float16", "bfloat16", "float64")
COMPLEX = ("complex64", "complex128")
REAL = (*INTEGERS, *FLOATS)
NUMBERS = (*REAL, *COMPLEX)
ORDERED = (*REAL, "bool")
ANY = (*NUMBERS, "bool")

_SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, 130, 1025)
_SIZE_WEIGHTS = np.array((1, 8, 10, 10, 10, 8, 6, 8, 4, 4, 3, 2, 2, 1)) / 77
MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Value:
    array: jax.Array
    error: float = 0.0

    @property
    def shape(self):
        return self.array.shape

    @property
    def dtype(self):
        return self.array.dtype


def is_inexact(dtype):
    return jnp.issubdtype(dtype, jnp.inexact)


def epsilon(dtype):
    return float(jnp.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def by_parts(function, x):
    return jax.lax.complex(function(x.real), function(x.imag)) if jnp.iscomplexobj(x) else function(x)


class Program:
    """Draws choices and inputs from a seed. With `arguments`, they stand in for the inputs that it draws."""

    def __init__(self, seed, f64, arguments=None):
        self.rng, self.f64, self.arguments = np.random.default_rng(seed), f64, arguments
        self.inputs, self.pool, self.outputs = [], [], []

    def choice(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def each(self, count, low, high):
        return tuple(self.between(low, high) for _ in range(count))

    def permutation(self, count):
        return tuple(map(int, self.rng.permutation(count)))

    def axes(self, rank):
        return tuple(sorted(self.permutation(rank)[: self.between(min(rank, 1), rank)]))

    def dtype(self, kinds=ANY):
        names = [name for name in kinds if self.f64 or name not in ("float64", "complex128")]
        common = [name for name in names if name in ("float32", "int32")]
        return jnp.dtype(self.choice(common if common and self.chance(0.4) else names))

    def shape(self, rank, most=MOST_ELEMENTS):
        while True:
            shape = tuple(int(size) for size in self.rng.choice(_SIZES, rank, p=_SIZE_WEIGHTS))
            if math.prod(max(size, 1) for size in shape) <= most:
                return shape

    def given(self, array):
        """An argument of the program, or now and then a constant."""
        if self.chance(0.1) and array.size < 200:
            return jnp.asarray(array)
        self.inputs.append(array)
        return jnp.asarray(array) if self.arguments is None else self.arguments[len(self.inputs) - 1]

    def integers(self, shape, low, high, dtype="int32"):
        return self.given(np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype))

    def fresh(self, shape, dtype):
        if is_inexact(dtype):
            real, imaginary = self.rng.integers(-16, 17, (2, *shape)) / 4
            array = real + 1j * imaginary if dtype.kind == "c" else real
        elif dtype.kind == "b":
            array = self.rng.random(shape) < 0.5
        else:
            limits = np.iinfo(dtype)
            wide = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
            edges = self.rng.choice(np.array([limits.min, limits.max, 0, 1], dtype), shape)
            small = np.asarray(self.rng.integers(-9, 10, shape)).astype(dtype)
            array = np.choose(self.rng.choice(3, shape, p=(0.3, 0.1, 0.6)), [wide, edges, small])
        return Value(self.given(np.asarray(array).astype(dtype)))

    def take(self, kinds=ANY, ranks=(0, 4), exact=False, filled=False):
        """A recent value that fits, or else a new input."""
        fitting = [
            value
            for value in self.pool
            if value.dtype.name in kinds
            and ranks[0] <= len(value.shape) <= ranks[1]
            and not (exact and value.error)
            and not (filled and 0 in value.shape)
        ]
        if fitting and self.chance(0.9):
            return self.choice(fitting[-3:])
        shape = self.shape(self.between(*ranks))
        return self.fresh(tuple(max(size, int(filled)) for size in shape), self.dtype(kinds))

    def like(self, value, exact=False):
        """A value of the same type and shape, perhaps by broadcasting."""
        same = [v for v in self.pool if (v.shape, v.dtype) == (value.shape, value.dtype) and not (exact and v.error)]
        if same and self.chance():
            return self.choice(same)
        small = tuple(1 if self.chance(0.2) else size for size in value.shape)
        return Value(jnp.broadcast_to(self.fresh(small, value.dtype).array, value.shape))

    def keep(self, array, error=0.0):
        """Adds a value that lies within ±LIMIT, and is exact unless it has an error."""
        value = Value(array, error if is_inexact(array.dtype) else 0.0)
        if array.size <= MOST_ELEMENTS and array.ndim <= 5 and value.error < 0.5:
            self.pool.append(value)
        self.outputs.append(value)

    def computed(self, array, error, size=LIMIT, rounded=True):
        """Adds a result of up to this `size`, whose operands brought `error`. Unless `rounded`, f32 holds it."""
        if not is_inexact(array.dtype):
            return self.keep(array)
        if error or rounded or array.dtype.itemsize == 2:
            return self.keep(
                by_parts(lambda x: jnp.clip(x, -LIMIT, LIMIT), array), error + 8 * epsilon(array.dtype) * size
            )
        return self.keep(by_parts(lambda x: jax.lax.rem(jnp.round(x * 4) / 4, x.dtype.type(LIMIT)), array))
