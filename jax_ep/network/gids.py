"""A RoCE port's source addresses."""

import dataclasses
import ipaddress
import pathlib
from collections.abc import Iterable

from jax_ep.network import sysfs


@dataclasses.dataclass(frozen=True)
class Gid:
    """`kind` is "RoCE v2" or "IB/RoCE v1". It and `interface` are "" if they could not be read."""

    index: int
    address: str
    kind: str
    interface: str

    @property
    def is_roce_v2(self) -> bool:
        return self.kind == "RoCE v2"


def read_gids(port: pathlib.Path) -> tuple[Gid, ...]:
    """The entries in use. The others are zero, and reading their attributes fails."""
    gids = []
    for index, path in sysfs.numbered_children(port / "gids").items():
        try:
            address = ipaddress.IPv6Address(sysfs.read(path))
        except ValueError:
            continue
        if int(address) % 2**64:
            kind, interface = (
                sysfs.read(port / "gid_attrs" / name / path.name) for name in ("types", "ndevs")
            )
            gids.append(Gid(index, str(address.ipv4_mapped or address), kind, interface))
    return tuple(gids)


def is_blank(port: pathlib.Path) -> bool:
    """Whether the table can be read and is all zeros, as a pod sees the ports of other pods."""
    entries = [sysfs.read(path) for path in sysfs.numbered_children(port / "gids").values()]
    return any(entries) and not read_gids(port)


def best_gid(gids: Iterable[Gid]) -> Gid | None:
    """The first RoCE v2 GID that can be routed, IPv4 before IPv6, or else a link-local one."""

    def preference(gid: Gid) -> tuple[bool, int]:
        address = ipaddress.ip_address(gid.address)
        return address.is_link_local, address.version

    return min((gid for gid in gids if gid.is_roce_v2), key=preference, default=None)
