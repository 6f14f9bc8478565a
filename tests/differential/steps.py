"""The steps of which random programs are made. Each takes values from the program and adds its results."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.differential.values import (
    ANY,
    COMPLEX,
    FLOATS,
    INTEGERS,
    LIMIT,
    NUMBERS,
    ORDERED,
    REAL,
    SIGNED,
    Value,
    by_parts,
    epsilon,
    is_inexact,
)

STEPS = []
SMOOTH = (
    *(jnp.tanh, jnp.sin, jnp.cos, jnp.arctan, jnp.arcsinh, lax.erf, lax.erfc, lax.logistic, lax.bessel_i1e),
    *(jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu),
    lambda x: jnp.exp(-x * x),
    lambda x: jnp.log1p(x * x),
    lambda x: lax.rsqrt(1 + x * x),
    lambda x: jnp.cbrt(9 + x),
    lambda x: x / (1 + jnp.abs(x)),
    lambda x: (1 + x * x) ** 0.25,
    lambda x: lax.digamma(jnp.abs(x) + 1),
)
"""Their slopes are below 2."""
INTEGER_BINARY = (
    *(lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor),
    *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, jnp.floor_divide, jnp.mod),
)
INTEGER_UNARY = (lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lax.population_count, lax.clz, lambda x: x**3)


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight)


@step(3)
def smooth(p):
    x = p.take(FLOATS)
    p.computed(p.choice(SMOOTH)(x.array), 2 * x.error)


@step(4)
def arithmetic(p):
    x = p.take(NUMBERS)
    y, function = p.like(x), p.choice((lax.add, lax.sub, lax.mul))
    gain = 2 * LIMIT if function is lax.mul else 1
    p.computed(function(x.array, y.array), gain * (x.error + y.error), rounded=False)


@step(2)
def integer(p):
    x = p.take(INTEGERS)
    p.keep(p.choice(INTEGER_UNARY)(x.array) if p.chance(0.3) else p.choice(INTEGER_BINARY)(x.array, p.like(x).array))


@step()
def rounding(p):
    x = p.take(FLOATS, exact=True)
    p.keep(p.choice((jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.abs, jnp.negative))(x.array))


@step()
def complex_functions(p):
    z = p.take(COMPLEX, exact=True).array
    functions = (
        jnp.abs,
        jnp.conj,
        jnp.imag,
        lambda z: jnp.exp(z / 8),
        lambda z: jnp.sqrt(z + 9),
        lambda z: z / (z + 10),
    )
    p.computed(p.choice(functions)(z), 0.0)


@step()
def special_values(p):
    dtype, shape = p.dtype(FLOATS), p.shape(2)
    choices = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2.5, -3, 0.5])
    x, y = (p.given(p.rng.choice(choices, shape).astype(dtype)) for _ in range(2))
    binary = (lax.max, lax.min, lax.div, lax.rem, lax.pow, lax.atan2, lax.mul, lax.ne, lax.le, jnp.copysign)
    unary = (lax.sign, lax.is_finite, lax.exp, lax.log, lax.sqrt, lax.tanh, lax.erf_inv, lambda x: x.astype("int32"))
    result = p.choice(binary)(x, y) if p.chance() else p.choice((*unary, lambda x: x.max(0, initial=0)))(x)
    p.outputs.append(Value(result, 64 * epsilon(result.dtype)))


@step(3)
def choose(p):
    x = p.take(ORDERED, exact=True)
    y, z = p.like(x, exact=True), p.like(x)
    holds = p.choice((lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge))(x.array, y.array)
    options = (holds, jnp.where(holds, x.array, z.array), jnp.maximum(x.array, z.array), jnp.minimum(x.array, z.array))
    p.keep(p.choice(options), z.error)


@step(3)
def convert(p):
    x, dtype = p.take(ORDERED, exact=True).array, p.dtype()
    if x.dtype.name in INTEGERS and dtype.name in INTEGERS and p.chance(0.3):
        ratio = dtype.itemsize // x.dtype.itemsize
        x = jnp.stack([x + number for number in range(ratio)], -1) if ratio > 1 else x
        return p.keep(lax.bitcast_convert_type(x, dtype))
    return p.keep((lax.rem(x, x.dtype.type(8)) if x.dtype.name in INTEGERS and is_inexact(dtype) else x).astype(dtype))


@step(3)
def rearrange(p):
    x = p.take(ranks=(1, 4))
    rank, split = len(x.shape), p.between(0, len(x.shape))
    factor = p.choice([n for n in range(1, 9) if x.array.size % n == 0])
    options = (
        lambda a: a.transpose(p.permutation(rank)),
        lambda a: lax.rev(a, p.axes(rank)),
        lambda a: a.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:])),
        lambda a: a.reshape(p.choice(((factor, a.size // factor), (a.size // factor, 1, factor), x.shape[::-1]))),
        lambda a: jnp.repeat(a, p.between(0, 3), split % rank),
        lambda a: jnp.broadcast_to(jnp.expand_dims(a, split), (*x.shape[:split], 3, *x.shape[split:])),
        lambda a: jnp.roll(a, p.between(-3, 3), split % rank),
        lambda a: jnp.tril(a) if rank > 1 else a,
    )
    p.keep(p.choice(options)(x.array), x.error)


@step(2)
def cut(p):
    x = p.take(ranks=(1, 4))
    starts = [p.between(0, size // 2) for size in x.shape]
    limits = [p.between(size - size // 3, size) for size in x.shape]
    p.keep(lax.slice(x.array, starts, limits, p.each(len(starts), 1, 3)), x.error)


@step(2)
def pad(p):
    x = p.take(ranks=(1, 3))
    amounts = [(*p.each(2, -(size // 2), 3), p.choice((0, 0, 1, 2))) for size in x.shape]
    p.keep(lax.pad(x.array, p.fresh((), x.dtype).array, amounts), x.error)


@step(2)
def concatenate(p):
    x = p.take(ranks=(1, 4))
    axis = p.between(0, len(x.shape) - 1)
    others = [
        p.fresh((*x.shape[:axis], p.between(0, 5), *x.shape[axis + 1 :]), x.dtype) if p.chance() else p.like(x)
        for _ in range(p.choice((1, 1, 2, 5, 11)))
    ]
    p.keep(jnp.concatenate([v.array for v in (x, *others)], axis), max(v.error for v in (x, *others)))


@step(2)
def moving_window(p):
    x, dtype = p.take(ranks=(1, 3), filled=True), p.dtype(INTEGERS)
    starts = [p.integers((), -2, min(size + 2, 100), dtype) for size in x.shape]
    sizes = tuple(p.between(1, size) for size in x.shape)
    if p.chance():
        # Without the barrier, XLA merges a slice of a slice into one, and clamps only the sum of their starts.
        window = lax.dynamic_slice(x.array, starts, sizes, allow_negative_indices=False)
        return p.keep(lax.optimization_barrier(window), x.error)
    update = p.fresh(sizes, x.dtype).array
    return p.keep(lax.dynamic_update_slice(x.array, update, starts, allow_negative_indices=False), x.error)


def _indexed(p, x):
    """Arguments that gather and scatter share: indices, slice sizes, the slices' shape and dimension numbers."""
    order, rank = p.permutation(len(x.shape)), len(x.shape)
    batching = order[: p.between(0, rank - 1)][:1]
    indexed = order[len(batching) :][: p.between(1, rank)]
    dropped = tuple(sorted(axis for axis in indexed if p.chance(0.6)))
    sizes = tuple(1 if axis in dropped + batching else p.between(1, min(x.shape[axis], 9)) for axis in range(rank))
    batch = (*(x.shape[axis] for axis in batching), *p.shape(p.between(0, 2), 40))
    limit = min(max(x.shape[axis] for axis in indexed), 120)
    indices = p.integers((*batch, len(indexed)), -1, limit, p.dtype((*SIGNED, "uint8", "uint32")))
    window = [size for axis, size in enumerate(sizes) if axis not in dropped + batching]
    places = tuple(sorted(p.permutation(len(window) + len(batch))[: len(window)]))
    shape = list(batch)
    for place, size in zip(places, window, strict=True):
        shape.insert(place, size)
    return indices, sizes, tuple(shape), (places, dropped, indexed, batching, tuple(range(len(batching))))


