"""Decides, from the settings and a host's NICs, how each of its processes will use RDMA."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax_ep.network import advice, assignment, sizing
from jax_ep.network.advice import Finding
from jax_ep.network.nics import Nic
from jax_ep.runtime import addressing, environment, nic_choice
from jax_ep.runtime.config import Config

TRANSPORT = "NVSHMEM_REMOTE_TRANSPORT"
RELAXED_ORDERING = "NVSHMEM_IB_ENABLE_RELAXED_ORDERING"

_TRANSPORTS = ("ibrc", "ibdevx", "libfabric", "ucx", "gpunetio", "staged", "none")


@dataclasses.dataclass(frozen=True)
class PeerNic:
    """What a process tells the others about its NIC, whose name is "" if it has none.

    The fields are as in `Nic`. `address` and `interface` are those of its GID on RoCE.
    """

    host: str
    nic: str = ""
    link_layer: str = ""
    gbits: float = 0
    num_lag_ports: int = 0
    allows_ibgda: bool = False
    wire: str = ""
    subnet: str = ""
    address: str = ""
    interface: str = ""

    @classmethod
    def of(cls, host: str, nic: Nic | None, gid_index: int | None = None) -> "PeerNic":
        if nic is None:
            return cls(host)
        gid = next((gid for gid in nic.gids if gid.index == gid_index and nic.is_roce), None)
        return cls(
            host=host,
            nic=nic.name,
            link_layer="EFA" if nic.is_efa else nic.link_layer,
            gbits=nic.gbits,
            num_lag_ports=nic.num_lag_ports,
            # A VF's or a bond's driver may be hidden, so only a known other one rules IBGDA out.
            allows_ibgda=nic.driver == "" or nic.driver.startswith("mlx5"),
            wire=nic.wire,
            subnet=nic.subnet,
            address=gid.address if gid else "",
            interface=gid.interface if gid else "",
        )


@dataclasses.dataclass(frozen=True)
class RdmaPlan:
    """One process's plan.

    Attributes:
        config: The user's. The fields below that share a name with its own have "auto" decided.
        nic: The NIC that it uses, or our estimate if NVSHMEM chooses.
        named_nic: The same, but None if NVSHMEM chooses.
        gbs: This GPU's share of it.
        most_gbs: The largest share in the job.
        proxy: The transport of NVSHMEM's CPU proxy, which serves if IBGDA does not, or "none".
        relaxed_ordering: Whether the NIC may reorder its writes to GPU memory. The proxy may send
            a flag as a plain write, whereas IBGDA's is an atomic, which waits for earlier writes.
        udp_source_ports: In the order in which the QPs to each remote address take them.
        num_lag_ports: The ports of a bond to pin QPs to, or 0.
        notes: What was taken from the host's or NCCL's settings, and which ports stay idle.
    """

    config: Config
    nic: Nic | None
    named_nic: Nic | None
    gbs: float
    most_gbs: float
    qps_per_peer: int
    ibgda: bool
    proxy: str
    relaxed_ordering: bool
    traffic_class: int | None
    service_level: int | None
    gid_index: int | None
    udp_source_ports: tuple[int, ...]
    num_lag_ports: int
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def edits_qps(self) -> bool:
        return bool(self.udp_source_ports or self.num_lag_ports)

    @property
    def wants_hook(self) -> bool:
        """With nothing to edit, it still counts the QPs, which tells whether IBGDA connected."""
        return self.edits_qps or (self.ibgda and self.config.udp_source_ports != "off")


def make_plan(
    config: Config,
    nic: Nic | None,
    peers: Sequence[PeerNic],
    process: int,
    notes: Sequence[str] = (),
) -> RdmaPlan:
    """`peers` has every process's, so that all reach the same `qps_per_peer` and `ibgda`."""
    shares = assignment.shares([((peer.host, peer.wire), peer.gbits) for peer in peers])
    wanted = map(sizing.default_qps_per_peer, shares, (peer.num_lag_ports for peer in peers))
    ibgda = config.ibgda
    if ibgda is None:
        ibgda = all(peer.allows_ibgda for peer in peers) and not uses_gpunetio()
    proxy = _choose_proxy(nic, ibgda)
    # libfabric ignores a list of NICs, and mapping them would turn off its choice by distance.
    is_named = proxy != "libfabric" and bool(config.nic or not nic_choice.user_maps_nics())
    chosen = addressing.decide(config, nic, is_named=is_named)

    can_hook = ibgda and nic is not None and nic.link_layer != "InfiniBand"
    ports: Sequence[int] = ()
    if can_hook and config.udp_source_ports == "auto":
        local_rank = sum(peer.host == peers[process].host for peer in peers[:process])
        ports = sizing.default_udp_ports(local_rank)
    elif can_hook and isinstance(config.udp_source_ports, tuple):
        ports = config.udp_source_ports
    plan = RdmaPlan(
        config=config,
        nic=nic,
        named_nic=nic if is_named else None,
        gbs=shares[process],
        most_gbs=max(shares),
        qps_per_peer=config.qps_per_peer or max(wanted),
        ibgda=ibgda,
        proxy=proxy,
        relaxed_ordering=environment.is_on(RELAXED_ORDERING) and proxy == "none",
        traffic_class=chosen.traffic_class,
        service_level=chosen.service_level,
        gid_index=chosen.gid_index,
        udp_source_ports=sizing.in_hashing_order(ports),
        num_lag_ports=peers[process].num_lag_ports if can_hook and config.lag_affinity else 0,
        notes=(*notes, *chosen.notes),
    )
    findings = (*_on_peers(plan, peers), *_on_proxy(plan), *chosen.findings, *_on_settings(plan))
    return dataclasses.replace(plan, findings=findings)


