"""The transport of a job of several processes, each of which has one GPU."""

import collections
import contextlib
import dataclasses
import os
import re
import socket
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jax_ep.network import sysfs
from jax_ep.network.domains import Domains, Reach, label_processes
from jax_ep.runtime import (
    build,
    environment,
    native,
    nvshmem,
    rdma,
    recovery,
    rendezvous,
    startup,
    topology,
)
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError, warn_of
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.steps import on_all_processes, within
from jax_ep.runtime.topology import Topology
from jax_ep.runtime.transport import Transport, Wiring, check_limits, generations


@dataclasses.dataclass
class Heap:
    """NVSHMEM starts once and never gives memory back, so this outlives `shutdown`."""

    started: startup.Startup | None = None
    num_bytes: int = 0
    is_stranded: bool = False  # It allocates and frees collectively, and a peer is lost.


@dataclasses.dataclass(eq=False)
class Nvshmem(Transport):
    """Once it is open, its fields other than `watcher` are the same on all processes."""

    heap: Heap
    reaches: tuple[Reach, ...] = ()
    max_sms: int = 0  # As in `Wiring`.
    network_sms: int | None = None  # The default for a group that spans hosts by RDMA.
    watcher: recovery.Watcher | None = None

    def check_config(self, config: Config) -> None:
        if self.heap.started is not None:
            self.heap.started.check_unchanged(config)

    def open(self, config: Config) -> None:
        try:
            self._connect(config)
        except KernelsUnavailable as error:
            self.obstacle = str(error)
        if self.generation and config.on_failure == "continue":
            self.watcher = recovery.Watcher(self.extension, config.timeout_s)
            self.allows_capture = False  # A graph would keep the group as it was.

    def adopt(self, arranged: Topology) -> None:
        self._topology, self.obstacle = arranged, arranged.network_obstacle
        self.generation = self.generation or next(generations)
        self.devices_in_use = jax.local_devices()[:1]

    def reconfigure(self, config: Config) -> None:
        if self.watcher:
            self.watcher.timeout_s = config.timeout_s
        if self.generation and (started := self.heap.started):
            self.wait_for_queued_work()
            self.adopt(topology.arrange(config, self.reaches, started.obstacle, self._topology))

    def warn(self, is_new: bool) -> None:
        if self.generation and is_new:
            mapped = self.reaches[jax.process_index()].mapped
            rdma.confirm(num_remote_peers=jax.process_count() - len(mapped))
        if self.generation:
            warn_of(self._topology.findings)

    def close(self, config: Config, has_failed: bool) -> None:
        all_are_well, step = False, "jax_ep.shutdown()"
        if self.watcher:
            # This waits for an agreement that is under way, in which the others need us.
            has_failed |= bool(self.extension.lost_processes() or self.failure())
            self.watcher.stop()
        try:
            if has_failed:
                with contextlib.suppress(CommunicationError):
                    rendezvous.post(step, False)
            else:
                all_are_well = all(rendezvous.all_gather(step, True, config.timeout_s))
        finally:
            _disconnect(self.heap, config, all_are_well)

    def find_lost(self) -> Collection[int]:
        if not self.watcher:
            return ()
        self.wait_for_queued_work()
        return self.extension.lost_processes()

    def longest_wait_s(self) -> float:
        if self.watcher and self.watcher.lost:
            return recovery.TIMEOUTS_FOR_QUEUED_WORK * self.watcher.timeout_s
        return super().longest_wait_s()

    def find_domains(self, config: Config) -> Domains | None:
        return self._topology.domains if self.generation else None

    def place(self, endpoints: np.ndarray, shape: Any, config: Config) -> Wiring:
        if not self.generation:
            raise KernelsUnavailable(self.obstacle)
        labels = np.array(label_processes(self._topology.domains), np.int32)[endpoints]
        # Groups may be spread over domains in different ways.
        all_sizes = (np.unique(group, return_counts=True)[1].tolist() for group in labels)
        for spread in sorted({(len(sizes), min(sizes), max(sizes)) for sizes in all_sizes}):
            if spread[0] > 1 and self.obstacle:
                raise KernelsUnavailable(
                    f"an expert group spans NVLink domains, and {self.obstacle}"
                )
            shape.spread = native.extension().Spread(*spread)
            check_limits(shape)
            _check_workspace(shape, len(self.reaches), config)
        # Where every group spans hosts and domains, more SMs would only wait for the NICs.
        hosts = np.array([reach.host for reach in self.reaches])[endpoints]
        uses_nics = all((table != table[:, :1]).any(axis=1).all() for table in (hosts, labels))
        default_sms = self.network_sms if uses_nics and not shape.is_direct else None
        return Wiring(endpoints, labels, self.max_sms, default_sms)

    def _connect(self, config: Config) -> None:
        peers = _find_peers(self.heap, config)
        heap, extension = self.heap, native.extension()
        header_bytes = extension.header_bytes(len(peers))
        sizes = recovery.region_bytes(config), recovery.count_regions(config)
        if sizes[0] <= header_bytes:
            raise ValueError(
                f"workspace_bytes={config.workspace_bytes} is too small: the flags of "
                f"{len(peers)} processes alone need {header_bytes * sizes[1]} bytes"
            )
        sharers = collections.Counter(peer["gpu"] for peer in peers)
        num_sharers = sharers[peers[jax.process_index()]["gpu"]]
        if heap.started is None:  # Starting takes memory too, and can end the process.
            _check_room(heap, config, num_sharers)
            heap.started = _start_nvshmem(heap, config, peers)
        _check_room(heap, config, num_sharers)
        heap.is_stranded = True
        ordinal, process, world = native.ordinal(), jax.process_index(), heap.started.own_world
        # This exchange is also the barrier after which every workspace's flags are zero.
        mapped = on_all_processes(
            "allocating the workspace",
            lambda: extension.connect(ordinal, process, world, len(peers), *sizes),
            config,
        )
        heap.num_bytes = max(heap.num_bytes, config.workspace_bytes)
        self.reaches = topology.probe(config, heap.started.locations, mapped)
        try:
            arranged = topology.arrange(config, self.reaches, heap.started.obstacle)
        except ValueError:  # On all processes, which may then try other settings.
            _disconnect(heap, config, all_are_well=True)
            raise
        heap.is_stranded = False
        self.max_sms = min(share_sms(p["num_sms"], p["cap"], sharers[p["gpu"]]) for p in peers)
        self.network_sms = rdma.network_sms()
        self.adopt(arranged)


