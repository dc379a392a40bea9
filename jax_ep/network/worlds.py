"""Decides which processes start NVSHMEM together. It calls such a set a world.

NVSHMEM starts only if each process of a world can reach every other, so processes that have no
network between them get worlds of their own.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jax_ep.network.advice import Finding
from jax_ep.network.domains import Domains, group_by, label_processes


@dataclasses.dataclass(frozen=True)
class Location:
    """Where a process runs.

    Attributes:
        host: The same in all of a host's containers.
        hostname: By which NVSHMEM tells hosts apart.
        fabric: As in `Gpu`, or "" if NVSHMEM is not to use it.
    """

    host: str
    hostname: str
    fabric: str = ""

    @property
    def machine(self) -> tuple[str, str]:
        """Off a fabric, NVSHMEM maps memory only between processes that are equal in this."""
        return self.host, self.hostname


def without_network(locations: Sequence[Location]) -> Domains:
    """The largest worlds that need no NIC: each fabric, and each machine that is on none."""
    machines = group_by(range(len(locations)), lambda process: locations[process].machine)
    on_fabric = collections.defaultdict(list)
    for machine in machines:
        fabrics = {locations[process].fabric for process in machine}
        on_fabric[fabrics.pop() if len(fabrics) == 1 else ""].append(machine)
    worlds = on_fabric.pop("", [])
    for members in on_fabric.values():
        whole = sorted(process for machine in members for process in machine)
        worlds += members if find_obstacle([locations[process] for process in whole]) else [whole]
    return tuple(sorted(map(tuple, worlds)))


def find_obstacle(locations: Sequence[Location]) -> Finding | None:
    """Why NVSHMEM would not take these processes as one world, whatever the network."""
    machines = collections.Counter(location.machine for location in locations)
    ((name, num_hosts),) = collections.Counter(name for _, name in machines).most_common(1)
    if num_hosts > 1:
        return Finding(
            f"{num_hosts} hosts have the name {name}, so NVSHMEM would take them for one.",
            "Give each host a name of its own.",
        )
    ranking = machines.most_common()
    ((_, fullest), most), ((_, emptiest), fewest) = ranking[0], ranking[-1]
    if most != fewest:
        return Finding(
            f"{fullest} has {most} processes and {emptiest} has {fewest}, which NVSHMEM refuses.",
            "Run the same number on every host.",
        )
    return None


def on_containers(locations: Sequence[Location], worlds: Domains) -> Iterator[Finding]:
    """`worlds` are those without a network."""
    labels = label_processes(worlds)
    for first, *others in group_by(range(len(locations)), lambda process: locations[process].host):
        if apart := [process for process in others if labels[process] != labels[first]]:
            yield Finding(
                f"{locations[first].hostname} and {locations[apart[0]].hostname} are containers on "
                "one host, which NVSHMEM takes for two hosts, so their GPUs do not use NVLink.",
                "Run all of a host's processes in one container or pod.",
            )
            return
