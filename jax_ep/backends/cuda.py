"""Lowers the operations to FFI calls, which xla_ffi/handlers/handlers.cc receives."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ep import _compat
from jax_ep.backends.interface import (
    NUM_TABLES,
    Encoding,
    Layout,
    count_fp8_groups,
    group_devices,
    plans,
)
from jax_ep.network.domains import label_processes
from jax_ep.runtime import build, native, one_process, session
from jax_ep.runtime.bootstrap import Connection
from jax_ep.runtime.native import KernelsUnavailable

# At 50 to 60 GB/s each, these keep up with an H100's NVLink, and leave the rest to compute.
OVERLAP_SMS = 16


def lower(
    operation: str, ctx: _compat.LoweringContext, *operands: Any, layout: Layout, **flags: int
) -> Sequence[Any]:
    """Emits the call, or raises KernelsUnavailable without having emitted anything."""
    state, mesh = session.current(), _compat.lowering_mesh(ctx)
    # Other processes' GPUs are for `initialize` to check, which tells all processes.
    for device in mesh.local_devices if isinstance(mesh, Mesh) else jax.local_devices():
        build.check_device(device)
    shape = _native_shape(operation, ctx.avals_in, layout, flags.get("encoding", Encoding.EXACT))
    has_peers, variant = layout.num_ranks > 1, "_overlapping" if state.config.overlap else ""
    if not has_peers:
        _check_limits(shape)
        attributes = _share_sms(state, max_sms=0)
    elif _is_in_one_process(mesh):
        attributes = _place_in_one_process(state, shape, mesh, layout)
        variant = "_in_one_process"
    else:
        attributes = _place_in_processes(state, shape, mesh, layout)

    integers = {
        "num_ranks": layout.num_ranks,
        "capacity": layout.capacity,
        "alignment": layout.alignment,
        "is_direct": shape.is_direct,
        "chunk_tokens": state.config.chunk_tokens or 0,
        "timeout_ns": round(state.config.timeout_s * 1e9),
        "call_site": _compat.next_call_site(ctx) if has_peers else 0,
        **flags,
    }
    attributes |= {name: np.int64(value) for name, value in integers.items()}
    scratch = _compat.aval_like(ctx.avals_out[0], (shape.scratch_bytes(),), np.dtype(np.uint8))

    def emit(ctx: _compat.LoweringContext, *operands: Any) -> Sequence[Any]:
        # The side effect exists only from here on: it keeps XLA from duplicating or merging an
        # exchange, while JAX may still remove it or recompute it under `checkpoint`.
        rule: Any = jax.ffi.ffi_lowering(f"jax_ep_{operation}{variant}", has_side_effect=has_peers)
        ctx = ctx.replace(avals_out=[*ctx.avals_out, scratch])
        return list(rule(ctx, *operands, **attributes))[:-1]

    # All calls or none: one stream is what keeps a rank's operations from overlapping each other.
    if state.config.overlap:
        return _compat.lower_on_communication_stream(emit, ctx, *operands)
    return emit(ctx, *operands)


def label_domains(mesh: Any, layout: Layout) -> np.ndarray:
    """[groups, ranks]: the NVLink domain of each rank. The session must know of some."""
    labels = np.array(label_processes(session.nvlink_domains() or ()), np.int32)
    if _is_in_one_process(mesh):
        return labels[_gpu_groups(mesh, layout)]
    return labels[_process_groups(mesh, layout)]


def _is_in_one_process(mesh: Any) -> bool:
    return isinstance(mesh, Mesh) and set(mesh.devices.flat) <= set(one_process.gpus())


def _gpu_groups(mesh: Any, layout: Layout) -> np.ndarray:
    """[groups, ranks]: the index of each rank's GPU among this process's."""
    return np.vectorize(one_process.gpus().index, otypes=[np.int32])(group_devices(mesh, layout))


def _share_sms(state: session.Session, max_sms: int, default: int | None = None) -> dict[str, Any]:
    """How many SMs to use, out of how many. 0 means all of the GPU's."""
    wanted = state.config.num_sms or default or (OVERLAP_SMS if state.config.overlap else "all")
    num_sms = min(wanted, max_sms or wanted) if isinstance(wanted, int) else max_sms
    return {"num_sms": np.int64(num_sms), "max_sms": np.int64(max_sms)}


