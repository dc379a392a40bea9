"""Every call outside `shard_map`, on a mesh of data, expert and tensor axes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.harness import assert_close, assert_same_bits, draw_integers, place
from tests.reference import Reference, quantize
from tests.suite.test_moe import expert_of_each_row, jit, on_one_device, pulled_back

TOKENS = ("data", "ep")


def make_mesh(axis_type):
    """2 x 2 x 2 if there are 8 devices."""
    size = jax.device_count()
    shape = (1 + (size % 8 == 0), -1, 1 + (size % 4 == 0))
    devices = np.random.default_rng(0).permutation(jax.devices()).reshape(shape)
    return Mesh(devices, (*TOKENS, "tensor"), axis_types=(axis_type,) * 3)


def moves_added_by_xla(compiled):
    """The collectives that move shards, but for those that the xla backend is written with."""
    pattern = r".* (?:all-gather|all-to-all|collective-permute)(?:-start)?\(.*"
    lines = re.findall(pattern, compiled.as_text())
    return [line for line in lines if not re.search(r'op_name="[^"]*all_(gather|to_all)"', line)]


def compile_unmerged(function, *arguments):
    """On a GPU, XLA would merge all-gathers, which loses the names that tell whose they are."""
    options = {"xla_gpu_all_gather_combine_threshold_bytes": 0}
    return jit(function).lower(*arguments).compile(options)


@functools.cache
def jax_gathers_at_partial_shard_maps(mesh):
    """jax 0.10.2 does so along the Explicit axes that a `shard_map` is not over."""
    x = place(np.zeros((mesh.size, mesh.size), np.float32), mesh, P("data", "tensor"))
    mapped = jax.shard_map(jnp.sin, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    return bool(moves_added_by_xla(jit(mapped).lower(x).compile()))


def run(mesh, function, *arguments, is_partial=False):
    with jax.set_mesh(mesh):
        compiled = compile_unmerged(function, *arguments)
        moves = moves_added_by_xla(compiled)
        assert moves == [] or (is_partial and jax_gathers_at_partial_shard_maps(mesh))
        return compiled(*arguments)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_calls_and_their_gradients(backend, axis_type):
    mesh, random = make_mesh(axis_type), np.random.default_rng(0)
    num_groups, num_ranks, _ = mesh.axis_sizes
    where = {"num_experts": 2 * num_ranks, "axis_name": "ep", "backend": backend, "capacity": 6}
    if axis_type == AxisType.Auto:
        where |= {"token_axes": TOKENS, "hidden_axes": "tensor"}
    ids = random.integers(-2, 2 * num_ranks, (num_groups, num_ranks, 5, 3), np.int32)
    x = draw_integers(random, (*ids.shape[:3], 256))
    labels, weights = (
        draw_integers(random, ids.shape[:3], np.int8),
        draw_integers(random, ids.shape),
    )

    def calls(ids, x, labels, weights):
        plan = jax_ep.plan(ids, **where)
        rows, undo_dispatch = jax.vjp(lambda x: jax_ep.dispatch(x, plan), x)
        y, undo_combine = jax.vjp(lambda r, w: jax_ep.combine(r, plan, w), rows, weights)
        fused, fused_plan = jax_ep.low_latency_dispatch((x, labels), ids, **where)
        return (
            [rows, y, *undo_dispatch(rows), *undo_combine(x), *fused],
            [jax_ep.low_latency_combine(rows, fused_plan, weights), plan.group_sizes],
            [*jax_ep.dispatch_fp8(x, plan)],
            [plan.num_dropped, fused_plan.num_invalid],
        )

    def of_one_group(ids, x, labels, weights):
        plan = Reference(ids, 2 * num_ranks, capacity=6)
        rows = plan.dispatch(x)
        y, gradients = plan.combine(rows, weights), plan.combine_gradients(rows, weights, x)
        return (
            [rows, y, plan.combine(rows), *gradients, rows, plan.dispatch(labels)],
            [y, plan.group_sizes],
            [*map(plan.dispatch, quantize(x))],
            [plan.num_dropped[:, None], plan.num_invalid[:, None]],
        )

    def join(*groups):
        return np.concatenate(np.concatenate(groups))

    stacks = ids, x, labels, weights
    specs = P(TOKENS), P(TOKENS, "tensor"), P(TOKENS), P(TOKENS)
    placed = [place(join(*stack), mesh, spec) for stack, spec in zip(stacks, specs, strict=True)]
    *actual, quantized, counters = run(mesh, calls, *placed)
    *wanted, wanted_quantized, per_rank = jax.tree.map(join, *map(of_one_group, *stacks))
    assert_close(actual, wanted)
    assert_same_bits(quantized, wanted_quantized)
    assert_close(counters, [np.asarray(counts.sum()) for counts in per_rank])
    assert all(counts.sum() > 0 for counts in per_rank)
    assert all(array.sharding.is_equivalent_to(placed[1].sharding, 2) for array in actual[0][:4])


@pytest.mark.parametrize(
    ("axis_type", "split"),
    [(AxisType.Auto, "hidden"), (AxisType.Auto, "features"), (AxisType.Explicit, "hidden")],
    ids=str,
)
def test_moe_and_its_gradients(backend, axis_type, split):
    """All tokens pick the first rank's experts. The tensor axis splits `split`."""
    mesh, random = make_mesh(axis_type), np.random.default_rng(0)
    num_tokens, num_experts = 3 * mesh.shape["data"] * mesh.shape["ep"], 2 * mesh.shape["ep"]
    hidden, features = ("tensor", None) if split == "hidden" else (None, "tensor")
    where = {"num_experts": num_experts, "axis_name": "ep", "backend": backend, "capacity": 4}
    if axis_type == AxisType.Auto:
        where["hidden_axes"] = hidden

    def layer(ids, x, weights, w, scales):
        def experts(w, rows, group_sizes, *, factor):
            chosen = expert_of_each_row(rows, group_sizes)[:, None] == jnp.arange(len(w))
            terms = rows[:, None, :, None] * w * chosen[..., None, None]
            return terms.sum(axis=(1, 3)) * scales * factor

        return jax_ep.moe(x, ids, weights, functools.partial(experts, factor=scales), w, **where)

    def dense(ids, x, weights, w, scales):
        return jnp.einsum("tk,th,tkhf->th", weights, x, w[ids]) * scales**2

    inputs = {
        "ids": (random.integers(0, 2, (num_tokens, 2), np.int32), P(TOKENS)),
        "x": (draw_integers(random, (num_tokens, 4)), P(TOKENS, hidden)),
        "weights": (draw_integers(random, (num_tokens, 2)), P(TOKENS)),
        "w": (draw_integers(random, (num_experts, 4, 2), largest=1), P("ep", hidden, features)),
        "scales": (np.float32([1, -1, 2, 1]), P(hidden)),
    }.values()
    placed = [place(array, mesh, spec) for array, spec in inputs]
    actual = run(mesh, pulled_back(layer), *placed, is_partial=True)
    assert_close(actual, on_one_device(jit(pulled_back(dense)), *(array for array, _ in inputs)))


