"""What is settled at trace time: errors and types. These tests need no device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.ops.arguments import as_array

IDS = np.zeros((10, 2), np.int32)
X = np.zeros((10, 4), np.float32)
FP8 = jnp.float8_e4m3fn


def trace(function, num_ranks=3, out_specs=P("ep")):  # noqa: B008
    mesh = AbstractMesh((2, num_ranks), ("data", "ep"))
    return jax.make_jaxpr(jax.shard_map(function, mesh=mesh, in_specs=(), out_specs=out_specs))()


def plan(ids=IDS, **options):
    return jax_ep.plan(ids, **{"num_experts": 6, "axis_name": "ep"} | options)


def decode(x=X, **options):
    return jax_ep.low_latency_dispatch(x, IDS, **{"num_experts": 6, "axis_name": "ep"} | options)


def moe(expert_fn=lambda w, rows, sizes: rows, params=X[:2], weights=None, ids=IDS, **options):
    options = {"num_experts": 6, "axis_name": "ep"} | options
    return jax_ep.moe(X, ids, weights, expert_fn, params, **options)


def mlp(x=X, without=(), changes=None, **options):
    params = {"gate": np.ones((2, 4, 3)), "up": np.ones((2, 4, 3)), "down": np.ones((2, 3, 4))}
    params = {key: array for key, array in params.items() if key not in without} | (changes or {})
    return jax_ep.moe_mlp(x, IDS, None, params, **{"num_experts": 6, "axis_name": "ep"} | options)


def rows(dtype=jnp.float32):
    return jnp.zeros((60, 4), dtype)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: plan(num_experts=7), ValueError, "num_experts=7 .* 3 ranks .* pad it to 9"),
        (lambda: plan(num_experts=0), ValueError, "num_experts must be at least 1"),
        (lambda: plan(num_experts=6.0), TypeError, "num_experts must be a Python int"),
        (lambda: plan(axis_name="expert"), ValueError, "axis_name 'expert' .* use one of"),
        (lambda: plan(axis_name=("ep", "ep")), ValueError, "axis_name .* distinct"),
        (lambda: plan(axis_name=()), ValueError, "axis_name"),
        (lambda: plan(axis_name={"ep"}), TypeError, "axis_name must be a name or a tuple"),
        (lambda: plan(alignment=np.array(8.0)), TypeError, "alignment must be a Python int"),
        (lambda: plan(capacity=np.array([8, 8])), TypeError, "capacity must be a Python int"),
        (lambda: plan(capacity_factor=10**400), ValueError, "numbered in int32"),
        (lambda: decode(np.array(["a"] * 10)), TypeError, "x must have a dtype that JAX supports"),
        (lambda: decode(np.zeros(10, jax.dtypes.float0)), TypeError, "x must have a dtype"),
        (
            lambda: plan(jnp.zeros(jax.export.symbolic_shape("t, 2"), int)),
            TypeError,
            "expert_ids .* shape known",
        ),
        (lambda: plan(IDS.astype(np.float32)), TypeError, "expert_ids must have an integer dtype"),
        (lambda: plan(IDS[:, 0]), ValueError, r"expert_ids must have shape \[tokens, top_k\]"),
        (lambda: plan(IDS[:, :0]), ValueError, "top_k >= 1"),
        (lambda: plan(None), TypeError, "expert_ids must be an array"),
        (lambda: plan(capacity=-1), ValueError, "capacity must be at least 0"),
        (lambda: plan(capacity=jnp.int32(3) + 1), TypeError, "capacity .* known at trace time"),
        (lambda: plan(capacity=2**31), ValueError, "numbered in int32"),
        (lambda: plan(capacity=4, capacity_factor=1), ValueError, "not both"),
        (
            lambda: plan(capacity_factor=float("nan")),
            ValueError,
            "capacity_factor must be positive",
        ),
        (lambda: plan(capacity_factor="2"), TypeError, "capacity_factor must be a number"),
        (lambda: plan(alignment=0), ValueError, "alignment must be at least 1"),
        (lambda: plan(backend="nccl"), ValueError, "backend must be one of"),
        (lambda: jax_ep.dispatch(plan(), jnp.zeros(10)), TypeError, "plan must be the result"),
        (
            lambda: jax_ep.dispatch(jnp.zeros((9, 4)), plan()),
            ValueError,
            r"x must .*\[10, \.\.\.\]",
        ),
        (lambda: jax_ep.dispatch({"s": jnp.zeros(())}, plan()), ValueError, r"x\['s'\] must"),
        (lambda: jax_ep.dispatch(jnp.zeros(10, jnp.int4), plan()), TypeError, "1 to 8 bytes"),
        (
            lambda: jax_ep.dispatch(jax.random.split(jax.random.key(0), 10), plan()),
            TypeError,
            "x holds random keys.*key_data",
        ),
        (lambda: jax_ep.dispatch(IDS, plan(), zero_tail="no"), TypeError, "zero_tail must be"),
        (
            lambda: jax_ep.dispatch(rows()[:10], plan(), wire_dtype=jnp.int8),
            ValueError,
            "wire_dtype",
        ),
        (lambda: jax_ep.dispatch(IDS, plan(), wire_dtype=FP8), TypeError, "x must be bfloat16"),
        (lambda: jax_ep.dispatch(IDS, plan(), wire_dtype="fp8"), ValueError, "wire_dtype must be"),
        (lambda: jax_ep.dispatch_fp8(X.astype(FP8), plan()), TypeError, "x must be bfloat16"),
        (lambda: jax_ep.dispatch_fp8((X, X), plan()), TypeError, "one array .* through dispatch"),
        (lambda: jax_ep.dispatch_fp8(X[:, 0], plan()), ValueError, r"\[tokens, hidden\]"),
        (lambda: decode(X[1:]), ValueError, r"x must have shape \[10, "),
        (lambda: decode(num_experts=7), ValueError, "num_experts=7"),
        (lambda: decode(fp8=True, wire_dtype=FP8), ValueError, "not both"),
        (lambda: decode(power_of_two_scales=True), ValueError, "needs fp8=True"),
        (
            lambda: jax.jvp(lambda x: decode(x, fp8=True)[0], [X], [X]),
            TypeError,
            "straight-through",
        ),
        (lambda: jax.vjp(lambda x: jax_ep.dispatch_fp8(x, plan()), X), TypeError, "no gradient"),
        (lambda: jax_ep.combine(rows(jnp.int32), plan()), TypeError, "rows must be bfloat16"),
        (lambda: jax_ep.combine(rows()[1:], plan()), ValueError, "rows must .* plan.capacity"),
        (lambda: jax_ep.combine(rows(), plan(), jnp.ones(10)), ValueError, "weights must have the"),
        (lambda: jax_ep.combine(rows(), plan(), IDS), TypeError, "weights must have a floating"),
        (
            lambda: jax_ep.combine(rows(), jax.tree.map(lambda x: x[None], plan())),
            ValueError,
            "stacked",
        ),
        (lambda: plan(token_axes="tensor"), ValueError, "token_axes must name axes among"),
        (lambda: moe(num_experts=7), ValueError, "num_experts=7"),
        (lambda: moe(ids=IDS[:, 0]), ValueError, r"expert_ids\[\.\.\., None\] for top-1"),
        (lambda: moe(ids=IDS[:, :, None]), ValueError, r"x must have shape \[10, 2, \.\.\.\]"),
        (lambda: moe(return_load=1), TypeError, "return_load must be True or False"),
        (lambda: moe(precise_gradients=None), TypeError, "precise_gradients must be True or"),
        (lambda: mlp(IDS), TypeError, "x must be bfloat16"),
        (lambda: mlp(X[:, None]), ValueError, r"x must have shape \[10, hidden\]"),
        (lambda: mlp(without=["down"]), ValueError, "params needs the key 'down'"),
        (lambda: mlp(changes={"w1": X}), ValueError, "params has the key 'w1'"),
        (lambda: mlp(changes={"down": X}), ValueError, r"'down'.* = \(2, 3, 4\); got \(10, 4\)"),
        (lambda: mlp(changes={"up": np.ones((6, 4, 5))}), ValueError, "'up'.* this rank's share"),
        (lambda: mlp(changes={"up_bias": np.ones((2, 3), int)}), TypeError, "'up_bias'.* floating"),
        (lambda: mlp(X, ["gate"], {"gate_bias": X}), ValueError, "needs the key 'gate'"),
        (lambda: mlp(without=["gate"]), ValueError, r"'swiglu' needs params\['gate'\].*'gelu'"),
        (lambda: mlp(activation=" GELU"), ValueError, "'gelu' takes no params"),
        (lambda: mlp(activation="silu"), ValueError, "activation must be a function or one of"),
        (lambda: mlp(activation=None), TypeError, "activation must be a name or a function"),
        (lambda: mlp(activation=lambda a, b: a[:, :1]), ValueError, "must be elementwise"),
        (
            lambda: mlp(compute_dtype=jnp.float8_e5m2),
            ValueError,
            "compute_dtype must be None or the dtype",
        ),
        (lambda: mlp(feature_axes="ep"), ValueError, r"feature_axes must be among .*\('data',\)"),
        (lambda: moe(capacity=0), ValueError, "capacity must be at least 1"),
        (lambda: moe(capacity=4, capacity_factor=1), ValueError, "not both"),
        (lambda: moe(weights=X), ValueError, "weights must have the shape"),
        (lambda: moe(X, jnp.sin), TypeError, "expert_fn must be a function"),
        (lambda: moe(params={"w": X[:6]}), ValueError, r"params\['w'\] must have shape \[2, "),
        (lambda: moe(params=[X[:2], 0.5]), TypeError, r"params\[1\] must be an array"),
        (lambda: moe(lambda w, rows, _: rows[1:]), ValueError, "expert_fn must return one row"),
        (lambda: moe(lambda w, rows, _: rows > 0), TypeError, "expert_fn must return bfloat16"),
        (
            lambda: moe(lambda w, rows, _: (rows,)),
            TypeError,
            "result of expert_fn must be an array",
        ),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        trace(call)


def test_outside_shard_map():
    with pytest.raises(ValueError, match=r"call this inside jax\.shard_map"):
        plan()


def inside(function, axis_name="ep"):
    return jax.shard_map(function, in_specs=(), out_specs=P(axis_name), axis_names={axis_name})()


def outside(plan):
    """Takes one rank's plan out of shard_map."""
    return inside(lambda: jax.tree.map(lambda x: x[None], plan()))


