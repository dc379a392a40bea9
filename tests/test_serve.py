"""`mlp.serve` with borrowed experts, and with rows that have been dispatched already."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ep
from jax_ep.layers import mlp
from jax_ep.layers.balance.copies import Copies
from tests import test_fp8_mlp
from tests.matmuls import assert_same, may_fall_back, on_hopper
from tests.test_mlp import EXPERTS, KERNELS, check, draw, lower_for_hopper, ranks, run
from tests.test_quantized import FP8

NUM_OWN = 5


def on_one_rank(function, num_groups=EXPERTS):
    def with_plan(ids, *arrays):
        plan = jax_ep.plan(ids, num_experts=num_groups, axis_name="ep", backend="xla")
        return function(plan, *arrays)

    return jax.shard_map(with_plan, in_specs=P("ep"), out_specs=P("ep"))


def borrowing(activation, ids, *arrays, num_own=NUM_OWN, **options):
    """A lone rank lends itself its later experts, with all of their rows. One slot stays empty."""
    experts = jnp.int32([[*range(num_own, EXPERTS), -1]])

    def serve(plan, *arrays):
        copies = Copies(experts, EXPERTS, 2, plan._layout)
        return mlp.serve(activation, plan, *arrays, borrowed=copies, **options)

    ids = jnp.where(ids >= num_own, ids + EXPERTS - num_own, ids)
    return on_one_rank(serve, EXPERTS + experts.size)(ids, *arrays)


@may_fall_back
@pytest.mark.parametrize("num_own", [NUM_OWN, pytest.param(EXPERTS, marks=pytest.mark.full)])
@pytest.mark.full
def test_borrowed_experts_serve_as_one_stack_would(num_own):
    with ranks(1):
        check("swiglu", draw("swiglu", jnp.bfloat16), borrowing, num_own=num_own)


@may_fall_back
@pytest.mark.full
@pytest.mark.parametrize("compute_dtype", [FP8, None])
def test_borrowed_experts_in_fp8(compute_dtype):
    arrays = test_fp8_mlp.draw_layer(["gate"])
    with ranks(1):
        actual = run(functools.partial(borrowing, "swiglu", compute_dtype=compute_dtype), *arrays)
    test_fp8_mlp.check(actual, arrays, is_fp8=compute_dtype is not None)


@on_hopper
@pytest.mark.parametrize("activation", [*KERNELS, "relu2"])
@pytest.mark.parametrize("biases", [(), ("up_bias", "down_bias")])
def test_borrowed_experts_on_many_tiles(activation, biases):
    arrays = draw(activation, jnp.bfloat16, biases, tokens=3000, hidden=1096, width=872)
    with ranks(1):
        check(activation, arrays, borrowing)


@on_hopper
@pytest.mark.parametrize("activation", KERNELS)
def test_borrowed_experts_in_loops(activation):
    """There XLA fuses the kernels' calls with the slices of their operands and results."""

    def in_a_scan(activation, ids, x, weights, params):
        stacked = jax.tree.map(lambda w: jnp.stack([0 * w, w]), params)
        return jax.lax.map(functools.partial(borrowing, activation, ids, x, weights), stacked)[1]

    def in_a_batch(activation, ids, x, weights, params):
        return jax.vmap(lambda x: borrowing(activation, ids, x, weights, params))(
            jnp.stack([0 * x, x])
        )[1]

    with ranks(1):
        for function in in_a_scan, in_a_batch:
            check(activation, draw(activation, jnp.bfloat16, hidden=128, width=128), function)


@may_fall_back
def test_frozen_experts_are_borrowed_but_get_no_gradient(monkeypatch):
    def train_one_bias(ids, x, weights, params):
        frozen = jax.lax.stop_gradient(params) | {"up_bias": params["up_bias"]}
        return borrowing("swiglu", ids, x, weights, frozen)

    arrays = draw("swiglu", jnp.bfloat16)
    with ranks(1):
        actual, wanted = (
            run(train_one_bias, *arrays),
            run(functools.partial(borrowing, "swiglu"), *arrays),
        )
    assert_same((actual[:3], actual[3]["up_bias"]), (wanted[:3], wanted[3]["up_bias"]))
    assert "jax_ep_grouped_weights" not in lower_for_hopper(monkeypatch, train_one_bias, arrays)


@pytest.mark.parametrize("activation", KERNELS)
def test_each_kernel_runs_twice_and_writes_into_its_first_results(activation, monkeypatch):
    function = functools.partial(borrowing, activation)
    text = lower_for_hopper(monkeypatch, function, draw(activation, jnp.bfloat16))
    calls = re.findall(r"(%\w+):(\d) = \S+ @jax_ep_grouped_(\w+)\((.*?)\)(.*)", text)
    assert sorted(call[2] for call in calls) == sorted(KERNELS[activation].split() * 2)
    calls = [call for call in calls if call[2] != "weights"]
    barriers = re.findall(r"(%\w+)(:\d+)? = stablehlo.optimization_barrier (.*?) :", text)
    for (first, count, *_), (*_, operands, rest) in zip(calls[::2], calls[1::2], strict=True):
        aliases = re.findall(r"output_tuple_indices = \[(\d)\], operand_index = (\d+)", rest)
        taken = {int(result): operands.split(", ")[int(operand)] for result, operand in aliases}
        # In a loop, XLA would fuse the calls with slices and drop the aliasing, but for barriers.
        assert {x.split("#")[0] for x in operands.split(", ")} <= {name for name, *_ in barriers}
        for name, is_tuple, sources in reversed(barriers):
            passed = {
                f"{name}#{i}" if is_tuple else name: x for i, x in enumerate(sources.split(", "))
            }
            taken = {result: passed.get(x, x) for result, x in taken.items()}
        assert taken == {result: f"{first}#{result}" for result in range(1, int(count))}
    assert not re.search(r"stablehlo.concatenate .*x(40x24|24x40)x", text)


@may_fall_back
@pytest.mark.parametrize("compute_dtype", [None, pytest.param(FP8, marks=pytest.mark.full)])
def test_given_rows_take_the_place_of_the_forward_dispatch(compute_dtype):
    ids, x, weights, params, _ = draw("relu2", jnp.bfloat16, biases=())

    @on_one_rank
    def both(plan, x, weights, params):
        serve = functools.partial(mlp.serve, "relu2", plan, compute_dtype=compute_dtype)
        rows = (jax_ep.dispatch_fp8 if compute_dtype else jax_ep.dispatch)(x, plan)
        # Only the rows can give this result, and only `x` this gradient.
        given, pull = jax.vjp(lambda x: serve(x, weights, params, rows=rows), 0 * x)
        usual, pull_usual = jax.vjp(lambda x: serve(x, weights, params), x)
        return (given, pull(x)), (usual, pull_usual(x))

    with ranks(1):
        actual, wanted = jax.jit(both)(ids, x, weights, params)
    assert all(np.float32(array).any() for array in jax.tree.leaves(wanted))
    assert_same(actual, wanted)
