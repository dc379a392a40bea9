"""Starts NVSHMEM on all processes, and maps their workspaces into each other."""

import collections
import dataclasses
import itertools
import os
import socket
from typing import Any

import jax

from jax_ep.network import sysfs
from jax_ep.network.domains import Reach
from jax_ep.runtime import build, environment, native, nvshmem, rdma, rendezvous, startup, topology
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.steps import on_all_processes, within
from jax_ep.runtime.topology import Topology

generations = itertools.count(1)
# NVSHMEM starts once and never gives memory back, so these outlive `shutdown`.
_startup: startup.Startup | None = None
_heap_bytes = 0
# NVSHMEM allocates and frees collectively, so once a peer is lost it can do neither.
_is_stranded = False


@dataclasses.dataclass(frozen=True)
class Connection:
    """What all processes agreed on.

    Attributes:
        max_sms: The SMs that a rank may fill while leaving room for others on the same GPU.
        network_sms: The default for a group that spans hosts by RDMA, or None without a NIC.
        generation: Differs between the connections of a process.
        start_obstacle: Why NVSHMEM has not connected all processes with each other, or "".
    """

    max_sms: int
    reaches: tuple[Reach, ...]
    topology: Topology
    network_sms: int | None = None
    generation: int = 1
    start_obstacle: str = ""


def connect(config: Config) -> Connection:
    """Collective. Raises KernelsUnavailable on all processes if any cannot take part."""
    global _startup, _heap_bytes, _is_stranded
    peers = rendezvous.all_gather(
        "jax_ep.initialize() (finding GPUs)", _describe(), config.timeout_s
    )
    for process, peer in enumerate(peers):
        if "obstacle" in peer:
            raise KernelsUnavailable(f"on process {process}, {peer['obstacle']}")
    for process, peer in enumerate(peers):
        if peer["nvshmem"] != peers[0]["nvshmem"]:
            raise CommunicationError(
                f"NVSHMEM's version is {peers[0]['nvshmem']} on process 0 but {peer['nvshmem']} on "
                f"process {process}. It must be the same on all processes."
            )

    extension = native.extension()
    header_bytes = extension.header_bytes(len(peers))
    if config.workspace_bytes <= header_bytes:
        raise ValueError(
            f"workspace_bytes={config.workspace_bytes} is too small: the flags of {len(peers)} "
            f"processes alone need {header_bytes} bytes"
        )
    sharers = collections.Counter(peer["gpu"] for peer in peers)
    num_sharers = sharers[peers[jax.process_index()]["gpu"]]
    if _startup is None:
        _check_room(config, num_sharers)  # Starting takes memory too, and can end the process.
        _startup = _start_nvshmem(config, peers)
    _check_room(config, num_sharers)
    _is_stranded = True
    ordinal, process, world = native.ordinal(), jax.process_index(), _startup.own_world
    # This exchange is also the barrier after which every workspace's flags are zero.
    mapped = on_all_processes(
        "allocating the workspace",
        lambda: extension.connect(ordinal, process, world, len(peers), config.workspace_bytes),
        config,
    )
    _heap_bytes = max(_heap_bytes, config.workspace_bytes)
    reaches = topology.probe(config, _startup.locations, mapped)
    try:
        arranged = topology.arrange(config, reaches, _startup.obstacle)
    except ValueError:  # On all processes, which may then try other settings.
        disconnect(config, all_are_well=True)
        raise
    _is_stranded = False

    return Connection(
        max_sms=max(1, min(peer["num_sms"] // sharers[peer["gpu"]] for peer in peers)),
        reaches=reaches,
        topology=arranged,
        network_sms=rdma.network_sms(),
        generation=next(generations),
        start_obstacle=_startup.obstacle,
    )


def check_unchanged(config: Config) -> None:
    """Raises ValueError for a new value of a setting that NVSHMEM has already read."""
    if _startup is not None:
        _startup.check_unchanged(config)


def _start_nvshmem(config: Config, peers: list[dict[str, Any]]) -> startup.Startup:
    global _is_stranded
    prepared = startup.prepare(config, peers)
    _is_stranded = True
    try:
        startup.start(prepared)
    except KernelsUnavailable:
        rdma.forget()
        raise
    _is_stranded = False
    return prepared


def _check_room(config: Config, num_sharers: int) -> None:
    """Collective. NVSHMEM ends the process when its heap cannot grow."""
    # Without VMM the heap never grows, and NVSHMEM reports a shortage itself.
    is_fixed = environment.is_on("NVSHMEM_DISABLE_CUDA_VMM")
    grows = config.workspace_bytes > _heap_bytes and not is_fixed
    needed = num_sharers * (config.workspace_bytes + nvshmem.HEAP_STEP_BYTES)
    ordinal = native.ordinal()

    def check() -> None:
        if grows and (free := native.extension().free_bytes(ordinal)) < needed:
            raise RuntimeError(
                f"its GPU has {free >> 20} MiB free outside XLA's pool, and the workspaces of "
                f"{num_sharers} process(es) need {needed >> 20} MiB there. Lower workspace_bytes "
                "or XLA_PYTHON_CLIENT_MEM_FRACTION"
            )

    on_all_processes("finding room for the workspace", check, config)


def disconnect(config: Config, all_are_well: bool) -> None:
    """Closes the workspace, and frees it if all processes are here to do the same."""
    global _is_stranded
    ordinal = native.ordinal()
    _is_stranded = True
    within(config.timeout_s, lambda: native.extension().disconnect(ordinal, all_are_well))
    _is_stranded = not all_are_well


def _describe() -> dict[str, Any]:
    if _is_stranded:
        return {"obstacle": "NVSHMEM cannot be used after a failure; restart the job"}
    if jax.local_device_count() != 1:
        return {
            "obstacle": f"JAX drives {jax.local_device_count()} GPUs, and in a job of several "
            "processes the kernels need one process per GPU; pass local_device_ids to "
            "jax.distributed.initialize()"
        }
    try:
        build.check_device(jax.local_devices()[0])
        library = nvshmem.load()
        gpu, address, num_sms = native.extension().describe_device(native.ordinal())
    except (KernelsUnavailable, RuntimeError) as error:
        return {"obstacle": str(error)}
    found = {"gpu": gpu.hex(), "pci_address": address, "num_sms": num_sms}
    return _identify_host() | found | {"nvshmem": nvshmem.name_version(library.version)}


def _identify_host() -> dict[str, str]:
    """Containers on a host share its NICs, but a loopback interface only within a namespace."""
    try:
        namespace = os.readlink("/proc/self/ns/net")
    except OSError:
        namespace = ""
    name = socket.gethostname()
    return {"host": sysfs.read_boot_id() or name, "hostname": name, "namespace": namespace}
