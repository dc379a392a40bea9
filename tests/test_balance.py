"""Balancing, without running a layer: the loans, the errors, and what is emitted for a GPU."""

import functools
import pathlib

import jax
import numpy as np
import pytest

import jax_ep
from benchmarks import balance
from jax_ep.layers.balance.lending import Lending
from tests.test_arguments import X, moe, trace
from tests.test_layer_lowering import lower, make_mesh, meshes_seen  # noqa: F401
from tests.test_lowering import calls, two_processes  # noqa: F401

SLOTS = np.int32([0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(("is_shuffled", "num_spare"), [(True, 1), (False, 2)])
def test_zipf_routing_over_32_ranks_ends_within_five_percent(is_shuffled, num_spare):
    before, after, _ = balance.lend(balance.draw_zipf(256, is_shuffled), 256, 32, num_spare)
    assert before.max() > 3 * before.mean() and after.sum() == before.sum()
    assert after.max() <= 1.05 * after.mean()


def test_the_docs_have_the_table_of_loans():
    page = (pathlib.Path(__file__).parents[1] / "docs/balance.md").read_text()
    assert "\n".join(balance.tabulate()) in page


def test_any_loans_are_disjoint_distinct_within_a_domain_and_make_no_rank_busier_than_before():
    random, num_loans = np.random.default_rng(0), 0
    decide = jax.jit(Lending(6, 3, 2, 1.05, 6).decide)
    for _ in range(300):
        totals = (random.pareto(1, 18) * random.choice([0, 1, 30, 1e4])).clip(max=1e7)
        totals, labels = totals.astype(np.int32), random.integers(0, random.integers(1, 4), 6)
        neighbours = labels[:, None] == labels
        experts, starts, sizes = jax.device_get(decide(totals, neighbours))
        before, kept = totals.reshape(6, 3).sum(axis=1), totals.copy()
        assert (sizes > 0).tolist() == (experts >= 0).tolist()
        for rank, slot in sorted(np.argwhere(experts >= 0).tolist(), key=lambda i: -starts[*i]):
            expert = experts[rank, slot]
            assert neighbours[rank, expert // 3] and rank != expert // 3
            assert (experts[rank] == expert).sum() == 1
            kept[expert] -= sizes[rank, slot]
            assert starts[rank, slot] == kept[expert] >= 0
            num_loans += 1
        after = kept.reshape(6, 3).sum(axis=1) + sizes.sum(axis=1)
        assert (after <= np.where(neighbours, before, 0).max(axis=1)).all()
    assert num_loans > 300


def move(params=X[:2], slots=SLOTS, **options):
    return jax_ep.move_experts(params, slots, axis_name="ep", **options)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: moe(spare_experts=-1), ValueError, "spare_experts must be at least 0"),
        (lambda: moe(spare_experts=True), TypeError, "spare_experts must be a Python int"),
        (lambda: moe(max_imbalance=0.05), ValueError, "max_imbalance .* at least 1; got 0.05"),
        (lambda: moe(max_imbalance=np.nan), ValueError, "max_imbalance .* at least 1"),
        (lambda: moe(max_imbalance="5%"), TypeError, "max_imbalance must be a number"),
        (
            lambda: moe(params=jax.random.split(jax.random.key(0)), spare_experts=1),
            TypeError,
            "params holds random keys",
        ),
        (lambda: moe(num_experts=7), ValueError, "num_experts=7 .* slots, from place_experts"),
        (lambda: moe(slots=SLOTS[:3]), ValueError, "3 entries, too few for num_experts=6"),
        (lambda: moe(slots=SLOTS[:5]), ValueError, r"a multiple of the 3 ranks.* got \(5,\)"),
        (lambda: moe(slots=SLOTS[None]), ValueError, r"slots must have shape \[num_slots\]"),
        (lambda: moe(slots=SLOTS * 1.0), TypeError, "slots must have an integer dtype"),
        (lambda: moe(slots=SLOTS + 1), ValueError, "slots holds 6, which is neither -1 nor"),
        (lambda: moe(slots=[0, 1, 2, 3, 3, -1]), ValueError, r"no slot for expert 4 \(2 in all"),
        (lambda: moe(slots=[*SLOTS, 0, 0, 0]), ValueError, r"params must have shape \[3, "),
        (lambda: move(slots=SLOTS + 1), ValueError, "holds 6, .* the 6 experts that params has"),
        (lambda: move(previous=SLOTS % 5), ValueError, "holds 5, .* the 5 experts"),
        (lambda: move(previous=SLOTS[:3]), ValueError, r"the 3 slots of previous .* \(2, 4\)"),
        (lambda: move({"a": X[:2], "b": X[:3]}), ValueError, r"params\['b'\] has shape \(3, 4\)"),
        (lambda: move(np.float32(1)), ValueError, r"params has shape \(\)"),
        (lambda: move(backend="nccl"), ValueError, "backend must be one of"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        trace(call)


def test_on_a_gpu_only_our_kernels_exchange_and_the_loans_need_no_loop(meshes_seen, monkeypatch):  # noqa: F811
    def layer(ids, x, weights, **options):
        where = {"num_experts": 8, "axis_name": "ep", "backend": "cuda", "capacity_factor": 2}
        params = x[:8]
        return jax_ep.moe(x, ids, weights, lambda w, r, _: r * w[0], params, **where, **options)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mesh = make_mesh((1, 2, 1), jax.sharding.AxisType.Auto)
    plain, lending = (lower(mesh, functools.partial(layer, spare_experts=n)) for n in (0, 1))
    # The counts, the experts, and their gradients.
    assert sorted(calls(lending)) == sorted([*calls(plain), "dispatch", "dispatch", "combine"])
    text = lending.as_text()
    assert "all_gather" not in text and "callback" not in text
    assert "stablehlo.while" not in text


def lower_on_cpu(mesh, function, *arguments):
    with jax.set_mesh(mesh):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cpu",))


def scale(ids, x, w, **options):
    where = {"num_experts": 8, "axis_name": "ep", "capacity_factor": 2}
    return jax_ep.moe(x, ids, None, lambda _, rows, __: rows, w, **where, **options)


@pytest.mark.parametrize(("num_compilers", "num_branches"), [(1, 1), (2, 0)])
def test_groups_do_not_branch_apart_where_the_compiler_may_permute(num_compilers, num_branches):
    mesh = make_mesh((2, 2, num_compilers), jax.sharding.AxisType.Auto)
    ids, x = np.zeros((8, 2), np.int32), np.zeros((8, 4), np.float32)
    lowered = lower_on_cpu(mesh, functools.partial(scale, spare_experts=1), ids, x, ())
    assert lowered.as_text().count("stablehlo.case") == num_branches


@pytest.mark.parametrize("options", [{"spare_experts": 1}, {"slots": list(range(8))}], ids=str)
def test_under_vmap_over_an_explicit_axis_with_x64_and_strict_promotion(options):
    mesh = make_mesh((2, 2, 1))
    sharding = jax.NamedSharding(mesh, jax.P("data", "ep"))
    ids, x = (jax.ShapeDtypeStruct((2, 8, 2), t, sharding=sharding) for t in (np.int32, np.float32))
    layer = jax.vmap(lambda ids, x: scale(ids, x, np.ones((8, 2), np.float32), **options))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert lower_on_cpu(mesh, layer, ids, x).out_info.sharding.spec[:2] == ("data", "ep")
