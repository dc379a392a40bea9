"""Decodes with 60 experts on any number of ranks, and moves them as the traffic changes.

    python -m examples.rebalance               # 8 CPU devices, or the GPUs
    python -m examples.rebalance --processes 2

The model is random. Each topic favours other experts. The placement is an ordinary argument, so
the decoding loop and the move are each compiled once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

import jax_ep
from examples import jobs

NUM_EXPERTS, HIDDEN, WIDTH, TOP_K, FURTHER_SLOTS = 60, 64, 32, 4, 8
SEQUENCES_PER_RANK, STEPS, NUM_TOPICS = 32, 8, 3

Params = dict[str, Array]


@jax.jit
def decode(
    params: Params, slots: Array, router: Array, topic: Array, x: Array
) -> tuple[Array, jax_ep.Load]:
    """Returns the first step's outputs, and the load of all steps."""

    def step(x: Array, _: None) -> tuple[Array, tuple[Array, jax_ep.Load]]:
        expert_ids, weights = jax_ep.route(x @ router + topic, TOP_K)
        y, load = jax_ep.moe_mlp(
            x,
            expert_ids,
            weights,
            params,
            num_experts=NUM_EXPERTS,
            axis_name="ep",
            slots=slots,
            return_load=True,
        )
        return (x + y) * lax.rsqrt(jnp.mean((x + y) ** 2, axis=1, keepdims=True)), (y, load)

    outputs, loads = lax.scan(step, x, length=STEPS)[1]
    return outputs[0], jax.tree.map(lambda counts: counts.sum(axis=0), loads)


@jax.jit
def move(params: Params, slots: Array, previous: Array) -> Params:
    return jax_ep.move_experts(params, slots, axis_name="ep", previous=previous)


def run() -> bool:
    """Returns whether every placement gave the same outputs, up to rounding."""
    random, num_ranks = np.random.default_rng(0), jax.device_count()
    num_slots = NUM_EXPERTS + FURTHER_SLOTS + -(NUM_EXPERTS + FURTHER_SLOTS) % num_ranks
    layout = {"num_ranks": num_ranks, "num_slots": num_slots}

    def normal(*shape: int, scale: float) -> np.ndarray:
        return (scale * random.standard_normal(shape)).astype(jnp.bfloat16)

    sides = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    experts = {key: normal(NUM_EXPERTS, *s, scale=s[0] ** -0.5) for key, s in sides.items()}
    router = normal(HIDDEN, NUM_EXPERTS, scale=HIDDEN**-0.5)
    x = jax.device_put(normal(num_ranks * SEQUENCES_PER_RANK, HIDDEN, scale=1), P("ep"))
    slots = jax_ep.place_experts(np.ones(NUM_EXPERTS), **layout)
    params = jax_ep.move_experts(experts, slots, axis_name="ep")

    jobs.say(f"{NUM_EXPERTS} experts in {num_slots} slots, on {jobs.describe_devices()}")
    errors = []
    for index in range(NUM_TOPICS):
        topic = normal(NUM_EXPERTS, scale=0.7)
        y, before = jax.block_until_ready(decode(params, slots, router, topic, x))
        previous, slots = (
            slots,
            jax_ep.place_experts(before.expert_counts, **layout, previous=slots),
        )
        params = jax.block_until_ready(move(params, slots, previous))
        again, after = decode(params, slots, router, topic, x)
        errors.append(float(jnp.abs(again - y).max() / jnp.abs(y).max()))
        jax_ep.check()
        imbalances = [float(x.rank_rows.max() / x.rank_rows.mean()) for x in (before, after)]
        jobs.say(
            f"topic {index + 1}: busiest rank {imbalances[0]:.2f} x the mean, and "
            f"{imbalances[1]:.2f} after changing {np.sum(slots != previous)} slots"
        )
    jobs.say(f"largest change in an output: {max(errors):.1%} of the largest output")
    return all(error < 0.02 for error in errors)


def main() -> int:
    parser = jobs.make_parser("examples.rebalance", __doc__, process_counts=range(1, 17))
    jobs.start("examples.rebalance", parser.parse_args().processes)
    return 0 if run() else 1


if __name__ == "__main__":
    raise SystemExit(main())
