"""One of four processes, which lose two of their number. Without a GPU, the arguments name the
host kernels' library and a file for the workspaces."""

import os
import signal
import sys
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ep
from examples import survive
from jax_ep import launch
from jax_ep.runtime import rendezvous, transport
from tests import host_kernels
from tests.harness import Ranks, draw_ids, draw_integers, place

NUM_RANKS, NUM_EXPERTS, TOKENS, HIDDEN, TIMEOUT_S = 4, 8, 12, 16, 3
KILLED, LATE = 2, 1


class Job:
    """Small integers, so that every result is exact."""

    def __init__(self):
        random, self.ranks = np.random.default_rng(0), Ranks.all("cuda")
        self.rank, self.live = jax.process_index(), np.ones(NUM_RANKS, bool)
        self.ids = draw_ids(random, self.ranks, TOKENS, 3, NUM_EXPERTS)
        self.x = draw_integers(random, (NUM_RANKS, TOKENS, HIDDEN), np.float16, largest=1)
        shape = (2, NUM_EXPERTS, HIDDEN, HIDDEN)
        self.up, self.down = draw_integers(random, shape, np.float16, 1) * (
            random.random(shape) < 0.3
        )
        self.slots = np.int32([0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7, 6, 7, 0, 1])
        stacks = {"up": self.up[self.slots], "down": self.down[self.slots]}
        self.params = {key: place(w, self.ranks.mesh, P("ep")) for key, w in stacks.items()}
        self.tokens = self.ranks.place(self.ids), self.ranks.place(self.x)

        def compile_for(function, specs, *arguments):
            mapped = jax.shard_map(
                function, mesh=self.ranks.mesh, in_specs=specs, out_specs=P("ep")
            )
            return jax.jit(mapped).lower(*arguments).compile()

        slots, each = self.whole(self.slots), P("ep")
        self.step = compile_for(layers, (each, each, each, P()), *self.tokens, self.params, slots)
        self.move = compile_for(move, (each, P(), P()), self.params, slots, slots)
        make_plan = self.ranks.shard(lambda ids: self.ranks.plan(ids, NUM_EXPERTS))
        make_plan = jax.jit(make_plan).lower(self.tokens[0]).compile()
        use_plan = self.ranks.shard(there_and_back)
        plan_type = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding),
            make_plan.out_info,
        )
        self.use_plan = jax.jit(use_plan).lower(self.tokens[1], plan_type).compile()
        rendezvous.all_gather("a barrier, since compiling takes a while", None, timeout_s=120)
        self.old_plan = make_plan(self.tokens[0])

    def whole(self, array):
        return place(array, self.ranks.mesh, P())

    def run(self):
        results = self.step(*self.tokens, self.params, self.whole(self.slots))
        return [np.asarray(array.addressable_data(0))[0] for array in results]

    def check(self, is_whole):
        """Without their replicas, the experts of lost ranks add zero."""
        scaled, num_invalid, mlp, rounds, counts = self.run()
        ids, x = self.ids[self.rank], np.float32(self.x[self.rank])
        owners = ids // (NUM_EXPERTS // NUM_RANKS)
        is_served = (ids >= 0) & self.live[owners]
        np.testing.assert_array_equal(scaled, x * (is_served * (owners + 1)).sum(1, keepdims=True))
        assert num_invalid == np.sum((ids >= 0) & ~is_served)
        routed = self.ids[self.live]
        np.testing.assert_array_equal(counts, np.bincount(routed[routed >= 0], None, NUM_EXPERTS))
        inner = np.maximum(np.einsum("th,tkhf->tkf", x, self.up[ids]), 0) ** 2
        wanted = np.einsum("tk,tkf,tkfh->th", ids >= 0, inner, self.down[ids])
        np.testing.assert_array_equal(rounds, mlp)
        assert np.isfinite(mlp).all() and np.array_equal(mlp, wanted) == is_whole

    def survive(self, lost):
        scaled, _, mlp, rounds, _ = self.run()
        assert all(np.isnan(y).all() for y in (scaled, mlp, rounds))
        self.live[lost] = False
        np.testing.assert_array_equal(jax_ep.live_ranks(), self.live)
        self.check(is_whole=False)
        for result in self.use_plan(self.tokens[1], self.old_plan):
            assert np.isnan(result.addressable_data(0)).all()

    def replace(self, slots):
        placements = self.whole(np.int32(slots)), self.whole(self.slots)
        self.params, gradients = self.move(self.params, *placements)
        assert np.isfinite(gradients["up"].addressable_data(0)).all()
        self.slots = np.int32(slots)