def with_hidden_state(_):
    class Experts:
        def __call__(self, w, rows, sizes):
            return rows * self.scales

    experts = Experts()
    experts.scales = jnp.ones(4, out_sharding=P())
    return moe(experts, X[:6])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: plan(IDS[:9]), r"9 tokens, .* 2 devices on \('ep',\); pad it"),
        (lambda _: plan(token_axes="data"), "10 tokens, .* 4 devices"),
        (lambda _: plan(hidden_axes="ep"), "hidden_axes.* overlaps"),
        (lambda _: moe(params=X[:3]), r"params must have shape \[6, "),
        (lambda _: jax_ep.combine(rows()[:20], plan()), r"rows must have shape \[40, "),
        (lambda x: jax_ep.dispatch_fp8(x, plan()), "runs of 64 channels"),
        (lambda _: inside(lambda: plan(token_axes="data")), "leave them out inside"),
        (lambda _: inside(lambda: plan(axis_name=("data", "ep"))), "all or none"),
        (lambda _: jax_ep.dispatch(X, outside(plan)), "plan was made inside shard_map"),
        (lambda _: inside(partial(jax_ep.dispatch, X, plan())), "plan was made for global arrays"),
        (lambda _: moe(token_axes=P("data", "ep")), "token_axes has 2 entries, but .* only 1"),
        (lambda _: moe(token_axes=P(("ep", "ep"))), "token_axes must name distinct"),
        (with_hidden_state, "Bind them with functools.partial"),
    ],
)
def test_mistakes_with_global_arrays_are_named(call, words):
    mesh = AbstractMesh((2, 2), ("data", "ep"), (AxisType.Explicit,) * 2)
    x = jax.ShapeDtypeStruct((10, 128), jnp.float32, sharding=NamedSharding(mesh, P("ep", "data")))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(ValueError, match=words):
        jax.make_jaxpr(call)(x)


