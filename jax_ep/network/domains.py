"""Sorts a job's processes into NVLink domains, from what each found out about the others."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

from jax_ep.network.advice import Finding

Domains = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Reach:
    """What one process knows. It is its own peer.

    Attributes:
        fabric: As in `Gpu`.
        mapped: The processes whose workspaces it has mapped.
        heard: Those of them with which a handshake through the mapping succeeded.
    """

    host: str
    fabric: str = ""
    mapped: frozenset[int] = frozenset()
    heard: frozenset[int] = frozenset()

    def may_share_domain_with(self, other: "Reach") -> bool:
        return self.host == other.host or (bool(self.fabric) and self.fabric == other.fabric)


def find_gap(
    group: Iterable[int], reached_by: Callable[[int], frozenset[int]]
) -> tuple[int, int] | None:
    """The first two members that do not reach each other."""
    pairs = itertools.combinations(sorted(group), 2)
    return next(((a, b) for a, b in pairs if not (b in reached_by(a) and a in reached_by(b))), None)


def detect(reaches: Sequence[Reach], *, by_host: bool = False) -> tuple[Domains, list[Finding]]:
    """Groups in which every two processes have heard each other, and what fell short.

    A fabric counts whole or not at all: where one link of it is broken, others may be about to.
    """

    def are_linked(one: int, other: int) -> bool:
        return other in reaches[one].heard and one in reaches[other].heard

    def is_mapped(one: int, other: int) -> bool:
        return other in reaches[one].mapped and one in reaches[other].mapped

    # GPUs of one host stay together, so a host on which some lack the fabric's id is off it.
    hosts_off_fabric = {reach.host for reach in reaches if by_host or not reach.fabric}

    def fabric_of(process: int) -> str:
        return "" if reaches[process].host in hosts_off_fabric else reaches[process].fabric

    domains: list[list[int]] = []
    findings, unsettled = [], []
    unvouched = (
        (one, other)
        for one, reach in enumerate(reaches)
        for other in sorted(reach.mapped)
        if reach.host != reaches[other].host and not fabric_of(one) == fabric_of(other) != ""
    )
    if not by_host and (pair := next(unvouched, None)):
        findings.append(_on_missing_fabric(pair))
    for fabric in group_by(range(len(reaches)), fabric_of):
        if not fabric_of(fabric[0]) or len({reaches[process].host for process in fabric}) == 1:
            unsettled += fabric
        elif gap := find_gap(fabric, lambda process: reaches[process].heard):
            findings.append(_on_broken_fabric(gap, is_mapped(*gap)))
            unsettled += fabric
        else:
            domains.append(fabric)

    for host in group_by(sorted(unsettled), lambda process: reaches[process].host):
        cliques: list[list[int]] = []
        for process in host:
            fitting = (x for x in cliques if all(are_linked(process, other) for other in x))
            if clique := next(fitting, None):
                clique.append(process)
            else:
                cliques.append([process])
        domains += cliques
        silent = ((a, b) for a in host for b in host if a < b and not are_linked(a, b))
        if pair := next((pair for pair in silent if is_mapped(*pair)), None):
            findings.append(_on_silent_neighbours(pair))
    return tuple(sorted(map(tuple, domains))), findings


def subdivide(domains: Domains, size: int | None, setting: str) -> tuple[Domains, list[Finding]]:
    """Cuts each domain into runs of `size` processes, of which the last may be short."""
    if size is None:
        return domains, []
    if size > max(map(len, domains)):
        raise ValueError(
            f"{setting} is {size}, but no GPU reaches so many: the job has {describe(domains)}. "
            "Lower it, or leave it unset."
        )
    parts = tuple(sorted(x[at : at + size] for x in domains for at in range(0, len(x), size)))
    if all(len(domain) == size for domain in domains):
        return parts, []
    problem = f"{setting} is {size}, but the job has {describe(domains)}."
    return parts, [
        Finding(f"{problem} It runs as {describe(parts)}.", "Unset it to use those found.")
    ]


def describe(domains: Domains) -> str:
    counts = collections.Counter(map(len, domains))
    kinds = (f"{count} of {size}" for size, count in sorted(counts.items(), reverse=True))
    return f"NVLink domains: {', '.join(kinds)} process(es)"


def label_processes(domains: Domains) -> list[int]:
    """Each process's domain."""
    labels = {process: label for label, domain in enumerate(domains) for process in domain}
    return [labels[process] for process in range(len(labels))]


def group_by(processes: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for process in processes:
        groups[key(process)].append(process)
    return list(groups.values())


def _on_broken_fabric(pair: tuple[int, int], is_mapped: bool) -> Finding:
    cause = (
        "flags written through their mappings do not arrive"
        if is_mapped
        else "they cannot map each other's memory"
    )
    return Finding(
        f"NVML puts processes {pair[0]} and {pair[1]} on one NVLink fabric, but {cause}. Each host "
        "of that fabric counts as a domain of its own.",
        "Check the fabric manager and IMEX, or set nvlink_domain=host.",
    )


def _on_missing_fabric(pair: tuple[int, int]) -> Finding:
    return Finding(
        f"Process {pair[0]} maps the memory of process {pair[1]} on another host, but NVML does "
        "not put all GPUs of those hosts on one NVLink fabric. They count as in different domains.",
        "Check the fabric's state with `nvidia-smi -q`, or set nvlink_domain=host.",
    )


def _on_silent_neighbours(pair: tuple[int, int]) -> Finding:
    return Finding(
        f"Processes {pair[0]} and {pair[1]} share a host and map each other's memory, but flags "
        "written there do not arrive. They count as in different domains.",
        "Check NVLink, or on PCIe the IOMMU and ACS settings.",
    )
