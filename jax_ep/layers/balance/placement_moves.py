"""A placement of experts, and estimates of what each small change to it would gain."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

EMPTY = -1


@dataclasses.dataclass(frozen=True)
class Problem:
    """Of the live ranks alone, which have slots enough.

    `EMPTY` indexes a last, made-up expert with no load, so that it is seldom a special case.

    Attributes:
        loads: [E + 1], scaled so that the ranks' mean is 1.
        ranks: [S], each slot's.
        domains: [S], each slot's, numbered from 0 without gaps.
        copy_costs: [E + 1, R], what it costs to bring an expert to a rank.
    """

    loads: np.ndarray
    ranks: np.ndarray
    domains: np.ndarray
    copy_costs: np.ndarray

    @property
    def num_ranks(self) -> int:
        return int(self.ranks[-1]) + 1

    def tally(self, slots: np.ndarray, places: np.ndarray) -> np.ndarray:
        """[E + 1, places]: each expert's copies on each of the `ranks` or in the `domains`."""
        width = places[-1] + 1
        cells = (slots * width + places)[slots != EMPTY]
        return np.bincount(cells, minlength=len(self.loads) * width).reshape(-1, width)


class Placement:
    def __init__(self, problem: Problem, slots: np.ndarray) -> None:
        self.problem, self.slots = problem, slots
        self.counts = np.bincount(slots[slots != EMPTY], minlength=len(problem.loads))
        self.shares = (problem.loads / np.maximum(self.counts, 1))[slots]
        self.rank_loads = np.bincount(problem.ranks, self.shares)
        self.peak = float(self.rank_loads.max())

    @functools.cached_property
    def holds(self) -> np.ndarray:
        """[E + 1, R]"""
        holds = np.zeros(self.problem.copy_costs.shape, bool)
        holds[self.slots, self.problem.ranks] = self.slots != EMPTY
        return holds

    @functools.cached_property
    def by_domain(self) -> np.ndarray:
        return self.problem.tally(self.slots, self.problem.domains)

    @functools.cached_property
    def surplus(self) -> np.ndarray:
        """[E + 1, D]: an expert's copies in a domain, less those in the one that has fewest."""
        return self.by_domain - self.by_domain.min(1, keepdims=True)

    def changed(self, slots: np.ndarray, experts: np.ndarray | int) -> "Placement":
        new = self.slots.copy()
        new[slots] = experts
        return Placement(self.problem, new)


class Moves(NamedTuple):
    """A table of moves, each of which puts `experts[i]` into `slots[i]` for every i.

    Attributes:
        gains: How far each lowers the ranks' `strain`, or -inf if it is not allowed.
        crowds: Whether it spreads an expert less evenly over the domains.
    """

    slots: tuple[np.ndarray, ...]
    experts: tuple[np.ndarray, ...]
    gains: np.ndarray
    crowds: np.ndarray

    def price(self, problem: Problem) -> np.ndarray:
        pairs = zip(self.experts, self.slots, strict=True)
        return np.asarray(sum(problem.copy_costs[e, problem.ranks[s]] for e, s in pairs))

    def make(self, now: Placement, index: int) -> Placement:
        slots, experts = (
            np.array([np.broadcast_to(x, self.gains.shape).flat[index] for x in arrays])
            for arrays in (self.slots, self.experts)
        )
        return now.changed(slots, experts)


def strain(rank_loads: np.ndarray, target: float) -> np.ndarray:
    """What the search lowers. Unlike the peak, it also falls when one of two busiest ranks does."""
    excess = np.maximum(rank_loads - target, 0)
    return excess * excess * excess


def swaps(now: Placement, own: np.ndarray, target: float) -> Moves:
    """Each of the slots `own` trades experts with any slot of another rank."""
    ranks = now.problem.ranks
    a, b = own[:, None], np.arange(len(ranks))
    x, y = now.slots[a], now.slots
    shift, load_a, load_b = (
        now.shares[a] - now.shares,
        now.rank_loads[ranks[a]],
        now.rank_loads[ranks],
    )
    before = strain(load_a, target) + strain(load_b, target)
    gains = before - strain(load_a - shift, target) - strain(load_b + shift, target)
    gains[now.holds[x, ranks] | now.holds[y, ranks[a]]] = -np.inf
    return Moves((a, b), (y, x), gains, count_crowding(now, own) > 0)


def count_crowding(now: Placement, own: np.ndarray) -> np.ndarray:
    """For `swaps`: half the change in the sum of the squares of `by_domain`."""
    here, there, copies = now.problem.domains[own[:, None]], now.problem.domains, now.by_domain
    x, y = now.slots[own[:, None]], now.slots
    going = copies[x, there] - copies[x, here] + (x != EMPTY)
    coming = copies[y, here] - copies[y, there] + (y != EMPTY)
    return (going + coming) * (here != there)


def replacements(now: Placement, experts: np.ndarray, slots: np.ndarray, target: float) -> Moves:
    """Each of `experts` gets one more copy, in any of `slots`, which must be `spare_slots`.

    The gain is only an estimate where some other rank holds both the old expert and the new.
    """
    problem, new, old = now.problem, experts[:, None], now.slots[slots]
    loads, rank, domain = (
        now.rank_loads[problem.ranks],
        problem.ranks[slots],
        problem.domains[slots],
    )
    thinner, thicker = (problem.loads / np.maximum(now.counts + n, 1) for n in (1, -1))
    before = strain(loads, target)
    relief, burden = (
        before - strain(loads - now.shares + shares[now.slots], target)
        for shares in (thinner, thicker)
    )
    elsewhere = _by_expert(now, relief)[new] + _by_expert(now, burden)[old] - burden[slots]
    here = before[slots] - strain((loads - now.shares)[slots] + thinner[new], target)
    gains = np.where(now.holds[new, rank], -np.inf, elsewhere + here)
    crowds = (now.surplus[new, domain] > 0) | (now.surplus[old, domain] < now.surplus.max(1)[old])
    return Moves((slots,), (new,), gains, crowds)


def spare_slots(now: Placement) -> np.ndarray:
    """Those that are empty, or whose expert has another."""
    return np.flatnonzero(now.counts[now.slots] != 1)


def _by_expert(now: Placement, values: np.ndarray) -> np.ndarray:
    return np.bincount(now.slots % len(now.counts), values, len(now.counts))