@step(2)
def gather(p):
    x = p.take(ranks=(1, 4), filled=True)
    indices, sizes, _, numbers = _indexed(p, x)
    p.keep(lax.gather(x.array, indices, lax.GatherDimensionNumbers(*numbers), sizes, mode="promise_in_bounds"), x.error)


@step(2)
def scatter(p):
    x = p.take(ranks=(1, 3), filled=True, exact=True)
    indices, _, shape, numbers = _indexed(p, x)
    functions = (lax.scatter_max, lax.scatter_min) if x.dtype.name in ORDERED else ()
    functions += (lax.scatter_add,) * (x.dtype.name in NUMBERS and epsilon(x.dtype) < 1e-5)
    functions += (lax.scatter_mul,) * (x.dtype.name in INTEGERS)
    # Colliding updates may land in any order, so those that replace are all the same.
    function = p.choice((*functions, lax.scatter))
    updates = jnp.broadcast_to(p.fresh(() if function is lax.scatter else shape, x.dtype).array, shape)
    result = function(x.array, indices, updates, lax.ScatterDimensionNumbers(*numbers), mode="drop")
    _summed(p, result, 0.0, 1) if function is lax.scatter_add else p.keep(result)


def _summed(p, array, error, terms, size=LIMIT):
    """Adds a sum of this many terms of this size, each with this error."""
    rounding = terms * size * epsilon(array.dtype) if error or terms * size > 2**19 else 0.0
    p.computed(array, terms * error + rounding, rounded=False)


