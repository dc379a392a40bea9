"""Many operations in a row, and under different settings."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ep
from tests.harness import (
    Ranks,
    assert_close,
    assert_same_bits,
    check_all_passes,
    draw_bits,
    draw_ids,
    draw_integers,
    in_step,
)
from tests.reference import Reference, quantize


def test_three_plans_outstanding_and_finished_out_of_order(backend):
    ranks = Ranks.all(backend)
    random = np.random.default_rng(0)
    ids = [draw_ids(random, ranks, 9, 2, ranks.size) for _ in "ABC"]
    xs = [draw_integers(random, (ranks.size, 9, 256), largest=100) for _ in "ABC"]

    def interleave(ids, xs):
        plans = [ranks.plan(one, ranks.size) for one in ids]
        rows = [jax_ep.dispatch(x, plan) for x, plan in zip(xs, plans, strict=True)]
        ys = [None] * 3
        for index in (1, 0, 2):
            ys[index] = jax_ep.combine(rows[index], plans[index])
            ys, rows = jax.lax.optimization_barrier((ys, rows))
        return ys

    wanted = [x * (one >= 0).sum(axis=2, keepdims=True) for one, x in zip(ids, xs, strict=True)]
    assert_close(ranks.run(interleave, ids, xs), wanted)


@pytest.mark.parametrize("low_latency", [False, True])
def test_alternating_shapes_with_ranks_delayed_at_random(backend, low_latency):
    ranks = Ranks.all(backend)
    num_experts = 2 * ranks.size
    random, delays = np.random.default_rng(0), np.random.default_rng(os.getpid())

    # Quantised once, since NumPy is slow at it. Rolling the tokens makes each payload differ.
    wide = random.standard_normal((ranks.size, 128, 7168), np.float32).astype(jnp.bfloat16)
    quantized, placed = quantize(wide), ranks.place(wide)

    @jax.jit
    @ranks.shard
    def send(ids, x, shift):
        # As integers, because some versions of XLA change a NaN's bits when they roll bfloat16.
        fp8, x = len(x) > 3, jnp.roll(x.view(jnp.uint16), shift, axis=0).view(x.dtype)
        if low_latency:
            return ranks.low_latency_dispatch(x, ids, num_experts, fp8=fp8, capacity=len(x) + 5)[0]
        plan = ranks.plan(ids, num_experts, capacity=len(x) + 5)
        return jax_ep.dispatch_fp8(x, plan) if fp8 else jax_ep.dispatch(x, plan)

    results, cases = [], []
    for step in range(100 if backend == "cuda" else 6):
        narrow = draw_bits(random, (ranks.size, 3, 256), jnp.bfloat16)
        for x, sent in [(placed, quantized), (ranks.place(narrow), [narrow])]:
            ids = draw_ids(random, ranks, x.shape[1], 1, num_experts)
            time.sleep(delays.choice([0, 0, 0, 0.003]))
            results.append(
                in_step(send(ranks.place(ids), x, ranks.place(np.full(ranks.size, step))))
            )
            cases.append((ids, sent, step))
    for rows, (ids, sent, step) in zip(results, cases, strict=True):
        reference = Reference(ids, num_experts, capacity=ids.shape[1] + 5)
        assert_same_bits(rows, [reference.dispatch(np.roll(x, step, axis=1)) for x in sent])


def inexact_passes(ranks):
    """A function whose sums depend on their order, and its arguments."""
    random = np.random.default_rng(0)
    ids = draw_ids(random, ranks, 37, 8, 4 * ranks.size)
    x = random.standard_normal((ranks.size, 37, 2880)).astype(jnp.bfloat16)
    weights = random.random(ids.shape, np.float32)

    def passes(ids, x, weights):
        plan = ranks.plan(ids, 4 * ranks.size, capacity_factor=1.5)
        y, undo = jax.vjp(
            lambda x, w: jax_ep.combine(jax_ep.dispatch(x, plan), plan, w), x, weights
        )
        return y, undo(y)

    return jax.jit(ranks.shard(passes)), jax.tree.map(ranks.place, (ids, x, weights))


def test_every_run_gives_the_same_bits(backend):
    passes, arguments = inexact_passes(Ranks.all(backend))
    first = in_step(passes(*arguments))
    for _ in range(100 if backend == "cuda" else 5):
        assert_same_bits(passes(*arguments), first)


def test_settings_change_no_bit(backend, configure):
    if backend != "cuda":
        pytest.skip("the settings are for the kernels")
    passes, arguments = inexact_passes(Ranks.all(backend))
    wanted = passes(*arguments)
    for chunk_tokens, num_sms in [(1, 1), (3, 2), (4, 3), (1000, 1), (1, 10_000), (36, 5), (38, 2)]:
        configure(chunk_tokens=chunk_tokens, num_sms=num_sms)
        assert f"chunk_tokens = {chunk_tokens} " in passes.lower(*arguments).as_text()
        assert_same_bits(passes(*arguments), wanted)


@pytest.mark.parametrize("num_tokens", [1, 15, 17, 4095])
def test_token_counts_around_a_chunk(backend, configure, num_tokens):
    configure(chunk_tokens=16)
    ranks = Ranks.all(backend)
    ids = draw_ids(np.random.default_rng(0), ranks, num_tokens, 2, 2 * ranks.size)
    check_all_passes(ranks, ids, 2 * ranks.size, hidden=128, capacity=3 * num_tokens)


def test_a_thousand_experts_on_two_blocks(backend, configure):
    configure(num_sms=2)
    ranks = Ranks.all(backend)
    num_experts = 1024 + -1024 % ranks.size
    ids = draw_ids(np.random.default_rng(0), ranks, 300, 8, num_experts)
    check_all_passes(ranks, ids, num_experts, alignment=4)


def test_a_small_workspace_takes_several_passes_and_a_tiny_one_is_refused(backend):
    ranks = Ranks.all(backend)
    if backend != "cuda" or ranks.size == 1:
        pytest.skip("only the kernels of several ranks have a workspace")
    ids = draw_ids(np.random.default_rng(0), ranks, 2500, 2, ranks.size)
    jax_ep.shutdown()
    try:
        jax_ep.initialize(jax_ep.Config(workspace_bytes="1.5 MiB"))
        check_all_passes(ranks, ids, ranks.size, hidden=256, low_latency=False, capacity=6000)
        with pytest.raises(ValueError, match="low_latency_dispatch of 2500 tokens needs at least"):
            check_all_passes(ranks, ids, ranks.size, hidden=256, capacity=6000)
        with pytest.raises(ValueError, match=r"needs at least \d+ bytes.*JAX_EP_WORKSPACE_BYTES"):
            check_all_passes(ranks, ids[:, :200], ranks.size, hidden=2048, capacity=500)
    finally:
        jax_ep.shutdown()
        jax_ep.initialize()
    check_all_passes(ranks, ids[:, :200], ranks.size, hidden=2048, capacity=500)
