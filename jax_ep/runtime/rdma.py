"""Carries out this process's RDMA plan, and reports on the outcome."""

import dataclasses
import logging
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from jax_ep.network import assignment, gpus, sizing, sysfs
from jax_ep.network.advice import Finding
from jax_ep.network.nics import find_nics
from jax_ep.runtime import environment, native, nvshmem, quantities
from jax_ep.runtime.errors import warn_of
from jax_ep.runtime.rdma_plan import RdmaPlan

read_num_local_gpus = quantities.whole_number(1, 1024)

# The first that we have seen set every field of an address handle.
_ZEROES_ADDRESS_HANDLES = (3, 9, 1)

_logger = logging.getLogger("jax_ep")


@dataclasses.dataclass
class _Prepared:
    plan: RdmaPlan
    library: nvshmem.Library
    is_hooked: bool
    num_remote_peers: int = 0


# NVSHMEM starts once, so this outlives `shutdown`.
_prepared: _Prepared | None = None


def get_rdma_gbs(
    nic_name: str | None = None,
    *,
    num_local_gpus: int | None = None,
    sysfs_root: str | os.PathLike[str] = sysfs.DEFAULT_ROOT,
) -> float:
    """The GB/s of RDMA bandwidth that each GPU of this host can count on. 0.0 with no active NIC.

    Each GPU gets its nearest NIC, GPUs that share one divide its rate, and the smallest share is
    returned. That is a link rate, and PCIe or the fabric may allow less. It reads no settings, and
    if it finds no GPU it assumes one. What could not be read is logged as a warning by the logger
    `jax_ep`.

    Args:
        nic_name: Gives instead the share of a GPU on this NIC, if all NICs like it are in use.
        num_local_gpus: How many GPUs share the NICs. By default, all of the host's.
        sysfs_root: Where sysfs is.

    Raises:
        ValueError: The host has NICs, but none of this name.
    """
    if nic_name is not None:
        nic_name = quantities.named("nic_name", quantities.read_nic_names, nic_name)
    if num_local_gpus is not None:
        num_local_gpus = quantities.named("num_local_gpus", read_num_local_gpus, num_local_gpus)
    tree = sysfs.Sysfs(pathlib.Path(sysfs_root))
    if not (nics := find_nics(tree)):
        return 0.0
    found = gpus.local_ranks(tree, gpus.find_gpus(tree)[0], num_local_gpus)
    places = [gpu.place for gpu in found]
    log_notes(tree)
    asked = None if nic_name is None else assignment.select(nics, nic_name, "nic_name")
    return assignment.assured_gbs(places, nics, asked)


def log_notes(tree: sysfs.Sysfs) -> None:
    for note in tree.notes:
        _logger.warning(note)


def prepare(plan: RdmaPlan, library: nvshmem.Library) -> None:
    """Warns of the plan's findings, and installs the hooks. Call it before NVSHMEM starts."""
    global _prepared
    for note in plan.notes:
        _logger.info(note)
    failures = install_hook(plan, library)
    warn_of([*plan.findings, *(failures if plan.edits_qps else ())])
    _prepared = _Prepared(plan, library, is_hooked=plan.wants_hook and not failures)


def install_hook(plan: RdmaPlan, library: nvshmem.Library) -> list[Finding]:
    """Does so if the plan wants it. Returns why it could not.

    The hook overwrites the one pointer through which the IBGDA plugin calls libmlx5's
    `mlx5dv_devx_obj_modify`. It edits a copy of a firmware command, and only an INIT2RTR of 272
    bytes with a source port of 49152 or more, which leaves InfiniBand and RoCE v1 alone. If the NIC
    refuses the new port, it sends the original. For `lag_affinity` it follows each such QP's
    RTR2RTS with an RTS2RTS. `auto` gives each local rank an aligned block of ports, because an
    aligned run of 2^k ports splits evenly under all but one in 2^k XOR-linear hashes.
    """
    if not plan.wants_hook:
        return []
    try:
        if (plugin := library.ibgda_plugin) is None:
            raise RuntimeError(f"{library.path.parent} has no IBGDA plugin")
        native.extension().install_qp_hook(
            str(plugin), plan.udp_source_ports, plan.num_lag_ports, plan.qps_per_peer
        )
        if library.version < _ZEROES_ADDRESS_HANDLES:
            native.extension().install_ah_hook(str(plugin))
    except RuntimeError as error:
        problem = f"The QP hook could not be installed ({error}), so QPs to a peer share one path."
        fix = "Install rdma-core, or set udp_source_ports=off and lag_affinity=off."
        return [Finding(problem, fix)]
    return []


