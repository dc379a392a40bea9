"""Runs per-rank functions on whatever devices the job has, and checks this process's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep
from tests.reference import Reference


def place(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def find_neighbours(mesh):
    """bool [R, R]: whether two ranks along "ep" share an NVLink domain in every group."""
    if jax.process_count() > 1:
        members = np.vectorize(lambda device: device.process_index)(mesh.devices)
    else:
        members = np.vectorize(jax.devices().index)(mesh.devices)
    labels = np.zeros_like(members)
    for label, domain in enumerate(jax_ep.nvlink_domains() or ()):
        labels[np.isin(members, domain)] = label
    labels = np.moveaxis(labels, mesh.axis_names.index("ep"), -1).reshape(-1, mesh.shape["ep"])
    return (labels[:, :, None] == labels[:, None]).all(axis=0)


class Ranks:
    """A group of ranks on `axis_name`. The mesh's other axes repeat the same work."""

    def __init__(self, backend, mesh, axis_name="ep"):
        self.backend, self.mesh, self.axis_name = backend, mesh, axis_name
        self.size = int(np.prod([mesh.shape[name] for name in np.atleast_1d(axis_name)]))

    @classmethod
    def all(cls, backend):
        return cls.exactly(jax.device_count(), backend)

    @classmethod
    def exactly(cls, size, backend):
        """Skips the test unless the job can form such groups."""
        devices = jax.devices()[:size] if jax.process_count() == 1 else jax.devices()
        if len(devices) % size != 0:
            pytest.skip(f"needs a multiple of {size} devices")
        return cls(backend, Mesh(np.reshape(devices, (-1, size)), ("data", "ep")))

    def plan(self, ids, num_experts, **options):
        return jax_ep.plan(
            ids, num_experts=num_experts, axis_name=self.axis_name, backend=self.backend, **options
        )

    def low_latency_dispatch(self, x, ids, num_experts, **options):
        where = {"axis_name": self.axis_name, "backend": self.backend}
        return jax_ep.low_latency_dispatch(x, ids, num_experts=num_experts, **where, **options)

    def place(self, array):
        return place(array, self.mesh, P(self.axis_name))

    def shard(self, function, **options):
        """`function` sees one rank's arrays. The result takes and returns them stacked."""

        def on_stacks(*stacks):
            results = function(*jax.tree.map(lambda x: x[0], stacks))
            return jax.tree.map(lambda x: x[None], results)

        spec = P(self.axis_name)
        return jax.shard_map(on_stacks, mesh=self.mesh, in_specs=spec, out_specs=spec, **options)

    def run(self, function, *stacks, **options):
        return jax.jit(self.shard(function, **options))(*jax.tree.map(self.place, stacks))


def local_parts(actual, wanted):
    """Pairs each shard that this process holds with the same part of `wanted`."""
    jax.block_until_ready(actual)
    jax_ep.check(wait=False)
    for array, expected in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert array.shape == expected.shape
        if isinstance(expected, jax.Array):
            for ours, theirs in zip(
                array.addressable_shards, expected.addressable_shards, strict=True
            ):
                yield np.asarray(ours.data), np.asarray(theirs.data)
        else:
            for shard in array.addressable_shards:
                yield np.asarray(shard.data), np.asarray(expected)[shard.index]


def assert_same_bits(actual, wanted):
    for ours, theirs in local_parts(actual, wanted):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(
            np.frombuffer(ours.tobytes(), np.uint8), np.frombuffer(theirs.tobytes(), np.uint8)
        )


def assert_close(actual, wanted, tolerance=0):
    """Element by element, and by default exactly. No NaN is close to anything."""
    for ours, theirs in local_parts(actual, wanted):
        np.testing.assert_allclose(
            ours.astype(np.float64),
            theirs.astype(np.float64),
            tolerance,
            tolerance,
            equal_nan=False,
        )


def in_step(results):
    """XLA's CPU collectives can starve each other of threads when many programs are queued."""
    return jax.block_until_ready(results) if jax.default_backend() == "cpu" else results


def counts_of(plan):
    return plan.group_sizes, plan.expert_counts, plan.num_dropped, plan.num_invalid


def draw_ids(random, ranks, num_tokens, top_k, num_experts):
    """With repeats, and some that route nowhere."""
    ids = random.integers(0, num_experts, (ranks.size, num_tokens, top_k), np.int32)
    return np.where(random.random(ids.shape) < 0.1, np.int32(-1), ids)


def draw_integers(random, shape, dtype=np.float32, largest=3):
    """Small enough that sums of products are exact in every floating-point type."""
    return random.integers(-largest, largest + 1, shape, np.int8).astype(dtype)


def draw_bits(random, shape, dtype):
    """Any bit pattern, NaNs included."""
    if dtype == np.bool_:
        return random.random(shape) < 0.5
    data = random.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def check_all_passes(
    ranks, ids, num_experts, hidden=8, dtype=jnp.float32, seed=0, low_latency=True, **options
):
    """Runs plan, dispatch, combine and both backward passes, and compares each exactly.

    Whatever the operations must ignore is NaN. Returns the reference.
    """
    random = np.random.default_rng(seed)
    reference = Reference(ids, num_experts, **options)
    x = draw_integers(random, (*ids.shape[:2], hidden), dtype, largest=50)
    shape = (ranks.size, reference.capacity, hidden)
    rows = draw_integers(random, shape, dtype, largest=3 if ids.shape[2] <= 40 else 1)
    rows[~reference.is_real_row] = np.nan
    weights = np.where(reference.has_row, draw_integers(random, ids.shape, largest=2), np.nan)

    def passes(ids, x, rows, weights):
        plan = ranks.plan(ids, num_experts, **options)
        dispatched, undo_dispatch = jax.vjp(lambda x: jax_ep.dispatch(x, plan), x)
        moved = [(counts_of(plan), dispatched)]
        if low_latency and ranks.backend == "cuda":  # On the xla backend it is the same code.
            # Combine uses its plan, so that every table of it is checked.
            dispatched, plan = ranks.low_latency_dispatch(x, ids, num_experts, **options)
            moved.append((counts_of(plan), dispatched))
        combined, undo_combine = jax.vjp(lambda r, w: jax_ep.combine(r, plan, w), rows, weights)
        return moved, (combined, undo_dispatch(rows), undo_combine(x))

    moved, computed = ranks.run(passes, ids, x, rows, weights)
    assert_same_bits(moved, [(reference.counts, reference.dispatch(x))] * len(moved))
    assert [array.dtype for array in jax.tree.leaves(computed)] == [dtype] * 3 + [jnp.float32]
    wanted = reference.combine(rows, weights), reference.combine(rows)
    assert_close(computed, (*wanted, reference.combine_gradients(rows, weights, x)))
    return reference
