"""The Hopper kernels for FP8 factors, against NumPy and against plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ep import Quantized, dequantize, grouped_matmul
from jax_ep.matmul import activations, fused, groups, quantized
from tests.matmuls import assert_same, awkward_sizes, on_hopper, reference_groups
from tests.test_fp8_mlp import MATRICES, draw_layer, program, reference
from tests.test_mlp import ranks
from tests.test_quantized import FP8, ROWS, WEIGHTS, draw, draw_quantized, exact

pytestmark = on_hopper
BF16 = np.dtype(jnp.bfloat16)


def draw_exact(*shape, seed):
    """Small integers and scales that are powers of two, so that no sum is rounded."""
    rng = np.random.default_rng(seed)
    scales = np.exp2(rng.integers(-1, 2, draw_quantized(*shape).scales.shape))
    return Quantized(rng.integers(-3, 4, shape).astype(FP8), np.float32(scales))


def multiply_in_numpy(rows, w, sizes, bias=None):
    own, rows = reference_groups(sizes, len(exact(rows))), exact(rows)
    result = np.zeros((len(rows), w.shape[2]))
    for group in np.unique(own[own >= 0]):
        result[own == group] = rows[own == group] @ w[group] + (0 if bias is None else bias[group])
    return result


@functools.partial(jax.jit, static_argnames="dtype")
def both_products(rows, cotangent, w, bias, sizes, dtype):
    bounds = groups.find_bounds(sizes, len(quantized.values_of(rows)))
    inputs = fused.sum_inputs([cotangent], [[w]], bounds, dtype=dtype)
    is_used = jnp.arange(len(inputs))[:, None] < bounds[-1]
    outputs = grouped_matmul(rows, w, sizes, bias=bias, preferred_element_type=dtype)
    return outputs, jnp.where(is_used, inputs, 0)


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 16, 16, 1), BF16),
        ((700, 208, 144, 5), BF16),
        ((700, 208, 144, 5), np.dtype(np.float32)),
        ((3000, 1168, 656, 3), BF16),
        ((900, 2880, 384, 40), BF16),
    ],
    ids=str,
)
def test_each_kind_of_tiling_with_nans_in_all_that_is_unused(shape, dtype, in_fp8):
    num_rows, hidden, features, num_groups = shape
    clean = draw_exact(num_groups, hidden, features, seed=0)
    bias = np.random.default_rng(0).integers(-9, 9, (num_groups, features)).astype(np.float32)
    matrices = exact(clean)
    for sizes in awkward_sizes(num_rows, num_groups):
        sizes = sizes.astype(np.int32)
        used, w = sum(max(int(size), 0) for size in sizes), jax.tree.map(np.copy, clean)
        factors = [draw_exact(num_rows, side, seed=1) for side in (hidden, features)]
        factors = factors if in_fp8 else [exact(x).astype(BF16) for x in factors]
        for x in jax.tree.leaves(factors):
            x[used:] = np.nan
        w.values[sizes <= 0] = w.scales[sizes <= 0] = np.nan
        wanted = [
            multiply_in_numpy(factors[0], matrices, sizes, bias).astype(dtype),
            multiply_in_numpy(factors[1], matrices.swapaxes(1, 2), sizes).astype(dtype),
        ]
        assert_same(both_products(*factors, w, bias, sizes, dtype), wanted)


@pytest.mark.parametrize("quantizes", [(True, True), (False, True), (True, False)])
def test_long_sums_agree_with_float64_to_bfloat16s_rounding(quantizes):
    factors = draw_quantized(300, 7168), draw_quantized(2, 7168, 256)
    rows, w = (x if q else exact(x).astype(BF16) for x, q in zip(factors, quantizes, strict=True))
    sizes = np.array([130, 170])
    wanted = multiply_in_numpy(rows, exact(w), sizes)
    actual = exact(grouped_matmul(rows, w, sizes))
    one_rounding = np.linalg.norm(exact(wanted.astype(BF16)) - wanted)
    assert np.linalg.norm(actual - wanted) < 1.05 * one_rounding
    np.testing.assert_allclose(actual, wanted, 2**-8, 2**-9 * wanted.std())


@pytest.mark.parametrize("in_fp8", [True, False])
def test_a_rows_bits_do_not_depend_on_its_tile(in_fp8):
    rows, w = draw_quantized(500, 1040), draw_quantized(2, 1040, 272)
    rows = rows if in_fp8 else exact(rows).astype(BF16)
    run = jax.jit(functools.partial(grouped_matmul, preferred_element_type=jnp.float32))
    wanted = np.asarray(run(rows, w, np.array([0, 500])))
    for count in 1, 20, 70, 130, 200:
        actual = run(rows, w, np.array([500 - count, count]))
        assert_same(np.asarray(actual)[-count:], wanted[-count:])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("block", [ROWS, WEIGHTS])
def test_the_quantising_kernel_gives_the_bits_of_plain_jax(block, dtype):
    x = draw(6, 300, 1160, block=block)
    x[0] *= np.exp2(np.linspace(-140, 12, 300, dtype=np.float32))[:, None]
    x[1, :128, 128:256], x[2, 5, 7], x[3, 299, 1159] = 0, np.inf, np.nan
    x = x.astype(dtype)
    kernel = jax.jit(functools.partial(fused.quantize, block=block))
    assert "jax_ep_quantize" in kernel.lower(x).as_text()
    assert_same(kernel(x), quantized.quantize_finely(x, block))


def in_two_stacks(w):
    return [jax.tree.map(lambda x: x[:1], w), jax.tree.map(lambda x: x[1:], w)]


def run_fused_and_plain(step, activation, *arrays, **options):
    """A function has no kernel of its own, so only its products take kernels."""
    choices = activation, activations.NAMED[activation]
    return [jax.jit(functools.partial(step, activation=x, **options))(*arrays) for x in choices]


def assert_nearly_same(actual, wanted):
    for a, b in zip(*map(jax.tree.leaves, (actual, wanted)), strict=True):
        np.testing.assert_allclose(exact(a), exact(b), 2**-7, 1e-4 * np.abs(exact(b)).mean())


BOUNDS = np.int32([0, 3, 3, 700])


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize("activation", activations.NAMED)
def test_the_fused_activation_is_that_of_plain_jax(activation, in_fp8):
    count, rows = 1 + (activation in activations.GATED), draw_quantized(700, 208)
    rows = rows._replace(scales=rows.scales / 16)
    rows.values[9] = 0
    matrices = [in_two_stacks(draw_quantized(3, 208, 400, seed=i)) for i in range(count)]
    biases = list(map(in_two_stacks, draw(count, 3, 400, block=ROWS) * np.float32([[1], [1], [0]])))
    arrays = rows if in_fp8 else exact(rows).astype(BF16), matrices, biases, BOUNDS
    (actual, kept), (wanted, projections) = run_fused_and_plain(
        fused.project_up, activation, *arrays, keep=True, dtype=BF16
    )
    assert_same(kept, projections)
    if not in_fp8:
        return assert_nearly_same(actual, wanted)
    np.testing.assert_allclose(actual.scales, wanted.scales, 1e-5)
    # The exponential is approximate, so a value may now and then round the other way.
    assert np.mean(exact(actual.values) != exact(wanted.values)) < 1e-3
    np.testing.assert_allclose(exact(actual.values), exact(wanted.values), 2**-3, 2**-9)
    assert not np.asarray(dequantize(actual))[9].any()


@pytest.mark.parametrize("in_fp8", [True, False])
@pytest.mark.parametrize("activation", activations.NAMED)
def test_the_fused_gradient_is_that_of_plain_jax(activation, in_fp8):
    rng, count = np.random.default_rng(0), 1 + (activation in activations.GATED)
    cotangent = draw_quantized(700, 80)
    cotangent = cotangent._replace(scales=cotangent.scales * np.float32(1e-12))
    saved = list((rng.integers(-48, 49, (count, 700, 400)) / 4).astype(BF16))
    down, weights = in_two_stacks(draw_quantized(3, 400, 80)), rng.random(700, np.float32)
    arrays = cotangent if in_fp8 else exact(cotangent).astype(BF16), down, saved, weights, BOUNDS
    actual, wanted = run_fused_and_plain(fused.differentiate_down, activation, *arrays)
    assert_nearly_same(actual[:3], wanted[:3])
    assert_same(actual[3], [quantized.quantize_finely(x, ROWS) for x in actual[0] if in_fp8])


@pytest.mark.parametrize(("stored", "is_fp8"), [((), True), (MATRICES, True), (MATRICES, False)])
@pytest.mark.parametrize("tokens", [24, 2000])
def test_the_layer_is_near_float64_and_gives_the_same_bits_again(tokens, stored, is_fp8):
    """Values that bfloat16 has rounded can round to another FP8 value than the reference's."""
    arrays = draw_layer(stored, BF16, tokens, hidden=720, width=400)
    with ranks(1):
        actual, again = (program(compute_dtype=FP8 if is_fp8 else None)(*arrays) for _ in range(2))
    assert_same(actual, again)
    for ours, theirs in zip(
        *map(jax.tree.leaves, (actual, reference(*arrays, is_fp8))), strict=True
    ):
        error = np.linalg.norm(exact(ours) - exact(theirs))
        assert error <= (2e-2 if is_fp8 else 8e-3) * np.linalg.norm(exact(theirs))


