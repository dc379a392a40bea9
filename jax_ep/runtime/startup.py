"""Decides how NVSHMEM will connect the job's processes, and starts it."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax

from jax_ep.network import pci, sysfs, worlds
from jax_ep.network.domains import Domains
from jax_ep.network.nics import find_nics
from jax_ep.network.worlds import Location
from jax_ep.runtime import (
    addressing,
    environment,
    fabric,
    native,
    nic_choice,
    nvshmem,
    rdma,
    rdma_checks,
    rdma_plan,
    sockets,
)
from jax_ep.runtime.config import Config, settings_that
from jax_ep.runtime.errors import warn_of
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.rdma_plan import PeerNic, RdmaPlan
from jax_ep.runtime.steps import StepFailed, on_all_processes

_NIC_ADVICE = (
    "`python -m jax_ep doctor` checks a host, and each NIC must reach all others, also on other "
    "rails. With JAX_EP_NIC=none, groups within an NVLink domain keep the kernels"
)
_PEER_ADVICE = (
    "A host's GPUs need peer access to each other, and its processes must share /tmp. "
    "NVSHMEM_DEBUG=INFO gives the cause"
)

_logger = logging.getLogger("jax_ep")

Peers = Sequence[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Startup:
    """The same on all processes, but for `config`.

    Attributes:
        worlds: The sets of processes that start NVSHMEM together.
        obstacle: Why there are several, or "".
        uses_nics: Whether NVSHMEM is given a transport between hosts.
    """

    config: Config
    locations: tuple[Location, ...]
    worlds: Domains
    obstacle: str = ""
    uses_nics: bool = False

    @property
    def own_world(self) -> tuple[int, ...]:
        return next(world for world in self.worlds if jax.process_index() in world)

    @property
    def is_one_machine(self) -> bool:
        return len({location.machine for location in self.locations}) == 1

    def check_unchanged(self, config: Config) -> None:
        """On one machine, none of these settings has reached NVSHMEM."""
        fixed = settings_that(self.config, "is_rdma") | {"nvlink_domain": self.config.nvlink_domain}
        for name, value in fixed.items():
            if getattr(config, name) != value and not self.is_one_machine:
                raise ValueError(
                    f"{name} was {'auto' if value is None else value} when NVSHMEM started, and "
                    "changing it takes a new process"
                )


def prepare(config: Config, peers: Peers) -> Startup:
    """Collective. Sets NVSHMEM's variables, which it reads when it makes its id or is given it."""
    locations = [Location(peer["host"], peer["hostname"]) for peer in peers]
    locations = fabric.add_fabrics(config, locations, peers[jax.process_index()]["pci_address"])
    startup = Startup(config, tuple(locations), worlds.without_network(locations))
    warn_of(worlds.on_containers(locations, startup.worlds))
    library, plan = nvshmem.load(), None
    if len(startup.worlds) > 1:
        plan, obstacle = _plan_network(config, peers, locations, library.version)
        startup = dataclasses.replace(startup, obstacle=obstacle)
    if plan:
        startup = dataclasses.replace(startup, worlds=(tuple(range(len(peers))),), uses_nics=True)
        rdma.prepare(plan, library)
    elif startup.obstacle:
        _logger.info("Only groups within an NVLink domain get the kernels: %s", startup.obstacle)
    environment.export(
        nvshmem.variables(
            library.version,
            plan,
            is_one_machine=startup.is_one_machine,
            uses_fabric=any(location.fabric for location in locations),
        )
        | sockets.variables(config, peers, startup.own_world)
    )
    return startup


def start(startup: Startup) -> None:
    """Collective. Raises KernelsUnavailable on all processes if NVSHMEM gave up on any."""
    extension, config, world = native.extension(), startup.config, startup.own_world
    ordinal, pe = native.ordinal(), world.index(jax.process_index())
    try:
        ids = on_all_processes(
            "making NVSHMEM's id", lambda: extension.unique_id().hex() if pe == 0 else "", config
        )
        on_all_processes(
            "starting NVSHMEM",
            lambda: extension.start_nvshmem(ordinal, bytes.fromhex(ids[world[0]]), pe, len(world)),
            config,
        )
    except StepFailed as error:
        advice = _NIC_ADVICE if startup.uses_nics else _PEER_ADVICE
        raise KernelsUnavailable(f"{error}. {advice}") from None


def _plan_network(
    config: Config, peers: Peers, locations: Sequence[Location], version: nvshmem.Version
) -> tuple[RdmaPlan | None, str]:
    """Either every process gets a plan, or all get the same obstacle."""
    if finding := worlds.find_obstacle(locations):
        return None, f"NVSHMEM cannot connect these hosts: {finding}".removesuffix(".")
    tree, process = sysfs.live(), jax.process_index()
    plan, peer_nics = _plan_rdma(config, peers, tree)
    host = rdma_checks.inspect_system(tree, plan, native.ordinal())
    gaps = list(rdma_checks.on_rails(peer_nics, process))
    is_overruled = bool(config.nic) or not plan.named_nic
    found = [
        *rdma_checks.obstacles(plan, peer_nics, host, version),
        *([] if is_overruled else gaps),
    ]
    obstacles = on_all_processes("checking the network", lambda: " ".join(map(str, found)), config)
    for peer, obstacle in enumerate(obstacles):
        if obstacle:
            return None, f"process {peer} cannot use the network: {obstacle}".removesuffix(".")
    rdma.log_notes(tree)
    findings = (*plan.findings, *gaps, *rdma_checks.slowdowns(plan, host, version))
    return dataclasses.replace(plan, findings=findings), ""


def _plan_rdma(config: Config, peers: Peers, tree: sysfs.Sysfs) -> tuple[RdmaPlan, list[PeerNic]]:
    process = jax.process_index()
    host = peers[process]["host"]
    places = {
        index: pci.locate_address(tree, peer["pci_address"])
        for index, peer in enumerate(peers)
        if peer["host"] == host
    }
    nic = None
    notes = sockets.notes()

    def choose() -> dict[str, Any]:
        nonlocal nic
        choice = nic_choice.choose(config, find_nics(tree), list(places.values()))
        nic = choice.picks[list(places).index(process)]
        notes.extend(choice.notes)
        addressing.check_fits(config, nic)
        gid_index = addressing.decide(config, nic, is_named=True).gid_index
        return dataclasses.asdict(PeerNic.of(host, nic, gid_index))

    peer_nics = [PeerNic(**x) for x in on_all_processes("choosing a NIC", choose, config)]
    return rdma_plan.make_plan(config, nic, peer_nics, process, notes), peer_nics