def _wide(x):
    """XLA rounds a sum of halves at every step, and irflow once."""
    return x.astype("float32") if x.dtype.name in ("float16", "bfloat16") else x


@step(4)
def reduce(p):
    x = p.take()
    axes, kind = p.axes(len(x.shape)), x.dtype.name
    terms = math.prod(x.shape[axis] for axis in axes)
    if kind in ORDERED and terms and p.chance():
        return p.keep(p.choice((jnp.max, jnp.min))(x.array, axes, keepdims=p.chance()), x.error)
    if kind == "bool":
        return p.keep(p.choice((jnp.any, jnp.all, jnp.sum))(x.array, axes))
    if kind in INTEGERS:
        function = p.choice((lax.add, lax.mul, lax.bitwise_xor))
        return p.keep(lax.reduce(x.array, x.dtype.type(function is lax.mul), function, axes))
    return _summed(p, jnp.sum(_wide(x.array), axes, keepdims=p.chance()), x.error, terms)


@step(2)
def normalize(p):
    x = p.take(("float32", "float64"), ranks=(1, 4), filled=True)
    axis = p.between(0, len(x.shape) - 1)
    functions = (jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp, lambda a, k: jax.nn.standardize(a, k, epsilon=4))
    p.computed(p.choice(functions)(x.array, axis), 16 * x.error, size=256)


@step(2)
def order(p):
    x = p.take(ORDERED, ranks=(1, 3), exact=True, filled=True).array
    # Zeros of both signs are equal in value, but top_k tells them apart.
    x = jnp.where(x == 0, jnp.zeros_like(x), x)
    axis = p.between(0, x.ndim - 1)
    options = (
        lambda: [p.choice((jnp.argmax, jnp.argmin))(x, axis)],
        lambda: [jnp.argsort(x, axis, descending=p.chance())],
        lambda: lax.sort((x, p.like(Value(x), exact=True).array), axis, num_keys=p.between(1, 2)),
        lambda: lax.top_k(x, p.between(1, x.shape[-1])),
    )
    for result in p.choice(options)():
        p.keep(result)


@step()
def cumulate(p):
    x = p.take(NUMBERS, ranks=(1, 3))
    axis, reverse = p.between(0, len(x.shape) - 1), p.chance()
    if x.dtype.name in REAL and p.chance():
        return p.keep(p.choice((lax.cummax, lax.cummin))(x.array, axis, reverse), x.error)
    return _summed(p, lax.cumsum(_wide(x.array), axis, reverse), x.error, x.shape[axis])


