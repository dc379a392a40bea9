"""One process of a job that goes wrong. Prints what it was told, for test_jobs.py to read."""

import os
import signal
import sys
import time

import jax
import numpy as np

import jax_ep
from jax_ep import launch
from jax_ep.runtime import rendezvous
from tests.harness import Ranks, assert_close, check_all_passes, draw_ids

TIMEOUT_S = 3


def compile_layer(backend, num_tokens=4, hidden=256):
    """Returns a function that runs a layer. Command buffers replay it on a GPU."""
    ranks = Ranks.all(backend)

    def layer(ids, x):
        plan = ranks.plan(ids, ranks.size)
        return jax_ep.combine(jax_ep.dispatch(x, plan), plan)

    ids = np.broadcast_to(
        np.arange(ranks.size, dtype=np.int32), (ranks.size, num_tokens, ranks.size)
    )
    arguments = ranks.place(ids), ranks.place(np.ones((ranks.size, num_tokens, hidden), np.float32))
    options = {"xla_gpu_graph_min_graph_size": 1} if backend == "cuda" else {}
    compiled = jax.jit(ranks.shard(layer)).lower(*arguments).compile(options)
    return lambda: jax.block_until_ready(compiled(*arguments))


def say(label, action):
    try:
        action()
        print(f"{label}: no error", flush=True)
    except (jax_ep.CommunicationError, jax.errors.JaxRuntimeError, ValueError) as error:
        print(f"{label}: {type(error).__name__}: {' '.join(str(error).split())}", flush=True)


def show_poison(result):
    print("poisoned:", np.isnan(result.addressable_data(0)).all(), flush=True)


def other_settings(_):
    config = jax_ep.Config(chunk_tokens=4 + 4 * jax.process_index())
    say("initialize", lambda: jax_ep.initialize(config))


def absent_from_initialize(_):
    if jax.process_index() != 1:
        say("initialize", lambda: jax_ep.initialize(jax_ep.Config(timeout_s=1)))


def other_shapes(backend, **shape):
    jax_ep.initialize()
    layer = compile_layer(backend, **(shape if jax.process_index() == 1 else {}))
    say("layer", lambda: show_poison(layer()))
    say("check", jax_ep.check)


def jit_moe(backend):
    """The same result in two rounds, and through `jit`, which launches in another way."""
    ranks = Ranks.all(backend)

    def layer(ids, x):
        where = {"num_experts": ranks.size, "axis_name": "ep", "backend": backend}
        return jax_ep.moe(x, ids, None, lambda _, rows, __: rows, (), **where, capacity_factor=2)

    ids = np.zeros((ranks.size, 4, ranks.size), np.int32)
    arguments = ranks.place(ids), ranks.place(np.ones((ranks.size, 4, 256), np.float32))
    jitted = jax.jit(ranks.shard(layer))
    jitted.lower(*arguments).compile()
    return lambda: jax.block_until_ready(jitted(*arguments))


def rank_2_stops(backend, stop, make_layer=compile_layer):
    jax_ep.initialize()
    jax_ep.initialize(jax_ep.Config(timeout_s=TIMEOUT_S))
    layer = make_layer(backend)
    rendezvous.all_gather("a barrier, since compiling takes a while", None, timeout_s=60)
    for _ in range(5):
        assert_close(layer(), np.full((4, 4, 256), 4))
    if jax.process_index() == 2:
        return stop()
    start = time.monotonic()
    say("layer", lambda: show_poison(layer()))
    print("in time:", time.monotonic() - start < 5 * TIMEOUT_S, flush=True)
    say("check", jax_ep.check)
    say("next", layer)
    say("shutdown", jax_ep.shutdown)


def swapped_layers(backend):
    """Two independent layers of one shape, which process 1 runs in the other order."""
    jax_ep.initialize()
    ranks = Ranks.all(backend)
    layer = jax.jit(lambda ids, x: jax_ep.dispatch(x, ranks.plan(ids, ranks.size)))

    def both(ids, x, order):
        steps = [lambda y, i=i: y + layer(ids + i, x) for i in range(2)]
        zeros = 0 * x.repeat(ranks.size, axis=0)
        return jax.lax.scan(lambda y, i: (jax.lax.switch(i, steps, y), None), zeros, order)[0]

    arrays = (
        np.zeros((2, 4, 1), np.int32),
        np.ones((2, 4, 8), np.float32),
        np.int32([[0, 1], [1, 0]]),
    )
    say("layer", lambda: show_poison(jax.block_until_ready(ranks.run(both, *arrays))))
    say("check", jax_ep.check)


def rank_2_is_slow(backend):
    jax_ep.initialize()
    layer = compile_layer(backend)
    layer()
    jax_ep.stats(reset=True)
    rendezvous.all_gather("a barrier", None, timeout_s=60)
    time.sleep(2 * (jax.process_index() == 2))
    layer()
    stats = jax_ep.stats(reset=True)
    print("latest:", stats.late_s.argmax(), stats.wait_s.max() > 1, flush=True)
    print("tokens:", stats.expert_tokens.tolist(), "then", jax_ep.stats().expert_tokens.sum())


def too_large_a_domain(backend):
    say("initialize", lambda: jax_ep.initialize(jax_ep.Config(ranks_per_nvlink_domain=3)))
    restart(backend)


def stale_program(backend):
    jax_ep.initialize()
    layer = compile_layer(backend)
    for _ in range(5):
        layer()
    jax_ep.shutdown()
    say("layer", layer)
    say("check", jax_ep.check)


def restart(backend):
    for _ in range(2):
        jax_ep.initialize()
        assert_close(compile_layer(backend)(), np.full((2, 4, 256), 2))
        jax_ep.shutdown()


def persistent_cache(backend):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax_ep.initialize(jax_ep.Config(timeout_s=20))
    jax.jit(lambda: 1)()  # Shows that the cache is on, also where JAX stores no callbacks in it.
    ranks = Ranks.all(backend)
    for _ in range(2):
        check_all_passes(ranks, draw_ids(np.random.default_rng(0), ranks, 5, 2, 4), 4)
        jax.clear_caches()


SCENARIOS = {
    "other_settings": other_settings,
    "absent_from_initialize": absent_from_initialize,
    "other_tokens": lambda backend: other_shapes(backend, num_tokens=5),
    "other_hidden": lambda backend: other_shapes(backend, hidden=128),
    "never_calls": lambda backend: rank_2_stops(backend, lambda: None),
    "never_calls_moe": lambda backend: rank_2_stops(backend, lambda: None, jit_moe),
    "swapped_layers": swapped_layers,
    "killed": lambda backend: rank_2_stops(backend, lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "slow": rank_2_is_slow,
    "too_large_a_domain": too_large_a_domain,
    "stale_program": stale_program,
    "restart": restart,
    "persistent_cache": persistent_cache,
}

if __name__ == "__main__":
    launch.join(heartbeat_timeout_seconds=15)
    SCENARIOS[sys.argv[1]]("cuda" if jax.default_backend() == "gpu" else "xla")
