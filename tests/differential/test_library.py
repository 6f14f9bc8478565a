"""What JAX's own library emits for ordinary code, lowered for each platform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy import linalg, ndimage, signal, sparse, special, stats

from tests.differential.support import agrees, integers, normal

X, V, N = normal(6, 8), normal(37), integers(0, 9, 37)


def definite(x):
    return x @ x.T + jnp.eye(len(x))


def samplers(seed):
    key = random.key(seed)
    counts = random.randint(key, (9,), -3, 1000), random.permutation(key, 20), random.poisson(key, 20.0, (5,))
    shapes = random.gamma(key, 0.5, (5,)), random.truncated_normal(key, -1, 2, (5,)), random.gumbel(key, (3,))
    return counts, shapes, random.choice(key, 9, (4,), False), random.bernoulli(random.fold_in(key, 3), 0.3, (9,))


def attention(x):
    q = x.reshape(1, 6, 4, 2)
    return jax.nn.dot_product_attention(q, q[:, :, :2], q[:, :, 2:], is_causal=True)


def experts(x, i):
    return lax.ragged_dot(x, jnp.stack([x.T, -x.T, 2 * x.T]), i[:3] % 3)


def recurrence(x):
    return lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (jnp.tanh(x), x))


def on_one_device(x):
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))
    rows = jax.sharding.PartitionSpec("i")
    x = lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, rows))
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=rows, out_specs=rows)(x)


PROGRAMS = {
    "sets": (lambda i: [jnp.unique(i, True, True, True, size=12), jnp.isin(i, i[:3]), jnp.nonzero(i, size=40)], N),
    "counts": (
        lambda v, i: [jnp.bincount(i, length=7), jnp.histogram(v, 5), jnp.searchsorted(jnp.sort(v), v / 2)],
        V,
        N,
    ),
    "statistics": (lambda x: [jnp.median(x, 1), jnp.percentile(x, 30), jnp.corrcoef(x), jnp.nanstd(jnp.log(x))], X),
    "segments": (lambda v, i: [f(v, i, 11) for f in (jax.ops.segment_max, jax.ops.segment_prod)], V, N),
    "bits": (lambda i: [jnp.unpackbits(jnp.packbits(i > 4)), jnp.gcd(i, 12), jnp.frexp(i * 1.5), jnp.ldexp(1.5, i)], N),
    "interpolation": (lambda v: [jnp.interp(v, jnp.sort(v[:9]), v[9:18]), jnp.polyval(v[:4], v), jnp.unwrap(9 * v)], V),
    "padding": (lambda x: [jnp.pad(x, 3, mode) for mode in ("reflect", "wrap", "edge", "linear_ramp")], X),
    "images": (
        lambda x: (
            [jax.image.resize(x, (9, 5), m) for m in ("nearest", "cubic")] + [ndimage.map_coordinates(x, x[:2], 1)]
        ),
        X,
    ),
    "signals": (lambda x, v: [signal.fftconvolve(x, x[:3]), signal.stft(v, nperseg=10)[2], jax.scipy.fft.dct(x)], X, V),
    "transposed convolution": (
        lambda x: lax.conv_transpose(x.reshape(1, 3, 4, 4), x.reshape(2, 3, 4, 2), (2, 3), "SAME"),
        X,
    ),
    "special functions": (
        lambda v: [special.gammainc(v * v, 1.5), special.betainc(2.0, 3.0, jax.nn.sigmoid(v)), special.log_ndtr(9 * v)],
        V,
    ),
    "more special functions": (lambda v: [special.i0(v), special.ndtri(jax.nn.sigmoid(v)), stats.t.logpdf(v, 3)], V),
    "samplers": (samplers, np.uint32(5)),
    "attention": (jax.grad(lambda x: jax.checkpoint(attention)(x).var()), X),
    "experts": (experts, X, N),
    "recurrence": (recurrence, V),
    "cumulative": (lambda x: [jnp.cumsum(x.ravel()), jnp.cumprod(x, 1), lax.cumlogsumexp(x, 0, True)], X),
    "second derivatives": (jax.hessian(lambda v: jax.nn.logsumexp(jnp.sort(v)[:3] * v[2:5])), V[:7]),
    "definite systems": (
        lambda x: [linalg.solve(definite(x), x, assume_a="pos"), sparse.linalg.cg(definite(x), x[:, 0])[0]],
        X,
    ),
    "gradient of a factor": (jax.grad(lambda x: jnp.log(jnp.diag(jnp.linalg.cholesky(definite(x)))).sum()), X),
    "batched loops": (
        jax.vmap(lambda n: lax.while_loop(lambda m: m > 1, lambda m: jnp.where(m % 2, m + 1, m // 2), n)),
        N,
    ),
    "selection": (lambda x: [jnp.partition(x, 3), lax.approx_max_k(x, 2), jnp.lexsort(x.round()), lax.top_k(x, 8)], X),
    "one device": (on_one_device, X),
    "views": (lambda x: [x.view("uint8"), x.view("complex64"), x.astype("bfloat16").view("int32")], X),
}
BY_PLATFORM = ("samplers", "experts", "cumulative", "definite systems", "selection")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "platform"), [(n, p) for n in PROGRAMS for p in ("cpu", *(("tpu", "cuda") if n in BY_PLATFORM else ()))]
)
def test_agrees_with_xla(open_device, name, platform):
    function, *inputs = PROGRAMS[name]
    agrees(open_device, ["swiftshader"], function, inputs, 1e-4, platform=platform)
