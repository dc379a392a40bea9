"""`move_experts`: the values that arrive, the gradients that return, and the memory in between."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.ops import fetch
from tests.harness import Ranks, assert_close, assert_same_bits, draw_bits, draw_integers, place
from tests.suite.test_moe import jit
from tests.suite.test_moe_shapes import both_axis_types, make_mesh


def by_slot(array, slots):
    chosen = array[np.maximum(slots, 0)]
    chosen[slots < 0] = np.zeros((), array.dtype)
    return chosen


@both_axis_types
def test_any_number_of_experts_moves_to_slots_and_from_there_to_others(backend, axis_type):
    mesh, random = make_mesh(("tensor", "ep"), axis_type), np.random.default_rng(0)
    num_ranks = mesh.shape["ep"]
    num_experts = 2 * num_ranks - 1
    first = random.permutation([*range(num_experts), *[0] * num_ranks, -1]).astype(np.int32)
    second = random.integers(-1, num_experts, 2 * num_ranks, np.int32)
    params = {
        "matrix": random.standard_normal((num_experts, 3, 4)).astype(jnp.bfloat16),
        "codes": random.standard_normal((num_experts, 5)).astype(jnp.float8_e4m3fn),
        "scalar": draw_bits(random, (num_experts,), np.int32),
        "empty": np.zeros((num_experts, 0), np.float32),
    }
    move = functools.partial(jax_ep.move_experts, axis_name="ep", backend=backend)
    specs = dict.fromkeys(params, P()) | {"matrix": P(None, None, "tensor")}
    with jax.set_mesh(mesh):
        moved = move({key: place(x, mesh, specs[key]) for key, x in params.items()}, first)
        again = jit(lambda *a: move(a[0], a[1], previous=a[2]))(moved, second, first)
    for actual, slots in (moved, first), (again, second):
        assert_same_bits(actual, jax.tree.map(functools.partial(by_slot, slots=slots), params))
        assert len(actual["matrix"].addressable_data(0)) == len(slots) // num_ranks


def test_large_experts_move_in_turns_and_pieces_and_their_gradients_add_up(backend, monkeypatch):
    ranks, random = Ranks.all(backend), np.random.default_rng(1)
    for name, value in {"_PIECE_BYTES": 64, "_NEGLIGIBLE_BYTES": 1, "MAX_TOP_K": 3}.items():
        monkeypatch.setattr(fetch, name, value)
    w = draw_integers(random, (ranks.size, 2, 7, 43))
    slots = random.integers(-1, 2 * ranks.size, (ranks.size, 3), np.int32)
    slots[:, 0], slots[0, 1], slots[-1, 2] = 1, 1, 2 * ranks.size  # The last is no expert.
    cotangent = draw_integers(random, (ranks.size, 3, 7, 43))

    def passes(w, slots, cotangent):
        move = functools.partial(jax_ep.move_experts, slots=slots, axis_name="ep", backend=backend)
        moved, undo = jax.vjp(move, w)
        return moved, undo(cotangent)[0]

    actual = ranks.run(passes, w, np.tile(slots.ravel(), (ranks.size, 1)), cotangent)
    chosen = slots[..., None, None] == np.arange(2 * ranks.size).reshape(ranks.size, 2)
    wanted = (
        np.einsum("rsqe,qehf->rshf", chosen, w),
        np.einsum("rsqe,rshf->qehf", chosen, cotangent),
    )
    assert_close(actual, wanted)


def test_moving_needs_memory_for_one_ranks_slots_and_not_for_all(backend):
    ranks = Ranks.exactly(8, backend)
    sharding = jax.NamedSharding(ranks.mesh, P("ep"))
    w = jax.ShapeDtypeStruct((64, 256, 256), np.float32, sharding=sharding)
    move = functools.partial(jax_ep.move_experts, axis_name="ep", backend=backend)

    def gradient(w, slots):
        return jax.vjp(lambda w: move(w, slots), w)[1](jnp.ones((72, 256, 256)))

    for function in move, gradient:
        with jax.set_mesh(ranks.mesh):
            memory = jit(function).lower(w, np.zeros(72, np.int32)).compile().memory_analysis()
        # The gradient's cotangent is a temporary here.
        assert memory.temp_size_in_bytes <= (2.5 + (function is gradient)) * 9 * 256 * 256 * 4
