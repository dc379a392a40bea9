"""`moe_mlp` with stored FP8 weights and with FP8 products, against NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep import Quantized
from jax_ep.matmul import implementations
from tests.matmuls import assert_same, cube, may_fall_back, on_8_cpus
from tests.test_mlp import EXPERTS, layer, lower_for_hopper, passes, ranks
from tests.test_quantized import FP8, ROWS, WEIGHTS, draw, exact, numpy_quantize

MATRICES = ("gate", "up", "down")
pytestmark = may_fall_back


def draw_layer(stored=(), dtype=np.float32, tokens=24, hidden=200, width=130):
    rng = np.random.default_rng(0)
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    params = {
        name: draw(EXPERTS, *shape, block=WEIGHTS, seed=seed) / 32
        for seed, (name, shape) in enumerate(shapes.items())
    }
    params |= {name: numpy_quantize(params[name], WEIGHTS) for name in stored}
    params |= {
        "up_bias": draw(EXPERTS, width, block=ROWS),
        "down_bias": draw(EXPERTS, hidden, block=ROWS),
    }
    x, cotangent = draw(2, tokens, hidden, block=ROWS).astype(dtype)
    ids = rng.integers(-1, EXPERTS - 1, (tokens, 2))
    return ids, x, rng.random(ids.shape, np.float32), params, cotangent


def reference(ids, x, weights, params, cotangent, is_fp8):
    """Both passes of swiglu in float64, with each rounding to FP8 in its place."""

    def rounded(array, block=ROWS):
        is_kept = isinstance(array, tuple) or not is_fp8
        return exact(array if is_kept else numpy_quantize(array, block))

    gates, ups, downs = (rounded(params[name], WEIGHTS) for name in MATRICES)
    x, cotangent = rounded(x), rounded(cotangent)
    y, d_x, d_weights = (np.zeros(array.shape) for array in (x, x, weights))
    gradients = {name: np.zeros(exact(param).shape) for name, param in params.items()}
    for e in np.unique(ids[ids >= 0]):
        t, k = np.nonzero(ids == e)
        w, dy, bias = weights[t, k, None], cotangent[t], params["down_bias"][e]
        gate, up = x[t] @ gates[e], x[t] @ ups[e] + params["up_bias"][e]
        sigmoid, u = 1 / (1 + np.exp(-gate)), dy @ downs[e].T
        activated = gate * sigmoid * up
        d_gate, d_up = w * u * up * sigmoid * (1 + gate * (1 - sigmoid)), w * u * gate * sigmoid
        np.add.at(y, t, w * (rounded(activated) @ downs[e] + bias))
        np.add.at(d_x, t, rounded(d_gate) @ gates[e].T + rounded(d_up) @ ups[e].T)
        d_weights[t, k] = (u * activated).sum(1) + dy @ bias
        gradients["gate"][e], gradients["up"][e] = x[t].T @ d_gate, x[t].T @ d_up
        gradients["down"][e] = (w * activated).T @ dy
        gradients["up_bias"][e], gradients["down_bias"][e] = d_up.sum(0), (w * dy).sum(0)
    for name, param in params.items():
        if isinstance(param, tuple):
            gradients[name] = jax.tree.map(np.zeros_like, param)
    return y, d_x, d_weights, gradients


def check(actual, arrays, is_fp8):
    """A rounding to FP8 that is missing or added makes an error of 2e-2."""
    _, x, weights, params, _ = arrays
    trees = actual, reference(*arrays, is_fp8), (x, x, weights, params)
    for ours, theirs, like in zip(*map(jax.tree.leaves, trees), strict=True):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype)
        error = np.linalg.norm(exact(ours) - exact(theirs))
        assert error <= (2e-3 if is_fp8 else 1e-5) * np.linalg.norm(exact(theirs))


@functools.cache
def program(**options):
    return jax.jit(functools.partial(passes, functools.partial(layer, "swiglu", **options)))


def in_fp8(*arrays):
    with ranks(2):
        return jax.device_get(program(compute_dtype=FP8, backend="xla", capacity_factor=2)(*arrays))


@on_8_cpus
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_both_passes_multiply_in_fp8_however_small_the_cotangent(scale):
    *arrays, cotangent = draw_layer()
    arrays = *arrays, cotangent * np.float32(scale)
    check(in_fp8(*arrays), arrays, is_fp8=True)


@on_8_cpus
def test_an_inf_harms_only_its_token_and_its_experts():
    ids, x, weights, params, cotangent = draw_layer()
    ids[5], spoilt = [2, -1], x.copy()
    spoilt[5, 0] = np.inf

    def unharmed(y, d_x, d_weights, d_params):
        tokens = [np.delete(array, 5, 0) for array in (y, d_x, d_weights)]
        return tokens, jax.tree.map(lambda array: np.delete(array, 2, 0), d_params)

    clean, harmed = (in_fp8(ids, tokens, weights, params, cotangent) for tokens in (x, spoilt))
    assert np.isnan(harmed[0][5]).all()
    assert_same(unharmed(*harmed), unharmed(*clean))


def test_float_weights_give_the_bits_of_stored_ones_whatever_the_dtype_of_x():
    ids, x, weights, params, _ = draw_layer(dtype=jnp.bfloat16)
    stored = draw_layer(MATRICES)[3]
    forward = functools.partial(layer, "swiglu", ids, x, weights, compute_dtype=FP8)
    with ranks(1), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_same(*jax.jit(lambda *both: list(map(forward, both)))(params, stored))


@pytest.mark.full
def test_some_stored_matrices_in_several_rounds():
    ids, x, weights, params, cotangent = draw_layer(["gate", "down"])
    params["down"] = tuple(params["down"])
    arrays = ids, x, weights, params, cotangent
    with ranks(1):
        lowered = program(capacity=16).lower(*arrays)
        check(lowered.compile()(*arrays), arrays, is_fp8=False)
    text = lowered.as_text()
    assert re.search(r"stablehlo.add .* tensor<8x200x130xf32>", text)
    assert not re.search(r"stablehlo.add .*(f8E4M3FN|8x2x2xf32)>|8x130x200x(bf16|f32)", text)


@pytest.mark.full
def test_stored_weights_are_never_dequantised_whole():
    arrays = draw_layer(MATRICES, jnp.bfloat16, tokens=4, hidden=384, width=256)
    ids, x, weights, params, _ = jax.tree.map(lambda x: np.concatenate([x] * 8), arrays)

    def loss(x, params):
        return (jax_ep.moe_mlp(x, ids, weights, params, num_experts=64, axis_name="ep") ** 2).sum()

    with ranks(1):
        memory = jax.jit(jax.grad(loss)).lower(x, params).compile().memory_analysis()
    assert memory.temp_size_in_bytes < params["up"].values.size / 2


@pytest.mark.full
def test_under_vmap_and_checkpoint():
    def twice(ids, x, weights, params):
        member = jax.checkpoint(
            lambda x: layer("swiglu", ids, x, weights, params, compute_dtype=FP8)
        )
        return jax.vmap(member)(jnp.stack([x, 0 * x]))[0]

    arrays = draw_layer(["up"])
    with ranks(1):
        check(jax.jit(functools.partial(passes, twice))(*arrays), arrays, is_fp8=True)


FUSED = "activation activation_grad inputs outputs"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("stored", "compute_dtype", "kernels"),
    [
        ((), FP8, f"{FUSED} {'quantize ' * 7} weights weights"),
        (MATRICES, FP8, f"{FUSED} quantize"),
        (MATRICES, None, FUSED),
        (["gate"], None, "activation_grad inputs inputs outputs outputs outputs weights weights"),
    ],
)
def test_both_passes_lower_to_kernels(monkeypatch, stored, compute_dtype, kernels):
    implementations._warn_once.cache_clear()
    function = functools.partial(layer, "swiglu", backend="xla", compute_dtype=compute_dtype)
    arrays = draw_layer(stored, jnp.bfloat16, hidden=208, width=144)
    text = lower_for_hopper(monkeypatch, function, arrays)
    assert sorted(re.findall(r"custom_call @jax_ep_(?:grouped_)?(\w+)", text)) == kernels.split()


def test_hopper_takes_the_loops_for_sides_that_do_not_suit_fp8(monkeypatch):
    implementations._warn_once.cache_clear()
    function = functools.partial(layer, "swiglu", backend="xla", compute_dtype=FP8)
    with pytest.warns(jax_ep.FallbackWarning, match="multiples of 16"):
        text = lower_for_hopper(monkeypatch, function, draw_layer((), jnp.bfloat16, width=136))
    assert re.findall(r"custom_call @jax_ep_grouped_(\w+)", text) == ["weights"] * 2


@on_8_cpus
@pytest.mark.full
@pytest.mark.parametrize("width", [256, 130])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_tensor_axis_splits_scales_too_unless_it_cuts_blocks(axis_type, width):
    arrays = draw_layer(["up"], width=width)
    tokens, columns = P(("data", "ep")), P("ep", None, "tp")
    specs = dict.fromkeys(arrays[3], P("ep")) | {"gate": columns, "up": Quantized(columns, P("ep"))}
    with jax.set_mesh(cube(axis_type)):
        placed = jax.device_put(arrays, (tokens, tokens, tokens, specs, tokens))
        lowered = program(compute_dtype=FP8, backend="xla").lower(*placed)
        check(lowered.compile()(*placed), arrays, is_fp8=True)
    assert ("tensor<4x2x1xf32>" in lowered.as_text()) == (width == 256)


@on_8_cpus
@pytest.mark.parametrize(("stored", "compute_dtype"), [(["down"], None), ([], FP8)])
def test_feature_axes_that_cut_blocks_are_refused(stored, compute_dtype):
    arrays = draw_layer(stored)[:4]
    function = functools.partial(layer, "swiglu", feature_axes="tp", compute_dtype=compute_dtype)
    with jax.set_mesh(cube(AxisType.Auto)):
        with pytest.raises(ValueError, match=r"65 of F, which cuts .* a multiple of 128"):
            jax.eval_shape(function, *arrays)
        with pytest.raises(ValueError, match="130 of F, which cuts"):
            jax.eval_shape(jax.shard_map(function, in_specs=P("ep"), out_specs=P("ep")), *arrays)


def test_wrong_params_are_named():
    ids, x, weights, params, _ = draw_layer(MATRICES)
    values, scales = params["up"]
    for change, error, message in [
        ({"up": (values, scales[:, :1])}, ValueError, r"params\['up'\].scales .* \(8, 2, 2\)"),
        ({"down": params["up"]}, ValueError, r"params\['down'\] must have shape"),
        ({"up_bias": params["up"]}, TypeError, r"params\['up_bias'\] must be an array"),
    ]:
        with ranks(1), pytest.raises(error, match=message):
            layer("swiglu", ids, x, weights, params | change)
