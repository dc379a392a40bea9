"""Builds sysfs trees, laid out and linked as Linux lays them out."""

import ipaddress
import itertools
import os
import pathlib


class Host:
    """A seat is (NUMA node, host bridge, switch), or None for a tree with no PCI devices."""

    def __init__(self, root):
        self.root = pathlib.Path(root)
        self.gpu_addresses = []
        self._buses = itertools.count(0x41)
        self._addresses = itertools.count(1)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        path, target = self.root / path, self.root / target
        path.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target.resolve(), path.parent.resolve()))

    def spoil(self, pattern):
        """Makes reading fail even for root, as it does for a file whose driver returns an error."""
        paths = list(self.root.glob(pattern))
        assert paths
        for path in paths:
            path.unlink()
            path.mkdir()

    def pci_device(self, seat, vendor, kind):
        bus = next(self._buses)
        address = f"0000:{bus:02x}:00.0"
        if seat is None:
            return pathlib.Path("devices/virtual/unplaced", str(bus))
        numa_node, bridge, switch = seat
        upstream = f"0000:{bridge:02x}:{switch:02x}.0/{switch + 1:04x}:{bridge:02x}:00.0"
        folder = pathlib.Path(
            f"devices/pci0000:{bridge:02x}", upstream, f"0000:{bus:02x}:1f.0", address
        )
        for name, text in {"numa_node": numa_node, "vendor": vendor, "class": kind}.items():
            self.write(folder / name, text)
        self.link(f"bus/pci/devices/{address}", folder)
        return folder

    def gpu(self, seat):
        self.gpu_addresses.append(self.pci_device(seat, "0x10de", "0x030200").name)

    def interface(self, device, name, gbits):
        folder = device / "net" / name
        self.write(folder / "speed", round(gbits * 1000) if gbits else -1)
        self.link(f"class/net/{name}", folder)
        self.count(name, 0, 0)
        return folder

    def count(self, interface, sent, received):
        self.write(f"class/net/{interface}/statistics/tx_bytes", sent)
        self.write(f"class/net/{interface}/statistics/rx_bytes", received)

    def nic(self, name, gbits=400, seat=None, *, roce=False, state="4: ACTIVE", **options):
        device = self.pci_device(seat, "0x15b3", "0x020700")
        self.link(device / "driver", f"bus/pci/drivers/{options.get('driver', 'mlx5_core')}")
        self.link(f"class/infiniband/{name}", device / "infiniband" / name)
        self.link(f"class/infiniband/{name}/device", device)
        self.interface(device, f"{name}_p0", gbits)
        self.port(name, 1, gbits, roce, state, options.get("gids_of", f"{name}_p0"))
        return device

    def port(self, name, number, gbits, roce=False, state="4: ACTIVE", interface=""):
        port = pathlib.Path("class/infiniband", name, "ports", str(number))
        self.write(port / "rate", f"{gbits:g} Gb/sec (4X NDR)")
        self.write(port / "state", state)
        self.write(port / "phys_state", "3: Disabled" if "DOWN" in state else "5: LinkUp")
        self.write(port / "link_layer", "Ethernet" if roce else "InfiniBand")
        self.write(port / "counters/port_xmit_data", 0)
        self.write(port / "counters/port_rcv_data", 0)
        own = next(self._addresses)
        addresses = [f"fe80::{own}", f"::ffff:192.0.2.{own}"] if roce else []
        self.gids(name, itertools.product(addresses, ["IB/RoCE v1", "RoCE v2"]), interface, number)

    def gids(self, name, entries, interface="", port=1):
        port = pathlib.Path("class/infiniband", name, "ports", str(port))
        for index, entry in itertools.zip_longest(range(12), entries):
            address, kind = entry or ("::", "")
            digits = ipaddress.IPv6Address(address).packed.hex(":", 2)
            self.write(port / f"gids/{index}", digits)
            if entry:
                self.write(port / f"gid_attrs/types/{index}", kind)
                self.write(port / f"gid_attrs/ndevs/{index}", interface)

    def bond(self, name, gbits=200, seat=None, *, states=("active", "active"), **options):
        """One RDMA device whose card bonds its ports. mlx5_bond_3 has the interface bond3."""
        bond = f"bond{name[-1]}"
        self.nic(name, gbits, seat, roce=True, gids_of=bond)
        slaves = {f"{name}_p{index}": state for index, state in enumerate(states)}
        for slave in list(slaves)[1:]:
            self.interface(self.pci_device(seat, "0x15b3", "0x020000"), slave, gbits)
        self.enslave(bond, slaves, gbits, **options)

    def enslave(self, bond, slaves, gbits, mode="802.3ad 4", policy="layer3+4 1"):
        folder = pathlib.Path("devices/virtual/net", bond)
        sending = [slave for slave, state in slaves.items() if state == "active"]
        self.write(folder / "speed", gbits * 1000 * len(sending) or -1)
        self.write(folder / "bonding/mode", mode)
        self.write(folder / "bonding/xmit_hash_policy", policy)
        self.write(folder / "bonding/slaves", " ".join(slaves))
        self.write(folder / "bonding/active_slave", sending[0] if "backup" in mode else "")
        self.link(f"class/net/{bond}", folder)
        for slave, state in slaves.items():
            own = pathlib.Path("class/net", slave)
            self.link(own / "master", folder)
            self.write(own / "bonding_slave/state", "active" if state == "active" else "backup")
            self.write(own / "bonding_slave/mii_status", "down" if state == "down" else "up")
            if state == "down":
                self.write(own / "speed", -1)


def eight_seats(host, has_pci):
    """Adds 8 GPUs, each on a switch and a host bridge of its own, 4 to a NUMA node."""
    if not has_pci:
        return [None] * 8
    seats = [(index // 4, index, 0) for index in range(8)]
    for seat in seats:
        host.gpu(seat)
    return seats


def eight_nics(host, has_pci=True):
    for index, seat in enumerate(eight_seats(host, has_pci)):
        host.nic(f"mlx5_{index}", 400, seat)


def four_nics(host, has_pci=True):
    for index, seat in enumerate(eight_seats(host, has_pci)[::2]):
        host.nic(f"mlx5_{index}", 400, seat)


def four_bonds(host, has_pci=True):
    for index, seat in enumerate(eight_seats(host, has_pci)[1::2]):
        host.bond(f"mlx5_bond_{index}", 200, seat)


def eight_bonds(host, has_pci=True):
    for index, seat in enumerate(eight_seats(host, has_pci)):
        host.bond(f"mlx5_bond_{index}", 400, seat)


def with_storage_bond(host, has_pci=True):
    seats = eight_seats(host, has_pci)
    host.bond("mlx5_bond_0", 100, seats[0])
    for index, seat in zip([0, *range(3, 10)], seats, strict=True):
        host.nic(f"mlx5_{index}", 400, seat)


def sixteen_efas(host):
    for index, seat in enumerate(eight_seats(host, has_pci=True) * 2):
        host.nic(f"rdmap{index}s0", 200, seat, driver="efa")
        host.write(f"class/infiniband/rdmap{index}s0/ports/1/link_layer", "Unknown")
        host.gids(f"rdmap{index}s0", [(f"fe80::{index + 1}", "IB/RoCE v1")])
