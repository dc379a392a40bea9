"""Runs the cuda backend on CPU devices: its lowering, its FFI handlers and its protocol.

Only the code that moves rows, the launches, CUDA and NVSHMEM are replaced, by host_rig.cc and
host_cuda.cc in tests/native.
"""

import contextlib
import ctypes
import functools
import json
import os
import tempfile
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_ep import _compat
from jax_ep.backends import cuda, selection
from jax_ep.network import domains
from jax_ep.ops import primitives
from jax_ep.runtime import native, recovery, rendezvous, session, stats
from jax_ep.runtime.nvshmem_transport import Heap, Nvshmem
from jax_ep.runtime.peer_access import PeerAccess
from jax_ep.runtime.topology import Topology
from tests import toolchain

SOURCES = [
    "tests/native/host_cuda.cc",
    "tests/native/host_rig.cc",
    "xla_ffi/handlers/handlers.cc",
    "xla_ffi/runtime/peer_access.cc",
    "xla_ffi/runtime/recovery.cc",
    "xla_ffi/runtime/session.cc",
    "xla_ffi/runtime/workspace.cc",
    *toolchain.PROTOCOL_SOURCES,
]

_library = None
_lower = cuda.lower
_for_good = contextlib.ExitStack()


def install(make_transport, path=None):
    """Call it before JAX starts its CPU client. `path` is from `build`."""
    global _library
    # Every rank blocks one of XLA's threads while it waits for the others.
    os.environ["PJRT_NPROC"] = "32"
    os.environ.setdefault("JAX_EP_WORKSPACE_BYTES", "48MiB")
    os.environ.setdefault("JAX_EP_TIMEOUT_S", "60")
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory() as directory:
        _library = ctypes.CDLL(path or build(directory))
    _library.host_handler.restype = ctypes.c_void_p
    _library.host_failure.restype = ctypes.c_char_p
    register(_library)
    _for_good.enter_context(session.using(make_transport))


def is_installed():
    return _library is not None


def all_stats():
    """What `jax_ep.stats()` would return on each device."""
    totals = np.zeros(1 << 15, np.int64)
    for process in range(jax.device_count()):
        length = _library.host_stats(process, ctypes.c_void_p(totals.ctypes.data))
        yield stats.unpack(totals[:length].copy(), jax.device_count())


def register(library):
    for operation in native.extension().Operation:
        for variant in "", "_uncaptured":
            name = f"jax_ep_{operation.name}{variant}"
            handler = jax.ffi.pycapsule(library.host_handler(name.encode()))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        primitive = getattr(primitives, f"{operation.name}_p")
        rule = functools.partial(selection._lower_on_nvidia, operation.name)
        _compat.register_lowering(
            primitive, functools.partial(selection._on_one_device, primitive, rule), "cpu"
        )
    cuda.lower = functools.partial(lower_in_order, cuda.lower)
    # A CPU device has no second stream.
    _compat.lower_on_communication_stream = lambda rule, *arguments, **_: rule(*arguments)


class OnHost:
    """Makes a transport call the library where it would call the extension."""

    @property
    def extension(self):
        def as_lines(function):
            function.restype = ctypes.c_char_p
            return lambda *arguments: list(map(json.loads, function(*arguments).splitlines()))

        def with_ordinals(function):
            return lambda ordinals, *numbers: as_lines(function)(
                (ctypes.c_int * len(ordinals))(*ordinals),
                len(ordinals),
                *map(ctypes.c_int64, numbers),
            )

        return types.SimpleNamespace(
            survey_gpus=with_ordinals(_library.host_survey_gpus),
            connect_gpus=with_ordinals(_library.host_connect_gpus),
            read_stats=as_lines(_library.host_read_stats),
            disconnect=_library.host_disconnect,
            recovery_status=as_lines(_library.host_recovery_status),
            pause=_library.host_pause,
            resume=lambda lost, program: _library.host_resume(
                (ctypes.c_int * len(lost))(*lost), len(lost), ctypes.c_int64(program)
            ),
            give_up=lambda failure: _library.host_give_up(failure.encode()),
            lost_processes=lambda: as_lines(_library.host_lost_processes)()[0],
        )

    def failure(self):
        return _library.host_failure().decode()