@step(2)
def pool(p):
    x = p.take(REAL, ranks=(1, 4), filled=True)
    rank, a = len(x.shape), _wide(x.array)
    window, strides, padding = p.each(rank, 1, 3), p.each(rank, 1, 2), [p.each(2, 0, 1) for _ in range(rank)]
    dilations = (p.each(rank, 1, 2), p.each(rank, 1, 2)) if p.chance(0.3) else ()
    if p.chance():
        lowest = -np.inf if is_inexact(a.dtype) else np.iinfo(a.dtype).min
        result = lax.reduce_window(a, a.dtype.type(lowest), lax.max, window, strides, padding, *dilations)
        return p.keep(jnp.maximum(result, -LIMIT) if is_inexact(a.dtype) else result, x.error)
    result = lax.reduce_window(a, a.dtype.type(0), lax.add, window, strides, padding, *dilations)
    return _summed(p, result, x.error, math.prod(window))


@step(4)
def dot(p):
    x = p.take(NUMBERS, ranks=(1, 4))
    axes = p.permutation(len(x.shape))
    batch, summed = (axes[:1], axes[1:]) if p.chance(0.3) else ((), axes)
    summed = summed[: p.choice((0, 1, 1, 1, 2))]
    sizes = [*(x.shape[axis] for axis in batch + summed), *p.shape(p.between(0, 2), 70)]
    places = p.permutation(len(sizes))
    y = p.fresh(tuple(sizes[places.index(axis)] for axis in range(len(sizes))), x.dtype)
    numbers = ((summed, places[len(batch) :][: len(summed)]), (batch, places[: len(batch)]))
    wide = _wide(x.array).dtype if p.chance() else None
    terms = math.prod(x.shape[axis] for axis in summed)
    _summed(p, lax.dot_general(x.array, y.array, numbers, preferred_element_type=wide), LIMIT * x.error, terms, 64)


