"""Decides, from the settings and a host's NICs, how each of its processes will use RDMA."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from jax_ep.network import advice, assignment, sizing
from jax_ep.network.advice import Finding
from jax_ep.network.gids import best_gid
from jax_ep.network.nics import Nic
from jax_ep.network.pci import Place
from jax_ep.runtime import environment, quantities
from jax_ep.runtime.config import Config, all_names

HEEDS_NICS = "NVSHMEM_ENABLE_NIC_PE_MAPPING"  # From 3.8, a list of NICs is ignored without it.

_MOST_ROCE_PRIORITY = 7
_NIC_VARIABLES = ("NVSHMEM_HCA_LIST", "NVSHMEM_HCA_PE_MAPPING")
_GID_VARIABLES = ("NVSHMEM_IB_ADDR_FAMILY", "NVSHMEM_IB_ADDR_RANGE", "NVSHMEM_IB_ROCE_VERSION_NUM")


@dataclasses.dataclass(frozen=True)
class Link:
    """What a process tells the others about its NIC, whose name is "" if it has none."""

    host: str
    nic: str = ""
    link_layer: str = ""
    gbits: float = 0
    num_lag_ports: int = 0
    allows_ibgda: bool = False
    wire: str = ""

    @classmethod
    def of(cls, host: str, nic: Nic | None) -> "Link":
        if nic is None:
            return cls(host)
        # A VF's or a bond's driver may be hidden, so only a known other one rules IBGDA out.
        is_mlx5 = nic.driver == "" or nic.driver.startswith("mlx5")
        return cls(host, nic.name, nic.link_layer, nic.gbits, nic.num_lag_ports, is_mlx5, nic.wire)


@dataclasses.dataclass(frozen=True)
class RdmaPlan:
    """One process's plan.

    Attributes:
        config: The user's. The fields below that share a name with its own have "auto" decided.
        nic: The NIC that it uses, or our estimate if NVSHMEM chooses.
        named_nic: The same, but None if NVSHMEM chooses.
        gbs: This GPU's share of it.
        most_gbs: The largest share in the job.
        udp_source_ports: In the order in which the QPs to each remote address take them.
        num_lag_ports: The ports of a bond to pin QPs to, or 0.
    """

    config: Config
    nic: Nic | None
    named_nic: Nic | None
    gbs: float
    most_gbs: float
    qps_per_peer: int
    ibgda: bool
    gid_index: int | None
    udp_source_ports: tuple[int, ...]
    num_lag_ports: int
    findings: tuple[Finding, ...] = ()

    @property
    def edits_qps(self) -> bool:
        return bool(self.udp_source_ports or self.num_lag_ports)

    @property
    def wants_hook(self) -> bool:
        """With nothing to edit, it still counts the QPs, which tells whether IBGDA connected."""
        return self.edits_qps or (self.ibgda and self.config.udp_source_ports != "off")


def pick_nics(config: Config, nics: Sequence[Nic], gpus: Sequence[Place]) -> list[Nic | None]:
    """A NIC for each of a host's GPUs. Raises ValueError if the settings leave none."""
    source, names = (all_names("nic"), config.nic) if config.nic else _users_choice()
    if not names:
        return assignment.assign(gpus, assignment.compute_network(nics, gpus))
    excludes = names.startswith("^")
    if not nics:
        return assignment.assign(gpus, [] if excludes else list(map(_on_trust, names.split(","))))
    allowed = [nic for nic in assignment.select(nics, names, source) if nic.is_active]
    if not allowed:
        raise ValueError(f"{source} is {names!r}, which leaves no port that is active")
    pool = assignment.compute_network(allowed, gpus) if excludes else allowed
    return assignment.assign(gpus, pool)


def check_fits(config: Config, nic: Nic | None) -> None:
    """Raises ValueError for what NVSHMEM would mask, or fail on without naming the setting."""
    if nic is None or not nic.is_roce:
        return
    if (config.service_level or 0) > _MOST_ROCE_PRIORITY:
        raise ValueError(
            f"{all_names('service_level')} must be from 0 to {_MOST_ROCE_PRIORITY} on RoCE, which "
            f"{nic.name} uses; got {config.service_level}"
        )
    if nic.gids and config.gid_index not in (None, *(gid.index for gid in nic.gids)):
        table = ", ".join(f"{gid.index} ({gid.address}, {gid.kind})" for gid in nic.gids)
        raise ValueError(
            f"{all_names('gid_index')} must be one of {nic.name}'s GIDs: {table}; "
            f"got {config.gid_index}"
        )


