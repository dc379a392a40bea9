"""Decides which GPU each rank gets, and which ranks run what. Each list of hosts is by rank."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jax_ep.selftest.hosts import Host
from jax_ep.selftest.options import SUITE, Options

MAX_SUITE_RANKS = 8  # The tests' shapes, data and references are made for no more.
MAX_GROUP_RANKS = 256  # The kernels' limit.


@dataclasses.dataclass(frozen=True)
class Stage:
    """Each of `groups` is a JAX job. They take the same steps at the same time."""

    parts: Sequence[str]
    groups: Sequence[Sequence[int]]
    is_quick: bool = False

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for group in self.groups for rank in group)

    @property
    def title(self) -> str:
        what = "quick suite" if self.is_quick else " ".join(self.parts)
        groups = f" in {len(self.groups)} groups" * (len(self.groups) > 1)
        return f"{what} on {name_ranks(self.ranks)}{groups}"


def name_ranks(ranks: Sequence[int]) -> str:
    starts = sorted(rank for rank in ranks if rank - 1 not in ranks)
    ends = sorted(rank for rank in ranks if rank + 1 not in ranks)
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)]
    return f"rank{'s' * (len(ranks) > 1)} {','.join(runs)}"


def by_host(hosts: Sequence[Host]) -> list[list[int]]:
    ranks = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks[host.key].append(rank)
    return list(ranks.values())


def assign_gpus(hosts: Sequence[Host]) -> list[str]:
    """The least used of those that each rank sees, or "". A launcher may show each only one."""
    users: collections.Counter[str] = collections.Counter()
    chosen = []
    for host in hosts:
        chosen.append(min(host.gpus, key=users.__getitem__, default=""))
        users[chosen[-1]] += 1
    return chosen


def count_sharers(hosts: Sequence[Host], ranks: Sequence[int]) -> dict[int, int]:
    """For each of `ranks`, how many of them use its GPU."""
    gpus = assign_gpus(hosts)
    users = collections.Counter(gpus[rank] for rank in ranks)
    return {rank: users[gpus[rank]] if gpus[rank] else 1 for rank in ranks}


def choose_mps_owners(hosts: Sequence[Host], ranks: Sequence[int]) -> dict[int, int]:
    """For each rank that needs an MPS daemon, the rank that runs it: one that sees its GPUs."""
    sharers, alike = count_sharers(hosts, ranks), collections.defaultdict(list)
    for rank in ranks:
        alike[hosts[rank].key, tuple(hosts[rank].gpus)].append(rank)
    crowded = [clients for clients in alike.values() if any(sharers[r] > 1 for r in clients)]
    return {rank: clients[0] for clients in crowded for rank in clients}


def split(hosts: Sequence[Host]) -> list[list[int]]:
    """Groups that suit the suite, and use both NVLink and the network where the job has them.

    NVSHMEM needs as many processes on each host, so only pieces of one size go together.
    """
    half = MAX_SUITE_RANKS // 2
    pieces = collections.defaultdict(list)
    for start in range(0, len(hosts), half):
        for ranks in by_host(hosts):
            if piece := ranks[start : start + half]:
                pieces[len(piece)].append(piece)
    return [
        sorted(rank for piece in equal[start : start + MAX_SUITE_RANKS // size] for rank in piece)
        for size, equal in pieces.items()
        for start in range(0, len(equal), MAX_SUITE_RANKS // size)
    ]


def _first(hosts: Sequence[Host], count: int) -> list[int]:
    """So many ranks, on as few hosts as possible, or fewer if that leaves whole hosts."""
    chosen, *others = by_host(hosts)
    for ranks in others:
        if len(chosen) + len(ranks) <= count:
            chosen += ranks
    return sorted(chosen[:count])


def suite_stages(hosts: Sequence[Host], options: Options) -> Iterator[Stage]:
    if SUITE not in options.parts:
        return
    is_large = len(hosts) > MAX_SUITE_RANKS
    yield Stage([SUITE], [_first(hosts, MAX_GROUP_RANKS)], options.is_quick or is_large)
    if is_large and (len(hosts) > MAX_GROUP_RANKS or not options.is_quick):
        yield from (Stage([SUITE], wave, options.is_quick) for wave in _in_waves(hosts))


def _in_waves(hosts: Sequence[Host]) -> Iterator[list[list[int]]]:
    """Two NVSHMEM jobs on one host can collide, so only groups on other hosts run at once."""
    groups = split(hosts)
    while groups:
        wave: list[list[int]] = []
        taken: set[tuple[str, str]] = set()
        for group in groups:
            if taken.isdisjoint(wanted := {hosts[rank].key for rank in group}):
                wave.append(group)
                taken |= wanted
        groups = [group for group in groups if group not in wave]
        yield wave


def benchmark_stages(hosts: Sequence[Host], parts: Mapping[str, Any]) -> Iterator[Stage]:
    """One for each number of ranks that a part wants, the largest first."""
    names = collections.defaultdict(list)
    for name, part in parts.items():
        count = part.count_ranks(min(len(hosts), MAX_GROUP_RANKS), len(by_host(hosts)[0]))
        names[tuple(_first(hosts, count))].append(name)
    for group in sorted(names, key=len, reverse=True):
        yield Stage(names[group], [group])
