"""MaxText's `RoutedMoE`, with its experts run by `jax_ep.moe_mlp`. Written for MaxText 0.2.7.

Copy this file. In your launcher, call `install()` after MaxText has joined the processes, and
before it builds the model:

    import sys

    import maxtext_moe
    from maxtext.trainers.pre_train import train

    config, recorder = train.initialize(sys.argv)
    maxtext_moe.install()
    train.run(config, recorder)

The router, the parameters, the checkpoints and the mesh stay MaxText's. Settings that only tune its
own sorts, exchanges and products have no effect. `check` refuses those that would change the
result. `use_m3_model` has a layer of its own, which this does not replace.

The load-balance loss has MaxText's gradient. Its value is the mean over the devices, where MaxText
reports the first device's.
"""

import itertools
from typing import Any

import jax
from jax import Array, lax
from maxtext.common.common_types import CustomRule, DecoderBlockType
from maxtext.layers import moe
from maxtext.models import qwen3
from maxtext.utils import sharding

import jax_ep

# For each reason, the settings that must be off: false, empty, or not above zero.
UNSUPPORTED = {
    "quantises nothing": (
        "quantization",
        "moe_quantize_token_all_gather",
        "moe_quantize_dispatch_fwd_method",
        "moe_quantize_dispatch_bwd_method",
        "moe_quantize_combine_fwd_method",
        "moe_quantize_combine_bwd_method",
    ),
    "has no buffer that drops tokens": (
        "ragged_buffer_factor",
        "eval_ragged_buffer_factor",
        "log_required_ragged_buffer_factor",
        "moe_log_max_load_ratio",
    ),
    "needs three matrices, split by expert": (
        "moe_flat_fsdp_weights",
        "moe_unsliced_prefused_wi",
        "moe_use_fused_gmm3d",
        "prefetch_fsdp_weights",
        "shard_exp_on_fsdp",
        "use_2d_fsdp_sharding",
    ),
    "would be bypassed": ("te_moe_block", "use_batch_split_schedule", "use_lineage"),
    "draws no random numbers": ("use_random_routing",),
}

# By (is gpt-oss, *mlp_activations, mlp_activations_limit). Others run as MaxText's, but unfused.
FUSED_ACTIVATIONS = {
    (False, "silu", "linear", -1): "swiglu",
    (False, "gelu", "linear", -1): "geglu",
    (True, "sigmoid", "linear", 7): "swiglu_oai",
}


def install() -> None:
    """Connects the GPUs, and gives this layer to every MaxText model that is built afterwards."""
    jax_ep.initialize()
    moe.RoutedMoE = qwen3.RoutedMoE = RoutedMoE  # Qwen3 alone imports the class by name.


def check(config: Any) -> None:
    """Raises a ValueError that names the first setting that the layer cannot honour."""

    def refuse(name: str, reason: str) -> None:
        value = getattr(config, name)
        raise ValueError(f"{name}={value!r} is not supported: jax_ep's layer {reason}")

    for reason, names in UNSUPPORTED.items():
        for name in names:
            if (value := getattr(config, name)) and (isinstance(value, str) or value > 0):
                refuse(name, reason)
    if not config.sparse_matmul:
        refuse("sparse_matmul", "would be bypassed")
    if config.attention.startswith("vllm"):
        refuse("attention", "would be bypassed")
    if config.num_moe_token_chunks > 1:
        refuse("num_moe_token_chunks", "does not split the load-balance loss into chunks")
    if config.custom_mesh_and_rule == CustomRule.TP_AS_EP:
        refuse("custom_mesh_and_rule", "would count tokens along `tensor`, and MaxText's does not")
    for network, axis in itertools.product(("ici", "dcn"), ("tensor_sequence", "autoregressive")):
        if getattr(config, name := f"{network}_{axis}_parallelism") != 1:
            refuse(name, "would sum the experts' shards along this axis, and MaxText's does not")


