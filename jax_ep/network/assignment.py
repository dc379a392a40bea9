"""Decides which NIC each GPU of a host uses, and what it can count on."""

import collections
from collections.abc import Hashable, Sequence

from jax_ep.network.nics import Nic
from jax_ep.network.pci import Distance, Place

_WEIGHT_IF_NEAR = 4


def compute_network(nics: Sequence[Nic], gpus: Sequence[Place]) -> list[Nic]:
    """The active NICs of one kind, which leaves out those for storage and management.

    It is the kind with the largest total rate, which counts more if it sits next to the GPUs.
    """
    kinds = collections.defaultdict(list)
    for nic in nics:
        if nic.is_active:
            kinds[nic.kind].append(nic)

    def merit(alike: list[Nic]) -> tuple[float, bool]:
        num_near = sum(_nearest(gpu, alike) <= Distance.HOST_BRIDGE for gpu in gpus)
        weight = _WEIGHT_IF_NEAR if 2 * num_near >= len(gpus) else 1
        return weight * sum({nic.wire: nic.gbits for nic in alike}.values()), not alike[0].is_roce

    return max(kinds.values(), key=merit, default=[])


def select(nics: Sequence[Nic], names: str, setting: str) -> list[Nic]:
    """The NICs that a list names, or all others if it starts with ^.

    A name is a device, `device:port` or a network interface, in any case.

    Raises:
        ValueError: A name to use is not on this host. The message blames `setting`.
    """
    excludes = names.startswith("^")
    named = set()
    for name in names.removeprefix("^").split(","):
        found = {nic for nic in nics if name.lower() in map(str.lower, nic.aliases)}
        if not found and not excludes:
            known = ", ".join(nic.name for nic in nics)
            raise ValueError(f"{setting} names {name!r}, but this host's RDMA ports are {known}")
        named |= found
    return [nic for nic in nics if (nic in named) != excludes]


def assign(gpus: Sequence[Place], nics: Sequence[Nic]) -> list[Nic | None]:
    """Gives each GPU one of its nearest NICs: the one of which it gets the largest share."""
    picks: list[Nic | None] = [None] * len(gpus)
    if not nics:
        return picks
    load: collections.Counter[str] = collections.Counter()
    wire_load: collections.Counter[str] = collections.Counter()

    def cost(gpu: Place, nic: Nic) -> tuple[float, ...]:
        share = nic.gbits / (wire_load[nic.wire] + 1)
        return gpu.distance(nic.place), -share, load[nic.name], -gpu.num_shared_nodes(nic.place)

    # Those with a NIC close by go first, so that the others can even out what is left.
    for index in sorted(range(len(gpus)), key=lambda index: _nearest(gpus[index], nics)):
        picks[index] = nic = min(nics, key=lambda nic: cost(gpus[index], nic))
        load[nic.name] += 1
        wire_load[nic.wire] += 1
    return picks


def left_idle(gpus: Sequence[Place], nics: Sequence[Nic], picks: Sequence[Nic | None]) -> list[Nic]:
    """The ports that no GPU got, though they are as near to one as the port that it did get."""
    used = {pick.wire for pick in picks if pick}
    idle = {
        nic.wire: nic
        for nic in nics
        for gpu, pick in zip(gpus, picks, strict=True)
        if pick and nic.wire not in used and gpu.distance(nic.place) <= gpu.distance(pick.place)
    }
    return list(idle.values())


def shares(uses: Sequence[tuple[Hashable, float]]) -> list[float]:
    """Each GPU's GB/s, from the physical port that it uses and that port's Gb/s."""
    load = collections.Counter(nic for nic, _ in uses)
    return [gbits / load[nic] / 8 for nic, gbits in uses]


def assured_gbs(gpus: Sequence[Place], nics: Sequence[Nic], asked: Sequence[Nic] | None) -> float:
    """The smallest share of any GPU, or of any on a NIC in `asked` when those like it are used."""
    if asked is not None:
        kinds = {nic.kind for nic in asked if nic.is_active}
        nics = [nic for nic in nics if nic.kind in kinds]
    pool = compute_network(nics, gpus)
    picks = [nic for nic in assign(gpus, pool) if nic]
    load = collections.Counter(nic.wire for nic in picks)
    counted = picks if asked is None else [nic for nic in pool if nic in asked]
    return min((nic.gbits / max(load[nic.wire], 1) / 8 for nic in counted), default=0.0)


def _nearest(gpu: Place, nics: Sequence[Nic]) -> Distance:
    return min(gpu.distance(nic.place) for nic in nics)
