"""Asks Linux which way it would send a packet. Nothing is sent."""

import errno
import ipaddress
import socket
import struct

# From linux/netlink.h and linux/rtnetlink.h.
_REQUEST, _ERROR, _GET_ROUTE, _FIB_MATCH = 1, 2, 26, 0x2000
_DESTINATION, _SOURCE, _INTERFACE, _OWN_ADDRESS = 1, 2, 4, 7
_HEADER, _ROUTE, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("8BI"), struct.Struct("HH")


def resolve(endpoint: str) -> str:
    """The IP address of `host:port`, or "". IPv4 comes first, as it does for NVSHMEM."""
    try:
        found = socket.getaddrinfo(endpoint.rpartition(":")[0].strip("[]"), None)
    except (OSError, ValueError):
        return ""
    return str(min(found, key=lambda entry: entry[0])[4][0])


def source_toward(address: str) -> str:
    """This host's own address in traffic to an IP address, or ""."""
    source = _find_route(address).get(_OWN_ADDRESS)
    return str(ipaddress.ip_address(source)) if source else ""


def interface_toward(address: str) -> str:
    """The interface by which traffic to an IP address leaves, or ""."""
    index = _find_route(address).get(_INTERFACE)
    return dict(socket.if_nameindex()).get(struct.unpack("I", index)[0], "") if index else ""


def lacks_route(interface: str, source: str, destination: str) -> bool:
    """Whether no routing table leads there from this interface. False if that is not known."""
    ours, theirs = ipaddress.ip_address(source), ipaddress.ip_address(destination)
    if ours.version != theirs.version:
        return True
    try:
        index = struct.pack("I", socket.if_nametoindex(interface))
        _ask_kernel(destination, {_SOURCE: ours.packed, _INTERFACE: index}, _FIB_MATCH)
    except OSError as error:
        return error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH)
    return False


def _find_route(address: str) -> dict[int, bytes]:
    try:
        return _ask_kernel(address, {}, flags=0)
    except (OSError, ValueError):
        return {}


def _ask_kernel(destination: str, attributes: dict[int, bytes], flags: int) -> dict[int, bytes]:
    """What `ip route get` does. Returns the route's attributes, or raises OSError."""
    target = ipaddress.ip_address(destination)
    family, bits = socket.AF_INET if target.version == 4 else socket.AF_INET6, target.max_prefixlen
    body = _ROUTE.pack(family, bits, bits * (_SOURCE in attributes), 0, 0, 0, 0, 0, flags)
    for kind, value in ({_DESTINATION: target.packed} | attributes).items():
        body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value
    if not hasattr(socket, "AF_NETLINK"):
        raise OSError("this is not Linux")
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as handle:
        handle.settimeout(5)
        handle.send(_HEADER.pack(_HEADER.size + len(body), _GET_ROUTE, _REQUEST, 1, 0) + body)
        reply = handle.recv(1 << 16)
    end, kind, *_ = _HEADER.unpack_from(reply)
    if kind == _ERROR:
        raise OSError(-struct.unpack_from("i", reply, _HEADER.size)[0], "no route")
    found, at = {}, _HEADER.size + _ROUTE.size
    while at < end:
        size, kind = _ATTRIBUTE.unpack_from(reply, at)
        found[kind] = reply[at + _ATTRIBUTE.size : at + size]
        at += max(size + -size % 4, _ATTRIBUTE.size)
    return found