@step(3)
def convolve(p):
    x = p.take(("float32", "float16", "bfloat16", "int32", "complex64"), ranks=(3, 4), filled=True)
    count = len(x.shape) - 2
    image, kernel, output = (p.permutation(count + 2) for _ in range(3))
    channels, batch = x.shape[image[1]], x.shape[image[0]]
    by_batch = p.chance(0.2)
    groups = p.choice([n for n in (1, 1, 2, 3, 4, channels) if (batch if by_batch else channels) % n == 0 and n < 70])
    sizes = (groups * p.choice((1, 2, 3, 8)), channels if by_batch else channels // groups, *p.each(count, 1, 3))
    weights = p.fresh(tuple(sizes[kernel.index(axis)] for axis in range(count + 2)), x.dtype)
    # XLA's CPU kernel for real floats gives wrong sums where negative and positive padding meet.
    may_cut = x.dtype.kind in "ic"
    result = lax.conv_general_dilated(
        x.array,
        weights.array,
        p.each(count, 1, 2),
        [p.each(2, -(may_cut and x.shape[axis] > 4), 2) for axis in image[2:]],
        *(p.each(count, 1, 1 + p.chance(0.3)) for _ in range(2)),
        lax.ConvDimensionNumbers(image, kernel, output),
        *((1, groups) if by_batch else (groups, 1)),
    )
    _summed(p, result, LIMIT * x.error, math.prod(sizes[1:]), 64)


@step()
def fourier(p):
    x = p.take(("float32", "float64", *COMPLEX), ranks=(1, 3), filled=True)
    functions = (jnp.fft.fft, jnp.fft.ifft, *((jnp.fft.rfft,) if x.dtype.kind == "f" else ()))
    length = x.shape[-1]
    p.computed(p.choice(functions)(x.array), 2 * length * x.error, size=LIMIT * length)


@step()
def solve(p):
    size, dtype = p.choice((1, 2, 5, 17)), p.dtype(("float32", "float64", *COMPLEX))
    a, right = (p.fresh((*p.shape(p.between(0, 1), 4), size, size), dtype).array / 8 for _ in range(2))
    matrix = a @ jnp.conj(a).mT + size * jnp.eye(size, dtype=dtype)
    factor = jnp.linalg.cholesky(matrix)
    flags = {name: p.chance() for name in ("left_side", "transpose_a", "conjugate_a")}
    right = jnp.broadcast_to(right.sum(tuple(range(right.ndim - 2))), factor.shape)
    p.computed(lax.linalg.triangular_solve(factor, right, lower=True, **flags), 0.0, size=64)


@step()
def random_bits(p):
    key = jax.random.key(p.integers((), 0, 1000), impl=p.choice(("threefry2x32", "rbg")))
    p.keep(jax.random.bits(key, p.shape(p.between(0, 2)), p.dtype(("uint8", "uint16", "uint32", "uint64"))))


def _exact_update(p, x):
    """A function from an exact value and a counter to an exact value of the same type. It draws nothing itself."""
    other, shift, axis = p.like(x, exact=True).array, p.between(1, 3), p.between(0, max(len(x.shape) - 1, 0))

    def mix(a, b):
        if x.dtype.kind == "b":
            return a ^ b
        return by_parts(lambda v: lax.rem(v, v.dtype.type(LIMIT)), a + b) if is_inexact(x.dtype) else a * 3 + b

    def shuffle(a, i):
        row = lax.dynamic_index_in_dim(other, i, axis)
        return lax.dynamic_update_index_in_dim(mix(a, jnp.flip(a)), row, i + shift, axis)

    options = [lambda a, _: mix(a, other), lambda a, i: jnp.where(i % 2 == 0, a, mix(other, a)), lambda a, _: other]
    if x.shape and 0 not in x.shape:
        options += [
            shuffle,
            shuffle,
            lambda a, i: mix(jnp.roll(a, shift, axis), other),
            lambda a, i: jnp.roll(a, i, axis),
        ]
    return p.choice(options)


@step(4)
def control_flow(p):
    x = p.take(ANY, exact=True)
    f, g = _exact_update(p, x), _exact_update(p, x)
    a, b, count, fixed = x.array, p.like(x, exact=True).array, p.integers((), -1, 4), p.between(0, 5)

    def unfinished(state):
        return (state[0] < 6) & ((state[0] < count) | jnp.any(state[1] != b))

    options = (
        lambda: [lax.fori_loop(0, fixed, lambda i, v: f(v, i), a)],
        lambda: lax.fori_loop(0, count, lambda i, s: (s[1], f(s[0], i)), (a, b)),
        lambda: lax.while_loop(unfinished, lambda s: (s[0] + 1, f(s[1], s[0])), (0, a)),
        lambda: lax.scan(lambda v, i: (f(v, i), g(v, i)), a, jnp.arange(fixed), reverse=p.chance()),
        lambda: [lax.cond(count > 1, lambda: f(a, count), lambda: b)],
        lambda: [lax.switch(count, [lambda v: f(v, count), lambda v: v, lambda v: g(g(v, count), count)], a)],
        lambda: [lax.fori_loop(0, fixed, lambda i, v: lax.cond(i < count, f, g, v, i), a)],
        lambda: [lax.fori_loop(0, count, lambda i, v: lax.fori_loop(i, fixed, lambda j, w: f(w, j), g(v, i)), a)],
    )
    for result in p.choice(options)():
        p.keep(result)


@step(3)
def gradient(p):
    x = p.take(("float32", "float64"), ranks=(2, 3), exact=True, filled=True).array
    rank, columns, first, second = x.ndim, x.shape[-1], p.choice(SMOOTH[:8]), p.choice(SMOOTH[:8])
    weights = p.fresh((columns, p.between(1, 9)), x.dtype).array / (4 * columns)
    rows, window = p.integers((p.between(1, 6),), 0, x.shape[0] - 1), (*p.each(rank - 1, 1, 3), 1)
    layers = (
        lambda a: a,
        lambda a: a[rows],
        lambda a: lax.reduce_window(a, -np.inf, lax.max, window, window, "SAME"),
        lambda a: lax.reduce_window(a, 0.0, lax.add, window, (1,) * rank, "SAME") / 8,
        lambda a: jax.nn.softmax(a, -1),
        lambda a: jnp.cumsum(a, 0) / len(a),
        lambda a: jnp.sort(a, 0),
        lambda a: lax.scan(lambda state, row: (first(state / 2 + row),) * 2, a[0], a[:5])[1],
        lambda a: jnp.pad(a[::2], [(1, 0)] + [(0, 0)] * (rank - 1)),
    )
    layer = p.choice(layers)
    for result in jax.grad(lambda a, w: second(first(layer(a)) @ w).sum(), (0, 1))(x, weights):
        p.computed(result, 0.0, size=64 * max(LIMIT, x.size // columns))
