"""`initialize`, `shutdown` and `check`, and the state between them."""

import contextlib
import dataclasses
import threading
import time
from typing import Any

import jax
import numpy as np

from jax_ep._version import __version__
from jax_ep.runtime import (
    bootstrap,
    build,
    jax_version,
    native,
    nvshmem,
    one_process,
    rdma,
    rendezvous,
    topology,
)
from jax_ep.runtime.config import Config, settings_that
from jax_ep.runtime.errors import CommunicationError, warn_of
from jax_ep.runtime.native import KernelsUnavailable


@dataclasses.dataclass(frozen=True)
class Session:
    """Without a `connection`, `obstacle` says why kernels cannot reach other processes.

    A process that drives several GPUs has `peers` instead, once a program has needed them.
    """

    config: Config
    connection: bootstrap.Connection | None = None
    obstacle: str = "this process has no NVIDIA GPU"
    peers: one_process.Peers | None = None


_session: Session | None = None
_failure = ""  # One that the extension does not hold.
_changing = threading.RLock()  # Any thread that lowers a program may start the session.


def current() -> Session:
    """The session in force. Before `initialize`, its settings come from the environment."""
    return _session or Session(Config(), obstacle="jax_ep.initialize() has not been called")


def connect_gpus() -> one_process.Peers:
    """For a process that drives several GPUs. The first call starts the session if need be."""
    global _session, _failure
    with _changing:
        if _session is None:
            _session, _failure = _start(Config()), ""
        peers = _session.peers or one_process.connect(_session.config)
        _session = dataclasses.replace(_session, peers=peers)
        return peers


def record_failure(message: str) -> None:
    global _failure
    _failure = _failure or message


def initialize(config: Config | None = None) -> None:
    """Connects this process's GPU to the others'.

    Call it on every process, after `jax.distributed.initialize()`. It is harmless on CPU and TPU,
    and a single process, with any number of GPUs, needs it only to pass a `config`.

    Calling it again with another `config` changes the settings, and clears JAX's caches so that
    they take effect. With several processes, changing `workspace_bytes` takes a `shutdown()` first,
    and changing `nvlink_domain` or an RDMA setting of a job of several hosts takes a new process.

    Raises:
        CommunicationError: A process did not call this in time, has other settings, has RDMA
            settings that do not fit its NICs, or has no room for the workspace. If NVSHMEM fails
            to start, the kernels are unavailable instead, and their first use says why.
        ValueError: `ranks_per_nvlink_domain` is more than any GPU reaches.
    """
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a jax_ep.Config or None; got {type(config).__name__}")
    jax_version.warn_once_if_untested()
    with _changing:
        if _session is None or config is not None:
            _configure(config or Config())


def _configure(config: Config) -> None:
    global _session, _failure
    if _session and _session.peers and config.workspace_bytes != _session.config.workspace_bytes:
        check()  # Starting afresh would hide a failure.
        shutdown()
    if (
        _session
        and _session.connection
        and config.workspace_bytes != _session.config.workspace_bytes
    ):
        raise ValueError(
            f"workspace_bytes is already {_session.config.workspace_bytes}; "
            "call jax_ep.shutdown() before changing it"
        )
    bootstrap.check_unchanged(config)
    if jax.process_count() > 1:
        _agree_on(config)
    previous = _session
    if previous is None:
        _session, _failure = _start(config), ""
    else:
        _session = _reconfigure(previous, config)
    if _session != previous:
        jax.clear_caches()  # Compiled programs hold the settings and the choice of backend.
    if previous is None and _session.connection:
        mapped = _session.connection.reaches[jax.process_index()].mapped
        rdma.confirm(num_remote_peers=jax.process_count() - len(mapped))
    if _session != previous and _session.connection:
        warn_of(_session.connection.topology.findings)
    if previous is None and _has_nvidia_gpu():
        _warn_of_mismatch()


def _warn_of_mismatch() -> None:
    """Other obstacles can wait for a program that wants the kernels. This one is a bad install."""
    try:
        build.check_device(jax.local_devices()[0])
        if jax.process_count() > 1:
            nvshmem.load()
    except build.Mismatch as mismatch:
        warn_of([mismatch.finding])
    except KernelsUnavailable:
        pass


