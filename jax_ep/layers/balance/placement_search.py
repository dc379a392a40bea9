"""The search behind `place_experts`: count replicas, pack them, and then make small moves.

All processes must find the same answer, whatever their CPUs. So sorts are stable, effort is counted
in steps, and there is no arithmetic whose rounding IEEE 754 leaves open, such as BLAS or `exp`.
"""

import dataclasses
import operator
from collections.abc import Iterator

import numpy as np

from jax_ep.layers.balance import placement_moves as moves
from jax_ep.layers.balance.placement_moves import EMPTY, Moves, Placement, Problem

# Times a fresh placement's peak. The gap keeps loads that hover at the limit from moving experts.
_TOLERATED, _RESTORED = 1.05, 1.025
_CLOSE_ENOUGH = 1.001  # To the mean.
_WORTH_CROWDING = 1.01  # How much lower a peak must be, to excuse unevenly spread replicas.
_STAY_COST, _NEAR_COST, _FAR_COST = 0.25, 1, 3  # Of a copy from the rank, its domain or another.
_NUM_STARTS, _NUM_TRIES, _MAX_STEPS = 10, 3, 300
_PEAK = operator.attrgetter("peak")


def search(
    loads: np.ndarray, domains: np.ndarray, previous: np.ndarray, *, is_repair: bool
) -> np.ndarray:
    """Returns slots like `previous` [R, slots per rank], which may be all `EMPTY`.

    `loads` are finite and not negative, there are slots for all of them, and `domains` [R] ascend.
    A repair, after the loss of a rank, moves no more than it must.
    """
    problem = _pose(loads, domains, previous.shape[1])
    best = _place_afresh(problem)
    if (previous == EMPTY).all():
        return best.slots.reshape(previous.shape)
    problem = _price_copies(problem, previous.ravel())
    old = Placement(problem, _without_repeats(previous).ravel())
    new = _adapt(old, best, is_repair)
    return _keep_positions(new.slots.reshape(previous.shape), old.slots)


def _pose(loads: np.ndarray, domains: np.ndarray, slots_per_rank: int) -> Problem:
    loads = loads / loads.max() if loads.any() else np.ones(len(loads))
    loads = np.append(loads / loads.sum() * len(domains), 0)
    ranks = np.repeat(np.arange(len(domains)), slots_per_rank)
    numbers = np.unique(domains, return_inverse=True)[1]
    return Problem(loads, ranks, numbers[ranks], np.ones((len(loads), len(domains))))


def _price_copies(problem: Problem, previous: np.ndarray) -> Problem:
    domains = problem.domains.reshape(problem.num_ranks, -1)[:, 0]
    is_near = problem.tally(previous, problem.domains)[:, domains] > 0
    costs = np.where(is_near, _NEAR_COST, _FAR_COST).astype(float)
    costs[problem.tally(previous, problem.ranks) > 0] = costs[EMPTY] = _STAY_COST
    return dataclasses.replace(problem, copy_costs=costs)


