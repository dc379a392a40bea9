"""`moe` inside `shard_map`, against a dense layer on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.harness import Ranks, assert_close, draw_ids, draw_integers, place

TOKENS, TOP_K, HIDDEN, LOCAL_EXPERTS = 5, 2, 4, 2


def expert_of_each_row(rows, group_sizes):
    return (jnp.arange(len(rows))[:, None] >= jnp.cumsum(group_sizes)[:-1]).sum(axis=1)


def jit(function):
    """Compiling takes most of these tests' time."""
    is_cpu = jax.default_backend() == "cpu"
    return jax.jit(
        function, compiler_options={"xla_backend_optimization_level": 0} if is_cpu else {}
    )


def on_one_device(function, *arguments):
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.device_get(function(*arguments))


def pulled_back(layer):
    """The result, and the gradients of half its squared norm."""

    def both(ids, *inputs):
        y, undo = jax.vjp(lambda *inputs: layer(ids, *inputs), *inputs)
        return y, undo(y)

    return both


def test_exact_however_tokens_are_routed(backend):
    """The experts change the width and the dtype, have integer parameters and share a vector."""
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    num_experts, shape = ranks.size * LOCAL_EXPERTS, (ranks.size, TOKENS, TOP_K)
    signs = random.choice(np.int8([-1, 1]), num_experts)

    def layer(ids, x, weights, w, shared):
        def experts(params, rows, group_sizes):
            own = jax.tree.map(lambda x: x[expert_of_each_row(rows, group_sizes)], params)
            return (rows[..., None] * own["w"]).sum(axis=1) * own["sign"][:, None] * shared

        own = jnp.asarray(signs).reshape(ranks.size, -1)[lax.axis_index("ep")]
        where = {"num_experts": num_experts, "axis_name": "ep", "backend": backend}
        params = {"w": w, "sign": own}
        return jax_ep.moe(x, ids, weights, experts, params, capacity=5, alignment=4, **where)

    def dense(ids, x, weights, w, shared):
        factors = jnp.where((ids >= 0) & (ids < num_experts), weights, 0) * jnp.asarray(signs)[ids]
        chosen = w.reshape(num_experts, HIDDEN, 3)[ids]
        return jnp.einsum("rtk,rth,rtkhf,f->rtf", factors, x.astype(jnp.float32), chosen, shared)

    def sharded(ids, x, weights, w, shared):
        def on_stacks(*stacks):
            return layer(*(stack[0] for stack in stacks[:4]), stacks[4])[None]

        specs = (*[P("ep")] * 4, P())
        mapped = jax.shard_map(on_stacks, mesh=ranks.mesh, in_specs=specs, out_specs=P("ep"))
        return mapped(ids, x, weights, w, shared)

    step, reference = jit(pulled_back(sharded)), jit(pulled_back(dense))
    balanced = np.arange(np.prod(shape)).reshape(shape) % num_experts
    any_ids = draw_ids(random, ranks, TOKENS, TOP_K, num_experts + 1)
    for ids in (balanced, any_ids, any_ids % 2, 0 * balanced + num_experts - 1, 0 * balanced - 1):
        weights = draw_integers(random, shape, largest=2)
        inputs = [
            ids.astype(np.int32),
            draw_integers(random, (ranks.size, TOKENS, HIDDEN), jnp.float16, largest=2),
            np.where((ids >= 0) & (ids < num_experts), weights, np.nan),
            draw_integers(random, (ranks.size, LOCAL_EXPERTS, HIDDEN, 3), largest=1),
        ]
        shared = np.float32([1, -1, 2])
        actual = step(*map(ranks.place, inputs), shared)
        assert_close(actual, on_one_device(reference, *inputs, shared))