class HostProcesses(OnHost, Nvshmem):
    """Each device counts as a process, which has mapped all the others."""

    def __init__(self):
        super().__init__(Heap(), (domains.Reach("this host"),) * jax.device_count(), max_sms=3)

    def open(self, config):
        _library.host_connect(jax.device_count(), ctypes.c_int64(config.workspace_bytes))
        self.reconfigure(config)

    def reconfigure(self, config):
        everyone = tuple(range(jax.device_count()))
        chosen, _ = domains.subdivide((everyone,), config.ranks_per_nvlink_domain, "")
        self.adopt(Topology(chosen))
        self.devices_in_use = jax.devices()

    def close(self, config, has_failed):
        self.extension.disconnect(not has_failed)

    def find_endpoints(self, devices):
        return np.vectorize(lambda device: device.id, [np.int32])(devices)


class SharedFile(OnHost, Nvshmem):
    """For real processes with a device each. They map one file, which holds their workspaces."""

    def __init__(self, path):
        super().__init__(Heap(), (domains.Reach("this host"),) * jax.process_count(), max_sms=2)
        self.path = path

    def _connect(self, config):
        count, size = jax.process_count(), ctypes.c_int64(recovery.region_bytes(config))
        with open(self.path, "a+b") as file:
            file.truncate(count * config.workspace_bytes)
            numbers = jax.process_index(), count, size, recovery.count_regions(config)
            _library.host_connect_file(file.fileno(), *numbers)
        rendezvous.all_gather("zeroing the flags", None, timeout_s=60)
        chosen, _ = domains.subdivide((tuple(range(count)),), config.ranks_per_nvlink_domain, "")
        self.adopt(Topology(chosen))


class HostGpus(OnHost, PeerAccess):
    """The devices with these ordinals, or all, count as this process's GPUs."""

    def __init__(self, ordinals=None):
        super().__init__([jax.devices()[x] for x in ordinals] if ordinals else jax.devices())


def spoil_devices(isolated=None, full=None, mute=None):
    """A device without peer access, one without free memory, and one whose flags are lost."""
    masks = (0 if device is None else 1 << device.id for device in (isolated, full, mute))
    _library.host_spoil_devices(*masks)


def count_allocations(num_bytes):
    return _library.host_count_allocations(ctypes.c_size_t(num_bytes))


def leave_calls_unordered(patch):
    """For programs with one call. See `lower_in_order`."""
    patch(cuda, "lower", _lower)


def compile_with(*arguments):
    includes = ["-I.", "-Itests/native/no_cuda", "-isystem", jax.ffi.include_dir()]
    toolchain.compile_with(*includes, *SOURCES, *arguments)


def build(directory):
    path = f"{directory}/host_kernels.so"
    compile_with("-shared", "-fPIC", "tests/native/host_handlers.cc", "-o", path)
    return path


def lower_in_order(lower, operation, ctx, *operands, layout, **flags):
    """A GPU's stream runs calls one at a time. On CPU, XLA promises that only for collectives."""
    kernel = Primitive(operation)
    kernel.multiple_results = True
    kernel.def_abstract_eval(lambda *_: ctx.avals_out)
    rule = functools.partial(lower, operation, layout=layout, **flags)
    _compat.register_lowering(kernel, rule, None)

    def run(*arrays):
        rank = lax.axis_index(layout.axis_names)

        def never():
            total = lax.psum(rank, layout.axis_names) + jnp.zeros_like(arrays[0], shape=())
            return [jnp.broadcast_to(total.astype(x.dtype), x.shape) for x in ctx.avals_out]

        # No square is 2, but XLA does not know that.
        return lax.cond(rank * rank != 2, lambda: kernel.bind(*arrays), never)

    return _compat.lower_fun(run)(ctx, *operands)