def _check_workspace(shape: Any, num_processes: int, config: Config) -> None:
    try:
        shape.check_workspace(num_processes, recovery.region_bytes(config))
    except ValueError as error:
        if (count := recovery.count_regions(config)) == 1:
            raise
        raise ValueError(
            f'{error} With on_failure="continue" an operation has one part in {count} of the '
            f"workspace, so workspace_bytes must be {count} times what it needs."
        ) from None


def _find_peers(heap: Heap, config: Config) -> list[dict[str, Any]]:
    """Collective. Raises KernelsUnavailable on all processes if any cannot take part."""
    peers = rendezvous.all_gather(
        "jax_ep.initialize() (finding GPUs)", _describe(heap), config.timeout_s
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
    return peers


def _start_nvshmem(heap: Heap, config: Config, peers: list[dict[str, Any]]) -> startup.Startup:
    prepared = startup.prepare(config, peers)
    heap.is_stranded = True
    try:
        startup.start(prepared)
    except KernelsUnavailable:
        rdma.forget()
        raise
    heap.is_stranded = False
    return prepared


def _check_room(heap: Heap, config: Config, num_sharers: int) -> None:
    """Collective. NVSHMEM ends the process when its heap cannot grow."""
    # Without VMM the heap never grows, and NVSHMEM reports a shortage itself.
    is_fixed = environment.is_on("NVSHMEM_DISABLE_CUDA_VMM")
    grows = config.workspace_bytes > heap.num_bytes and not is_fixed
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


def _disconnect(heap: Heap, config: Config, all_are_well: bool) -> None:
    """Closes the workspace, and frees it if all processes are here to do the same."""
    heap.is_stranded = True
    within(config.timeout_s, lambda: native.extension().disconnect(all_are_well))
    heap.is_stranded = not all_are_well


def _describe(heap: Heap) -> dict[str, Any]:
    if heap.is_stranded:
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
    cap = os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "")
    found = {"gpu": gpu.hex(), "pci_address": address, "num_sms": num_sms, "cap": cap}
    return _identify_host() | found | {"nvshmem": nvshmem.name_version(library.version)}


def share_sms(num_reported: int, cap: str, num_sharers: int) -> int:
    """A rank's SMs. Under MPS's `cap`, a percentage, CUDA reports only that part of the GPU's."""
    percent = float(cap) if re.fullmatch(r"\s*\d+(\.\d*)?\s*", cap) else 100
    return max(1, int(num_reported / max(1, num_sharers * min(percent or 100, 100) / 100)))


def _identify_host() -> dict[str, str]:
    """Containers on a host share its NICs, but a loopback interface only within a namespace."""
    try:
        namespace = os.readlink("/proc/self/ns/net")
    except OSError:
        namespace = ""
    name = socket.gethostname()
    return {"host": sysfs.read_boot_id() or name, "hostname": name, "namespace": namespace}
