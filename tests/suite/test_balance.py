"""`spare_experts` and `slots` change who serves a row, and no result or gradient."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.harness import Ranks, assert_close, draw_ids, draw_integers, find_neighbours, place
from tests.suite.test_moe import jit, pulled_back
from tests.suite.test_moe_shapes import HIDDEN, Case, both_axis_types, make_mesh
from tests.suite.test_rounds import scale_rows

pytestmark = pytest.mark.filterwarnings("ignore:jax_ep. ranks_per_nvlink_domain")


def whole(array):
    return np.asarray(array.addressable_data(0))


def measure(ranks, num_experts, num_slots=None, **options):
    """A function of [R, T, K] ids and any slots, which checks the layer and gives its load."""

    def layer(ids, slots):
        x = jnp.ones((len(ids), 1), jnp.float32)
        held = jnp.arange(num_experts, dtype=jnp.int32) if slots is None else slots
        params = held.reshape(ranks.size, -1, 1)[jax.lax.axis_index("ep")] + 1.0
        where = {"num_experts": num_experts, "axis_name": "ep", "backend": ranks.backend}
        return jax_ep.moe(
            x, ids, None, scale_rows, params, slots=slots, return_load=True, **where, **options
        )

    specs = {"in_specs": (P("ep"), P()), "out_specs": (P("ep"), P())}
    program = jit(jax.shard_map(layer, mesh=ranks.mesh, **specs))

    def run(ids, slots=None):
        ids = ids.reshape(-1, ids.shape[-1]).astype(np.int32)
        y, load = program(ranks.place(ids), slots)
        is_valid = (ids >= 0) & (ids < num_experts)
        is_served = is_valid if slots is None else is_valid & np.isin(ids, slots)
        assert_close(y, np.where(is_served, ids + 1, 0).sum(axis=1, keepdims=True))
        load = jax.tree.map(whole, load)
        assert load.expert_counts.tolist() == np.bincount(ids[is_valid], None, num_experts).tolist()
        assert load.rank_rows.sum() == is_served.sum()
        return load

    return run


def granite_routing():
    with np.load(pathlib.Path(__file__).parents[1] / "data" / "granite_routing.npz") as data:
        return data["expert_ids"]


@pytest.mark.full
def test_one_spare_expert_evens_out_real_routing_and_leaves_even_routing_alone(backend):
    ranks = Ranks.exactly(8, backend)
    if not find_neighbours(ranks.mesh).all():
        pytest.skip("needs 8 ranks in one NVLink domain")
    run = measure(ranks, 32, spare_experts=1)
    for ids in granite_routing():
        load = run(ids)
        assert load.expert_counts.reshape(8, 4).sum(axis=1).max() > 1.25 * 8192
        assert load.rank_rows.max() <= 1.02 * 8192 and load.rounds == 1

    # Rank 0 gets just under and just over 5% more than the mean.
    for extra, lends in (409, False), (410, True):
        ids = np.arange(8 * 8192) % 32
        ids[np.flatnonzero(ids >= 4)[:extra]] = 0
        load = run(ids.reshape(8, 1024, 8))
        own = load.expert_counts.reshape(8, 4).sum(axis=1)
        assert own[0] == 8192 + extra and (load.rank_rows != own).any() == lends


@pytest.mark.parametrize(
    ("names", "axis_type", "options"),
    [
        (("ep",), AxisType.Auto, {"spare_experts": 2, "alignment": 2, "zero_tail": False}),
        (("data", "tensor", "ep"), AxisType.Explicit, {"spare_experts": 1, "capacity": 1}),
    ],
    ids=["one round", "several rounds and axes"],
)
def test_borrowed_experts_give_the_same_results_and_gradients(backend, names, axis_type, options):
    mesh = make_mesh(names, axis_type)
    case = Case(backend, mesh, (4 * mesh.size, 3))
    case.ids = np.where(case.ids == 2, 4 * case.num_experts, case.ids)  # Rank 0 gets all the rest.

    def passes(*arrays):
        layer = functools.partial(case.layer, **options)
        return pulled_back(layer)(*arrays), layer(*arrays, return_load=True)[1]

    tensor = "tensor" if "tensor" in names else None
    with jax.set_mesh(mesh):
        arrays = case.place(P(tuple(n for n in names if n != tensor)), P("ep", tensor))
        actual, load = jit(passes)(*arrays)
    assert_close(actual, case.wanted())
    rows, neighbours = whole(load.rank_rows), find_neighbours(mesh)
    for domain in neighbours:
        assert rows[domain].max() <= 1.2 * rows[domain].mean()
    if "capacity" in options:
        assert whole(load.rounds) > 1
    elif neighbours.all():  # Otherwise rank 0's domain keeps all the rows.
        assert whole(load.rounds) == 1


@pytest.mark.full
def test_a_rank_offers_only_the_experts_that_it_lends_also_under_vmap_and_jvp(backend):
    ranks, random = Ranks.exactly(2, backend), np.random.default_rng(0)
    ids = np.stack(
        [draw_ids(random, ranks, 6, 2, 8), np.full((2, 6, 2), 6), np.full((2, 6, 2), 1)], 1
    )
    x, w = draw_integers(random, (2, 6, HIDDEN)), draw_integers(random, (2, 4, HIDDEN))

    def passes(ids, x, w, **options):
        def layer(ids, w):
            where = {"num_experts": 8, "axis_name": "ep", "backend": backend, "capacity_factor": 2}
            return jax_ep.moe(x, ids, None, scale_rows, w, **where, **options)

        def derivatives(ids):
            forward = jax.jvp(functools.partial(layer, ids), [w], [w[::-1]])
            return forward, jax.grad(lambda w: (layer(ids, w) ** 2).sum())(w)

        return jax.vmap(derivatives)(ids.astype(jnp.int32))

    lent, plain = ranks.run(lambda *a: (passes(*a, spare_experts=1), passes(*a)), ids, x, w)
    assert_close(lent, plain)


def test_parameters_of_a_dtype_without_a_zero_are_lent(backend):
    ranks = Ranks.exactly(2, backend)

    def layer(ids, w):
        def experts(w, rows, group_sizes):
            return scale_rows(w.astype(rows.dtype), rows, group_sizes)

        where = {"num_experts": 2, "axis_name": "ep", "backend": backend, "capacity_factor": 2}
        return jax_ep.moe(jnp.ones((4, 1)), ids, None, experts, w, spare_experts=1, **where)

    w = np.float32([[[4]], [[8]]]).astype(jnp.float8_e8m0fnu)
    assert_close(ranks.run(layer, np.zeros((2, 4, 1), np.int32), w), np.full((2, 4, 1), 4))


def test_copies_share_an_experts_entries_and_a_new_placement_compiles_nothing(backend):
    ranks, random = Ranks.all(backend), np.random.default_rng(0)
    num_experts, num_slots = ranks.size + 1, 4 * ranks.size
    run = measure(ranks, num_experts)
    ids = draw_ids(random, ranks, 200, 2, num_experts + 1)
    ids[1:][ids[1:] == 0] = 1  # Only one rank sends to expert 0.
    counts = np.bincount(ids[ids >= 0], minlength=num_experts + 1)
    for lacks_one in False, True, False:
        extra = random.integers(-1, 2, num_slots - num_experts)
        slots = random.permutation(np.concatenate([np.arange(num_experts), extra])).astype(np.int32)
        if lacks_one:  # This shows only at run time. `run` checks that its entries add nothing.
            slots[slots == 1] = -1
        shares = np.where(slots >= 0, counts[slots] / (slots[:, None] == slots).sum(axis=1), 0)
        wanted = shares.reshape(ranks.size, -1).sum(axis=1)
        load = run(ids, slots)
        if find_neighbours(ranks.mesh).all():  # Otherwise tokens prefer a near copy.
            np.testing.assert_allclose(load.rank_rows, wanted, atol=ranks.size)


@both_axis_types
@pytest.mark.full
def test_gradients_reach_the_experts_through_slots_and_spare_experts(backend, axis_type):
    mesh = make_mesh(("data", "ep"), axis_type)
    case = Case(backend, mesh, (mesh.size, 3))
    slots = np.concatenate([[1, -1], np.arange(case.num_experts)[::-1], [0, 0] * mesh.shape["ep"]])
    slots = slots[: 4 * mesh.shape["ep"]].astype(np.int32)

    def layer(slots, ids, x, weights, w):
        moved = jax_ep.move_experts(w, slots, axis_name="ep", backend=backend)
        spare_experts = int(axis_type == AxisType.Auto)
        return case.layer(ids, x, weights, moved, slots=slots, spare_experts=spare_experts)

    def passes(slots, *arrays):
        return pulled_back(functools.partial(layer, slots))(*arrays)

    with jax.set_mesh(mesh):
        actual = jit(passes)(place(slots, mesh, P("ep")), *case.place(P(("data", "ep"))))
    assert_close(actual, case.wanted())


def test_rows_and_experts_stay_in_their_domain(backend, configure):
    if backend != "cuda":
        pytest.skip("only the kernels know of domains")
    ranks = Ranks.exactly(8, backend)
    configure(ranks_per_nvlink_domain=4)
    near = [rank for rank in range(8) if rank in jax_ep.nvlink_domains()[0]]
    if near != [0, 1, 2, 3]:
        pytest.skip("needs each NVLink domain's ranks to be consecutive")
    ids = np.zeros((8, 24, 1), np.int32)
    ids[6:] = 7
    lent = measure(ranks, 8, spare_experts=1)(ids)
    assert lent.rank_rows.tolist() == [36] * 4 + [12] * 4

    run, ids = measure(ranks, 2), np.zeros((8, 24, 1), np.int32)
    from_one_domain = np.where(np.arange(8)[:, None, None] < 4, ids, -1)
    even, uneven = np.int32([0, 0, 1, 1, 0, 0, 1, 1]), np.int32([0, 1, 1, 1, 0, 0, 0, 1])
    assert run(from_one_domain, even).rank_rows.tolist() == [48, 48, 0, 0, 0, 0, 0, 0]
    assert run(ids, even).rank_rows.tolist() == [48, 48, 0, 0, 48, 48, 0, 0]
    # The near copy takes its share, and no more.
    assert run(from_one_domain, uneven).rank_rows[0] == 48
    np.testing.assert_allclose(run(ids, uneven).rank_rows, 48 * (uneven == 0), atol=6)
