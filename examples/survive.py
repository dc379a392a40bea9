"""Keeps decoding when a process dies, and makes the model whole again without compiling.

    python -m examples.survive --processes 4

It needs a GPU, which the processes may share, but not under MPS. Every expert has copies on two
ranks. The last process vanishes after a few steps.
"""

import os
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from examples import jobs
from jax_ep import launch

NUM_EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS_PER_RANK = 12, 64, 32, 4, 32
NUM_STEPS, FATAL_STEP, TIMEOUT_S = 6, 3, 5

Params = dict[str, Array]


@jax.jit
def decode(params: Params, slots: Array, router: Array, x: Array) -> Array:
    """It has no collective of XLA's, which would wait for the dead process for ever."""
    expert_ids, weights = jax_ep.route(x @ router, TOP_K)
    where: dict[str, Any] = {"num_experts": NUM_EXPERTS, "axis_name": "ep", "slots": slots}
    return jax_ep.moe_mlp(x, expert_ids, weights, params, **where)


@jax.jit
def move(params: Params, slots: Array, previous: Array) -> Params:
    return jax_ep.move_experts(params, slots, axis_name="ep", previous=previous)


def run() -> bool:
    """Returns whether every step gave the same outputs, up to rounding."""
    random, num_ranks = np.random.default_rng(0), jax.device_count()
    mesh = jax.make_mesh((num_ranks,), ("ep",))
    jax.set_mesh(mesh)

    def put(array: Any, *spec: str) -> Array:
        """Unlike `jax.device_put`, it asks no other process."""
        sharding = NamedSharding(mesh, P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def normal(*shape: int, scale: float) -> np.ndarray:
        return (scale * random.standard_normal(shape)).astype(jnp.bfloat16)

    sides = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    experts = {key: normal(NUM_EXPERTS, *s, scale=s[0] ** -0.5) for key, s in sides.items()}
    router = put(normal(HIDDEN, NUM_EXPERTS, scale=HIDDEN**-0.5))
    x = put(normal(num_ranks * TOKENS_PER_RANK, HIDDEN, scale=1), "ep")
    layout: dict[str, Any] = {"num_ranks": num_ranks, "num_slots": 2 * NUM_EXPERTS}
    loads = np.ones(NUM_EXPERTS)
    slots = jax_ep.place_experts(loads, **layout)
    params = {key: put(w[slots], "ep") for key, w in experts.items()}

    # A process that is still compiling would seem dead, and compiling can involve all processes.
    jax_ep.initialize(jax_ep.Config(on_failure="continue", timeout_s=TIMEOUT_S))
    step = decode.lower(params, put(slots), router, x).compile()
    mend = move.lower(params, put(slots), put(slots)).compile()
    multihost_utils.sync_global_devices("compiled")

    live, outputs = jax_ep.live_ranks(), []
    for index in range(1, NUM_STEPS + 1):
        if index == FATAL_STEP and jax.process_index() == num_ranks - 1:
            os._exit(0)
        y = np.float32(step(params, put(slots), router, x).addressable_data(0))
        if not np.array_equal(now := jax_ep.live_ranks(), live):
            jobs.say(f"step {index}: lost process {np.flatnonzero(live & ~now)}, so it is repeated")
            live, previous = now, slots
            slots = jax_ep.place_experts(loads, **layout, previous=previous, live=live)
            params = mend(params, put(slots), put(previous))
            y = np.float32(step(params, put(slots), router, x).addressable_data(0))
        outputs.append(y)
    error = np.abs(np.stack(outputs) - outputs[0]).max() / np.abs(outputs[0]).max()
    jobs.say(f"{live.sum()} of {num_ranks} ranks left; largest change in an output: {error:.1%}")
    if jax.process_index() == 0:  # The others abort if the coordinator has gone when they exit.
        time.sleep(TIMEOUT_S)
    return bool(error < 0.02)


def main() -> int:
    parser = jobs.make_parser("examples.survive", __doc__, process_counts=(2, 3, 4))
    num_processes = parser.parse_args().processes or 4
    # Otherwise JAX's coordinator ends all processes when one dies. Process 0 must stay alive.
    jax.config.update("jax_enable_recoverability", True)
    if launch.join():
        jax_ep.initialize(jax_ep.Config(on_failure="continue"))
        return 0 if run() else 1
    if not (num_gpus := launch.count_gpus()):
        parser.error("only the kernels can go on without a rank, and JAX finds no GPU")
    command = [sys.executable, "-m", "examples.survive"]
    return int(any(launch.run(command, num_processes, num_gpus=num_gpus)))


if __name__ == "__main__":
    raise SystemExit(main())
