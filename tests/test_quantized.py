"""`quantize`, `dequantize`, and `grouped_matmul` with block scales, against NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import Quantized, dequantize, grouped_matmul, quantize
from tests.matmuls import (
    assert_same,
    cube,
    may_fall_back,
    on_8_cpus,
    reference_groups,
)
from tests.test_matmul_lowering import lower_for  # noqa: F401
from tests.test_mlp import ranks

FP8, ROWS, WEIGHTS = jnp.float8_e4m3fn, (1, 128), (128, 128)


def spread(scales, shape, block):
    repeated = np.repeat(np.repeat(scales, block[0], -2), block[1], -1)
    return repeated[..., : shape[-2], : shape[-1]]


def numpy_quantize(x, block, floor=0.0):
    x = np.float32(x)
    largest = np.abs(x)
    for axis, side in zip((-2, -1), block, strict=True):
        largest = np.maximum.reduceat(largest, range(0, x.shape[axis], side), axis)
    scales = np.maximum(largest, np.float32(max(floor, 448 * 2.0**-126))) / np.float32(448)
    return Quantized((x * spread(1 / scales, x.shape, block)).astype(FP8), scales)


def exact(factor):
    if not isinstance(factor, tuple):
        return np.asarray(factor, np.float64)
    values, scales = (np.asarray(x).astype(np.float64) for x in factor)
    return values * spread(scales, values.shape, ROWS if values.ndim == 2 else WEIGHTS)


def draw(*shape, block, seed=0):
    """Each block has a magnitude of its own, so that no scale can stand in for another."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.uniform(-2, 2, numpy_quantize(np.ones(shape), block).scales.shape))
    return np.float32(rng.standard_normal(shape) * spread(sizes, shape, block))


def draw_quantized(*shape, seed=0):
    block = ROWS if len(shape) == 2 else WEIGHTS
    return numpy_quantize(draw(*shape, block=block, seed=seed), block)


@pytest.mark.parametrize(("block", "floor"), [(ROWS, 1e-4), (WEIGHTS, 0)])
def test_short_blocks_tiny_blocks_and_zeros(block, floor):
    x = draw(2, 2, 130, 200, block=block)
    x[0, 0] *= 1e-20
    x[1, 1, :128, 128:] = 0
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        q = quantize(x, block)
        restored = dequantize(q)
    assert isinstance(q, Quantized)
    assert_same(q, numpy_quantize(x, block, floor))
    assert_same(restored, np.float32(q.values) * spread(q.scales, x.shape, block))
    assert not np.asarray(restored)[1, 1, :128, 128:].any()
    if block == WEIGHTS:
        assert np.abs(restored - x)[0, 0].max() < np.abs(x[0, 0]).max() / 16


def test_rows_get_the_bits_of_dispatch_fp8():
    x = draw(5, 200, block=ROWS).astype(jnp.bfloat16)
    x[0], x[1], x[2, 7] = 0, x[1] * 1e-7, np.inf

    @jax.jit
    def both(x):
        plan = jax_ep.plan(np.zeros((5, 1), int), num_experts=1, axis_name="ep")
        sent = jax_ep.dispatch_fp8(x, plan, power_of_two_scales=True)
        return sent, quantize(x, ROWS, power_of_two_scales=True)

    with ranks(1):
        assert_same(*both(x))


@on_8_cpus
@pytest.mark.parametrize(
    ("axis_type", "width"),
    [
        (AxisType.Explicit, 256),
        (AxisType.Explicit, 200),
        pytest.param(AxisType.Auto, 256, marks=pytest.mark.full),
    ],
)
def test_sharded_arrays_stay_sharded_even_with_no_mesh_set(axis_type, width):
    x, sharding = (
        draw(2, 256, width, block=WEIGHTS),
        NamedSharding(cube(axis_type), P("ep", "data", "tp")),
    )

    def both(x):
        q = quantize(x, WEIGHTS)
        return q, dequantize(q)

    placed = jax.device_put(x, sharding)
    compiled = jax.jit(both).lower(placed).compile()
    q, restored = compiled(placed)
    wanted = numpy_quantize(x, WEIGHTS)
    assert_same([q, restored], [wanted, np.float32(exact(wanted))])
    assert all(array.sharding.is_equivalent_to(sharding, 3) for array in (q.values, restored))
    assert ("all-gather" in compiled.as_text()) == (width == 200)


