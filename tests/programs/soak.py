"""Mixes all operations, with fresh data and random delays, and checks every result exactly.

Usage: python -m tests.programs.soak OPERATIONS [--host-kernels]
"""

import argparse
import dataclasses
import functools
import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

import jax_ep
from jax_ep import launch
from tests import host_kernels
from tests.harness import Ranks, in_step

LOCAL_EXPERTS, MOST_STEPS_PER_CALL = 3, 40


@dataclasses.dataclass(frozen=True)
class Layer:
    tokens: int
    hidden: int
    top_k: int
    wire_dtype: object = None
    low_latency: bool = False

    @property
    def num_operations(self):
        """Dispatch, combine and their backward passes, and a plan unless dispatch makes it."""
        return 4 if self.low_latency else 5


# Their staging areas overlap in different ways.
LAYERS = [
    Layer(tokens=7, hidden=2048, top_k=8, low_latency=True),
    Layer(tokens=300, hidden=136, top_k=2),
    Layer(tokens=33, hidden=1024, top_k=4, wire_dtype=jnp.float8_e4m3fn),
]


def count_errors(ranks, layer, key):
    """One forward and backward pass, against what needs no exchange to know.

    All values are integers so small that neither FP8 nor a bfloat16 sum changes them.
    """
    num_experts = LOCAL_EXPERTS * ranks.size
    keys = jax.random.split(key, 4)
    ids = jax.random.randint(keys[0], (layer.tokens, layer.top_k), -1, num_experts)
    weights = jax.random.randint(keys[1], ids.shape, -2, 3).astype(jnp.float32)
    x, g = jax.random.randint(keys[2], (2, layer.tokens, layer.hidden), -2, 3).astype(jnp.bfloat16)
    # The loop leaves x as it is, but XLA cannot know that.
    delay = jnp.maximum(jax.random.randint(keys[3], (), -30, 6), 0)
    x = lax.fori_loop(0, 2 * delay, lambda _, x: x[::-1], x)

    def gain(expert):
        return (expert >= 0) * (1 + expert % 3) * (1 - 2 * (expert % 2))

    def forward(x, weights):
        if layer.low_latency:
            rows, plan = ranks.low_latency_dispatch(x, ids, num_experts)
        else:
            plan = ranks.plan(ids, num_experts)
            rows = jax_ep.dispatch(x, plan, wire_dtype=layer.wire_dtype)
        local = (jnp.arange(plan.capacity)[:, None] >= jnp.cumsum(plan.group_sizes)).sum(axis=1)
        rows = rows * gain(lax.axis_index("ep") * LOCAL_EXPERTS + local)[:, None].astype(x.dtype)
        combine = jax_ep.low_latency_combine if layer.low_latency else jax_ep.combine
        return combine(rows, plan, weights)

    y, undo = jax.vjp(forward, x, weights)
    factors = (weights * gain(ids)).sum(axis=1, keepdims=True)
    dots = (x.astype(jnp.float32) * g).sum(axis=1, keepdims=True)
    pairs = zip((y, *undo(g)), (x * factors, g * factors, dots * gain(ids)), strict=True)
    return sum((actual != wanted).sum() for actual, wanted in pairs)


def run_steps(ranks, layer, seed, num_steps):
    def step(index, errors):
        return errors + count_errors(ranks, layer, jax.random.fold_in(jax.random.key(seed), index))

    return lax.fori_loop(0, num_steps, step, 0 * seed)


def soak(ranks, num_operations):
    """Returns how many operations ran, and how many wrong values this process has seen."""
    programs = [jax.jit(ranks.shard(functools.partial(run_steps, ranks, x))) for x in LAYERS]
    order, delays = np.random.default_rng(0), np.random.default_rng(os.getpid())
    results, done = [], 0
    while done < num_operations:
        # A short run takes each layer in turn.
        index = order.integers(len(LAYERS)) if len(results) >= len(LAYERS) else len(results)
        num_steps = order.integers(1, np.clip(num_operations // 50, 2, MOST_STEPS_PER_CALL))
        seeds = len(results) * ranks.size + np.arange(ranks.size)
        time.sleep(delays.choice([0, 0, 0.002]))
        arguments = map(ranks.place, (seeds, np.full(ranks.size, num_steps)))
        results.append(in_step(programs[index](*arguments)))
        done += num_steps * LAYERS[index].num_operations
    errors = sum(int(shard.data[0]) for result in results for shard in result.addressable_shards)
    jax_ep.check()
    return done, errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", type=int)
    parser.add_argument("--host-kernels", action="store_true")
    arguments = parser.parse_args()
    if arguments.host_kernels:
        host_kernels.install(host_kernels.HostProcesses)
    if not launch.join():
        jax.config.update("jax_num_cpu_devices", 8)
    jax_ep.initialize()
    ranks = Ranks("cuda", Mesh(np.array(jax.devices()), ("ep",)))
    done, errors = soak(ranks, arguments.operations)
    print(f"{done} operations, {errors} wrong values")
    return errors > 0


if __name__ == "__main__":
    sys.exit(main())