def _place_in_processes(
    state: session.Session, shape: Any, mesh: Any, layout: Layout
) -> dict[str, Any]:
    """The attributes from which each rank finds its group and its SMs."""
    groups, connection = _process_groups(mesh, layout), state.connection
    if connection is None:
        raise KernelsUnavailable(state.obstacle)
    labels = np.array(label_processes(connection.topology.domains), np.int32)[groups]
    _check_groups(shape, labels, connection, state.config.workspace_bytes)
    # More SMs than the NICs can serve would only wait for them.
    waits_for_nics = not shape.is_direct and _use_nics(connection, groups, labels)
    sms = _share_sms(state, connection.max_sms, connection.network_sms if waits_for_nics else None)
    return sms | {"processes": groups.ravel(), "domains": labels.ravel()}


def _place_in_one_process(
    state: session.Session, shape: Any, mesh: Any, layout: Layout
) -> dict[str, Any]:
    """Likewise. Whatever can refuse the call without the workspaces comes before them."""
    groups = _gpu_groups(mesh, layout)
    _check_limits(shape)
    one_process.check_groups(groups, state.config)
    shape.check_workspace(len(one_process.gpus()), state.config.workspace_bytes)
    sms = _share_sms(state, session.connect_gpus().admit(groups))
    return sms | {"processes": groups.ravel(), "domains": np.zeros(groups.size, np.int32)}


def _wire_bytes(operation: str, operands: Sequence[Any], encoding: int) -> list[int]:
    """A token's size in each array that travels."""
    payload = operands[1 if plans(operation) else NUM_TABLES :]
    if operation.startswith("combine"):
        payload = payload[:1]
    if encoding != Encoding.EXACT:
        hidden = payload[0].shape[1]
        return [hidden, 4 * count_fp8_groups(hidden)]
    return [x.shape[1] * x.dtype.itemsize for x in payload]


def _native_shape(operation: str, operands: Sequence[Any], layout: Layout, encoding: int) -> Any:
    extension = native.extension()
    num_tokens, top_k = operands[0].shape
    sizes = _wire_bytes(operation, operands, encoding)
    shape = extension.Shape(
        getattr(extension.Operation, operation),
        layout.num_ranks,
        num_tokens,
        top_k,
        layout.num_local_experts,
        sizes[0] if operation == "combine" else extension.outbox_row_bytes(sizes),
    )
    shape.is_direct = operation == "low_latency_dispatch" or (
        operation == "combine" and layout.is_direct
    )
    return shape


def _check_limits(shape: Any) -> None:
    try:
        shape.check_limits()
    except ValueError as error:
        raise KernelsUnavailable(str(error)) from None


def _process_groups(mesh: Any, layout: Layout) -> np.ndarray:
    """[groups, ranks]: the process of each rank."""
    if not isinstance(mesh, Mesh):
        raise KernelsUnavailable(
            "the mesh is abstract, so its devices are unknown; give shard_map a concrete mesh, "
            "or call the function under jax.set_mesh"
        )
    process_of = np.vectorize(lambda device: device.process_index, otypes=[np.int32])
    processes = process_of(group_devices(mesh, layout))
    if len(np.unique(processes)) == processes.size:
        return processes
    if jax.process_count() == 1:
        raise KernelsUnavailable("this mesh's devices are not this process's NVIDIA GPUs")
    raise KernelsUnavailable(
        "in a job of several processes they need one process per GPU, and this mesh has several "
        "GPUs of one process; start a process for each GPU, and pass local_device_ids to "
        "jax.distributed.initialize()"
    )


def _check_groups(
    shape: Any, labels: np.ndarray, connection: Connection, workspace_bytes: int
) -> None:
    """`labels` is [groups, ranks]: each rank's domain. Groups may be spread in different ways."""
    all_sizes = (np.unique(group, return_counts=True)[1].tolist() for group in labels)
    for spread in sorted({(len(sizes), min(sizes), max(sizes)) for sizes in all_sizes}):
        if spread[0] > 1 and (obstacle := connection.topology.network_obstacle):
            raise KernelsUnavailable(f"an expert group spans NVLink domains, and {obstacle}")
        shape.spread = native.extension().Spread(*spread)
        _check_limits(shape)
        shape.check_workspace(len(connection.reaches), workspace_bytes)


def _use_nics(connection: Connection, groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether every group spans both hosts and domains."""
    hosts = np.array([reach.host for reach in connection.reaches])[groups]
    return all((table != table[:, :1]).any(axis=1).all() for table in (hosts, labels))
