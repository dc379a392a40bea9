"""Finds the NVLink fabrics that join hosts, and tries them before NVSHMEM relies on them.

Where memory cannot be imported, as without IMEX, NVSHMEM goes on as if it had been, and then ends
the process.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax

from jax_ep.network import gpus, pci, sysfs
from jax_ep.network.advice import Finding
from jax_ep.network.worlds import Location
from jax_ep.runtime import environment, native, rdma
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import warn_of
from jax_ep.runtime.steps import StepFailed, on_all_processes


def add_fabrics(config: Config, locations: Sequence[Location], address: str) -> list[Location]:
    """Collective. NVSHMEM uses fabrics on all processes or on none, so one failure leaves none."""
    if config.nvlink_domain == "host" or len({x.machine for x in locations}) == 1:
        return list(locations)
    fabrics = on_all_processes("asking NVML", lambda: find(address), config)
    found = [
        dataclasses.replace(location, fabric=fabric)
        for location, fabric in zip(locations, fabrics, strict=True)
    ]
    joins_machines = any(_others_on_fabric(found, location) for location in found)
    if None in fabrics or not joins_machines:
        return list(locations)
    try:
        _try_imports(config, found)
    except StepFailed as error:
        problem = f"NVLink joins these hosts, but is not used between them, because {error}."
        fix = (
            "Run nvidia-imex on every host, and give each process a channel in "
            "/dev/nvidia-caps-imex-channels. Or set nvlink_domain=host."
        )
        warn_of([Finding(problem, fix)])
        return list(locations)
    return found


def find(address: str) -> str | None:
    """The fabric of the GPU at a PCI address, or "". None if the user has turned fabrics off."""
    if environment.is_on("NVSHMEM_DISABLE_MNNVL"):
        return None
    tree = sysfs.live()
    found = gpus.find_gpus(tree)[0]
    rdma.log_notes(tree)
    return next((gpu.fabric for gpu in found if gpu.address == pci.normalize(address)), "")


def _others_on_fabric(locations: Sequence[Location], own: Location) -> list[int]:
    """One process from each other machine on the same fabric."""
    others = {
        location.machine: process
        for process, location in enumerate(locations)
        if own.fabric and location.fabric == own.fabric and location.machine != own.machine
    }
    return list(others.values())


def _try_imports(config: Config, locations: Sequence[Location]) -> None:
    extension, ordinal, own = native.extension(), native.ordinal(), locations[jax.process_index()]

    def export() -> str:
        return extension.export_fabric_memory(ordinal).hex() if own.fabric else ""

    def import_others() -> None:
        for process in _others_on_fabric(locations, own):
            extension.import_fabric_memory(ordinal, bytes.fromhex(handles[process]))

    try:
        handles = on_all_processes("exporting memory to the NVLink fabric", export, config)
        on_all_processes("importing memory from the NVLink fabric", import_others, config)
    finally:
        with contextlib.suppress(RuntimeError):
            extension.release_fabric_memory(ordinal)
