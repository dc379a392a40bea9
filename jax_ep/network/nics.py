"""Finds a host's RDMA NICs."""

import collections
import dataclasses
import pathlib
import re
import statistics

from jax_ep.network import pci, sysfs
from jax_ep.network.bonds import Bond, find_bond
from jax_ep.network.gids import Gid, is_blank, read_gids
from jax_ep.network.sysfs import Sysfs


@dataclasses.dataclass(frozen=True)
class Nic:
    """One port of an RDMA device. Text that could not be read is "".

    Attributes:
        state: The port's, or one of ours: BACKUP for an idle slave of a bond, NO_ADDRESS for RoCE
            without a GID, and NO_DEVICE if this container lacks its file in /dev/infiniband.
        port_gbits: The port's own rate, or 0 if that is not known.
        interfaces: The names by which `ip link` knows it.
        card: The PCI function that owns the physical port. Virtual functions share their parent's.
        traffic_class: What the host's driver forces on RoCE traffic, if anything.
        subnet: On InfiniBand, differs between ports that cannot be on one subnet.
    """

    device: str
    port: int = 1
    state: str = "ACTIVE"
    link_layer: str = ""
    driver: str = ""
    port_gbits: float = 0
    place: pci.Place = dataclasses.field(default_factory=pci.Place)
    interfaces: tuple[str, ...] = ()
    bond: Bond | None = None
    gids: tuple[Gid, ...] = ()
    card: str = ""
    traffic_class: int | None = None
    subnet: str = ""

    @property
    def name(self) -> str:
        """As NVSHMEM_HCA_LIST takes it."""
        return f"{self.device}:{self.port}"

    @property
    def wire(self) -> str:
        """Equal for NICs that share one physical port, and so its rate."""
        return f"{self.card or self.device}:{self.port}"

    @property
    def aliases(self) -> list[str]:
        bonded = [self.bond.name, *(slave.name for slave in self.bond.slaves)] if self.bond else []
        return [self.device, self.name, *self.interfaces, *bonded]

    @property
    def is_active(self) -> bool:
        can_send = self.bond is None or self.bond.usable_gbits(port_gbits=1) > 0
        return self.state == "ACTIVE" and can_send

    @property
    def is_roce(self) -> bool:
        return self.link_layer == "Ethernet"

    @property
    def is_efa(self) -> bool:
        return self.driver == "efa"

    @property
    def gbits(self) -> float:
        """What it can carry now. A port that is down still reports a rate."""
        if not self.is_active:
            return 0
        return self.bond.usable_gbits(self.port_gbits) if self.bond else self.port_gbits

    @property
    def kind(self) -> tuple[str, float]:
        """NICs that are alike in this are taken to be on one network."""
        healthy = self.bond.healthy_gbits(self.port_gbits) if self.bond else self.port_gbits
        return self.link_layer, healthy

    @property
    def num_lag_ports(self) -> int:
        """The physical ports over which it can spread its QPs, or 0 if it is not such a bond."""
        if self.bond is None:
            return 2 if _is_named_as_bonded(self.device) else 0
        return (len(self.bond.slaves) or 2) if self.bond.adds_up else 0


def find_nics(tree: Sysfs) -> list[Nic]:
    folder = tree.root / "class/infiniband"
    devices = sysfs.children(folder)
    if not devices:
        tree.notes.append(f"{folder} is empty, missing or unreadable.")
    nics = []
    for device in devices:
        ports = sysfs.numbered_children(device / "ports")
        if not ports:
            tree.notes.append(f"{device.name}'s ports could not be read, so it is not counted.")
        nics += [_read_nic(tree, device, number, len(ports) > 1) for number in ports]
    nics = [nic if nic.link_layer else _with_likely_link_layer(nic, nics) for nic in nics]
    members = collections.Counter(nic.bond.folder for nic in nics if nic.bond)
    return [
        _without_bond(tree, nic, nic.bond) if nic.bond and members[nic.bond.folder] > 1 else nic
        for nic in nics
    ]


