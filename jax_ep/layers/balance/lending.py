"""`spare_experts`: within one call, idle ranks borrow experts and rows from busy ones.

The ranks tell each other their counts, and from those all work out the same loans. The layer is
then planned as if each rank had its own experts, and after them its spare ones.

The emptiest rank that has a free slot borrows the hottest expert of the fullest rank, with the rows
that bring it up to the mean. That repeats until the busiest rank is within 1% of the mean, or no
slot is free. The backward pass sends the copies' gradients home, and adds them in a fixed order.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import get_abstract_mesh

from jax_ep.backends.interface import UNROUTED, Layout
from jax_ep.layers.rounds import apply_if
from jax_ep.ops import axes, counting, domains, splits
from jax_ep.ops.all_gather import all_gather
from jax_ep.ops.fetch import fetch, flatten_items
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

    def borrow(self, params: Any, loans: Loans, layout: Layout) -> tuple[Any, Any]:
        """`params` again, and those of the spare experts, [S, ...]. An empty slot has zeros."""
        leaves, structure = flatten_items(params)
        if not leaves:
            return params, params

        def fetch_all(leaves: Sequence[Array]) -> list[Array]:
            offers, wanted = self._choose_offers(loans.experts, lax.axis_index(layout.axis_names))
            send = functools.partial(fetch, most_takers=self.domain_size - 1, may_repeat=False)
            arrived = [send(_select(leaf, offers), wanted, layout) for leaf in leaves]
            specs = [splits.spec((), *splits.typed_axes(leaf)[1:]) for leaf in leaves]
            return list(map(splits.reshard, arrived, specs))

        with jax.named_scope("jax_ep_lend"):
            results = apply_if((loans.experts >= 0).any(), fetch_all, leaves, layout.axis_names)
        return jax.tree.unflatten(structure, results[0]), jax.tree.unflatten(structure, results[1])

    def _choose_offers(self, experts: Array, rank: Array) -> tuple[Array | None, Array]:
        """Which of its experts this rank offers, or None for all, and `experts` among all offers.

        An exchange's gradient is as large as all that it could send, so the offers are few.
        """
        count = (self.domain_size - 1) * self.num_spare
        if count >= self.per_rank:
            return None, experts
        is_lent = counting.count_each(experts, self._num_experts).reshape(self.num_ranks, -1) > 0
        totals = jnp.cumsum(is_lent, axis=1, dtype=jnp.int32)
        wanted = experts // self.per_rank * count + totals.ravel()[experts] - 1
        # Unused offers are distinct and out of bounds.
        places = lax.iota(jnp.int32, count)
        offers = jnp.sum(totals[rank][None] <= places[:, None], axis=1, dtype=jnp.int32)
        offers += jnp.where(offers == self.per_rank, places, 0)
        return offers, jnp.where(experts >= 0, wanted, -1)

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


def _select(leaf: Array, offers: Array | None) -> Array:
    (leaf,) = axes.gather([leaf])
    if offers is None:
        return leaf
    # `vmap` over an Explicit axis needs to be told.
    whole = splits.spec() if get_abstract_mesh().explicit_axes else None
    return leaf.at[offers].get(mode="fill", fill_value=0, unique_indices=True, out_sharding=whole)


def _find_largest(values: Array, neighbours: Array) -> Array:
    """For each rank, the first of its domain that has the largest value."""
    lowest = jnp.iinfo(jnp.int32).min
    return jnp.where(neighbours, values[None], lowest).argmax(axis=1).astype(jnp.int32)
