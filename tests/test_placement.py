"""`place_experts`: its invariants, how well it balances, how little it moves, and tracing it."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_ep import place_experts

with np.load(pathlib.Path(__file__).parent / "data/granite_routing.npz") as file:
    GRANITE = [np.bincount(layer.ravel(), minlength=32) for layer in file["expert_ids"]]
CPUS = jax.devices("cpu")
on_8_ranks = functools.partial(place_experts, num_ranks=8, num_slots=40)


def zipf(num_experts, seed=0):
    return np.random.default_rng(seed).permutation(1 / np.arange(1, num_experts + 1))


def peak(loads, slots, num_ranks):
    """The busiest rank's load, if all of them together have 1."""
    shares = loads / loads.sum() / np.bincount(slots[slots >= 0], minlength=len(loads))
    return np.where(slots >= 0, shares[slots], 0).reshape(num_ranks, -1).sum(1).max()


def by_domain(slots, num_domains, num_experts):
    return (slots.reshape(num_domains, -1, 1) == np.arange(num_experts)).sum(1)


def check_invariants(slots, num_experts, live, previous):
    assert slots.dtype == np.int32 and slots.shape == previous.shape
    assert set(slots) - {-1} == set(range(num_experts))
    assert by_domain(slots, len(live), num_experts).max() == 1
    grid = slots.reshape(len(live), -1)
    assert (grid[~live] == -1).all()
    for new, old in zip(grid, previous.reshape(grid.shape), strict=True):
        assert all(old[i] == expert for i, expert in enumerate(new) if expert in old[old >= 0])


def test_the_invariants_hold_for_any_job_and_any_previous_slots():
    rng = np.random.default_rng(0)
    for _ in range(30):
        domain, per_rank = rng.integers(1, 5, 2)
        num_ranks = domain * rng.integers(1, 4)
        live = rng.permutation(num_ranks) <= rng.integers(2 * num_ranks)
        num_slots, num_experts = num_ranks * per_rank, rng.integers(live.sum() * per_rank) + 1
        loads = rng.pareto(1, num_experts) * (rng.random(num_experts) < 0.8) + 1e-9
        job = {"num_ranks": num_ranks, "num_slots": num_slots, "ranks_per_domain": domain}
        place = functools.partial(place_experts, loads, live=live, **job)
        previous = rng.integers(-1, num_experts, num_slots)
        fresh, adapted = place(), place(previous=previous)
        check_invariants(fresh, num_experts, live, np.full(num_slots, -1))
        check_invariants(adapted, num_experts, live, previous)
        assert (fresh >= 0).sum() == live.sum() * min(per_rank, num_experts)
        assert peak(loads, adapted, num_ranks) <= 1.05001 * peak(loads, fresh, num_ranks)
        for slots in fresh, adapted:
            np.testing.assert_array_equal(place(previous=slots), slots)


@pytest.mark.parametrize(
    ("loads", "num_ranks", "num_slots", "most"),
    [
        *[(loads, 8, num_slots, 1.005) for loads in GRANITE for num_slots in (32, 40)],
        (np.ones(60), 8, 64, 1.0001),
        (zipf(60), 8, 64, 1.005),
        (zipf(60), 8, 72, 1.005),
        (zipf(256), 64, 320, 1.005),
        (GRANITE[2], 32, 64, 1.07),
    ],
)
def test_the_busiest_rank_is_near_the_mean(loads, num_ranks, num_slots, most):
    slots = place_experts(loads, num_ranks=num_ranks, num_slots=num_slots)
    assert peak(loads, slots, num_ranks) * num_ranks <= most


def test_only_the_ratios_of_loads_matter():
    loads = np.arange(32) // 2
    same = np.uint8(loads), loads << 58, loads * 2.0**1020, jnp.asarray(loads, jnp.bfloat16)
    for scaled in same:
        np.testing.assert_array_equal(on_8_ranks(scaled), on_8_ranks(loads))
    np.testing.assert_array_equal(on_8_ranks(np.zeros(32)), on_8_ranks(np.ones(32)))


def test_replicas_are_spread_over_the_domains():
    loads = zipf(128)
    slots = place_experts(loads, num_ranks=32, num_slots=192, ranks_per_domain=8)
    copies = by_domain(slots, 4, 128)
    assert copies.min(0).max() > 1 and np.ptp(copies, axis=0).max() == 1
    assert peak(loads, slots, 32) * 32 < 1.02


