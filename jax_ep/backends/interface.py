"""What the operations and the backends have in common.

A backend implements these operations on one rank's arrays. Rows and tokens are two-dimensional,
weights are float32, there is at least one token, and all operands vary over the same mesh axes.

    plan(expert_ids)                                     -> *tables, num_dropped, num_invalid
    dispatch(*tables, *tokens)                           -> *rows
    low_latency_dispatch(expert_ids, *tokens)            -> the results of both
    combine(*tables, rows[, weights])                    -> tokens
    combine_grad(*tables, tokens, weights[, saved_rows]) -> rows[, dots]

`combine_grad` is dispatch with each row scaled by its weight. `dots` holds, for each entry, the dot
product of its token with its saved row.
"""

import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

BACKENDS = ("auto", "cuda", "xla")

MAX_ARRAYS = 8  # In one dispatch.
MAX_TOP_K = 128  # The kernels' limit.
FP8_GROUP = 128  # Channels per scale.

# Markers in the tables.
UNROUTED = -1
DROPPED = -2
LOST = -3  # Fills the `entry_rows` of a rank that the kernels have gone on without.


class Encoding(enum.IntEnum):
    """How a dispatch sends tokens. All but EXACT take one array. See xla_ffi/protocol/wire.h."""

    EXACT = 0
    FP8 = 1
    POWER_OF_TWO_FP8 = 2
    THROUGH_FP8 = 3

    @property
    def returns_scales(self) -> bool:
        return self in (Encoding.FP8, Encoding.POWER_OF_TWO_FP8)


def count_fp8_groups(hidden: int) -> int:
    return -(-hidden // FP8_GROUP)


class RoutingTables(NamedTuple):
    """A plan's int32 arrays, the same on both backends. An entry is a (token, k) pair.

    Attributes:
        owners: [T, K]. The rank that serves each of this rank's entries, or UNROUTED.
        entry_rows: [R, T, K]. This rank's row for each rank's entries, or a marker.
        group_sizes: [E / R].
        expert_counts: [E / R].
    """

    owners: Any
    entry_rows: Any
    group_sizes: Any
    expert_counts: Any


NUM_TABLES = len(RoutingTables._fields)
NUM_PLAN_RESULTS = NUM_TABLES + 2


def split_operands(operands: Sequence[Any]) -> tuple[RoutingTables, Sequence[Any]]:
    return RoutingTables(*operands[:NUM_TABLES]), operands[NUM_TABLES:]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a plan. Every primitive has one as its `layout` parameter.

    Attributes:
        axis_sizes: Those of the mesh axes along which the plan differs from device to device.
        is_direct: Set by `low_latency_combine`, whose sums bypass the gateways between domains.
        is_planned: False for tables that `plan` did not make, which stay valid when a rank is lost.
        is_aside: Whether the caller has put the exchange on the communication stream already.
    """

    axis_names: tuple[Hashable, ...]
    num_ranks: int
    num_experts: int
    capacity: int
    alignment: int
    backend: str
    is_direct: bool = False
    axis_sizes: tuple[tuple[Hashable, int], ...] = ()
    is_planned: bool = True
    is_aside: bool = False

    @property
    def num_local_experts(self) -> int:
        return self.num_experts // self.num_ranks

    @property
    def most_padding(self) -> int:
        return self.num_local_experts * (self.alignment - 1)


def group_devices(mesh: Mesh, layout: Layout) -> np.ndarray:
    """[groups, ranks]: each rank's device, in the order of `lax.axis_index`."""
    axes = [mesh.axis_names.index(name) for name in layout.axis_names]
    return np.moveaxis(mesh.devices, axes, range(-len(axes), 0)).reshape(-1, layout.num_ranks)


def plans(operation: str) -> bool:
    """Whether its operands start with expert ids, and not with tables."""
    return operation in ("plan", "low_latency_dispatch")
