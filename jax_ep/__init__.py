"""Expert parallelism for JAX."""

import importlib
import types

from jax_ep._version import __version__
from jax_ep.layers.balance.move_experts import move_experts
from jax_ep.layers.balance.placement import place_experts
from jax_ep.layers.layer import Load
from jax_ep.layers.moe import moe
from jax_ep.layers.moe_mlp import moe_mlp
from jax_ep.layers.routing import route
from jax_ep.matmul.grouped_matmul import grouped_matmul
from jax_ep.matmul.quantized import Quantized, dequantize, quantize
from jax_ep.matmul.row_groups import row_groups
from jax_ep.ops.combine import combine
from jax_ep.ops.dispatch import dispatch, dispatch_fp8
from jax_ep.ops.low_latency import low_latency_combine, low_latency_dispatch
from jax_ep.ops.plan import Plan, plan
from jax_ep.runtime.config import Config
from jax_ep.runtime.errors import CommunicationError, FallbackWarning, SetupWarning
from jax_ep.runtime.rdma import get_rdma_gbs, rdma_status
from jax_ep.runtime.session import check, initialize, live_ranks, nvlink_domains, shutdown
from jax_ep.runtime.stats import Stats, stats

__all__ = [
    "CommunicationError",
    "Config",
    "FallbackWarning",
    "Load",
    "Plan",
    "Quantized",
    "SetupWarning",
    "Stats",
    "__version__",
    "check",
    "combine",
    "dequantize",
    "dispatch",
    "dispatch_fp8",
    "get_rdma_gbs",
    "grouped_matmul",
    "initialize",
    "live_ranks",
    "low_latency_combine",
    "low_latency_dispatch",
    "moe",
    "moe_mlp",
    "move_experts",
    "nvlink_domains",
    "place_experts",
    "plan",
    "quantize",
    "rdma_status",
    "route",
    "row_groups",
    "shutdown",
    "stats",
]


def __getattr__(name: str) -> types.ModuleType:
    """`jax_ep.nnx` imports Flax, so it waits for its first use."""
    if name != "nnx":
        raise AttributeError(f"module 'jax_ep' has no attribute {name!r}")
    return importlib.import_module("jax_ep.nnx")