def _reconfigure(session: Session, config: Config) -> Session:
    if (connection := session.connection) is not None:
        wait_for_queued_work()
        arranged = topology.arrange(
            config, connection.reaches, connection.start_obstacle, connection.topology
        )
        connection = dataclasses.replace(connection, topology=arranged)
    return dataclasses.replace(session, config=config, connection=connection)


def nvlink_domains() -> tuple[tuple[int, ...], ...] | None:
    """The processes of each NVLink domain. None unless `initialize` has connected several GPUs.

    In one process with several GPUs: the indices in `jax.devices()` of GPUs that map each other.
    """
    state = current()
    if state.connection is not None:
        return state.connection.topology.domains
    if not one_process.gpus():
        return None
    try:
        reaches = state.peers.reaches if state.peers else one_process.survey()
    except KernelsUnavailable:
        return None
    return one_process.find_domains(reaches, state.config)


def _agree_on(config: Config) -> None:
    ours: dict[str, Any] = {"jax_ep's version": __version__, **settings_that(config, "is_shared")}
    for process, theirs in enumerate(
        rendezvous.all_gather("jax_ep.initialize()", ours, config.timeout_s)
    ):
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise CommunicationError(
                    f"{name} is {value} on process {jax.process_index()} but {theirs.get(name)} "
                    f"on process {process}. It must be the same on all processes."
                )


def _start(config: Config) -> Session:
    if not _has_nvidia_gpu():
        return Session(config)
    if jax.process_count() == 1:
        return Session(config, obstacle="this job has no other process")
    try:
        return Session(config, bootstrap.connect(config))
    except KernelsUnavailable as error:
        return Session(config, obstacle=str(error))


def _has_nvidia_gpu() -> bool:
    return native.is_nvidia(jax.local_devices()[0])


def shutdown() -> None:
    """Waits for queued work, closes the workspace and clears JAX's caches.

    Call it on every process or on none: a program that just exits does not need it. NVSHMEM keeps
    the memory for the next `initialize`. After a failure it waits for no other process.

    One process with several GPUs frees the memory, and connects again when a program needs it.

    Raises:
        CommunicationError: A process did not call this in time.
    """
    global _session
    with _changing:
        if _session is None:
            return
        session, _session = _session, None
        jax.clear_caches()
        if session.connection is None and session.peers is None:
            return
        wait_for_queued_work(session.peers)
        record_failure(native.failure())
        if session.peers is None:
            _leave_job(session.config)
        else:
            one_process.disconnect(session.config)


def _leave_job(config: Config) -> None:
    all_are_well = False
    try:
        if _failure:
            with contextlib.suppress(CommunicationError):
                rendezvous.post("jax_ep.shutdown()", False)
        else:
            timeout_s = config.timeout_s
            all_are_well = all(rendezvous.all_gather("jax_ep.shutdown()", True, timeout_s))
    finally:
        bootstrap.disconnect(config, all_are_well)


def check(*, wait: bool = True) -> None:
    """Raises `CommunicationError` if an earlier operation failed.

    Args:
        wait: First wait for the work that is queued on this process's GPUs, or for its failure.
            With False the call costs microseconds, and sees only operations that have finished.
    """
    state = _session
    if wait and state is not None and (state.connection or state.peers):
        wait_for_queued_work(state.peers)
    if message := _failure or native.failure():
        raise CommunicationError(message)


def wait_for_queued_work(peers: one_process.Peers | None = None) -> None:
    devices = list(peers.in_use) if peers else jax.local_devices()[:1]
    # A device runs programs in order. Polling, because after a failure the queue may never drain:
    # XLA's own collectives wait for a dead rank without a bound.
    with jax.set_mesh(None):
        markers = [_run_marker(jax.device_put(np.int32(0), device)) for device in devices]
    while not all(marker.is_ready() for marker in markers) and not native.failure():
        time.sleep(50e-6)


@jax.jit
def _run_marker(x: jax.Array) -> jax.Array:
    return x + 1
