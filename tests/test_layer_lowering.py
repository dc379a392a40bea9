"""What `moe` and global arrays emit for a GPU. None of it is run here."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.test_lowering import CPUS, calls, training_step, two_processes  # noqa: F401


@pytest.fixture
def meshes_seen(two_processes):  # noqa: F811
    return two_processes().seen


def layer(ids, x, weights, expert_fn=lambda _, rows, __: jnp.sin(rows), params=(), **options):
    where = {"num_experts": 8, "axis_name": "ep", "backend": "cuda"}
    return jax_ep.moe(x, ids, weights, expert_fn, params, **where, **options)


def lower(mesh, function=layer, platform="cuda", **options):
    types = [(2, jnp.int32), (16, jnp.float32), (2, jnp.float32)]
    sharding = NamedSharding(mesh, P(mesh.axis_names[:2]))
    arguments = [jax.ShapeDtypeStruct((64, n), dtype, sharding=sharding) for n, dtype in types]
    step = training_step(functools.partial(function, **options))
    with jax.set_mesh(mesh):
        return jax.jit(step).trace(*arguments).lower(lowering_platforms=(platform,))


def count_maxima(lowered):
    """Those that XLA takes over devices."""
    return len(re.findall(r"stablehlo.all_reduce.*\n.*\n.*stablehlo.maximum", lowered.as_text()))


def make_mesh(shape, axis_type=AxisType.Explicit):
    devices = np.reshape(CPUS[np.prod(shape) - 1 :: -1], shape)
    return Mesh(devices, ("data", "ep", "tensor"), axis_types=(axis_type,) * 3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_one_plan_serves_all_rounds_on_the_meshs_devices(meshes_seen, axis_type):
    mesh = make_mesh((2, 2, 2), axis_type)
    lowered = lower(mesh)
    one_round = ["dispatch", "combine_grad", "combine"]
    # The first dispatch is the one in which the ranks agree on the rounds.
    assert calls(lowered) == ["plan", "dispatch", *one_round, *one_round]
    assert "all_gather" not in lowered.as_text()
    groups = mesh.devices.swapaxes(1, 2).reshape(4, 2)
    assert [found.tolist() for found in meshes_seen] == [groups.tolist()] * 8
    # Groups agree among themselves only where the compiler has an axis, and so may permute.
    assert count_maxima(lowered) == 1
    assert count_maxima(lower(make_mesh((2, 2, 1), axis_type))) == 0


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 2, 1), {"capacity_factor": 2}),
        ((2, 2, 1), {"capacity_factor": 1e9}),
        ((2, 2, 1), {"capacity": 2**40}),
        ((1, 1, 1), {}),
    ],
)
def test_room_for_the_worst_case_needs_no_loop_and_no_agreement(meshes_seen, shape, options):
    lowered = lower(make_mesh(shape), **options)
    assert calls(lowered) == ["plan", "dispatch", "combine_grad", "combine"]
    assert not re.search(r"stablehlo\.(while|case|maximum)", lowered.as_text())


@pytest.mark.parametrize("check_vma", [True, False])
def test_groups_agree_on_rounds_only_along_axes_that_the_experts_use(meshes_seen, check_vma):
    def count_agreements(expert_fn):
        def on_each(*arrays):
            return layer(*arrays, expert_fn=lambda _, rows, __: expert_fn(rows))

        spec = P(("data", "ep"))
        mapped = jax.shard_map(on_each, in_specs=spec, out_specs=spec, check_vma=check_vma)
        return count_maxima(lower(make_mesh((2, 2, 1)), mapped))

    def exchange_along_data(rows):
        ids = jnp.zeros_like(rows, jnp.int32, (len(rows), 1))
        plan = jax_ep.plan(ids, num_experts=2, axis_name="data")
        return jax_ep.combine(jax_ep.dispatch(rows, plan), plan)

    assert count_agreements(jnp.sin) == 0
    assert count_agreements(exchange_along_data) == 1


@pytest.mark.filterwarnings("ignore:jax_ep.grouped_matmul")
@pytest.mark.parametrize(
    ("num_tokens", "options", "first_calls"),
    [
        (256, {}, ["low_latency_dispatch", "combine"]),
        (256, {"compute_dtype": jnp.float8_e4m3fn}, ["low_latency_dispatch", "combine"]),
        (256, {"capacity_factor": 1}, ["plan", "dispatch", "dispatch"]),
        (257, {}, ["plan", "dispatch", "dispatch"]),
    ],
)
def test_with_few_tokens_moe_mlp_makes_two_exchanges(meshes_seen, num_tokens, options, first_calls):
    def decode(x):
        params = {"up": jnp.ones((8, 16, 8)), "down": jnp.ones((8, 8, 16))}
        where = {"num_experts": 8, "axis_name": "ep", "backend": "cuda", "activation": "gelu"}
        return jax_ep.moe_mlp(x, x[:, :2].astype(int), None, params, **where, **options)

    with jax.set_mesh(make_mesh((1, 2, 1), AxisType.Auto)):
        traced = jax.jit(decode).trace(jnp.ones((2 * num_tokens, 16)))
        assert calls(traced.lower(lowering_platforms=("cuda",)))[:3] == first_calls


def test_on_a_tpu_all_groups_run_the_same_rounds():
    def portable(ids, x, weights):
        return jax_ep.moe(x, ids, weights, lambda _, r, __: r, (), num_experts=8, axis_name="ep")

    for platform, wanted in ("cpu", 0), ("tpu", 1):
        lowered = lower(make_mesh((2, 2, 1)), portable, platform)
        assert count_maxima(lowered) == wanted


def test_a_checkpoint_policy_can_keep_the_plan(meshes_seen):
    def count_calls(function, policy):
        def twice(ids, x, weights):  # So that the forward pass of the checkpoint is needed.
            return jnp.sin(jax.checkpoint(function, policy=policy)(ids, x, weights))

        return collections.Counter(calls(lower(make_mesh((2, 2, 1)), twice)))

    keep = jax.checkpoint_policies.save_only_these_names("jax_ep_plan")
    assert count_calls(layer, None) - count_calls(layer, keep) == {"plan": 1, "dispatch": 1}
    assert count_calls(three_calls, None) - count_calls(three_calls, keep) == {"plan": 1}


def three_calls(ids, x, weights):
    plan = jax_ep.plan(ids, num_experts=8, axis_name="ep", backend="cuda")
    return jax_ep.combine(jnp.sin(jax_ep.dispatch(x, plan)), plan, weights)


def in_a_loop(function):
    return lambda ids, x, w: jax.lax.fori_loop(0, 3, lambda _, x: function(ids, x, w), x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lambda f: jax.jit(in_a_loop(jax.checkpoint(f))),
        lambda f: jax.shard_map(
            jax.jit(f), in_specs=P(("data", "ep")), out_specs=P(("data", "ep"))
        ),
    ],
    ids=["global", "jit of loop of checkpoint", "shard_map of jit"],
)
@pytest.mark.parametrize("function", [three_calls, layer])
def test_two_layers_of_one_shape_share_no_call_site(meshes_seen, function, wrap):
    def sites(num_layers):
        def side_by_side(ids, x, weights):
            return sum(jnp.sin(wrapped(ids + i, x, weights)) for i in range(num_layers))

        text = lower(make_mesh((2, 2, 1)), side_by_side).as_text()
        return sorted(map(int, re.findall(r"call_site = (\d+)", text)))

    wrapped = wrap(function)
    assert sites(2) == list(range(2 * len(sites(1)))) != []


def test_an_auto_axis_of_unknown_use_is_named_in_a_warning(meshes_seen):
    mesh = Mesh(np.reshape(CPUS[:4], (2, 2)), ("x", "ep"), (AxisType.Auto,) * 2)
    with pytest.warns(jax_ep.FallbackWarning, match=r"\['x'\] .* token_axes=\('x', 'ep'\)"):
        lower(mesh, params=np.ones(8))
    lower(mesh, params=np.ones(8), token_axes=("x", "ep"))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 1), reason="overlap needs jax 0.11.1")
@pytest.mark.filterwarnings("ignore::jax_ep.FallbackWarning")
def test_overlap_cuts_the_forward_pass_and_keeps_nothing_unused_alive(two_processes):  # noqa: F811
    def count_calls(transform):
        def mlp(ids, x, weights):
            params = {"up": jnp.ones((4, 16, 8)), "down": jnp.ones((4, 8, 16))}
            where = {"num_experts": 8, "axis_name": "ep", "capacity_factor": 2}
            return jax_ep.moe_mlp(x, ids, weights, params, activation="relu2", **where)

        types = [(8, jnp.int32), (16, jnp.float32), (8, jnp.float32)]
        arguments = [jax.ShapeDtypeStruct((2 * 800, size), dtype) for size, dtype in types]
        with jax.set_mesh(Mesh(np.array(CPUS[:2]), ("ep",))):
            step = jax.shard_map(transform(mlp), in_specs=P("ep"), out_specs=P("ep"))
            lowered = jax.jit(step).trace(*arguments).lower(lowering_platforms=("cuda",))
        return [calls(lowered).count(f"{name}_uncaptured") for name in ("dispatch", "combine")]

    two_processes(overlap=True)
    assert count_calls(lambda mlp: mlp) == [3, 3]
    # The preactivations need no combine, and frozen matrices no second dispatch of the tokens.
    assert count_calls(lambda mlp: training_step(jax.checkpoint(mlp))) == [3 + 1, 2]
