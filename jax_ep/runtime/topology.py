"""Finds out, by handshakes between the GPUs, how the processes reach each other."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax

from jax_ep.network import domains
from jax_ep.network.advice import Finding
from jax_ep.network.domains import Domains, Reach
from jax_ep.network.worlds import Location
from jax_ep.runtime import native, nvshmem, rdma, rendezvous
from jax_ep.runtime.config import Config, all_names
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.steps import on_all_processes

# Everyone has spoken before anyone listens, so this need only cover the way there.
_LISTEN_S = 3.0
_words = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Topology:
    """The same on all processes.

    Attributes:
        network_obstacle: Why the kernels cannot span domains, or "".
        findings: To warn of.
    """

    domains: Domains
    network_obstacle: str = ""
    findings: tuple[Finding, ...] = ()


def probe(
    config: Config, locations: Sequence[Location], mapped: Sequence[Sequence[int]]
) -> tuple[Reach, ...]:
    """Collective. Shakes hands through each mapping within a host or a fabric."""
    reaches = [
        Reach(location.host, location.fabric, frozenset(theirs))
        for location, theirs in zip(locations, mapped, strict=True)
    ]
    own = reaches[jax.process_index()]
    candidates = [peer for peer in own.mapped if own.may_share_domain_with(reaches[peer])]
    unheard = _shake_hands(config, sorted(candidates), by_network=False)
    return tuple(
        dataclasses.replace(
            reach,
            heard=frozenset(
                peer
                for peer in reach.mapped - set(silent)
                if reach.may_share_domain_with(reaches[peer])
            ),
        )
        for reach, silent in zip(reaches, unheard, strict=True)
    )


def arrange(
    config: Config, reaches: Sequence[Reach], start_obstacle: str, previous: Topology | None = None
) -> Topology:
    """Collective. Raises ValueError on all processes if the settings ask for too much.

    `start_obstacle` is why NVSHMEM has not connected all processes, or "".
    """
    found, findings = domains.detect(reaches, by_host=config.nvlink_domain == "host")
    setting = all_names("ranks_per_nvlink_domain")
    try:
        chosen, remarks = domains.subdivide(found, config.ranks_per_nvlink_domain, setting)
    except ValueError as error:
        raise ValueError(" ".join(map(str, [error, *findings]))) from None
    if previous is not None and previous.domains == chosen:
        obstacle = previous.network_obstacle
    elif len(chosen) > 1:
        obstacle = start_obstacle or _try_network(config, chosen, reaches)
    else:
        obstacle = ""
    return Topology(chosen, obstacle, (*findings, *remarks))


def _shake_hands(config: Config, peers: Sequence[int], by_network: bool) -> list[list[int]]:
    """Returns, for each process, those of its `peers` that it did not hear."""
    word, ordinal = next(_words), native.ordinal()

    def shake(listen_s: float) -> list[int]:
        listen_ns = round(listen_s * 1e9)
        heard = native.extension().handshake(ordinal, peers, by_network, word, listen_ns)
        return sorted(set(peers) - set(heard)) if listen_s else []

    what = f"the handshake {'over the network' if by_network else 'through peer mappings'}"
    on_all_processes(f"sending {what}", lambda: shake(0), config)
    return on_all_processes(what, lambda: shake(min(_LISTEN_S, config.timeout_s / 2)), config)


def _try_network(config: Config, chosen: Domains, reaches: Sequence[Reach]) -> str:
    """An obstacle is no error, since groups within a domain can do without the network."""
    obstacles = on_all_processes("loading the kernels that span domains", _attach, config)
    for process, obstacle in enumerate(obstacles):
        if obstacle:
            return f"on process {process}, {obstacle}"
    labels = domains.label_processes(chosen)
    far = [peer for peer, label in enumerate(labels) if label != labels[jax.process_index()]]
    for process, silent in enumerate(_shake_hands(config, far, by_network=True)):
        if silent:
            fix = (
                "NVSHMEM sends them through its mapping; restart with nvlink_domain=host, which "
                "stops that between hosts"
                if process in reaches[silent[0]].mapped
                else "check the NICs with `python -m jax_ep doctor`"
            )
            senders = rendezvous.name_processes(silent[:4])
            return f"signals from {senders} do not reach process {process}: {fix}"
    return ""


def _attach() -> str:
    try:
        nvshmem.attach_kernels(uses_ibgda=rdma.uses_ibgda())
    except KernelsUnavailable as error:
        return str(error)
    return ""
