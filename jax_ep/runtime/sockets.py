"""Picks the interface through which NVSHMEM's processes first find each other, over TCP.

Left alone, NVSHMEM takes the first that it sees, and stalls if that leads nowhere.
"""

import ipaddress
from collections.abc import Sequence
from typing import Any

import jax

from jax_ep import _compat
from jax_ep.network import routes
from jax_ep.runtime import environment, nccl
from jax_ep.runtime.config import Config
from jax_ep.runtime.steps import on_all_processes

_INTERFACE, _FAMILY = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_FAMILY"


def variables(
    config: Config, peers: Sequence[dict[str, Any]], world: Sequence[int]
) -> dict[str, str]:
    """Collective. `world` has the processes that this one must find."""
    stacks = [(peer["host"], peer["namespace"]) for peer in peers]
    if len(set(stacks)) == 1:
        return choose(None)
    coordinator = routes.resolve(_compat.coordinator_address())
    sources = on_all_processes("finding routes", lambda: routes.source_toward(coordinator), config)
    others = [peer for peer in world if stacks[peer] != stacks[jax.process_index()]]
    # The coordinator's own host may know itself only by a loopback address.
    return choose([*(sources[peer] for peer in others), coordinator] if others else None)


def choose(addresses: Sequence[str] | None) -> dict[str, str]:
    """The user's choice, or NCCL's, or else the network on which JAX's processes already talk.

    `addresses` are those of the processes to find, or None if loopback reaches them all.
    """
    if addresses is None:
        return {_INTERFACE: environment.users(_INTERFACE) or "lo"}
    interface = environment.users(_INTERFACE) or nccl.setting("NCCL_SOCKET_IFNAME")
    family = environment.users(_FAMILY) or nccl.setting("NCCL_SOCKET_FAMILY")
    for address in [] if interface else filter(None, addresses):
        parsed = ipaddress.ip_address(address)
        if not parsed.is_loopback and (name := routes.interface_toward(address)):
            # Without the =, eth1 would match eth10 too.
            interface, family = f"={name}", family or "AF_INET6" * (parsed.version == 6)
            break
    chosen = {_INTERFACE: interface, _FAMILY: family}
    return {name: value for name, value in chosen.items() if value}


def notes() -> list[str]:
    """Says so if `choose` follows NCCL between hosts."""
    if environment.users(_INTERFACE) or not (names := nccl.setting("NCCL_SOCKET_IFNAME")):
        return []
    return [f"NVSHMEM finds its peers through {names}, as NCCL_SOCKET_IFNAME sets it."]
