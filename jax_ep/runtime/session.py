"""`initialize`, `shutdown` and `check`, and the state between them."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ep._version import __version__
from jax_ep.runtime import build, jax_version, native, nvshmem, rendezvous
from jax_ep.runtime.config import Config, settings_that
from jax_ep.runtime.errors import CommunicationError, warn_of
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.nvshmem_transport import Heap, Nvshmem
from jax_ep.runtime.peer_access import PeerAccess
from jax_ep.runtime.transport import Transport, Wiring


class Session(NamedTuple):
    config: Config
    transport: Transport


def choose_transport() -> Transport:
    if not native.is_nvidia(jax.local_devices()[0]):
        return Transport()
    if jax.process_count() > 1:
        return Nvshmem(_heap)
    return PeerAccess(jax.devices()) if jax.local_device_count() > 1 else Transport()


_heap = Heap()
_session: Session | None = None
_failure = ""  # One that the extension does not hold.
_make_transport: Callable[[], Transport] = choose_transport
_changing = threading.RLock()  # Any thread that lowers a program may start the session.


def current() -> Session:
    """The session in force. Before `initialize`, its settings come from the environment."""
    return _session or Session(Config(), _make_transport())


@contextlib.contextmanager
def using(make_transport: Callable[[], Transport]) -> Iterator[None]:
    """Sets the session aside, still open. Meanwhile, new ones get their transports from this."""
    global _session, _failure, _make_transport
    outer = _session, _failure, _make_transport
    _session, _failure, _make_transport = None, "", make_transport
    try:
        yield
    finally:
        _session, _failure, _make_transport = outer


def place(endpoints: np.ndarray, shape: Any) -> Wiring:
    """`Transport.place`. If that connects, the session starts."""
    global _session, _failure
    with _changing:
        state = current()
        try:
            return state.transport.place(endpoints, shape, state.config)
        finally:
            if _session is None and state.transport.generation:
                _session, _failure = state, ""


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
    Changing `on_failure` calls `shutdown()` for you.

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
    has_workspaces = _session is not None and _session.transport.generation
    if has_workspaces and config.workspace_bytes != current().config.workspace_bytes:
        if not current().transport.connects_on_demand:
            raise ValueError(
                f"workspace_bytes is already {current().config.workspace_bytes}; "
                "call jax_ep.shutdown() before changing it"
            )
        _start_afresh()
    elif has_workspaces and config.on_failure != current().config.on_failure:
        _start_afresh()
    previous = _session
    transport = previous.transport if previous else _make_transport()
    transport.check_config(config)
    if jax.process_count() > 1:
        _agree_on(config)
    if previous is None:
        transport.open(config)
        _failure = ""
    else:
        transport.reconfigure(config)
    _session = Session(config, transport)
    if _session != previous:
        jax.clear_caches()  # Compiled programs hold the settings and the choice of backend.
        transport.warn(is_new=previous is None)
    if previous is None and native.is_nvidia(jax.local_devices()[0]):
        _warn_of_mismatch()


def _start_afresh() -> None:
    check()  # It would hide a failure.
    shutdown()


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


def nvlink_domains() -> tuple[tuple[int, ...], ...] | None:
    """The processes of each NVLink domain. None unless `initialize` has connected several GPUs.

    The result is the same on all processes. In one process with several GPUs, it has the indices in
    `jax.devices()` of GPUs that map each other, perhaps over PCIe, and the call allocates nothing.
    """
    config, transport = current()
    return transport.find_domains(config)


def live_ranks() -> np.ndarray:
    """Which processes the next program will use, as a bool array with an entry for each.

    With `Config(on_failure="continue")`, the survivors of an expert group agree that a rank which
    has been silent for `timeout_s` is lost. Between the same two programs they all get the same
    answer. It is True for the processes of other groups, and always True without that setting.

    It first waits for the work that is queued, and for any agreement that is under way.

    Raises:
        CommunicationError: The group cannot go on, or has gone on without this process. Or a rank
            is lost, and the queued work has not ended after ten times `timeout_s`.
    """
    live = np.ones(jax.process_count(), bool)
    live[list(current().transport.find_lost())] = False
    check(wait=False)
    return live


def may_lose_ranks() -> bool:
    return current().config.on_failure == "continue"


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
        (config, transport), _session = _session, None
        jax.clear_caches()
        if transport.generation:
            try:
                transport.wait_for_queued_work()
            except CommunicationError as error:
                record_failure(str(error))
            record_failure(transport.failure())
            transport.close(config, has_failed=bool(_failure))


def check(*, wait: bool = True) -> None:
    """Raises `CommunicationError` if an earlier operation failed.

    With `on_failure="continue"`, a loss that this process survives is no error, unless the queued
    work then takes more than ten times `timeout_s`.

    Args:
        wait: First wait for the work that is queued on this process's GPUs, or for its failure.
            With False the call costs microseconds, and sees only operations that have finished.
    """
    state = _session
    transport = state.transport if state else Transport()  # A stale CUDA graph can still fail.
    if wait:
        transport.wait_for_queued_work()
    if message := _failure or transport.failure():
        raise CommunicationError(message)