def test_experts_move_within_their_domain_where_that_will_do():
    loads, previous = np.tile([3, 3, 1, 1], 4), np.arange(16)
    loads = loads + np.repeat([0.01, 0, -0.01, 0], 4)  # A far swap would gain a little more.
    slots = place_experts(loads, num_ranks=8, num_slots=16, ranks_per_domain=2, previous=previous)
    assert peak(loads, slots, 8) * 8 < 1.01
    np.testing.assert_array_equal(slots // 4, previous // 4)


@pytest.mark.parametrize("loads", GRANITE)
def test_experts_move_only_as_far_as_the_loads_change(loads):
    rng, previous = np.random.default_rng(0), on_8_ranks(loads)
    noisy, shuffled = loads * rng.uniform(0.95, 1.05, 32), rng.permutation(loads)
    np.testing.assert_array_equal(on_8_ranks(noisy, previous=previous), previous)
    slots = on_8_ranks(shuffled, previous=previous)
    assert peak(shuffled, previous, 8) * 8 > 1.2 and peak(shuffled, slots, 8) * 8 < 1.03
    assert (slots != previous).sum() <= 14


def test_a_rank_dies_and_comes_back():
    loads, live = zipf(256), np.arange(8) != 3
    place = functools.partial(place_experts, loads, num_ranks=8, num_slots=320)
    before, survives = place(), np.repeat(live, 40)
    after = place(previous=before, live=live)
    check_invariants(after, 256, live, before)
    num_lost = 256 - len(set(before[survives]))
    assert (after != before)[survives].sum() <= num_lost + 2
    assert peak(loads, after, 8) * 7 < 1.051
    again = place(previous=after)
    assert peak(loads, again, 8) * 8 < 1.03 and (again != after).sum() <= 40


def test_under_jit_scan_vmap_and_grad():
    stack, start = np.float32(GRANITE), np.int32(np.arange(40) % 32)
    wanted = [start]
    for loads in stack:
        wanted.append(on_8_ranks(loads, previous=wanted[-1]))

    def step(previous, loads):
        return (on_8_ranks(loads, previous=previous),) * 2

    np.testing.assert_array_equal(lax.scan(step, start, stack)[1], wanted[1:])
    np.testing.assert_array_equal(jax.vmap(step)(np.stack(wanted[:-1]), stack)[0], wanted[1:])
    gradient = jax.jit(jax.grad(lambda loads: loads[step(start, loads)[0]].sum()))(stack[0])
    np.testing.assert_array_equal(gradient, np.bincount(wanted[1]))


@pytest.mark.skipif(len(CPUS) < 4, reason="needs 4 CPU devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_and_inside_shard_map(axis_type):
    wanted, pair = [on_8_ranks(loads) for loads in GRANITE[:2]], np.stack(GRANITE[:2])
    mesh = jax.make_mesh((2, 2), ("data", "ep"), (axis_type,) * 2, devices=CPUS[:4])
    loads = jax.device_put(pair[0], jax.NamedSharding(mesh, P("ep")))
    np.testing.assert_array_equal(jax.jit(on_8_ranks)(loads), wanted[0])
    with jax.set_mesh(mesh):
        for place in on_8_ranks, jax.jit(on_8_ranks):
            np.testing.assert_array_equal(place(loads), wanted[0])
        batch = jax.device_put(pair, P("data", "ep"))
        np.testing.assert_array_equal(jax.jit(jax.vmap(on_8_ranks))(batch), wanted)
        for names in {"data"}, {"data", "ep"}:
            mapped = functools.partial(jax.shard_map, on_8_ranks, axis_names=names)
            each = jax.jit(mapped(in_specs=P("data"), out_specs=P("data")))
            slots = each(jax.device_put(pair.ravel(), P("data")))
            np.testing.assert_array_equal(slots, np.concatenate(wanted))
            whole = jax.jit(mapped(in_specs=P(), out_specs=P()))
            np.testing.assert_array_equal(whole(pair[0]), wanted[0])


def test_traced_values_raise_no_error():
    place = jax.jit(functools.partial(place_experts, num_ranks=2, num_slots=6))
    loads, live = np.float32([np.nan, 5, -7, np.inf, 1, 2]), np.array([False, True])
    slots = place(loads, live=live, previous=np.int32([0, 1, 2, 99, 1, -9]))
    assert slots.tolist() in ([-1, -1, -1, 3, 1, 5], [-1, -1, -1, 5, 1, 3])
    assert place(loads, live=live & False).tolist() == [-1] * 6
    bad, zeros = np.float32([np.nan, 5, -7, 4]), np.float32([0, 5, 0, 4])
    np.testing.assert_array_equal(place(bad), place(zeros))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loads": np.array([1, -2, 3])}, ValueError, r"not negative; loads\[1\] is -2"),
        ({"loads": np.array([1, 2, np.nan])}, ValueError, r"loads\[2\] is nan"),
        ({"loads": np.array([np.inf])}, ValueError, "loads must be finite"),
        ({"loads": np.ones((2, 3))}, ValueError, r"loads must have shape \[experts\]"),
        ({"loads": np.ones(0)}, ValueError, "not empty"),
        ({"loads": np.ones(3, bool)}, TypeError, "loads must have an integer or floating-point"),
        ({"loads": None}, TypeError, "loads must be an array"),
        ({"loads": np.ones(9)}, ValueError, "at least the 9 experts"),
        ({"num_slots": 6}, ValueError, "num_slots must be a multiple of num_ranks=4"),
        ({"num_ranks": 0}, ValueError, "num_ranks must be at least 1"),
        ({"num_slots": 8.0}, TypeError, "num_slots must be a Python int"),
        ({"ranks_per_domain": 3}, ValueError, "must be a multiple of ranks_per_domain=3"),
        ({"previous": np.arange(8)}, ValueError, r"from 0 to 2.*previous\[3\] is 3"),
        ({"previous": np.full(8, -2)}, ValueError, r"previous\[0\] is -2"),
        ({"previous": np.zeros(4, int)}, ValueError, r"shape \[num_slots\], which is \[8\]"),
        ({"previous": np.zeros(8)}, TypeError, "previous must have an integer dtype"),
        ({"live": np.ones(4, int)}, TypeError, "live must have a boolean dtype"),
        ({"live": np.ones(8, bool)}, ValueError, r"live must have shape \[num_ranks\]"),
        ({"live": np.arange(4) == 0}, ValueError, "2 slots, too few for 3 experts"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        place_experts(**{"loads": np.ones(3), "num_ranks": 4, "num_slots": 8} | change)
