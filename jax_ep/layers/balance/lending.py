"""`spare_experts`: within one call, idle ranks borrow experts and rows from busy ones.

The ranks tell each other their counts, and from those all work out the same loans. The layer is
then planned as if each rank had its own experts, and after them its spare ones.

The emptiest rank that has a free slot borrows the hottest expert of the fullest rank, with the rows
that bring it up to the mean. That repeats until the busiest rank is within 1% of the mean, or no
slot is free. copies.py moves the experts.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ep.backends.interface import UNROUTED, Layout
from jax_ep.ops import axes, counting, domains
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.plan import name_for_checkpoints

_CLOSE_ENOUGH = 1.01  # Once a domain lends at all, it goes on until its busiest rank is here.
_MOST_UNROLLED_STEPS = 16


class Loans(NamedTuple):
    """Each is int32 [R, S], by borrower. An expert's entries are numbered by (rank, token, k).

    Attributes:
        experts: The expert in each spare slot, or -1.
        starts: The first entry that the slot serves.
        sizes: How many it serves.
    """

    experts: Array
    starts: Array
    sizes: Array


@dataclasses.dataclass(frozen=True)
class Lending:
    """The static arguments.

    Attributes:
        per_rank: A rank's own experts.
        num_spare: S.
        max_imbalance: A domain lends if its busiest rank has more than so many times its mean.
        domain_size: No domain has more ranks.
    """

    num_ranks: int
    per_rank: int
    num_spare: int
    max_imbalance: float
    domain_size: int

    def reroute(self, ids: Array, layout: Layout) -> tuple[Array, Loans]:
        """Returns the ids among own and spare experts, and the loans."""
        (ids,) = axes.align([ids], layout.axis_names)
        counts = all_gather(counting.count_each(ids, self._num_experts), layout)
        counts = jnp.maximum(counts, 0)  # They are -1 after a failure.
        # Under `vmap`, a conditional's operands must all vary alike.
        totals, neighbours = axes.align(
            [counts.sum(axis=0, dtype=jnp.int32), domains.find_neighbours(layout)]
        )
        is_earlier = lax.iota(jnp.int32, layout.num_ranks) < lax.axis_index(layout.axis_names)
        before = jnp.where(is_earlier[:, None], counts, 0).sum(axis=0, dtype=jnp.int32)

        def lend() -> tuple[Array, Loans]:
            loans = self.decide(totals, neighbours)
            return self._renumber(ids, before, loans), loans

        def lend_nothing() -> tuple[Array, Loans]:
            return self._skip_spares(ids), self._no_loans(totals)

        # Groups branch differently, and the compiler's own permutations wait for every device.
        if not axes.are_all_manual() or (jax.default_backend() == "gpu" and not self._unrolls):
            return name_for_checkpoints(lend())
        is_needed = self._survey(totals, neighbours)[2].any()
        return name_for_checkpoints(lax.cond(is_needed, lend, lend_nothing))

    def decide(self, totals: Array, neighbours: Array) -> Loans:
        """`totals` is [E]. In each step, every domain makes at most one loan.

        Its emptiest rank with a free slot borrows the hottest expert of its fullest rank, with the
        rows that bring it up to the mean. So no rank borrows an expert twice.
        """
        loads, means, is_uneven = self._survey(totals, neighbours)
        targets = jnp.ceil(means).astype(jnp.int32)
        limits = jnp.maximum(means * min(self.max_imbalance, _CLOSE_ENOUGH), jnp.ceil(means))
        ranks, per_rank = lax.iota(jnp.int32, len(loads)), self.per_rank

        def step(_: Any, state: tuple[Array, Array, Loans]) -> tuple[Array, Array, Loans]:
            loads, kept, loans = state
            num_borrowed = jnp.sum(loans.experts >= 0, axis=1, dtype=jnp.int32)
            needs = jnp.where(num_borrowed < self.num_spare, targets - loads, 0)
            fullest, emptiest = (_find_largest(x, neighbours) for x in (loads, needs))
            is_wanted = is_uneven & (loads[fullest].astype(jnp.float32) > limits)
            borrows = is_wanted & (emptiest == ranks) & (needs > 0)
            hottest = kept.reshape(-1, per_rank).argmax(axis=1).astype(jnp.int32)
            experts = fullest * per_rank + hottest[fullest]
            sizes = jnp.where(borrows, jnp.minimum(needs, kept[experts]), 0)
            slots = lax.iota(jnp.int32, self.num_spare)
            is_taken = borrows[:, None] & (num_borrowed[:, None] == slots[None])
            new = Loans(experts, kept[experts] - sizes, sizes)
            loans = jax.tree.map(lambda a, b: jnp.where(is_taken, a[:, None], b), new, loans)
            return (loads + sizes).at[fullest].add(-sizes), kept.at[experts].add(-sizes), loans

        state = loads, totals, self._no_loans(totals)
        return lax.fori_loop(0, self._num_steps, step, state, unroll=self._unrolls)[2]

    @property
    def _num_experts(self) -> int:
        return self.num_ranks * self.per_rank

    @property
    def _num_steps(self) -> int:
        return self.domain_size * self.num_spare

    @property
    def _unrolls(self) -> bool:
        """On a GPU, a loop inside a conditional makes the host wait. So a long one always runs."""
        return jax.default_backend() == "gpu" and self._num_steps <= _MOST_UNROLLED_STEPS

    def _survey(self, totals: Array, neighbours: Array) -> tuple[Array, Array, Array]:
        """Each rank's rows, its domain's mean, and whether that domain lends."""
        loads = totals.reshape(len(neighbours), -1).sum(axis=1, dtype=jnp.int32)
        near = jnp.where(neighbours, loads[None], 0)
        means = near.sum(axis=1).astype(jnp.float32) / neighbours.sum(axis=1).astype(jnp.float32)
        return loads, means, near.max(axis=1).astype(jnp.float32) > means * self.max_imbalance

    def _no_loans(self, like: Array) -> Loans:
        zeros = jnp.zeros_like(like, shape=(self.num_ranks, self.num_spare))
        return Loans(zeros - 1, zeros, zeros)

    def _skip_spares(self, ids: Array) -> Array:
        """Ids that route nowhere still do, and are still counted if they were."""
        is_valid = (ids >= 0) & (ids < self._num_experts)
        shifted = ids + ids // self.per_rank * self.num_spare
        return jnp.where(is_valid, shifted, jnp.where(ids == UNROUTED, ids, UNROUTED - 1))

    def _renumber(self, ids: Array, before: Array, loans: Loans) -> Array:
        """`before` is [E]: the entries of the ranks before this one."""
        (experts, starts, sizes), flat = (x.ravel()[None] for x in loans), ids.ravel()
        is_match = flat[:, None] == experts
        offsets = before[experts] + jnp.cumsum(is_match, axis=0, dtype=jnp.int32) - 1 - starts
        is_lent = is_match & (offsets >= 0) & (offsets < sizes)
        slots = is_lent.argmax(axis=1).astype(jnp.int32)
        spares = slots + (slots // self.num_spare + 1) * self.per_rank
        return jnp.where(is_lent.any(axis=1), spares, self._skip_spares(flat)).reshape(ids.shape)


def _find_largest(values: Array, neighbours: Array) -> Array:
    """For each rank, the first of its domain that has the largest value."""
    lowest = jnp.iinfo(jnp.int32).min
    return jnp.where(neighbours, values[None], lowest).argmax(axis=1).astype(jnp.int32)
