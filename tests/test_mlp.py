"""`moe_mlp` in one process, against a dense one. On a Hopper GPU this runs the kernels."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.matmul import activations, fused, hopper
from tests.matmuls import CPUS, assert_same, cube, may_fall_back, on_8_cpus, on_hopper

EXPERTS, TOP_K = 8, 3
BIASES = ("gate_bias", "up_bias", "down_bias")


def gelu(x):
    return x / 2 * (1 + jnp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def swiglu_oai(gate, up):
    gate = jnp.minimum(gate, 7)
    return gate / (1 + jnp.exp(-1.702 * gate)) * (jnp.clip(up, -7, 7) + 1)


DEFINITIONS = {
    "swiglu": lambda gate, up: gate / (1 + jnp.exp(-gate)) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "swiglu_oai": swiglu_oai,
    "gelu": gelu,
    "relu2": lambda up: jnp.maximum(up, 0) ** 2,
}


def tanh_glu(gate, up):
    return jnp.tanh(gate) * up


def draw(activation, dtype, biases=BIASES, tokens=96, hidden=40, width=24):
    """The preactivations are exact in 16 bits, and reach and pass the limits of swiglu_oai."""
    rng = np.random.default_rng(0)
    params = {
        "gate": rng.integers(-1, 2, (EXPERTS, hidden, width)),
        "up": rng.integers(-1, 2, (EXPERTS, hidden, width)),
        "down": rng.standard_normal((EXPERTS, width, hidden)) / width,
        "gate_bias": rng.integers(-2, 3, (EXPERTS, width)),
        "up_bias": rng.integers(-2, 3, (EXPERTS, width)),
        "down_bias": rng.standard_normal((EXPERTS, hidden)),
    }
    names = {"gate", "up", "down", *biases}
    names -= {"gate", "gate_bias"} if activation in activations.UNGATED else set()
    x = rng.integers(-2, 3, (tokens, hidden)) * (rng.random((tokens, hidden)) < 40 / hidden) / 2
    ids = rng.integers(-1, EXPERTS - 1, (tokens, TOP_K))  # The last expert gets no row.
    weights = np.where(ids < 0, np.nan, rng.random(ids.shape)).astype(np.float32)
    cotangent = rng.standard_normal(x.shape).astype(dtype)
    return ids, x.astype(dtype), weights, {k: params[k].astype(dtype) for k in names}, cotangent


def dense(activation, ids, x, weights, params):
    def project(name, rows):
        bias = params.get(f"{name}_bias")
        return rows @ params[name] + (0 if bias is None else bias[:, None])

    projections = [project(name, x) for name in ("gate", "up") if name in params]
    outputs = project("down", DEFINITIONS.get(activation, activation)(*projections))
    shares = jnp.where(ids < 0, 0, 1.0 if weights is None else weights)
    return jnp.einsum("tk,tke,eth->th", shares, jax.nn.one_hot(ids, EXPERTS), outputs)


def layer(activation, ids, x, weights, params, **options):
    where = {"num_experts": EXPERTS, "axis_name": "ep", "activation": activation}
    return jax_ep.moe_mlp(x, ids, weights, params, **where, **options)


def passes(function, ids, x, weights, params, cotangent):
    y, pull = jax.vjp(functools.partial(function, ids), x, weights, params)
    return y, *pull(cotangent)


def run(function, *arrays):
    return jax.jit(functools.partial(passes, function))(*arrays)


def ranks(*shape):
    devices = jax.devices()[:1] if shape == (1,) else CPUS[: np.prod(shape)]
    names = ("data", "ep")[-len(shape) :]
    return jax.set_mesh(jax.make_mesh(shape, names, (AxisType.Auto,) * len(shape), devices=devices))


def check(activation, arrays, function=layer, **options):
    ids, x, weights, params, _ = arrays
    actual = run(functools.partial(function, activation, **options), *arrays)
    wanted = run(functools.partial(dense, activation), ids, *jax.tree.map(np.float32, arrays[1:]))
    tolerance = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[x.dtype.name]
    trees = actual, wanted, (x, x, weights, params)
    for a, b, like in zip(*map(jax.tree.leaves, trees), strict=True):
        assert (a.shape, a.dtype) == (like.shape, like.dtype)
        assert np.linalg.norm(np.float32(a) - b) <= tolerance * np.linalg.norm(b)


@may_fall_back
@pytest.mark.parametrize("activation", [*activations.NAMED, tanh_glu])
def test_values_and_gradients(activation):
    with ranks(1):
        check(activation, draw(activation, jnp.float32 if jax.devices() == CPUS else jnp.float16))


@may_fall_back
@pytest.mark.parametrize("biases", [(), ("up_bias",)])
def test_master_weights_and_no_routing_weights(biases):
    ids, x, _, params, cotangent = draw("swiglu", jnp.bfloat16, biases)
    with ranks(1):
        check("swiglu", (ids, x, None, jax.tree.map(np.float32, params), cotangent))


@may_fall_back
def test_master_biases_are_rounded_to_the_dtype_of_x():
    ids, x, weights, params, _ = draw("swiglu", jnp.bfloat16)
    masters = {key: np.float32(w) * np.float32(1.001) for key, w in params.items()}
    with ranks(1):
        forward = jax.jit(functools.partial(layer, "swiglu", ids, x, weights))
        assert_same(forward(masters), forward(params))


@on_8_cpus
@pytest.mark.parametrize(("shape", "alignment"), [((8,), 1), ((2, 2), 4)])
@pytest.mark.full
def test_several_ranks(shape, alignment):
    with ranks(*shape):
        check("swiglu", draw("swiglu", jnp.float32), alignment=alignment, backend="xla")


@on_8_cpus
def test_the_gradient_of_x_is_split_over_explicit_hidden_axes():
    tokens, columns = P(("data", "ep")), P(("data", "ep"), "tp")
    function = functools.partial(layer, "swiglu", hidden_axes="tp", capacity_factor=2)
    with jax.set_mesh(cube(AxisType.Explicit)):
        specs = tokens, columns, tokens, P("ep"), columns
        placed = jax.device_put(draw("swiglu", jnp.float32), specs)
        d_x = jax.eval_shape(functools.partial(passes, function), *placed)[1]
    assert d_x.sharding.spec == columns


@may_fall_back
def test_under_vmap_and_checkpoint():
    def twice(activation, ids, x, weights, params):
        member = jax.checkpoint(lambda x: layer(activation, ids, x, weights, params))
        return jax.vmap(member)(jnp.stack([x, 0 * x]))[0]

    with ranks(1):
        check("geglu", draw("geglu", jnp.bfloat16), twice)


@may_fall_back
def test_a_nan_harms_only_its_token_and_its_experts():
    ids, x, *others = draw("swiglu_oai", jnp.bfloat16)
    ids[5], spoilt = [2, -1, 2], x.copy()
    spoilt[5, 0] = np.nan

    def unharmed(y, d_x, d_weights, d_params):
        tokens = [np.delete(np.asarray(array), 5, 0) for array in (y, d_x, d_weights)]
        return tokens, jax.tree.map(lambda array: np.delete(np.asarray(array), 2, 0), d_params)

    others[0][5] = 1
    with ranks(1):
        function = functools.partial(layer, "swiglu_oai")
        clean, harmed = (run(function, ids, tokens, *others) for tokens in (x, spoilt))
    assert np.isnan(np.float32(harmed[0])[5]).all()
    assert_same(unharmed(*harmed), unharmed(*clean))


@pytest.mark.parametrize(("names", "count"), [(None, 2), (["jax_ep_preactivations"], 2), ([], 0)])
def test_only_the_preactivations_are_kept_of_the_rows(names, count):
    ids, *arrays, _ = draw("swiglu", jnp.bfloat16)
    function = functools.partial(layer, "swiglu", ids)
    if names is not None:
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        function = jax.checkpoint(function, policy=policy)
    with ranks(1):
        pull = jax.eval_shape(lambda *arrays: jax.vjp(function, *arrays)[1], *arrays)
    assert [x.shape for x in jax.tree.leaves(pull) if ids.size in x.shape] == [
        (ids.size, 24)
    ] * count


def lower_for_hopper(monkeypatch, function, arrays):
    gpu = types.SimpleNamespace(compute_capability="9.0")
    monkeypatch.setattr(hopper, "_local_gpu", lambda: gpu)
    monkeypatch.setattr(hopper, "_load_kernels", lambda gpu: None)
    with ranks(1):
        traced = jax.jit(functools.partial(passes, function)).trace(*arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


KERNELS = {
    "swiglu": "activation activation_grad inputs outputs weights weights",
    tanh_glu: "inputs inputs outputs outputs outputs weights weights",
}


@pytest.mark.parametrize("activation", KERNELS)
def test_both_passes_lower_to_kernels(activation, monkeypatch):
    function = functools.partial(layer, activation, backend="xla")
    text = lower_for_hopper(monkeypatch, function, draw(activation, jnp.bfloat16))
    kernels = re.findall(r"custom_call @jax_ep_grouped_(\w+)", text)
    assert sorted(kernels) == KERNELS[activation].split()


@on_hopper
@pytest.mark.parametrize("activation", activations.NAMED)
def test_kernels_on_many_tiles(activation):
    arrays = draw(activation, jnp.bfloat16, tokens=3000, hidden=1096, width=872)
    with ranks(1):
        check(activation, arrays)
        function = jax.jit(functools.partial(passes, functools.partial(layer, activation)))
        assert_same(function(*arrays), function(*arrays))


@on_hopper
@pytest.mark.parametrize("activation", activations.NAMED)
def test_each_value_of_the_fused_gradient_is_that_of_plain_jax(activation):
    rng, count = np.random.default_rng(0), 1 + (activation in activations.GATED)
    shapes = (700, 72), (3, 392, 72)
    cotangent, down = (rng.integers(-2, 3, shape).astype(jnp.float16) for shape in shapes)
    saved = list((rng.integers(-48, 49, (count, 700, 392)) / 4).astype(jnp.float16))
    arrays = cotangent, [down], saved, rng.random(700, np.float32), np.int32([0, 3, 3, 700])
    actual, wanted = (
        jax.jit(functools.partial(fused.differentiate_down, activation=choice))(*arrays)
        for choice in (activation, activations.NAMED[activation])
    )
    for a, b in zip(*map(jax.tree.leaves, (actual, wanted)), strict=True):
        scale = np.abs(np.float32(b)).mean()
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=2e-3, atol=1e-4 * scale)


@on_hopper
@pytest.mark.parametrize("hidden", [64, 256])
def test_an_epilogue_that_outlasts_its_product_gives_the_same_bits_every_time(hidden):
    """The warps that store then fall behind the others, with their memory accesses backed up."""
    shapes = (40_000, hidden), (3, 2048, hidden), (40_000, 2048), (40_000, 2048)
    keys = jax.random.split(jax.random.key(0), 4)
    cotangent, down, *saved = (
        jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True)
    )
    arrays = cotangent, [down], saved, jnp.ones(40_000), np.int32([0, 70, 9000, 40_000])
    step = jax.jit(functools.partial(fused.differentiate_down, activation="swiglu"))
    wanted = step(*arrays)
    for _ in range(200):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, step(*arrays), wanted))


@on_hopper
def test_kernels_replay_inside_a_loop():
    ids, x, weights, params, cotangent = draw("swiglu", jnp.bfloat16, tokens=600)
    function = functools.partial(passes, functools.partial(layer, "swiglu"))
    routings = np.stack([ids, np.where(ids < 0, ids, 0), np.where(ids < 0, ids, ids + 1)])
    options = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,WHILE,CONDITIONAL",
        "xla_gpu_graph_min_graph_size": 1,
    }

    def step(ids):
        return function(ids, x, weights, params, cotangent)

    with ranks(1):
        looped = jax.jit(functools.partial(lax.map, step), compiler_options=options)
        wanted = jax.tree.map(lambda *xs: np.stack(xs), *map(jax.jit(step), routings))
        for _ in range(3):
            actual = looped(routings)
            assert_same([actual[:2], actual[3]["up"]], [wanted[:2], wanted[3]["up"]])


@on_hopper
@pytest.mark.parametrize("compute_dtype", [None, jnp.float8_e4m3fn])
def test_taking_turns_on_shared_sms_changes_no_bit(compute_dtype, configure):
    """With overlap, some clusters end after a few tiles. Each product has enough for that."""
    arrays = draw("swiglu", jnp.bfloat16, tokens=16384, hidden=2048, width=2048)
    function = functools.partial(layer, "swiglu", compute_dtype=compute_dtype)
    with ranks(1):
        wanted = run(function, *arrays)
        configure(overlap=True)
        assert_same(run(function, *arrays), wanted)