def test_an_inf_harms_only_its_token():
    ids, x, weights, params, cotangent = draw_layer(MATRICES, BF16, 500, hidden=208, width=144)
    ids[5], spoilt = [2, 3], x.copy()
    spoilt[5, 0] = np.inf
    with ranks(1):
        run = program(compute_dtype=FP8)
        clean, harmed = (run(ids, tokens, weights, params, cotangent)[:3] for tokens in (x, spoilt))
    assert np.isnan(exact(harmed[0])[5]).all()
    assert_same(*([np.delete(np.asarray(x), 5, 0) for x in results] for results in (clean, harmed)))


@pytest.mark.parametrize("hidden", [128, 640])
def test_an_epilogue_that_outlasts_its_product_gives_the_same_bits_every_time(hidden):
    shapes = (40_000, hidden), (3, 2048, hidden), (40_000, 2048), (40_000, 2048)
    keys = jax.random.split(jax.random.key(0), 4)
    rows, down, *saved = map(functools.partial(jax.random.normal, dtype=BF16), keys, shapes)
    factors = quantized.quantize(rows, ROWS), [quantized.quantize(down, WEIGHTS)]
    bounds = np.int32([0, 70, 9000, 40_000])

    @jax.jit
    def steps(rows, down, saved):
        plain = fused.sum_inputs([rows], [down], bounds, dtype=BF16)
        arrays = rows, down, saved, jnp.ones(40_000), bounds
        return plain, fused.differentiate_down(*arrays, activation="swiglu")

    wanted = steps(*factors, saved)
    for _ in range(200):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, steps(*factors, saved), wanted))
