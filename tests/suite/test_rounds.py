"""`moe`'s rounds: how tokens are cut into them, and that no result or gradient shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.layers import cuts
from jax_ep.ops.all_gather import all_gather
from tests import host_kernels
from tests.harness import Ranks, assert_close, assert_same_bits, counts_of, draw_ids, place
from tests.reference import Reference
from tests.suite.test_moe import jit

BF16 = jnp.bfloat16


def moe(ranks, ids, x, weights, expert_fn, params, num_experts, **options):
    where = {"num_experts": num_experts, "axis_name": "ep", "backend": ranks.backend}
    return jax_ep.moe(x, ids, weights, expert_fn, params, **where, **options)


def scale_rows(w, rows, group_sizes):
    return rows * w[jax_ep.row_groups(group_sizes, len(rows))]


def mlp(w, rows, group_sizes):
    hidden = jnp.tanh(jax_ep.grouped_matmul(rows, w, group_sizes))
    return jax_ep.grouped_matmul(hidden, w, group_sizes)


def own_part(array):
    """This process's first rank's part of a stack."""
    return np.asarray(array.addressable_data(0))[0]


@pytest.mark.parametrize("alignment", [1, 3])
def test_each_round_is_the_plan_of_the_most_tokens_that_fit(backend, alignment):
    ranks, num_tokens, top_k = Ranks.all(backend), 11, 2
    num_experts, room = 2 * ranks.size, 3 * ranks.size * top_k
    capacity = room + 2 * (alignment - 1)
    capacity += -capacity % alignment
    room = capacity - 2 * (alignment - 1)
    ids = draw_ids(np.random.default_rng(0), ranks, num_tokens, top_k, min(3, num_experts))
    x = np.arange(1, ranks.size * num_tokens + 1, dtype=np.int32).reshape(ranks.size, num_tokens)

    def rounds(ids, x):
        def describe(plan):
            return counts_of(plan)[:2], jax_ep.dispatch(x, plan), (plan._owners >= 0).any(axis=1)

        cut = cuts.cut(ranks.plan(ids, num_experts, alignment=alignment), capacity)
        later = jax.lax.map(lambda i: describe(cut.plan(i)), jnp.arange(cut.most_rounds))
        return cut.count, describe(cut.first), later

    loads = np.stack([(ids // 2 == rank).sum(axis=(0, 2)) for rank in range(ranks.size)])
    wanted, start = [], 0
    for _ in range(0, num_tokens, room // (ranks.size * top_k)):
        end = start + (loads[:, start:].cumsum(axis=1) <= room).all(axis=0).sum()
        is_served = (start <= np.arange(num_tokens)) & (np.arange(num_tokens) < end)
        served = np.where(is_served[:, None], ids, -1)
        plan = Reference(served, num_experts, capacity, alignment)
        assert not plan.num_dropped.any()
        wanted.append(
            (start < num_tokens, (plan.counts[:2], plan.dispatch(x), plan.has_row.any(2)))
        )
        start = end
    count, plans = sum(is_needed for is_needed, _ in wanted), [plan for _, plan in wanted]
    assert count > 1 and start == num_tokens
    stacked = jax.tree.map(lambda *xs: np.stack(xs, axis=1), *plans)
    actual = jit(ranks.shard(rounds))(ranks.place(ids), ranks.place(x))
    assert_close(actual, (np.full(ranks.size, count), plans[0], stacked))


def test_a_long_message_reaches_every_rank(backend, monkeypatch):
    monkeypatch.setattr("jax_ep.ops.all_gather.MAX_TOP_K", 3)  # As if the group were large.
    ranks = Ranks.all(backend)
    values = np.random.default_rng(0).integers(-9, 2**31, (ranks.size, 2051), np.int32)

    def share(values):
        return all_gather(values, ranks.plan(np.zeros((1, 1), np.int32), ranks.size)._layout)

    assert_close(ranks.run(share, values), np.stack([values] * ranks.size))


def test_a_tokens_bits_depend_on_nothing_else(backend):
    """Not on other tokens, its place, padding or the capacity. Each rank watches 2 tokens."""
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    num_experts, num_tokens, top_k, hidden = 4 * ranks.size, 64, 4, 64
    shape = (ranks.size, num_tokens)
    ids = random.integers(0, num_experts, (*shape, top_k), np.int32)
    x = random.standard_normal((*shape, hidden)).astype(BF16)
    weights = random.standard_normal((*shape, top_k), np.float32)
    w = (random.standard_normal((ranks.size, 4, hidden, hidden)) / 8).astype(BF16)

    def make_layer(**options):
        def layer(ids, x, weights, w):
            y, load = moe(ranks, ids, x, weights, mlp, w, num_experts, return_load=True, **options)
            return y.astype(jnp.float32), load.rounds  # XLA would like to skip the rounding.

        program = jax.jit(ranks.shard(layer))
        return lambda *arrays: program(*map(ranks.place, (*arrays, w)))

    alone, _ = make_layer(capacity_factor=1e9)(ids[:, :2], x[:, :2], weights[:, :2])
    chosen = w.reshape(-1, hidden, hidden)[ids[:, :2]].astype(float)
    rows = np.tanh(x[:, :2, None, None].astype(float) @ chosen) @ chosen
    wanted = np.einsum("rtk,rtkh->rth", weights[:, :2], rows.squeeze(3))
    assert_close(alone, wanted, 16 * float(jnp.finfo(BF16).eps))
    layer, is_watched = make_layer(capacity_factor=0.7), (np.arange(num_tokens) < 2)[:, None]
    seen = set()
    for others in -1, ids, ids % 2:
        for shift in 0, 37, num_tokens - 2:
            arrays = np.where(is_watched, ids, others), x, weights
            y, rounds = layer(*(np.roll(array, shift, axis=1) for array in arrays))
            assert_same_bits(y[:, shift : shift + 2], alone)
            seen.add(int(own_part(rounds)))
    assert min(seen) == 1 < max(seen)


@pytest.mark.parametrize(("dtype", "hidden"), [(BF16, 2304), (jnp.float16, 7), (jnp.float32, 128)])
def test_a_tokens_bits_do_not_depend_on_its_rank(backend, dtype, hidden):
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    num_experts = 2 * ranks.size
    top_k = min(num_experts, 16)
    ids = np.stack([random.permutation(num_experts)[:top_k] for _ in range(6)]).astype(np.int32)
    ids[4, ::2] = -1
    ids[5] = np.where(np.arange(top_k) == top_k - 1, 0, -1)  # A lone term, which may round to -0.
    x, weights = random.standard_normal((6, hidden)).astype(dtype), random.random(ids.shape)
    weights[5] = 1e-9
    w = random.standard_normal((ranks.size, 2, hidden)).astype(dtype)

    def calls(w):
        plan = ranks.plan(ids, num_experts)
        rows = scale_rows(w, jax_ep.dispatch(x, plan), plan.group_sizes)
        y = jax_ep.combine(rows, plan, weights)
        bits = jax.lax.bitcast_convert_type(y, f"int{8 * y.dtype.itemsize}").astype(jnp.int32)
        return y, all_gather(bits.ravel(), plan._layout)

    y, everyones = ranks.run(calls, w)
    terms = np.where(ids[..., None] < 0, 0, w.reshape(-1, hidden)[ids] * x[:, None]).astype(float)
    wanted = np.einsum("tk,tkh->th", weights, terms)
    assert_close(y, np.stack([wanted] * ranks.size), 16 * float(jnp.finfo(dtype).eps))
    domains = jax_ep.nvlink_domains() if ranks.backend == "cuda" else None
    for domain in domains or [range(ranks.size)]:
        assert len(np.unique(own_part(everyones)[list(domain)], axis=0)) == 1


def test_a_negative_zero_survives_further_rounds(backend):
    ranks = Ranks.exactly(1, backend)
    ids, x = np.zeros((1, 3, 1), np.int32), np.full((1, 3), -1, np.float16)

    def layer(ids, x):
        weights = jnp.full(ids.shape, 1e-9)
        return moe(ranks, ids, x, weights, lambda _, rows, __: rows, (), 1, capacity=1)

    assert_same_bits(ranks.run(layer, ids, x), 0 * x)


def gradient_of_w(ranks, ids, x, cotangent, **options):
    """Each expert is one 64 x 64 matrix. Also returns the number of rounds."""

    def pull(ids, x, cotangent):
        def layer(w):
            def multiply(w, rows, sizes):
                return jax_ep.grouped_matmul(rows, w, sizes)

            return moe(ranks, ids, x, None, multiply, w, ranks.size, return_load=True, **options)

        _, undo, load = jax.vjp(layer, jnp.zeros_like(x, shape=(1, 64, 64)), has_aux=True)
        return undo(cotangent)[0][0], load.rounds

    gradient, rounds = jit(ranks.shard(pull))(*map(ranks.place, (ids, x, cotangent)))
    return gradient, int(own_part(rounds))


@pytest.mark.parametrize(("is_precise", "wanted"), [(True, 4096), (False, 2048)])
def test_gradients_do_not_stall_over_hundreds_of_rounds(backend, is_precise, wanted):
    ranks = Ranks.exactly(1, backend)
    ids, ones = np.zeros((1, 4096, 1), np.int32), np.ones((1, 4096, 64), BF16)
    gradient, rounds = gradient_of_w(
        ranks, ids, ones, ones, capacity=8, precise_gradients=is_precise
    )
    assert rounds == 512
    assert_close(gradient, np.full((1, 64, 64), wanted))


@pytest.mark.parametrize(("dtype", "num_rounds"), [(BF16, 32), (jnp.float16, 7)])
def test_gradients_are_within_two_roundings_over_many_rounds(backend, dtype, num_rounds):
    """All terms are positive, so the roundings of their sums add up to one of the total's."""
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    shape = (ranks.size, 4 * num_rounds)
    x, cotangent = random.random((2, *shape, 64)).astype(dtype)
    x[0, 5, 0] = np.inf
    ids = np.zeros((*shape, 1), np.int32)
    gradient, rounds = gradient_of_w(ranks, ids, x, cotangent, capacity=4 * ranks.size)
    assert rounds == num_rounds
    wanted = np.zeros((ranks.size, 64, 64))
    wanted[0] = np.einsum("rth,rtf->hf", x.astype(float), cotangent.astype(float))
    for shard in gradient.addressable_shards:
        ours = np.asarray(shard.data).astype(float)
        np.testing.assert_allclose(ours, wanted[shard.index], rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.filterwarnings("ignore:jax_ep. ranks_per_nvlink_domain")
def test_a_further_round_sends_only_its_own_tokens(backend, configure):
    if backend != "cuda" or not (host_kernels.is_installed() or jax.process_count() > 1):
        pytest.skip("only the network between NVLink domains counts its bytes")
    configure(ranks_per_nvlink_domain=1)
    ranks, hidden = Ranks.all(backend), 4096
    ids, x = np.zeros((ranks.size, 8, 1), np.int32), np.ones((ranks.size, 8, hidden), np.float32)

    def count_row_bytes():
        every = host_kernels.all_stats() if host_kernels.is_installed() else [jax_ep.stats()]
        return sum(stats.network_row_bytes for stats in every)

    def measure(capacity):
        def layer(ids, x):
            return moe(
                ranks, ids, x, None, lambda _, rows, __: rows, (), ranks.size, capacity=capacity
            )

        before = count_row_bytes()
        assert_close(ranks.run(layer, ids, x), x)
        return count_row_bytes() - before

    in_one_round, in_eight = measure(8 * ranks.size), measure(1)
    # The counts that the ranks share come to less than a row.
    assert 0 < in_one_round <= in_eight < in_one_round + 4 * hidden


def test_each_group_runs_its_own_rounds_and_reports_its_load(backend):
    if jax.device_count() % 2 != 0:
        pytest.skip("needs an even number of devices")
    mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("data", "ep"))
    spec, size = P(("data", "ep")), mesh.shape["ep"]

    def layer(ids, x):
        where = {"num_experts": 2 * size, "axis_name": "ep", "backend": backend, "capacity": size}
        y, load = jax_ep.moe(x, ids, None, lambda _, rows, __: rows, (), **where, return_load=True)
        return y, jax.tree.map(lambda x: x[None], load)

    ids = np.int32([[2 * size - 1] * 3 * size, [0] + [-1] * (3 * size - 1)]).reshape(-1, 1)
    x = np.arange(6 * size, dtype=np.float32)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=(spec, P("data")))
    y, load = jit(mapped)(place(ids, mesh, spec), place(x, mesh, spec))
    counts = np.zeros((2, 2 * size))
    counts[0, -1], counts[1, 0] = 3 * size, 1
    assert_close(
        (y, *load), (x * (ids[:, 0] >= 0), counts, counts.reshape(2, -1, 2).sum(2), np.r_[3, 1])
    )
    assert all(array.dtype == np.int32 for array in load)