@pytest.mark.full
def test_under_vmap_and_scan():
    x = draw(2, 3, 130, 5, block=WEIGHTS)
    actual = lax.map(jax.vmap(lambda x: dequantize(quantize(x, WEIGHTS), jnp.bfloat16)), x)
    assert_same(actual, dequantize(numpy_quantize(x, WEIGHTS), jnp.bfloat16))


def passes(rows, w, bias, sizes, cotangent, **options):
    def multiply(rows, w, bias):
        return grouped_matmul(rows, w, sizes, bias=bias, **options)

    result, backward = jax.vjp(multiply, rows, w, bias)
    return result, *backward(cotangent.astype(result.dtype))


def check(actual, rows, w, bias, own, cotangent, dtype):
    """Each element is within one rounding, and the error of float32 sums."""
    members = np.float64(own[:, None] == np.arange(len(bias)))
    a, b, c = (np.nan_to_num(exact(x)) for x in (rows, w, cotangent))
    einsum = functools.partial(np.einsum, optimize=True)
    wanted = [
        einsum("mg,mh,ghf->mf", members, a, b) + members @ bias,
        einsum("mg,mf,ghf->mh", members, c, b),
        einsum("mg,mh,mf->ghf", members, a, c),
        members.T @ c,
    ]
    for ours, theirs, like in zip(
        actual, wanted, (np.zeros((), dtype), rows, w, bias), strict=True
    ):
        if isinstance(like, tuple):
            assert_same(ours, jax.tree.map(np.zeros_like, like))
        else:
            assert ours.dtype == like.dtype
            rounding = float(jnp.finfo(like.dtype).eps) / 2
            np.testing.assert_allclose(exact(ours), theirs, rounding, 2e-6 * np.abs(theirs).max())


@may_fall_back
@pytest.mark.parametrize(
    ("rows_dtype", "w_dtype", "preferred", "dtype"),
    [
        (None, None, None, jnp.bfloat16),
        (jnp.float32, None, None, jnp.float32),
        (None, jnp.bfloat16, jnp.float32, jnp.float32),
    ],
)
def test_products_agree_with_float64_whatever_is_unused(rows_dtype, w_dtype, preferred, dtype):
    rows, w = draw_quantized(70, 200), draw_quantized(4, 200, 130)
    sizes, bias = np.array([3, 0, 45, 9]), draw(4, 130, block=ROWS)
    rows.values[57:] = rows.scales[57:] = w.values[1] = w.scales[1] = np.nan
    rows = exact(rows).astype(rows_dtype) if rows_dtype else tuple(rows)
    w = exact(w).astype(w_dtype) if w_dtype else (w.values, w.scales.astype(jnp.bfloat16))
    cotangent = draw(70, 130, block=ROWS).astype(dtype)
    run = jax.jit(functools.partial(passes, preferred_element_type=preferred))
    with jax.default_matmul_precision("bfloat16"):
        lowered = run.lower(rows, w, bias, sizes, cotangent)
    # A CPU ignores the precision.
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", lowered.as_text())) == {"HIGHEST"}
    actual = lowered.compile()(rows, w, bias, sizes, cotangent)
    check(actual, rows, w, bias, reference_groups(sizes, 70), cotangent, dtype)


@may_fall_back
def test_a_rows_bits_depend_on_no_other_row():
    rows, w = draw_quantized(70, 300), draw_quantized(2, 300, 130)
    run = functools.partial(grouped_matmul, preferred_element_type=jnp.float32)
    wanted = np.asarray(run(rows, w, np.array([0, 70])))
    chosen = np.array([9, 69, 33, 2])
    actual = run(jax.tree.map(lambda x: x[chosen], rows), w, np.array([1, 3]))
    assert_same(np.asarray(actual)[1:], wanted[chosen[1:]])


@may_fall_back
def test_stored_weights_are_dequantised_one_at_a_time():
    shapes = ((64, 256, 384), FP8), ((64, 2, 3), jnp.float32), ((40, 256), jnp.bfloat16)
    values, scales, rows = (jax.ShapeDtypeStruct(*pair) for pair in shapes)

    def loss(rows, w, sizes):
        return (grouped_matmul(rows, w, sizes) ** 2).sum()

    lowered = jax.jit(jax.grad(loss)).lower(rows, (values, scales), np.ones(64, int))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < values.size / 4


