"""What `initialize` would do on this host, if it were one of several with a process per GPU."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jax_ep.doctor import software
from jax_ep.network import advice, gpus, sizing
from jax_ep.network.advice import Finding
from jax_ep.network.nics import Nic, find_nics
from jax_ep.network.sysfs import Sysfs
from jax_ep.network.system import System
from jax_ep.runtime import (
    addressing,
    environment,
    nic_choice,
    nvshmem,
    rdma,
    rdma_checks,
    rdma_plan,
    sockets,
)
from jax_ep.runtime.config import Config, findings_in_environment
from jax_ep.runtime.errors import SetupWarning
from jax_ep.runtime.rdma_plan import PeerNic, RdmaPlan


def gather(tree: Sysfs, num_local_gpus: int | None) -> dict[str, Any]:
    """Raises ValueError for a bad setting."""
    with warnings.catch_warnings(action="ignore", category=SetupWarning):
        config = Config()
    nics = find_nics(tree)
    found, driver = gpus.find_gpus(tree)
    ranks = gpus.local_ranks(tree, found, num_local_gpus)
    choice = nic_choice.choose(config, nics, [gpu.place for gpu in ranks])
    picks, peer_nics = choice.picks, [PeerNic.of("this host", nic) for nic in choice.picks]
    plans, notes = [], [*sockets.notes(), *choice.notes]
    for rank, nic in enumerate(picks):
        addressing.check_fits(config, nic)
        plans.append(rdma_plan.make_plan(config, nic, peer_nics, rank, notes))
    tree.notes += [note for plan in plans for note in plan.notes]
    host = rdma_checks.inspect_system(tree, plans[0], ordinal=0)

    installed = software.inspect(driver)
    if installed.library is None:
        tree.notes.append(
            "NVSHMEM is not loaded, so its variables are those of the oldest version."
        )
    version = installed.library.version if installed.library else nvshmem.OLDEST_VERSION
    misfits = list(software.misfits(installed, found, uses_ibgda=plans[0].ibgda))
    uses_fabric = config.nvlink_domain != "host" and any(gpu.fabric for gpu in ranks)
    uses_fabric &= not environment.is_on("NVSHMEM_DISABLE_MNNVL")
    variables = nvshmem.variables(version, plans[0], uses_fabric=uses_fabric) | sockets.choose([])
    findings = [
        *misfits,
        *findings_in_environment(config),
        *advice.on_ports_down(nics),
        *advice.on_sharing(nics, [nic for nic in picks if nic]),
        *rdma_checks.obstacles(plans[0], peer_nics, host, version),
        *rdma_checks.on_rails(peer_nics, 0),
        *rdma_checks.slowdowns(plans[0], host, version),
        *(_on_imex(host) if uses_fabric else ()),
        *(finding for plan in plans for finding in plan.findings),
        *_try_hook(tree, plans[0], installed.library),
    ]
    backend, reason = software.backend(installed, found)
    gbs = min(plan.gbs for plan in plans)
    return {
        "versions": installed.versions,
        "versions_fit": not misfits,
        "backend": backend,
        "backend_reason": reason,
        "gpus": list(map(_describe_rank, ranks, plans)),
        "nics": [_describe_nic(nic, picks) for nic in nics],
        "rdma_gbs_per_gpu": gbs,
        "sms_to_keep_up": sizing.sms_to_keep_up(gbs) if gbs else None,
        "nvlink_domains": gpus.nvlink_domains(ranks),
        "system": dataclasses.asdict(host),
        "qp_plan": _describe_qps(plans[0]),
        "nvshmem_env": dict(sorted(variables.items())),
        "warnings": list(map(dataclasses.asdict, dict.fromkeys(findings))),
        "notes": list(dict.fromkeys(tree.notes)),
    }


def _on_imex(host: System) -> Iterator[Finding]:
    if host.imex_channel is False:
        yield Finding(
            "The GPUs are on an NVLink fabric, but without an IMEX channel it cannot join hosts.",
            "Run nvidia-imex, and give this process a channel in /dev/nvidia-caps-imex-channels.",
        )


def _try_hook(tree: Sysfs, plan: RdmaPlan, library: nvshmem.Library | None) -> list[Finding]:
    """It does nothing until NVSHMEM starts, which it never does here."""
    return rdma.install_hook(plan, library) if library and tree.is_live and plan.edits_qps else []


def _describe_rank(gpu: gpus.Gpu, plan: RdmaPlan) -> dict[str, Any]:
    nic = plan.nic
    is_placed = nic and nic.place.path and gpu.place.path
    return {
        "name": gpu.name or None,
        "pci_address": gpu.place.address or None,
        "nvlink_fabric": gpu.fabric or None,
        "nic": nic and nic.name,
        "nic_distance": gpu.place.distance(nic.place).name.lower() if nic and is_placed else None,
        "rdma_gbs": plan.gbs,
    }


def _describe_nic(nic: Nic, picks: Sequence[Nic | None]) -> dict[str, Any]:
    return {
        "name": nic.name,
        "state": nic.state or None,
        "link_layer": nic.link_layer or None,
        "usable_gbits": nic.gbits,
        "pci_address": nic.place.address or None,
        "interfaces": nic.interfaces,
        "bond": nic.bond and dataclasses.asdict(nic.bond),
        "gids": list(map(dataclasses.asdict, nic.gids)),
        "local_ranks": [rank for rank, pick in enumerate(picks) if pick == nic],
    }


def _describe_qps(plan: RdmaPlan) -> dict[str, Any]:
    return {
        "ibgda": plan.ibgda,
        "proxy_transport": plan.proxy,
        "qps_per_peer": plan.qps_per_peer,
        "qp_depth": plan.config.qp_depth,
        "traffic_class": plan.traffic_class or 0,
        "service_level": plan.service_level or 0,
        "gid_index": plan.gid_index,
        "udp_source_ports": plan.udp_source_ports[: plan.qps_per_peer],
        "lag_affinity_ports": plan.num_lag_ports,
    }