def test_strict_promotion_and_named_scopes(backend):
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    ids = draw_ids(random, ranks, 6, 2, ranks.size)
    x, weights = np.ones((ranks.size, 6, 128), BF16), np.ones(ids.shape, BF16)

    def pull(ids, x, weights):
        def layer(x, weights):
            options = {"capacity": 1, "alignment": 2, "wire_dtype": jnp.float8_e4m3fn}
            return moe(ranks, ids, x, weights, lambda _, r, __: -r, (), ranks.size, **options)

        y, undo = jax.vjp(layer, x, weights)
        return y, *undo(x)

    arguments = list(map(ranks.place, (ids, x, weights)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        compiled = jit(ranks.shard(pull)).lower(*arguments).compile()
    y = -x.astype(float) * (ids >= 0).sum(axis=2, keepdims=True)
    assert_close(compiled(*arguments), (y, y, -128.0 * (ids >= 0)))
    for name in "plan", "dispatch", "experts", "combine":
        assert f"jax_ep_{name}" in "".join(compiled.as_text().split("op_name")[1:])


def test_after_a_failure_the_experts_get_no_more_rows_than_there_is_room_for(backend, monkeypatch):
    ranks = Ranks.exactly(2, backend)
    monkeypatch.setattr(cuts, "all_gather", lambda x, _: jnp.stack([0 * x - 1] * 2))

    def first_sizes(ids):
        rounds = cuts.cut(ranks.plan(ids, 2), capacity=2)
        return rounds.first.group_sizes, rounds.count

    actual = ranks.run(first_sizes, np.zeros((2, 9, 1), np.int32))
    assert_close(actual, (np.zeros((2, 1)), np.ones(2)))
