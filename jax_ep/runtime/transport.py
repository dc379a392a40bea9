"""What the session asks of a transport, which maps the GPUs' workspaces into each other.

Each GPU with a workspace is an *endpoint*. NVSHMEM numbers them as JAX does its processes, and peer
access by their index in `jax.devices()`. The kernels take either number for a process.
xla_ffi/runtime/session.h is this interface's other half.
"""

import itertools
import math
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ep.network.domains import Domains
from jax_ep.runtime import native
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError
from jax_ep.runtime.native import KernelsUnavailable

FOREIGN_DEVICES = "this mesh's devices are not this process's NVIDIA GPUs"
generations = itertools.count(1)


class Wiring(NamedTuple):
    """Where a call runs: each rank's endpoint and domain, as [groups, ranks], and its SMs.

    Attributes:
        max_sms: Those that a rank may fill while leaving room for others on its GPU. 0 means all.
        default_sms: Those that it uses unless the settings say otherwise.
    """

    endpoints: np.ndarray
    domains: np.ndarray
    max_sms: int
    default_sms: int | None = None


class Transport:
    """One serves one session. By itself it is that of a process with no other GPU to reach.

    Attributes:
        obstacle: Why the kernels cannot reach all other processes, or "".
        generation: 0 without workspaces, and otherwise different for each transport.
        devices_in_use: This process's devices that may have run the kernels.
        connects_on_demand: Whether `place` connects, which `open` does otherwise.
        allows_capture: Whether a CUDA graph may replay its calls.
    """

    obstacle = "jax_ep.initialize() has not been called"
    generation = 0
    devices_in_use: Collection[Any] = ()
    connects_on_demand = False
    allows_capture = True

    @property
    def extension(self) -> Any:
        return native.extension()

    def check_config(self, config: Config) -> None:
        """Raises ValueError for settings that it is too late to change."""

    def open(self, config: Config) -> None:
        has_gpu = native.is_nvidia(jax.local_devices()[0])
        self.obstacle = (
            "this job has no other process" if has_gpu else "this process has no NVIDIA GPU"
        )

    def reconfigure(self, config: Config) -> None:
        """Follows new settings, with the same workspaces."""

    def warn(self, is_new: bool) -> None:
        """Of what `open` or `reconfigure` has found."""

    def close(self, config: Config, has_failed: bool) -> None:
        """Gives up the workspaces."""

    def count_endpoints(self) -> int:
        return jax.process_count()

    def find_domains(self, config: Config) -> Domains | None:
        return None

    def find_endpoints(self, devices: np.ndarray) -> np.ndarray:
        """Raises KernelsUnavailable unless each device can have its own."""
        processes = np.vectorize(lambda device: device.process_index, otypes=[np.int32])(devices)
        if len(np.unique(processes)) == processes.size:
            return processes
        if jax.process_count() == 1:
            raise KernelsUnavailable(FOREIGN_DEVICES)
        raise KernelsUnavailable(
            "in a job of several processes they need one process per GPU, and this mesh has "
            "several GPUs of one process; start a process for each GPU, and pass local_device_ids "
            "to jax.distributed.initialize()"
        )

    def place(self, endpoints: np.ndarray, shape: Any, config: Config) -> Wiring:
        """`shape` is the extension's. Raises ValueError if the workspace is too small for it."""
        raise KernelsUnavailable(self.obstacle)

    def find_lost(self) -> Collection[int]:
        """The processes that the next program will go without."""
        return ()

    def failure(self) -> str:
        return native.failure()

    def longest_wait_s(self) -> float:
        """For queued work, when there is no failure to end the wait."""
        return math.inf

    def wait_for_queued_work(self) -> None:
        if not (devices := list(self.devices_in_use)):
            return
        # A device runs programs in order. Polling, because after a failure the queue may never
        # drain: XLA's own collectives wait for a dead rank without a bound.
        with jax.set_mesh(None):
            markers = [_run_marker(jax.device_put(np.int32(0), device)) for device in devices]
        start = time.monotonic()
        while not all(marker.is_ready() for marker in markers) and not self.failure():
            if math.isinf(longest_s := self.longest_wait_s()):
                start = time.monotonic()  # A bound counts from when there is one.
            elif time.monotonic() - start > longest_s:
                raise CommunicationError(
                    f"a rank is lost, and the queued work has not ended in {longest_s:g} s. "
                    "If it has a collective of XLA's, that waits for the lost rank for ever."
                )
            time.sleep(50e-6)


def check_limits(shape: Any) -> None:
    try:
        shape.check_limits()
    except ValueError as error:
        raise KernelsUnavailable(str(error)) from None


@jax.jit
def _run_marker(x: jax.Array) -> jax.Array:
    return x + 1