@pytest.mark.parametrize("is_global", [True, False])
def test_a_plan_is_refused_on_a_mesh_of_another_shape(is_global):
    names, ids = ("a", "b", "ep"), np.zeros((8, 2), np.int32)

    def per_rank(function, *arguments):
        return jax.shard_map(function, in_specs=P(names), out_specs=P(names))(*arguments)

    def make():
        if is_global:
            return plan(ids, token_axes=("a", "ep", "b"))
        return per_rank(lambda ids: jax.tree.map(lambda x: x[None], plan(ids)), ids)

    def use(made):
        if is_global:
            return jax_ep.dispatch(ids, made)
        return per_rank(lambda p, x: jax_ep.dispatch(x, jax.tree.map(lambda x: x[0], p)), made, ids)

    def on_mesh(sizes, function, *arguments):
        with jax.sharding.use_abstract_mesh(AbstractMesh(sizes, names, (AxisType.Auto,) * 3)):
            shapes = jax.eval_shape(function, *arguments)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)

    made = on_mesh((2, 2, 2), make)
    assert on_mesh((2, 2, 2), use, made).shape == (8 * made.capacity, 2)
    with pytest.raises(
        ValueError, match="made on a mesh with 2 devices on 'a', and this one has 4"
    ):
        on_mesh((4, 1, 2), use, made)


