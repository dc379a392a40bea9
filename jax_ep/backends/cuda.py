"""Lowers the operations to FFI calls, which xla_ffi/handlers/handlers.cc receives."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jax_ep import _compat
from jax_ep.backends.interface import (
    NUM_PLAN_RESULTS,
    NUM_TABLES,
    Encoding,
    Layout,
    group_devices,
    plans,
)
from jax_ep.network.domains import label_processes
from jax_ep.runtime import build, native, session
from jax_ep.runtime.config import Config
from jax_ep.runtime.native import KernelsUnavailable
from jax_ep.runtime.transport import Wiring, check_limits

# Enough to fill an H100's NVLink, by each kernel's time on one SM. The rest are left to compute.
OVERLAP_SMS = 14
_OVERLAP_SMS_TO_SUM = {"combine": 20, "combine_grad": 26}
_ALONE = Wiring(np.zeros((1, 1), np.int32), np.zeros((1, 1), np.int32), max_sms=0)


def lower(
    operation: str,
    ctx: _compat.LoweringContext,
    *operands: Any,
    layout: Layout,
    encoding: Encoding = Encoding.EXACT,
    zero_tail: bool = False,
) -> Sequence[Any]:
    """Emits the call, or raises KernelsUnavailable without having emitted anything."""
    (config, transport), has_peers = session.current(), layout.num_ranks > 1
    shape = _make_shape(operation, ctx.avals_in, layout, encoding)
    wiring = _find_wiring(ctx, layout, shape)
    # A command buffer would run an overlapped call in line with the other streams.
    is_captured = not config.overlap and (transport.allows_capture or not has_peers)
    target = f"jax_ep_{operation}{'' if is_captured else '_uncaptured'}"

    attributes: dict[str, Any] = {  # The fields of `Attributes` in xla_ffi/handlers/operands.h.
        "processes": wiring.endpoints.ravel(),
        "domains": wiring.domains.ravel(),
        "num_ranks": np.int64(layout.num_ranks),
        "capacity": np.int64(layout.capacity),
        "alignment": np.int64(layout.alignment),
        "num_sms": np.int64(_choose_sms(operation, config, wiring)),
        "max_sms": np.int64(wiring.max_sms),
        "chunk_tokens": np.int64(config.chunk_tokens or 0),
        "timeout_ns": np.int64(round(config.timeout_s * 1e9)),
        "call_site": np.int64(_compat.next_call_site(ctx) if has_peers else 0),
        "encoding": np.int32(encoding),
        "zero_tail": bool(zero_tail),
        "is_direct": shape.is_direct,
        "is_planned": layout.is_planned,
    }
    scratch = _compat.aval_like(ctx.avals_out[0], (shape.scratch_bytes(),), np.dtype(np.uint8))

    def emit(ctx: _compat.LoweringContext, *operands: Any) -> Sequence[Any]:
        # The side effect exists only from here on: it keeps XLA from duplicating or merging an
        # exchange, while JAX may still remove it or recompute it under `checkpoint`.
        rule: Any = jax.ffi.ffi_lowering(target, has_side_effect=has_peers)
        ctx = ctx.replace(avals_out=[scratch, *ctx.avals_out])
        return list(rule(ctx, *operands, **attributes))[1:]

    # All calls or none: one stream is what keeps a rank's operations from overlapping each other.
    if config.overlap and not layout.is_aside:
        num_small = NUM_PLAN_RESULTS if plans(operation) else 0
        return _compat.lower_on_communication_stream(emit, ctx, *operands, num_small=num_small)
    return emit(ctx, *operands)


def can_serve(ctx: _compat.LoweringContext, layout: Layout) -> bool:
    """Whether the group's exchanges take the kernels, unless a shape is beyond their limits."""
    if layout.backend == "xla":
        return False
    ids = jax.ShapeDtypeStruct((1, 1), np.int32)
    try:
        _find_wiring(ctx, layout, _make_shape("plan", [ids], layout, Encoding.EXACT))
    except KernelsUnavailable:
        return False
    return True


def _find_wiring(ctx: _compat.LoweringContext, layout: Layout, shape: Any) -> Wiring:
    mesh = _compat.lowering_mesh(ctx)
    # Other processes' GPUs are for `initialize` to check, which tells all processes.
    for device in mesh.local_devices if isinstance(mesh, Mesh) else jax.local_devices():
        build.check_device(device)
    if layout.num_ranks > 1:
        return session.place(_find_endpoints(mesh, layout), shape)
    check_limits(shape)
    return _ALONE


def label_domains(mesh: Any, layout: Layout) -> np.ndarray:
    """[groups, ranks]: the NVLink domain of each rank. The session must know of some."""
    labels = np.array(label_processes(session.nvlink_domains() or ()), np.int32)
    return labels[_find_endpoints(mesh, layout)]


def _find_endpoints(mesh: Any, layout: Layout) -> np.ndarray:
    if not isinstance(mesh, Mesh):
        raise KernelsUnavailable(
            "the mesh is abstract, so its devices are unknown; give shard_map a concrete mesh, "
            "or call the function under jax.set_mesh"
        )
    return session.current().transport.find_endpoints(group_devices(mesh, layout))


def count_overlap_sms() -> int:
    """About the most that an exchange takes from the work beside it."""
    config = session.current().config
    most = config.num_sms if isinstance(config.num_sms, int) else max(_OVERLAP_SMS_TO_SUM.values())
    return most if config.overlap else 0


def _choose_sms(operation: str, config: Config, wiring: Wiring) -> int:
    """0 means all of the GPU's."""
    usual = _OVERLAP_SMS_TO_SUM.get(operation, OVERLAP_SMS) if config.overlap else "all"
    wanted = config.num_sms or wiring.default_sms or usual
    max_sms = wiring.max_sms
    return min(wanted, max_sms or wanted) if isinstance(wanted, int) else max_sms


def _make_shape(operation: str, operands: Sequence[Any], layout: Layout, encoding: Encoding) -> Any:
    extension = native.extension()
    arrays = operands[1 if plans(operation) else NUM_TABLES :]
    if operation.startswith("combine"):  # The weights and saved rows do not travel as rows.
        arrays = arrays[:1]
    sizes = [x.shape[1] * x.dtype.itemsize for x in arrays]
    return extension.make_shape(
        getattr(extension.Operation, operation),
        layout.num_ranks,
        *operands[0].shape,
        layout.num_local_experts,
        extension.wire_sizes(int(encoding), sizes, arrays[0].dtype.itemsize) if arrays else [],
        layout.is_direct,
    )
