"""Operands, references and marks that the tests of the grouped products share."""

import jax
import numpy as np
import pytest

from jax_ep import grouped_matmul

CPUS = jax.devices("cpu")
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
on_8_cpus = pytest.mark.skipif(len(CPUS) < 8, reason="needs 8 CPU devices")
may_fall_back = pytest.mark.filterwarnings("ignore::jax_ep.FallbackWarning")


def draw(num_rows, hidden, features, num_groups, dtype=np.float32, seed=0):
    """Rows, weights and a cotangent of small integers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    shapes = (num_rows, hidden), (num_groups, hidden, features), (num_rows, features)
    return [rng.integers(-2, 3, shape, np.int8).astype(dtype) for shape in shapes]


def reference(rows, w, cotangent, sizes):
    dtype = rows.dtype
    rows, w, cotangent = (x.astype(np.float32) for x in (rows, w, cotangent))
    result, d_rows, d_w = (np.zeros_like(x) for x in (cotangent, rows, w))
    start = 0
    with np.errstate(invalid="ignore"):
        for group, size in enumerate(sizes):
            own = slice(start, start := start + max(int(size), 0))
            result[own], d_rows[own] = rows[own] @ w[group], cotangent[own] @ w[group].T
            d_w[group] = rows[own].T @ cotangent[own]
    return [x.astype(dtype) for x in (result, d_rows, d_w)]


def passes(rows, w, cotangent, sizes, multiply=grouped_matmul, **options):
    result, backward = jax.vjp(lambda rows, w: multiply(rows, w, sizes, **options), rows, w)
    return result, *backward(cotangent)


jitted_passes = jax.jit(passes, static_argnames=("axis_name", "zero_tail"))


def biased_passes(rows, w, cotangent, sizes, bias, **options):
    result, backward = jax.vjp(
        lambda rows, w, bias: grouped_matmul(rows, w, sizes, bias=bias, **options), rows, w, bias
    )
    return result, *backward(cotangent)


def reference_groups(sizes, num_rows):
    found = np.repeat(np.arange(len(sizes)), np.clip(np.int64(sizes), 0, num_rows))
    return np.append(found, np.full(num_rows, -1))[:num_rows].astype(np.int32)


def biased_reference(rows, w, cotangent, sizes, bias):
    result, d_rows, d_w = reference(*(np.float32(x) for x in (rows, w, cotangent)), sizes)
    own, d_bias = reference_groups(sizes, len(rows)), np.zeros(bias.shape, np.float32)
    result[own >= 0] += np.float32(bias)[own[own >= 0]]
    np.add.at(d_bias, own[own >= 0], np.float32(cotangent)[own >= 0])
    likes = cotangent, rows, w, bias
    return [x.astype(y.dtype) for x, y in zip((result, d_rows, d_w, d_bias), likes, strict=True)]


def draw_bias(w, dtype=np.float32):
    return np.random.default_rng(2).integers(-3, 4, w.shape[::2]).astype(dtype)


def assert_same(actual, wanted):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(
            *(np.asarray(x).astype(np.float32) for x in (a, b)), strict=True
        )


def awkward_sizes(num_rows, num_groups):
    rng = np.random.default_rng(1)
    yield np.zeros(num_groups)
    yield np.full(num_groups, num_rows // num_groups)
    yield np.ones(num_groups)
    yield np.eye(num_groups)[-1] * num_rows
    yield np.full(num_groups, 2**31 - 1)
    yield np.resize([-7, num_rows // 3, -(2**31), 1], num_groups)
    yield np.resize([0, 0, num_rows // 7], num_groups)
    for used in (num_rows, num_rows * 3 // 4, num_rows // 8):
        yield rng.multinomial(used, rng.dirichlet(np.ones(num_groups)))


def cube(axis_type):
    return jax.make_mesh((2, 2, 2), ("data", "ep", "tp"), (axis_type,) * 3, devices=CPUS[:8])