def uses_gpunetio() -> bool:
    """NVSHMEM refuses to start with both this and IBGDA."""
    return environment.is_on("NVSHMEM_GPUNETIO_ENABLE_GDAKI")


def _choose_proxy(nic: Nic | None, ibgda: bool) -> str:
    if named := environment.users(TRANSPORT).lower():
        return named if named in _TRANSPORTS else "none"  # As NVSHMEM takes it.
    if nic and nic.is_efa:
        return "libfabric"
    # Otherwise the proxy would take over, unordered, if IBGDA failed to start.
    return "none" if ibgda and environment.is_on(RELAXED_ORDERING) else "ibrc"


def _on_peers(plan: RdmaPlan, peers: Sequence[PeerNic]) -> Iterator[Finding]:
    nic = plan.nic
    if nic is None:
        return
    if not nic.state:
        yield Finding(
            f"{nic.name} is not in sysfs, so it is passed to NVSHMEM unchecked.",
            "If this host has it, make /sys/class/infiniband readable.",
        )
    if not (plan.ibgda or nic.is_efa or uses_gpunetio()) and plan.config.ibgda is None:
        lacking = next(process for process, peer in enumerate(peers) if not peer.allows_ibgda)
        yield Finding(
            f"IBGDA is off, because process {lacking} has no mlx5 NIC, so RDMA goes through "
            "NVSHMEM's slower CPU proxy.",
            "Set ibgda=off to accept that.",
        )
    yield from advice.on_nic(nic, is_pinned=plan.num_lag_ports > 0)


def _on_proxy(plan: RdmaPlan) -> Iterator[Finding]:
    if (named := environment.users(TRANSPORT)) and named.lower() not in _TRANSPORTS:
        yield Finding(
            f"{TRANSPORT}={named} names no transport, so it counts as none.",
            f"Unset it, or use one of {', '.join(_TRANSPORTS)}. The setting ibgda turns IBGDA on.",
        )
    if environment.is_on(RELAXED_ORDERING) and not plan.relaxed_ordering:
        yield Finding(
            f"{RELAXED_ORDERING} is turned off, because through NVSHMEM's CPU proxy a flag could "
            "then arrive before its rows.",
            f"Unset it, or use IBGDA and unset {TRANSPORT}.",
        )
    if plan.nic and plan.config.nic and not plan.named_nic:
        yield Finding(
            "nic does not reach libfabric, which picks each GPU's NIC by distance.", "Unset it."
        )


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
