"""A mixture-of-experts block for Flax NNX. It needs the `nnx` extra."""

try:
    from jax_ep.nnx.checkpoint import CheckpointError
    from jax_ep.nnx.moe import Aux, MoE
    from jax_ep.nnx.variables import BalanceBias, QuantizedWeight
except ModuleNotFoundError as error:
    error.add_note("jax_ep.nnx needs the packages of jax_ep's `nnx` extra.")
    raise

__all__ = ["Aux", "BalanceBias", "CheckpointError", "MoE", "QuantizedWeight"]