@pytest.mark.parametrize(
    ("options", "capacity"),
    [
        ({}, 60),
        ({"alignment": 8}, 80),  # 60 rows, and 7 of padding for each of 2 experts.
        ({"capacity": np.int64(9), "alignment": 4}, 12),
        ({"capacity_factor": 1.25}, 25),
        ({"capacity_factor": 0.01}, 1),
        ({"capacity_factor": 1e-13}, 1),
        ({"capacity_factor": np.array(1.5)}, 30),
        ({"capacity": jnp.array(7)}, 7),
        ({"capacity_factor": 1.1, "ids": np.zeros((50, 2), np.int8)}, 110),
        ({"capacity_factor": 1, "alignment": 4}, 28),
        ({"backend": " XLA "}, 60),
    ],
)
def test_capacity(options, capacity):
    found = []
    trace(lambda: found.append(plan(**options).capacity))
    assert found == [capacity]
    assert type(found[0]) is int


@pytest.mark.parametrize(
    "result",
    [
        lambda: plan().num_dropped,
        lambda: jax_ep.dispatch(jnp.ones(10), plan()),
        lambda: jax_ep.combine(rows(), plan()),
    ],
)
def test_results_vary_over_the_expert_axis_alone(result):
    trace(lambda: result()[None], out_specs=P("ep"))
    with pytest.raises(ValueError, match="replication"):
        trace(result, out_specs=P())


@pytest.mark.parametrize(
    "value",
    [np.int64(2**40 + 5), np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32)],
    ids=str,
)
def test_integers_that_jax_would_cut_short_are_refused(value):
    payload = np.zeros((10, 1), value.dtype)
    payload[7] = value
    with pytest.raises(ValueError, match=f"holds {value}, .* jax_enable_x64"):
        trace(lambda: jax_ep.dispatch(payload, plan()))
    with pytest.raises(ValueError, match=f"group_sizes holds {value},"):
        jax_ep.grouped_matmul(X, np.zeros((10, 4, 1)), payload[:, 0])
    with pytest.raises(ValueError, match=f"scalar holds {value},"):
        as_array("scalar", value)
    with jax.enable_x64():
        assert as_array("x", payload).tolist() == payload.tolist()


def test_values_that_fit_32_bits_are_narrowed():
    for values in np.int64([-(2**31), 2**31 - 1]), np.uint64([2**32 - 1]), np.int64([]):
        assert as_array("x", values).tolist() == values.tolist()
    assert as_array("x", np.float64([0.1])).tolist() == np.float32([0.1]).tolist()
