"""The transport of a job that is one process with several GPUs. See docs/one-process.md."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jax_ep.network import domains
from jax_ep.network.domains import Domains, Reach
from jax_ep.runtime.config import Config, all_names
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.steps import within
from jax_ep.runtime.transport import (
    FOREIGN_DEVICES,
    Transport,
    Wiring,
    check_limits,
    generations,
)


class PeerAccess(Transport):
    """`devices_in_use` holds only those of the programs so far.

    Running anything on another GPU would make XLA allocate its memory pool there.
    """

    devices_in_use: frozenset[Any] = frozenset()
    connects_on_demand = True
    allows_capture = False  # A replay would skip the meetings of the GPUs' threads.
    listen_s = 0.5  # Every GPU's flags have been written before any listens, so this is generous.

    def __init__(self, gpus: Sequence[Any]) -> None:
        self.gpus = list(gpus)
        self._ordinals = [gpu.local_hardware_id for gpu in gpus]

    def close(self, config: Config, has_failed: bool) -> None:
        within(config.timeout_s, lambda: self.extension.disconnect(not has_failed), "CUDA")

    def count_endpoints(self) -> int:
        return len(self.gpus)

    def find_domains(self, config: Config) -> Domains | None:
        try:
            reaches = self._reaches if self.generation else survey(self.extension, self._ordinals)
        except KernelsUnavailable:
            return None
        return _divide(reaches, config)

    def find_endpoints(self, devices: np.ndarray) -> np.ndarray:
        if not set(devices.flat) <= set(self.gpus):
            raise KernelsUnavailable(FOREIGN_DEVICES)
        return np.vectorize(self.gpus.index, otypes=[np.int32])(devices)

    def place(self, endpoints: np.ndarray, shape: Any, config: Config) -> Wiring:
        """Whatever can refuse the call without the workspaces comes before them."""
        check_limits(shape)
        _check_groups(endpoints, survey(self.extension, self._ordinals), config)
        shape.check_workspace(len(self.gpus), config.workspace_bytes)
        if not self.generation:
            self._connect(config)
        members = sorted(endpoints.ravel().tolist())
        for gpu in members:
            if self._obstacles[gpu]:
                raise KernelsUnavailable(f"on GPU {gpu}, {self._obstacles[gpu]}")
        for group in endpoints.tolist():
            if pair := domains.find_gap(group, lambda gpu: self._reaches[gpu].heard):
                raise KernelsUnavailable(
                    f"GPUs {pair[0]} and {pair[1]} claim peer access, but flags written through it "
                    "do not arrive; check NVLink, or on PCIe the IOMMU and ACS settings"
                )
        self.devices_in_use |= {self.gpus[gpu] for gpu in members}
        max_sms = min(self._num_sms[gpu] for gpu in members)
        return Wiring(endpoints, np.zeros_like(endpoints), max_sms)

    def _connect(self, config: Config) -> None:
        """Connects all GPUs at once, so that none of our kernels can be waiting meanwhile."""
        promised, listen_ns = survey(self.extension, self._ordinals), round(self.listen_s * 1e9)
        statuses = within(
            config.timeout_s + len(self.gpus) * self.listen_s,
            lambda: self.extension.connect_gpus(self._ordinals, config.workspace_bytes, listen_ns),
            "CUDA",
        )
        self._obstacles, self._num_sms, heard = zip(*statuses, strict=True)
        self._reaches: Sequence[Reach] = [
            dataclasses.replace(reach, heard=frozenset(theirs))
            for reach, theirs in zip(promised, heard, strict=True)
        ]
        self.generation = next(generations)


def survey(extension: Any, ordinals: Iterable[int]) -> tuple[Reach, ...]:
    """What CUDA promises, taken at its word. It costs no GPU memory."""
    try:
        reachable = extension.survey_gpus(list(ordinals))
    except RuntimeError as error:
        raise KernelsUnavailable(str(error)) from None
    return tuple(Reach("this host", mapped=frozenset(x), heard=frozenset(x)) for x in reachable)


def _divide(reaches: Sequence[Reach], config: Config) -> Domains:
    found, _ = domains.detect(reaches)
    size = config.ranks_per_nvlink_domain
    return domains.subdivide(found, size and min(size, max(map(len, found))), "")[0]


def find_unmapped(group: Iterable[int], reaches: Sequence[Reach]) -> tuple[int, int] | None:
    return domains.find_gap(group, lambda gpu: reaches[gpu].mapped)


def _check_groups(groups: np.ndarray, reaches: Sequence[Reach], config: Config) -> None:
    """Raises KernelsUnavailable if a group would need a network."""
    fix = "one process has no network between its GPUs"
    for group in groups.tolist():
        if pair := find_unmapped(group, reaches):
            raise KernelsUnavailable(
                f"GPUs {pair[0]} and {pair[1]} of an expert group have no peer access, and {fix}; "
                "keep each group within one of jax_ep.nvlink_domains()"
            )
    if config.ranks_per_nvlink_domain is None:
        return
    labels = np.array(domains.label_processes(_divide(reaches, config)))[groups]
    if (labels != labels[:, :1]).any():
        raise KernelsUnavailable(
            f"{all_names('ranks_per_nvlink_domain')} is {config.ranks_per_nvlink_domain}, which "
            f"splits an expert group, and {fix}; unset it, or run one process per GPU"
        )