def test_auto_axes_that_are_not_named_are_gathered(backend):
    """Which shows that the other tests would see an all-gather."""
    mesh = make_mesh(AxisType.Auto)
    if mesh.shape["data"] == 1:
        pytest.skip("needs a multiple of 8 devices")
    ids = place(np.zeros((mesh.size, 1), np.int32), mesh, P(TOKENS))
    plan = functools.partial(jax_ep.plan, num_experts=mesh.size, axis_name="ep", backend=backend)
    with jax.set_mesh(mesh):
        compiled = compile_unmerged(plan, ids)
    assert any("all-gather" in line for line in moves_added_by_xla(compiled))
    assert_close(compiled(ids).group_sizes, np.bincount([0] * mesh.size, minlength=mesh.size))


def test_without_jit_and_with_several_expert_axes(backend):
    """The tokens are split over the two in the other order, and the ids not at all."""
    mesh, experts = make_mesh(AxisType.Explicit), ("tensor", "ep")
    size = mesh.shape["tensor"] * mesh.shape["ep"]
    ids = np.repeat(np.arange(size), np.arange(size) % 2 * 2 + 1)[: 2 * size, None]
    ids = np.pad(ids, [(0, 2 * size - len(ids)), (0, 0)])
    x = np.arange(2 * size, dtype=np.float32)
    where = {"num_experts": size, "axis_name": experts, "backend": backend}
    with jax.set_mesh(mesh):
        placed = place(x, mesh, P(experts[::-1]))
        rows, plan = jax_ep.low_latency_dispatch(placed, ids, **where)
        y = jax_ep.combine(rows, plan)
        doubled = jax_ep.moe(placed, ids, None, lambda _, rows, __: 2 * rows, (), **where)
    assert rows.shape == (size * plan.capacity,)
    assert y.sharding.spec == doubled.sharding.spec == placed.sharding.spec
    assert_close((plan.group_sizes, y, doubled), (np.bincount(ids[:, 0]), x, 2 * x))


def test_inside_a_shard_map_over_the_data_axis(backend):
    mesh = make_mesh(AxisType.Explicit)
    num_ranks, num_tokens = mesh.shape["ep"], 2 * mesh.size
    where = {"num_experts": num_ranks, "axis_name": "ep", "backend": backend}

    @jax.shard_map(in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    def layer(ids, x):
        plan = jax_ep.plan(ids, **where)
        x = jax_ep.combine(jax_ep.dispatch(x, plan), plan)
        return jax_ep.moe(x, ids, None, lambda _, rows, __: rows**2, (), capacity_factor=9, **where)

    ids, x = np.zeros((num_tokens, 1), np.int32), np.arange(num_tokens, dtype=np.float32)
    placed = [place(array, mesh, P(TOKENS)) for array in (ids, x)]
    y, (gradient,) = run(mesh, pulled_back(layer), *placed, is_partial=True)
    assert_close((y, gradient), (x**2, 2 * x**3))