class RoutedMoE(moe.RoutedMoE):
    """It has the name of its base, by which the trainer finds these layers."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        check(config)
        super().__init__(config, *args, **kwargs)

    def sparse_matmul(
        self,
        x: Array,
        logits: Array,
        pre_bias_logits: Array | None,
        *arrays: Array | None,
        input_ids: Array | None = None,
        forced_routed_experts: Array | None = None,
        token_mask: Array | None = None,
        moe_qwag_weight_amax: Any = None,
        fold_expert_scale: bool = False,
    ) -> tuple[Array, Array | None, Array | None]:
        """Returns the output, the load-balance loss and the update of the router's bias."""
        config = self.config
        tokens = self._spec(x.shape[:2], "activation_batch", "activation_norm_length_routed")
        routing = logits, pre_bias_logits, input_ids, forced_routed_experts, token_mask
        ids, weights, loss, updates = self._route(tokens, fold_expert_scale, *routing)
        if config.decoder_block == DecoderBlockType.LLAMA4:  # It weights its one expert's input.
            x, weights = (x * jax.nn.sigmoid(weights.astype("float32"))).astype(x.dtype), None

        keys = "gate", "up", "down", "gate_bias", "up_bias", "down_bias"
        params = {key: array for key, array in zip(keys, arrays, strict=True) if array is not None}
        if config.scan_layers and self.weight_dtype == self.dtype:
            # With no cast in its way, XLA may gather every layer's experts before the scan.
            params = lax.optimization_barrier(params)
        is_gpt_oss = config.decoder_block == DecoderBlockType.GPT_OSS
        kind = is_gpt_oss, *config.mlp_activations, config.mlp_activations_limit
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):  # Decoding sets no mesh.
            y = jax_ep.moe_mlp(
                x,
                ids,
                weights,
                params,
                num_experts=self.num_experts,
                axis_name=self._expert_parallelism_name,
                activation=FUSED_ACTIVATIONS.get(kind) or self.apply_ffn_activation,
                token_axes=tokens,
                feature_axes=_axes(self._spec(params["up"].shape[2:], "mlp_no_fsdp")),
            )
        names = "activation_batch", "activation_norm_length_routed", "activation_embed_routed"
        return self._maybe_shard_with_pspec(y, self._spec(y.shape, *names)), loss, updates

    def _route(self, tokens: jax.P, is_folded: bool, *arrays: Any) -> tuple[Any, Any, Any, Any]:
        """Each device routes its own tokens, because XLA would gather the logits for `top_k`."""
        config, axes = self.config, _axes(tokens)
        has_loss = config.load_balance_loss_weight > 0 and not self.is_hash_routing

        def on_device(
            scale: Any, logits: Array, unbiased: Any, input_ids: Any, forced: Any, mask: Any
        ) -> Any:
            weights, ids = self.get_topk(
                logits, unbiased, None, input_ids, forced, scale, mask, is_folded
            )
            scores = logits if unbiased is None else unbiased
            megatron = loss = counts = None
            if has_loss and moe.uses_megatron_seq_aux_loss(config):
                megatron = moe.megatron_aux_loss_inputs(scores, self.num_experts_per_tok)
            elif has_loss:  # As in MaxText, each device's part of a sequence counts as a sequence.
                shares = jax.nn.softmax(scores.astype("float32")).astype(self.dtype)
                loss = lax.pmean(self.load_balance_loss(ids, shares, None, mask, axes), axes)
            if self.should_update_load_balance():
                counts = moe.calculate_expert_counts(ids, self.num_experts, axes)
            return (ids, weights, megatron), (loss, counts)

        scale = None if is_folded or self.per_expert_scale is None else self.per_expert_scale[...]
        specs = jax.P(), *[tokens] * len(arrays)
        (ids, weights, megatron), (loss, updates) = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=(tokens, jax.P()), check_vma=False
        )(*map(self._maybe_shard_with_pspec, (scale, *arrays), specs))
        if megatron is not None:  # This loss is over whole sequences.
            shares, choices = megatron
            loss = self.load_balance_loss(choices, shares, token_mask=arrays[-1])
        # With gradient accumulation, the trainer sums the counts and makes the update.
        if updates is not None and config.gradient_accumulation_steps == 1:
            rate = config.routed_bias_update_rate
            updates = moe.load_balance_updates_from_counts(updates, self.num_experts, rate)
        return ids, weights, loss, updates

    def _spec(self, shape: Any, *logical_axes: str) -> jax.P:
        """By MaxText's rules, except for a dimension that they cannot split, as in decoding."""
        return sharding.remove_incompatible_mesh_axes_from_partition_spec(
            self._logical_to_mesh_axes(logical_axes), shape, self.mesh, allow_remove_axes=True
        )


def _axes(spec: jax.P) -> tuple[str, ...]:
    return sum(map(sharding.mesh_axes_for_dim, spec), ())