def make_plan(config: Config, nic: Nic | None, links: Sequence[Link], process: int) -> RdmaPlan:
    """`links` has every process's, so that all reach the same `qps_per_peer` and `ibgda`."""
    shares = assignment.shares([((link.host, link.wire), link.gbits) for link in links])
    wanted = map(sizing.default_qps_per_peer, shares, (link.num_lag_ports for link in links))
    ibgda = config.ibgda
    if ibgda is None:
        ibgda = all(link.allows_ibgda for link in links) and not _uses_gpunetio()
    named_nic = nic if config.nic or not _user_maps_nics() else None
    # A GID's index means something only on the NIC that NVSHMEM is sure to use.
    gid_index = config.gid_index
    if named_nic and gid_index is None and not any(map(environment.users, _GID_VARIABLES)):
        gid_index = gid.index if (gid := best_gid(named_nic.gids)) else None

    can_hook = ibgda and nic is not None and nic.link_layer != "InfiniBand"
    ports: Sequence[int] = ()
    if can_hook and config.udp_source_ports == "auto":
        local_rank = sum(link.host == links[process].host for link in links[:process])
        ports = sizing.default_udp_ports(local_rank)
    elif can_hook and isinstance(config.udp_source_ports, tuple):
        ports = config.udp_source_ports
    plan = RdmaPlan(
        config=config,
        nic=nic,
        named_nic=named_nic,
        gbs=shares[process],
        most_gbs=max(shares),
        qps_per_peer=config.qps_per_peer or max(wanted),
        ibgda=ibgda,
        gid_index=gid_index,
        udp_source_ports=sizing.in_hashing_order(ports),
        num_lag_ports=links[process].num_lag_ports if can_hook and config.lag_affinity else 0,
    )
    return dataclasses.replace(plan, findings=(*_on_links(plan, links), *_on_settings(plan)))


def _users_choice() -> tuple[str, str]:
    """The variable through which the user limits NVSHMEM's NICs, and the names in it."""
    for variable in _NIC_VARIABLES:
        if text := environment.users(variable):
            without_counts = re.sub(r"(:\d+):\d+", r"\1", text)
            return variable, quantities.named(variable, quantities.read_nic_names, without_counts)
    return "", ""


def _user_maps_nics() -> bool:
    """Whether the user has NVSHMEM hand the NICs out. A plain list only limits our choice."""
    variable = _users_choice()[0]
    return variable == "NVSHMEM_HCA_PE_MAPPING" or (
        bool(variable) and environment.is_on(HEEDS_NICS)
    )


def _on_trust(name: str) -> Nic:
    """Where sysfs shows no NIC, as in some containers, a name is taken as it is."""
    device, _, port = name.partition(":")
    return Nic(device, int(port or 1), state="")


def _uses_gpunetio() -> bool:
    """NVSHMEM refuses to start with both this and IBGDA."""
    return environment.is_on("NVSHMEM_GPUNETIO_ENABLE_GDAKI")


def _on_links(plan: RdmaPlan, links: Sequence[Link]) -> Iterator[Finding]:
    nic = plan.nic
    if nic is None:
        yield Finding(
            "This host has no active RDMA NIC, which a job of several hosts needs unless NVLink "
            "joins them.",
            "If it has one, load its driver, and give a container /dev/infiniband and /sys.",
        )
        return
    if not nic.state:
        yield Finding(
            f"{nic.name} is not in sysfs, so it is passed to NVSHMEM unchecked.",
            "If this host has it, make /sys/class/infiniband readable.",
        )
    if len(layers := {link.link_layer for link in links if link.link_layer}) > 1:
        yield Finding(
            f"Processes use NICs that cannot reach each other: {' and '.join(sorted(layers))}.",
            "Name the NICs of one network in `nic`.",
        )
    if not plan.ibgda and plan.config.ibgda is None and not _uses_gpunetio():
        lacking = next(process for process, link in enumerate(links) if not link.allows_ibgda)
        yield Finding(
            f"IBGDA is off, because process {lacking} has no mlx5 NIC, so RDMA goes through "
            "NVSHMEM's slower CPU proxy.",
            "Set ibgda=off to accept that.",
        )
    yield from advice.on_nic(nic, is_pinned=plan.num_lag_ports > 0)


def _on_settings(plan: RdmaPlan) -> Iterator[Finding]:
    config, nic = plan.config, plan.nic
    if nic is None:
        return

    def unused(setting: str, nic_is: str, fix: str) -> Finding:
        reason = f"{nic.name} is {nic_is}" if plan.ibgda else "IBGDA is off"
        return Finding(f"{setting} has no effect, because {reason}.", fix)

    if isinstance(config.udp_source_ports, tuple) and not plan.udp_source_ports:
        yield unused("udp_source_ports", "InfiniBand", "Leave it at auto.")
    if config.lag_affinity and not plan.num_lag_ports:
        yield unused("lag_affinity", "no bond that sends on several ports", "Leave it off.")
    if 0 < len(plan.udp_source_ports) < plan.qps_per_peer:
        yield Finding(
            f"udp_source_ports has {len(plan.udp_source_ports)} port(s) for {plan.qps_per_peer} "
            "QPs per peer, so some QPs share a path.",
            "List more ports, or lower qps_per_peer.",
        )
    if plan.ibgda and nic.num_lag_ports and not plan.num_lag_ports:
        enough = sizing.default_qps_per_peer(0, nic.num_lag_ports)
        if min(plan.qps_per_peer, len(plan.udp_source_ports)) < enough:
            yield Finding(
                f"{nic.name} is a bond, and with fewer than {enough} UDP source ports per peer its "
                "slaves may be loaded unevenly.",
                "Leave qps_per_peer and udp_source_ports at auto, or set lag_affinity=on.",
            )
    if any(gid.index == plan.gid_index and gid.kind == "IB/RoCE v1" for gid in nic.gids):
        yield Finding(
            f"gid_index {plan.gid_index} of {nic.name} is RoCE v1, which has no UDP ports and "
            "cannot be routed.",
            "Leave gid_index at auto.",
        )