@on_8_cpus
@pytest.mark.parametrize(("hidden", "features"), [(256, 256), (200, 130)])
def test_explicit_axes_split_the_product_unless_they_cut_blocks(hidden, features):
    rows = draw(24, hidden, block=ROWS)
    w, bias = draw_quantized(4, hidden, features), draw(4, features, block=ROWS)
    arrays = rows, w, bias, np.array([3, 5, 0, 7]), draw(24, features, block=ROWS)
    specs = P("ep", "tp"), P("ep", "tp", "data"), P("ep"), P("ep"), P("ep")
    with jax.set_mesh(cube(AxisType.Explicit)):
        placed = list(jax.device_put(arrays, specs))
        if features == 256:
            placed[4] = jax.device_put(arrays[4], P("ep", "data"))
        compiled = jax.jit(functools.partial(passes, axis_name="ep")).lower(*placed).compile()
        actual = compiled(*placed)
    own = np.repeat([0, 1, -1, 3, -1], [3, 5, 4, 7, 5])
    check(actual, rows, w, bias, own, arrays[4], jnp.float32)
    assert actual[0].sharding.spec == P("ep", "data" if features == 256 else None)


@on_8_cpus
def test_an_auto_axis_that_cuts_blocks_puts_no_permutation_in_the_loops():
    """It would wait for all devices, whose loops take different numbers of turns."""
    arrays = draw(24, 200, block=ROWS), draw_quantized(4, 200, 130), np.array([3, 5, 0, 7])
    specs = P("ep", "tp"), Quantized(P("ep", "tp", "data"), P("ep", "tp")), P("ep")
    with jax.set_mesh(cube(AxisType.Auto)):
        run = jax.jit(functools.partial(grouped_matmul, axis_name="ep"))
        assert (
            "collective-permute"
            not in run.lower(*jax.device_put(arrays, specs)).compile().as_text()
        )


def scaled_passes(rows, w, cotangent, sizes, quantizes=(False, True), to=FP8):
    def multiply(rows, w):
        pairs = zip((rows, w), (ROWS, WEIGHTS), quantizes, strict=True)
        factors = [retype(quantize(x, block), to) if chosen else x for x, block, chosen in pairs]
        return grouped_matmul(*factors, sizes)

    result, backward = jax.vjp(multiply, rows, w)
    return result, backward(cotangent.astype(result.dtype))


def retype(q, dtype):
    return q._replace(values=q.values.astype(dtype))


@pytest.mark.parametrize(
    ("quantizes", "count"), [((True, True), 1), ((False, True), 2), ((True, False), 4)]
)
def test_hopper_takes_kernels_for_either_factor(lower_for, quantizes, count):  # noqa: F811
    assert lower_for(run=scaled_passes, quantizes=quantizes) == count


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"hidden": 72}, "a side of 72. Pad its last two dimensions to multiples of 16"),
        ({"dtype": jnp.float32}, "meets one in float32, and not in bfloat16"),
        ({"to": jnp.float8_e5m2}, "holds float8_e5m2, and not float8_e4m3fn"),
    ],
)
def test_otherwise_hopper_takes_the_loops_and_says_why(lower_for, options, reason):  # noqa: F811
    with pytest.warns(jax_ep.FallbackWarning, match=reason):
        assert lower_for(run=scaled_passes, **options) == 0


X, W = np.zeros((3, 200), FP8), np.zeros((2, 200, 130), FP8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(X, (128, 1)), ValueError, r"block must be \(1, 128\) .* \(128, 128\)"),
        (lambda: quantize(X, 128), ValueError, "block must be"),
        (lambda: quantize(X[0], ROWS), ValueError, "array must have shape"),
        (lambda: quantize(X.view(np.int8), ROWS), TypeError, "array must have a floating-point"),
        (lambda: quantize(X, ROWS, power_of_two_scales=1), TypeError, "must be True or False"),
        (lambda: dequantize(X), TypeError, "q must be a Quantized"),
        (lambda: dequantize((X, np.ones((3, 1)))), ValueError, r"q.scales .* \(3, 2\) .* \(1, 2\)"),
        (lambda: dequantize((X, np.ones((3, 2), int))), TypeError, "q.scales must have a float"),
        (lambda: dequantize((X, np.ones((3, 2))), int), TypeError, "dtype must be a signed"),
        (lambda: multiply((np.float32(X), np.ones((3, 2))), W), TypeError, "rows.values must be 8"),
        (lambda: multiply((X, np.ones((1, 2))), W), ValueError, r"rows.scales .* shape \(3, 2\)"),
        (lambda: multiply(X, (W, np.ones((2, 200, 2)))), ValueError, r"w.scales .* \(2, 2, 2\)"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def multiply(rows, w):
    return grouped_matmul(rows, w, np.ones(2, int))
