"""Cuts a layer's tokens into rounds whose rows fit the capacity.

A round serves the same span of tokens from every rank, and each of those tokens whole. So a token's
sum is never split, and a round moves no token that it does not serve. The ranks tell each other how
many rows each position brings them, and from that all work out the same spans.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep.backends.interface import LOST, UNROUTED, Layout
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.axes import allocate_like
from jax_ep.ops.plan import Plan, name_for_checkpoints


def least_capacity(layout: Layout, top_k: int) -> int:
    """Room for a token from each rank, and for enough rows that padding is not all of a round."""
    least = layout.most_padding + max(layout.num_ranks * top_k, layout.most_padding // 2)
    return least + -least % layout.alignment


@dataclasses.dataclass(frozen=True)
class Cuts:
    """One rank's view of the rounds. With one round, the last two fields may hold anything.

    Attributes:
        first: The plan of the first round.
        count: The number of rounds, the same on all ranks.
        expert_counts: [R, E / R]. The rows of each rank's experts, in all rounds together.
        whole: The plan of all tokens, with room for the worst case.
        bounds: Round i serves the tokens from `bounds[i]` to `bounds[i + 1]`. There are as many as
            the worst routing needs.
    """

    first: Plan
    count: Array
    expert_counts: Array
    whole: Plan
    bounds: Array

    @property
    def most_rounds(self) -> int:
        return len(self.bounds) - 1

    def plan(self, index: Array) -> Plan:
        """A further round's. From `count` on, it is empty."""
        end = jnp.where(index < self.count, self.bounds[index + 1], 0)
        return narrow(self.whole, self.bounds[index], end, self.first.capacity)


def cut(whole: Plan, capacity: int) -> Cuts:
    """`capacity` is a multiple of the alignment, and at least `least_capacity`."""
    layout, (num_tokens, top_k) = whole._layout, whole._owners.shape
    room = capacity - layout.most_padding
    most_rounds = -(-num_tokens // (room // (layout.num_ranks * top_k)))

    def count_own_loads() -> Array:
        return jnp.sum(whole._entry_rows >= 0, axis=(0, 2), dtype=jnp.int32)

    heard, counts = None, whole.expert_counts[None]
    if layout.num_ranks > 1:
        message = jnp.concatenate([count_own_loads(), whole.expert_counts])
        heard = name_for_checkpoints(all_gather(message, layout))
        counts = heard[:, num_tokens:]
        # After a failure everything seems to fit, so the experts must be given no rows.
        sizes = jnp.where(counts[0, 0] < 0, 0, whole.group_sizes)
        whole = dataclasses.replace(whole, group_sizes=sizes)

    def in_one_round() -> tuple[Plan, Plan, Array]:
        first = dataclasses.replace(whole, _layout=dataclasses.replace(layout, capacity=capacity))
        bounds = allocate_like(counts, shape=(most_rounds + 1,))
        return first, jax.tree.map(allocate_like, whole), bounds

    def in_several_rounds() -> tuple[Plan, Plan, Array]:
        loads = count_own_loads()[None] if heard is None else heard[:, :num_tokens]
        bounds = _find_bounds(loads, room, most_rounds)
        # Clipping changes nothing. It makes this branch copy the tables, so the other need not.
        copy = jax.tree.map(lambda table: table.clip(LOST), whole)
        return narrow(whole, bounds[0], bounds[1], capacity), copy, bounds

    fits = jnp.sum(_padded(counts, layout), axis=1).max() <= capacity
    first, kept, bounds = lax.cond(fits, in_one_round, in_several_rounds)
    count = jnp.where(fits, 1, jnp.sum(bounds < num_tokens, dtype=jnp.int32))
    return Cuts(first, count, counts, kept, bounds)


def _find_bounds(loads: Array, room: int, most_rounds: int) -> Array:
    """Makes each round as long as it can be. `loads` is [R, T]: each position's rows on each rank.

    It emits no loop, at which the host would wait for a GPU.
    """
    num_tokens = loads.shape[1]
    before = jnp.cumsum(jnp.pad(loads, ((0, 0), (1, 0))), axis=1, dtype=jnp.int32)
    # For each start, a binary search for the end of its round.
    leaps = lax.iota(jnp.int32, num_tokens + 1)
    for bit in reversed(range(num_tokens.bit_length())):
        further = leaps + jnp.minimum(num_tokens - leaps, 1 << bit)
        leaps = jnp.where((before[:, further] - before).max(axis=0) <= room, further, leaps)
    # Each step doubles the bounds that are known, and the rounds that a leap spans.
    bounds = jnp.zeros_like(leaps, shape=(1,))
    while len(bounds) <= most_rounds:
        bounds, leaps = jnp.concatenate([bounds, leaps[bounds]]), leaps[leaps]
    return bounds[: most_rounds + 1]


def narrow(whole: Plan, start: Array, end: Array, capacity: int) -> Plan:
    """What `plan` would return if every rank's tokens outside `start:end` were routed nowhere."""
    layout, rows = whole._layout, whole._entry_rows
    positions = lax.iota(jnp.int32, len(whole._owners))[:, None]
    is_served = (start <= positions) & (positions < end)
    is_kept = is_served[None] & (rows >= 0)

    # A kept row moves down past all the rows that are not kept, and up past the new padding.
    steps = jnp.zeros_like(rows, shape=(layout.capacity + 1,))
    steps = steps.at[jnp.where(is_kept, rows + 1, len(steps))].set(1, mode="drop")
    before = jnp.cumsum(steps, dtype=jnp.int32)
    ends = jnp.cumsum(whole.group_sizes, dtype=jnp.int32)
    counts = before[ends] - before[ends - whole.group_sizes]
    sizes = _padded(counts, layout)
    if layout.alignment > 1:
        before = jnp.cumsum(steps.at[ends].add(sizes - counts), dtype=jnp.int32)
    return dataclasses.replace(
        whole,
        _owners=jnp.where(is_served, whole._owners, UNROUTED),
        _entry_rows=jnp.where(is_kept, before[rows], jnp.where(rows == LOST, LOST, UNROUTED)),
        group_sizes=sizes,
        expert_counts=counts,
        _layout=dataclasses.replace(layout, capacity=capacity),
    )


def _padded(counts: Array, layout: Layout) -> Array:
    return counts + -counts % layout.alignment