def forget() -> None:
    """For when NVSHMEM did not start."""
    global _prepared
    _prepared = None


def uses_ibgda() -> bool:
    """On one host, only if the user has set NVSHMEM up so."""
    return environment.reads_as_on(os.environ.get("NVSHMEM_IB_ENABLE_IBGDA", ""))


def network_sms() -> int | None:
    """The same on all processes."""
    most_gbs = _prepared.plan.most_gbs if _prepared else 0
    return sizing.sms_to_keep_up(most_gbs) if most_gbs else None


def rdma_status() -> dict[str, Any] | None:
    """How this process uses RDMA. None unless `initialize` has connected hosts through NICs.

    Keys:
        nic: This process's NIC.
        rdma_gbs: Its share of that NIC, in GB/s.
        qps_per_peer: The count on which all processes agreed.
        ibgda_started: Whether the GPU writes the NIC's requests. Without `PeerMappingOverride`, a
            CPU thread still rings the NIC's doorbell, and `initialize` warns of that.
        notes: What was taken from NCCL's or the host's settings, and which ports stay idle.
        hooked_qps: None without the hook of docs/networking.md#a-udp-port-for-each-qp. Otherwise it
            counts the QPs that are `ready`, `rewritten` with a UDP port of their own and `pinned`,
            and the `rewrites_refused` and `pins_refused` by the firmware.
    """
    if _prepared is None:
        return None
    plan = _prepared.plan
    counts = native.extension().count_hooked_qps() if _prepared.is_hooked else None
    # The hook keeps the plugin loaded whether it started or not.
    num_needed = max(plan.qps_per_peer * _prepared.num_remote_peers, 1)
    started = counts["ready"] >= num_needed if counts else _prepared.library.has_ibgda_loaded()
    return {
        "nic": plan.named_nic.name if plan.named_nic else None,
        "rdma_gbs": plan.gbs,
        "qps_per_peer": plan.qps_per_peer,
        "ibgda_started": started,
        "hooked_qps": counts,
        "notes": list(plan.notes),
    }


def confirm(num_remote_peers: int) -> None:
    """Warns if NVSHMEM strayed from the plan. That matters only if some peer needs a NIC."""
    if _prepared is None:
        return
    _prepared.num_remote_peers = num_remote_peers
    if num_remote_peers and (status := rdma_status()):
        _logger.info("RDMA: %s", status)
        warn_of(_shortfalls(_prepared.plan, status["ibgda_started"], status["hooked_qps"]))


def _shortfalls(
    plan: RdmaPlan, ibgda_started: bool, qps: dict[str, int] | None
) -> Iterator[Finding]:
    if plan.ibgda and not ibgda_started:
        yield Finding(
            "IBGDA did not start, so RDMA goes through NVSHMEM's slower CPU proxy.",
            "NVSHMEM_DEBUG=INFO gives the cause. Set ibgda=off to accept it.",
        )
        return
    if qps is None:
        return
    if qps["rewrites_refused"]:
        yield Finding(
            f"The NIC refused the UDP source port of {qps['rewrites_refused']} QPs, which kept "
            "NVSHMEM's.",
            "Try other udp_source_ports.",
        )
    elif plan.udp_source_ports and plan.nic and plan.nic.is_roce and not qps["rewritten"]:
        yield Finding(
            f"None of the {qps['ready']} QPs got a UDP source port of its own, so all QPs to a "
            "peer take one path.",
            "Check with `python -m jax_ep doctor` that the GID is RoCE v2.",
        )
    if plan.num_lag_ports and (qps["pins_refused"] or not qps["pinned"]):
        yield Finding(
            f"lag_affinity pinned {qps['pinned']} QPs, and the NIC refused {qps['pins_refused']}.",
            "Check the balance with `python -m jax_ep doctor --watch 10`.",
        )
