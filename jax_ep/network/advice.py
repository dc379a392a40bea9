"""What is wrong with a host's NICs, and how to put it right."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jax_ep.network.bonds import PORT_HASHING_POLICIES, Bond
from jax_ep.network.gids import best_gid
from jax_ep.network.nics import Nic


@dataclasses.dataclass(frozen=True)
class Finding:
    problem: str
    fix: str

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


def on_ports_down(nics: Sequence[Nic]) -> Iterator[Finding]:
    for nic in nics:
        if nic.state == "INIT":
            yield Finding(
                f"{nic.name} has a link, but is down until a subnet manager sets it up.",
                "Check that one runs on its fabric.",
            )
        elif nic.state == "NO_ADDRESS":
            yield Finding(
                f"{nic.name} has no GID, so it can reach nothing and no GPU uses it.",
                "Give its network interface an IP address, unless it belongs to another pod.",
            )
        elif nic.state == "NO_DEVICE":
            yield Finding(
                f"{nic.name} has no file in /dev/infiniband, so no GPU uses it.",
                "Load ib_uverbs and give the container that file, unless it is another pod's.",
            )
        elif nic.state == "ACTIVE" and nic.bond and not nic.is_active:
            yield from _on_slaves(nic.bond)
        elif nic.state not in ("ACTIVE", "BACKUP", ""):
            yield Finding(
                f"{nic.name} is down (state {nic.state}), so no GPU uses it.",
                "Check its cable and its switch port, unless it is unused on purpose.",
            )


def on_sharing(nics: Sequence[Nic], picks: Sequence[Nic]) -> Iterator[Finding]:
    """`picks` has each GPU's NIC. The slowest GPU sets the pace of an exchange."""
    load = collections.Counter(nic.wire for nic in picks)
    if (most := max(load.values(), default=0)) < 2:
        return
    busiest = next(nic for nic in picks if load[nic.wire] == most)
    others = [nic for nic in nics if nic.is_active and nic.link_layer == busiest.link_layer]
    # Only where a GPU would gain by moving.
    if better := [x for x in others if x.gbits / (load[x.wire] + 1) > busiest.gbits / most]:
        yield Finding(
            f"{most} GPUs share {busiest.name}, though {better[0].name}, with "
            f"{better[0].gbits:g} Gb/s, has {load[better[0].wire] or 'none'}.",
            "If that is on the same network and near enough, name each process's own in `nic`.",
        )


def on_nic(nic: Nic, is_pinned: bool) -> Iterator[Finding]:
    """For a NIC in use. `is_pinned` says whether its QPs are pinned to the ports of its bond."""
    if nic.is_roce and any(gid.kind for gid in nic.gids) and best_gid(nic.gids) is None:
        yield Finding(
            f"{nic.name} has no RoCE v2 GID, so its traffic cannot be routed or spread over paths.",
            "Give its network interface an IP address.",
        )
    if nic.bond is not None:
        yield from _on_slaves(nic.bond)
        if nic.bond.adds_up and not is_pinned:
            yield from _on_balance(nic.bond)


def _on_slaves(bond: Bond) -> Iterator[Finding]:
    for slave in bond.slaves:
        if slave.state == "down":
            yield Finding(
                f"{slave.name}, a slave of {bond.name}, is down.",
                "Check its cable and its switch port.",
            )
        elif slave.state == "backup" and bond.adds_up:
            yield Finding(
                f"{slave.name} is up, but {bond.name} does not send on it.",
                "Check that LACP puts its switch port in the same group as the other slaves'.",
            )
    if bond.mode == "active-backup":
        yield Finding(
            f"{bond.name} is an active-backup bond, which sends on one slave only.",
            "To use them all, make it an 802.3ad bond, on the switch too.",
        )


def _on_balance(bond: Bond) -> Iterator[Finding]:
    if bond.port_selection == "queue_affinity":
        yield Finding(
            f"{bond.name}'s NIC is in queue-affinity mode, where UDP ports do not pick the slave.",
            "Set JAX_EP_LAG_AFFINITY=on, or the driver's lag_port_select_mode to hash.",
        )
    elif bond.hash_policy not in (*PORT_HASHING_POLICIES, ""):
        yield Finding(
            f"{bond.name}'s xmit_hash_policy is {bond.hash_policy}, which ignores UDP ports, so "
            "all QPs to a peer leave by one slave.",
            f"As root: ip link set {bond.name} type bond xmit_hash_policy layer3+4",
        )