def layers(ids, x, params, slots):
    where = {"num_experts": NUM_EXPERTS, "axis_name": "ep", "backend": "cuda"}
    rows, plan = jax_ep.low_latency_dispatch(x[0], ids[0], **where)
    rows *= (jax.lax.axis_index("ep") + 1).astype(jnp.float16)
    where |= {"slots": slots, "activation": "relu2"}
    mlp = jax_ep.moe_mlp(x[0], ids[0], None, params, **where)
    rounds, load = jax_ep.moe_mlp(
        x[0], ids[0], None, params, capacity=24, return_load=True, **where
    )
    results = (
        jax_ep.low_latency_combine(rows, plan),
        plan.num_invalid,
        mlp,
        rounds,
        load.expert_counts,
    )
    return [array[None] for array in results]


def there_and_back(x, plan):
    rows = jax_ep.dispatch(x, plan)
    return rows, jax_ep.combine(jnp.ones_like(rows), plan)


def move(params, slots, previous):
    where = {"axis_name": "ep", "previous": previous, "backend": "cuda"}
    moved, undo = jax.vjp(lambda params: jax_ep.move_experts(params, slots, **where), params)
    return moved, *undo(moved)


def lose_two(delay_s):
    """One is killed. The other comes `delay_s` after the timeout, with an exchange to make."""
    jax_ep.initialize(jax_ep.Config(on_failure="continue", timeout_s=TIMEOUT_S))
    job = Job()
    job.check(is_whole=True)
    if job.rank == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    job.survive(KILLED)
    job.replace([0, 1, 2, 3, 2, 3, 4, 5, -1, -1, -1, -1, 6, 7, 4, 5])
    job.check(is_whole=True)
    if job.rank == LATE:
        time.sleep(TIMEOUT_S + delay_s)
        try:
            assert np.isnan(job.run()[0]).all()
            jax_ep.live_ranks()
        except (jax_ep.CommunicationError, jax.errors.JaxRuntimeError) as error:
            print("told:", error, flush=True)
        return
    job.survive(LATE)
    job.replace([0, 1, 2, 3, *[-1] * 8, 6, 7, 4, 5])
    for _ in range(20):
        job.check(is_whole=True)
        time.sleep(delay_s / 10)
    jax_ep.check()
    jax_ep.shutdown()
    print("survived", flush=True)
    time.sleep(TIMEOUT_S * (job.rank == 0))  # The coordinator must be the last to go.


def stop_at_once():
    """Nothing asks who is left, and the queued work never ends, as with a collective of XLA's."""
    jax_ep.initialize(jax_ep.Config(on_failure="continue", timeout_s=1))
    ranks = Ranks.all("cuda")
    ids = ranks.place(np.zeros((NUM_RANKS, 1, 1), np.int32))
    count = jax.jit(ranks.shard(lambda ids: ranks.plan(ids, NUM_RANKS).num_invalid))
    count = count.lower(ids).compile()
    rendezvous.all_gather("a barrier, since compiling takes a while", None, timeout_s=120)
    if jax.process_index() == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    assert count(ids).addressable_data(0) == -1
    if jax.process_index() == 0:
        never_ready = types.SimpleNamespace(is_ready=lambda: False)
        with (
            mock.patch.object(transport, "_run_marker", lambda _: never_ready),
            pytest.raises(jax_ep.CommunicationError, match="has not ended in 10 s"),
        ):
            jax_ep.live_ranks()
    jax_ep.shutdown()
    print("survived", flush=True)


SCENARIOS = {
    "stop": stop_at_once,
    "late": lambda: lose_two(delay_s=2),
    "just_late": lambda: lose_two(delay_s=0.3),
    "example": lambda: sys.exit(not survive.run()),
}

if __name__ == "__main__":
    scenario, *paths = sys.argv[1:]
    if paths:
        host_kernels.install(lambda: host_kernels.SharedFile(paths[1]), paths[0])
    jax.config.update("jax_enable_recoverability", True)
    launch.join(heartbeat_timeout_seconds=10)
    jax_ep.initialize(jax_ep.Config(on_failure="continue"))
    SCENARIOS[scenario]()