def _place_afresh(problem: Problem) -> Placement:
    nothing = Placement(problem, np.full(len(problem.ranks), EMPTY))
    starts = sorted((_pack(nothing, counts) for counts in _propose_counts(problem)), key=_PEAK)
    results = []
    for start in starts[: 2 + 96 // problem.num_ranks]:  # More ranks take more steps.
        results.append(_improve(_spread(_fill(start), np.inf)))
        if results[-1].peak <= _CLOSE_ENOUGH and not _count_crowded(results[-1]):
            break
    ceiling = min(map(_PEAK, results)) * _WORTH_CROWDING
    return min(results, key=lambda x: (x.peak > ceiling, _count_crowded(x), x.peak))


def _improve(start: Placement) -> Placement:
    even = _descend(start, 1, _CLOSE_ENOUGH, may_crowd=False)
    if even.problem.domains.any():
        free = _descend(even, 1, _WORTH_CROWDING, may_crowd=True)
        if (ceiling := free.peak * _WORTH_CROWDING) < even.peak:
            return _spread(free, ceiling)
    return even


def _count_crowded(now: Placement) -> int:
    return int((now.surplus > 1).any(1).sum())


def _propose_counts(problem: Problem) -> Iterator[np.ndarray]:
    """Spare slots split the largest shares, but for some number that go to the coldest experts.

    With few slots a rank, a large share beside a tiny one can be less than two middling ones.
    """
    loads, most = problem.loads[:-1], problem.num_ranks - 1
    num_spare = min(len(problem.ranks) - len(loads), len(loads) * most)
    shares = loads[:, None] / np.arange(1, most + 1)
    hottest = np.argsort(-shares.ravel(), kind="stable") // max(most, 1)
    for num_hot in np.unique(np.linspace(num_spare // 4, num_spare, _NUM_STARTS).astype(int))[::-1]:
        counts = 1 + np.bincount(hottest[:num_hot], minlength=len(loads))
        coldest = np.argsort(loads, kind="stable")
        room = np.cumsum(most + 1 - counts[coldest])
        counts[coldest] += np.diff(np.minimum(room, num_spare - num_hot), prepend=0)
        yield np.append(counts, 0)


def _pack(now: Placement, counts: np.ndarray) -> Placement:
    """Adds copies up to `counts`, largest first, each on the lightest rank of an emptiest domain.

    It leaves out a copy if every rank with room has that expert already.
    """
    problem, shares = now.problem, now.problem.loads / np.maximum(counts, 1)
    grid, domains = (x.reshape(problem.num_ranks, -1).copy() for x in (now.slots, problem.domains))
    domains, loads, room = domains[:, 0], shares[grid].sum(1), (grid == EMPTY).sum(1)
    for expert in np.argsort(-shares, kind="stable"):
        is_open, copies = (room > 0) & ~now.holds[expert], now.by_domain[expert].copy()
        for _ in range(min(counts[expert] - now.counts[expert], np.count_nonzero(is_open))):
            rank = np.where(is_open, loads + copies[domains] * len(grid), np.inf).argmin()
            grid[rank, grid[rank].argmin()], is_open[rank] = expert, False
            loads[rank] += shares[expert]
            room[rank] -= 1
            copies[domains[rank]] += 1
    return Placement(problem, grid.ravel())


def _fill(now: Placement) -> Placement:
    """Gives each empty slot the expert that does most good there."""
    experts = np.arange(len(now.counts) - 1)
    if now.holds[:-1].all():
        return now
    for slot in np.flatnonzero(now.slots == EMPTY):
        options = moves.replacements(now, experts, np.array([slot]), 1)
        if options.gains.max() > -np.inf:
            now = options.make(now, int(options.gains.argmax()))
    return now


def _descend(now: Placement, target: float, goal: float, *, may_crowd: bool) -> Placement:
    """Lowers the ranks' loads towards `target`, until the peak is down to `goal`."""
    best = now
    for _ in range(_MAX_STEPS):
        if best.peak <= goal:
            break
        bar = moves.strain(now.rank_loads, target).sum() * (1 - 1e-4)
        tries = _propose_moves(now, target, may_crowd)
        better = next((x for x in tries if moves.strain(x.rank_loads, target).sum() < bar), None)
        if better is None:
            break
        now, best = better, min(best, better, key=_PEAK)
    return best


def _propose_moves(now: Placement, target: float, may_crowd: bool) -> Iterator[Placement]:
    """Those that relieve one of the busiest ranks, with the most gain for their cost first."""
    ranks, spare = now.problem.ranks, moves.spare_slots(now)
    for rank in np.argsort(-now.rank_loads, kind="stable")[:_NUM_TRIES]:
        own = np.flatnonzero((ranks == rank) & (now.slots != EMPTY))
        tables = [
            moves.swaps(now, own, target),
            moves.replacements(now, now.slots[own], spare, target),
            moves.replacements(
                now, np.flatnonzero(now.counts), spare[ranks[spare] == rank], target
            ),
        ]
        for crowds in [False, True][: 1 + may_crowd]:
            yield from _best_moves(now, tables, crowds)


def _best_moves(now: Placement, tables: list[Moves], crowds: bool) -> Iterator[Placement]:
    worths = [np.where(t.crowds == crowds, t.gains, 0) / t.price(now.problem) for t in tables]
    for _ in range(_NUM_TRIES):
        table, worth = max(zip(tables, worths, strict=True), key=lambda x: x[1].max(initial=0))
        if worth.max(initial=0) <= 0:
            return
        yield table.make(now, index := int(worth.argmax()))
        worth.flat[index] = 0


def _spread(now: Placement, ceiling: float) -> Placement:
    """Swaps copies out of domains that have too many, while no load passes `ceiling`."""
    for slot in np.flatnonzero(now.surplus[now.slots, now.problem.domains] > 1):
        options = moves.swaps(now, np.array([slot]), 1)
        gains = np.where(moves.count_crowding(now, np.array([slot])) < 0, options.gains, -np.inf)
        if (
            gains.max() > -np.inf
            and (new := options.make(now, int(gains.argmax()))).peak <= ceiling
        ):
            now = new
    return now


def _adapt(old: Placement, fresh: Placement, is_repair: bool) -> Placement:
    """Ever bolder changes, until one is tolerated. So the result, passed back, stays as it is."""
    limit = fresh.peak * _TOLERATED
    goal = limit if is_repair or old.peak <= limit else fresh.peak * _RESTORED
    target = goal / _RESTORED
    for start in _seat_the_missing(old, target), _recount(old, fresh.counts):
        if (new := _descend(start, target, goal, may_crowd=True)).peak <= limit:
            return new
    return _match_ranks(fresh, old)


def _seat_the_missing(now: Placement, target: float) -> Placement:
    missing = np.flatnonzero(now.counts[:-1] == 0)
    for expert in missing[np.argsort(-now.problem.loads[missing], kind="stable")]:
        options = moves.replacements(now, expert[None], moves.spare_slots(now), target)
        now = options.make(now, int(options.gains.argmax()))
    return now


def _recount(now: Placement, counts: np.ndarray) -> Placement:
    """Takes surplus copies from crowded domains and busy ranks, and packs those that lack."""
    problem = now.problem
    for expert in np.repeat(np.arange(len(counts)), np.maximum(now.counts - counts, 0)):
        own = np.flatnonzero(now.slots == expert)
        keys = now.rank_loads[problem.ranks[own]], now.by_domain[expert, problem.domains[own]]
        now = now.changed(own[np.lexsort(keys)[-1:]], EMPTY)
    return _pack(now, counts)


def _match_ranks(new: Placement, old: Placement) -> Placement:
    """Reorders each domain's ranks, so that they keep many of the experts that they had."""
    problem = old.problem
    grid, domains = (x.reshape(problem.num_ranks, -1) for x in (new.slots, problem.domains))
    kept = np.where(domains[:, :1] == domains[:, 0], old.holds[grid].sum(1), -1)
    result = np.empty_like(grid)
    for _ in grid:
        source, rank = divmod(kept.argmax(), len(grid))
        result[rank] = grid[source]
        kept[source] = kept[:, rank] = -1
    return Placement(problem, result.ravel())


def _without_repeats(grid: np.ndarray) -> np.ndarray:
    is_repeat = np.tril(grid[:, :, None] == grid[:, None], -1).any(2)
    return np.where(is_repeat, EMPTY, grid)


def _keep_positions(grid: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Reorders each rank's slots, so that an expert that stays on its rank stays in its slot."""
    result = np.full_like(grid, EMPTY)
    for row, new, old in zip(result, grid, previous.reshape(grid.shape), strict=True):
        stays = (old[:, None] == new).any(1) & (old != EMPTY)
        arrivals = new[(new[:, None] != old).all(1) & (new != EMPTY)]
        row[stays], row[np.flatnonzero(~stays)[: len(arrivals)]] = old[stays], arrivals
    return result