class Layers:
    """Two functions of (x, weights, w) that must agree. Routing follows x, and overflows."""

    def __init__(self, ranks):
        self.ranks, self.num_experts = ranks, ranks.size * LOCAL_EXPERTS
        self.sharded = ranks.shard(self.on_one_rank)

    def draw(self, seed):
        shapes = [(TOKENS, HIDDEN), (TOKENS, TOP_K), (LOCAL_EXPERTS, HIDDEN)]
        random = np.random.default_rng(seed)
        return tuple(random.standard_normal((self.ranks.size, *s), np.float32) / 2 for s in shapes)

    def route(self, x):
        return jnp.where(x[..., :TOP_K] > 0, self.num_experts - 1, x[..., TOP_K:] > 0)

    def on_one_rank(self, x, weights, w):
        def experts(w, rows, group_sizes):
            return jnp.sin(rows * w[expert_of_each_row(rows, group_sizes)])

        where = {"num_experts": self.num_experts, "axis_name": "ep", "backend": self.ranks.backend}
        return jax_ep.moe(x, self.route(x), weights, experts, w, capacity=4, **where)

    def dense(self, x, weights, w):
        rows = jnp.sin(x[:, :, None] * w.reshape(-1, HIDDEN)[self.route(x)])
        return (weights[..., None] * rows).sum(axis=2)

    def compare(self, transform):
        arguments = self.draw(0), self.draw(1)
        placed = jax.tree.map(self.ranks.place, arguments)
        actual = jit(lambda *args: transform(self.sharded, *args))(*placed)
        wanted = on_one_device(jit(lambda *args: transform(self.dense, *args)), *arguments)
        assert all(np.abs(array).max() > 0.01 for array in jax.tree.leaves(wanted))
        assert_close(actual, wanted, tolerance=2e-4)


def gradient(layer, argnums=(0, 1, 2)):
    return jax.grad(lambda *inputs: jnp.sum(jnp.sin(layer(*inputs))), argnums)


def scanned_checkpoints(layer):
    def stack(x, weights, w):
        block = jax.checkpoint(lambda x, w: (x + layer(x, weights, w), None))
        return lax.scan(block, x, jnp.stack([w, -w]))[0]

    return stack


def pair(inputs, directions):
    return jnp.stack([inputs[0], directions[0]]), *inputs[1:]


TRANSFORMS = {
    "grad_of_jvp": lambda f, xs, ds: gradient(lambda *xs: jax.jvp(f, xs, ds)[1], 1)(*xs),
    "grad_of_grad": lambda f, xs, _: gradient(gradient(f, 2), 0)(*xs),
    "grad_of_scanned_checkpoints": lambda f, xs, _: gradient(scanned_checkpoints(f))(*xs),
    "grad_of_vmap": lambda f, xs, ds: gradient(jax.jit(jax.vmap(f, (0, None, None))))(
        *pair(xs, ds)
    ),
    "vmap_of_jvp": lambda f, xs, ds: jax.vmap(
        lambda dx: jax.jvp(lambda x: f(x, *xs[1:]), xs[:1], (dx,))[1]
    )(pair(xs, ds)[0]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(backend, name):
    size = 2 if jax.device_count() % 2 == 0 else jax.device_count()
    with jax.check_tracer_leaks(name == "vmap_of_jvp"):  # Which is slow.
        Layers(Ranks.exactly(size, backend)).compare(TRANSFORMS[name])


@pytest.mark.parametrize("check_vma", [True, False])
def test_groups_whose_experts_communicate_run_the_same_rounds(backend, check_vma):
    """Only the first group overflows, and both must join in each round's sum."""
    if jax.device_count() % 2 != 0:
        pytest.skip("needs an even number of devices")
    mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("other", "ep"))
    spec, size = P(("other", "ep")), mesh.shape["ep"]

    def layer(ids, x):
        def experts(_, rows, __):
            return rows * lax.psum(lax.axis_index("other") + 1, "other")

        where = {"num_experts": size, "axis_name": "ep", "backend": backend}
        return jax_ep.moe(x, ids, None, experts, (), capacity=1, **where)

    ids = np.repeat(np.int32([[0], [-1]]), 2 * size, axis=0)
    x = np.arange(4 * size, dtype=np.float32)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)
    assert_close(jit(mapped)(place(ids, mesh, spec), place(x, mesh, spec)), 3 * x * (ids[:, 0] + 1))


def test_memory_is_far_below_the_worst_case_buffers(backend):
    """Buffers are fixed when the program is compiled, so this holds for every routing."""
    ranks = Ranks.exactly(8, backend)

    def temporary_bytes(capacity_factor):
        def layer(ids, x, w):
            def experts(w, rows, _):
                return jnp.tanh(rows @ w[0]) @ w[0].T

            where = {"num_experts": 8, "axis_name": "ep", "backend": backend}
            return jax_ep.moe(x, ids, None, experts, w, capacity_factor=capacity_factor, **where)

        shapes = [((1024, 1), np.int32), ((1024, 8), np.float32), ((1, 8, 256), np.float32)]
        arguments = [ranks.place(np.zeros((8, *shape), dtype)) for shape, dtype in shapes]
        compiled = jit(ranks.shard(pulled_back(layer))).lower(*arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1.25) < temporary_bytes(8) / 3