def _read_nic(tree: Sysfs, device: pathlib.Path, number: int, has_other_ports: bool) -> Nic:
    port, place = device / "ports" / str(number), pci.locate(device / "device")
    link_layer = sysfs.read(port / "link_layer")
    own = [
        interface
        for interface in sysfs.children(device / "device/net")
        if not has_other_ports or sysfs.read_number(interface / "dev_port") == number - 1
    ]
    gids = () if link_layer == "InfiniBand" else read_gids(port)
    interfaces = own + [tree.interface(gid.interface) for gid in gids if gid.interface]
    # A bond of IPoIB interfaces does nothing for RDMA.
    bond = None if link_layer == "InfiniBand" else find_bond(tree, interfaces, place.address)
    speeds = (sysfs.read_number(port / "rate"), *map(sysfs.read_speed, own))
    nic = Nic(
        device=device.name,
        port=number,
        state=_read_state(tree, device, port),
        link_layer=link_layer,
        driver=sysfs.link_name(device / "device/driver"),
        port_gbits=next(filter(None, speeds), 0),
        place=place,
        interfaces=tuple(dict.fromkeys(interface.name for interface in interfaces)),
        bond=bond,
        gids=gids,
        card=sysfs.link_name(device / "device/physfn") or sysfs.link_name(device / "device"),
        traffic_class=_read_traffic_class(device / "tc" / str(number) / "traffic_class"),
        subnet=_read_subnet(port) if link_layer == "InfiniBand" else "",
    )
    tree.notes.extend(_notes_on(nic))
    return nic


def _read_state(tree: Sysfs, device: pathlib.Path, port: pathlib.Path) -> str:
    state = sysfs.read(port / "state").rpartition(" ")[2]
    if not state and sysfs.read(port / "phys_state").endswith("LinkUp"):
        state = "ACTIVE"
    if state != "ACTIVE":
        return state
    # A container's sysfs shows all of the host's NICs, whichever it was given.
    files = sysfs.children(device / "device/infiniband_verbs") if tree.is_live else []
    given = {path.name for path in sysfs.children(sysfs.SYSTEM_ROOT / "dev/infiniband")}
    if files and given.isdisjoint(file.name for file in files):
        return "NO_DEVICE"
    is_roce = sysfs.read(port / "link_layer") == "Ethernet"
    return "NO_ADDRESS" if is_roce and is_blank(port) else state


def _read_traffic_class(path: pathlib.Path) -> int | None:
    """Only NVIDIA's own driver has this file, which may also hold rules for single addresses."""
    match = re.search(r"Global tclass=(\d{1,3})\b", sysfs.read(path), re.ASCII)
    return int(match[1]) if match and int(match[1]) < 256 else None


def _read_subnet(port: pathlib.Path) -> str:
    """Separate subnets often keep the default prefix, but seldom their managers' address too."""
    prefix, manager = sysfs.read(port / "gids/0")[:19], sysfs.read(port / "sm_lid")
    return f"prefix {prefix}, manager {manager}" if prefix and manager else ""


def _notes_on(nic: Nic) -> list[str]:
    if nic.state == "NO_ADDRESS":
        return [f"{nic.name} has no GID and can reach nothing, so it is not counted."]
    if not nic.is_active:
        return [] if nic.state else [f"{nic.name}'s state could not be read, so it is not counted."]
    gaps = {
        "rate could not be read, so it counts as 0": not (nic.port_gbits or nic.gbits),
        "link layer could not be read, so it counts as that of NICs like it": not nic.link_layer,
        "bond could not be read, so it counts as one slave": nic.num_lag_ports and not nic.bond,
        "GIDs could not be read, so NVSHMEM picks one": nic.is_roce
        and not any(gid.kind for gid in nic.gids),
    }
    return [f"{nic.name}'s {what}." for what, applies in gaps.items() if applies]


def _with_likely_link_layer(nic: Nic, nics: list[Nic]) -> Nic:
    layers = (x.link_layer for x in nics if x.link_layer and x.port_gbits == nic.port_gbits)
    return dataclasses.replace(nic, link_layer=next(iter(statistics.multimode(layers)), ""))


def _is_named_as_bonded(device: str) -> bool:
    return "_bond_" in device


def _without_bond(tree: Sysfs, nic: Nic, bond: Bond) -> Nic:
    """A card that bonds in hardware is one RDMA device. Otherwise RDMA goes past the bond."""
    tree.notes.append(
        f"{nic.name} is one of several RDMA devices in {bond.name}, so it counts by itself."
    )
    slave = next((slave for slave in bond.slaves if slave.name in nic.interfaces), None)
    is_idle = slave is not None and not slave.can_send
    return dataclasses.replace(nic, bond=None, state="BACKUP" if is_idle else nic.state)
