"""`route`, which chooses each token's experts, and the loss that keeps that choice even."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ep.ops import splits
from jax_ep.ops.arguments import as_array, as_finite, as_flag, as_integer

_SCORES = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


def route(
    logits: ArrayLike,
    top_k: int,
    *,
    score: str = "softmax",
    bias: ArrayLike | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Chooses the `top_k` experts with the best scores for each token, and weights them.

    It computes in float32, and among equal scores it takes the lower index. The weights have
    derivatives with respect to the logits.

    Args:
        logits: Floats [..., E].
        top_k: How many experts a token gets.
        score: "softmax" over all experts, or "sigmoid" of each logit.
        bias: Floats [E] that are added to the scores for the choice, but not for the weights.
        num_groups: Divides the experts into this many runs of equal length. A group is ranked by
            the sum of its two best scores, with their bias. If each group is one node's experts,
            a token crosses the network at most `top_groups` times.
        top_groups: How many of the best groups a token's experts may come from. Set it whenever
            you set `num_groups`.
        normalize: Divides a token's weights by their sum.
        scale: Multiplies the weights last.

    Returns:
        `expert_ids`, int32 [..., top_k] with the best first, and `weights`, float32 of that shape.
    """
    logits = _as_logits(logits)
    num_experts, score = logits.shape[-1], as_score(score)
    top_k, num_groups, top_groups = as_counts(num_experts, top_k, num_groups, top_groups)
    normalize, scale = as_flag("normalize", normalize), as_finite("scale", scale)
    scores = _SCORES[score](logits)
    biased = lax.stop_gradient(scores if bias is None else scores + _as_bias(bias, logits))
    # Logits have the scores' order, and still differ where those have rounded to 0 or to 1.
    keys = lax.stop_gradient(logits) if bias is None else biased
    if top_groups < num_groups:
        is_open = _find_open_groups(biased, num_groups, top_groups)
        keys = jnp.where(is_open, jnp.maximum(keys, jnp.finfo(keys.dtype).min), -jnp.inf)
    expert_ids = _find_best(keys, top_k)
    if normalize:
        weights = _shares(jnp.take_along_axis(logits, expert_ids, axis=-1), score)
    else:
        weights = jnp.take_along_axis(scores, expert_ids, axis=-1)
    return expert_ids, weights * scale


def balance_loss(logits: Array, score: str, expert_ids: Array, counts: Array | None) -> Array:
    """E times the sum over experts of (share of the entries) x (mean share of the scores).

    `counts` has the whole batch's entries. Without it, each sequence along the last leading
    dimension has a loss of its own, and the result is their mean. Unrouted tokens do not count.
    """
    num_experts, is_real = logits.shape[-1], expert_ids[..., :1] >= 0
    tokens = tuple(range(logits.ndim - 1)) if counts is not None else -2
    if counts is None:
        counts = jax.nn.one_hot(expert_ids, num_experts, dtype=jnp.int32).sum(axis=(-3, -2))
    scores = jnp.where(is_real, _shares(logits, score), 0).sum(axis=tokens)
    num_tokens, entries = is_real.sum(axis=tokens, dtype=jnp.float32), counts.astype(jnp.float32)
    scale = jnp.maximum(num_tokens * entries.sum(axis=-1, keepdims=True), 1)
    num_losses = jnp.maximum(jnp.sum(num_tokens > 0, dtype=jnp.float32), 1)
    return num_experts * jnp.sum(scores * entries / scale) / num_losses


def _shares(logits: Array, score: str) -> Array:
    """The scores divided by their sum. In logarithms, so that tiny scores do not give 0 / 0."""
    return jax.nn.softmax(jax.nn.log_sigmoid(logits) if score == "sigmoid" else logits)


def as_score(score: Any) -> str:
    if not isinstance(score, str) or score.strip().lower() not in _SCORES:
        raise ValueError(f"score must be one of {list(_SCORES)}; got {score!r}")
    return score.strip().lower()


def _find_open_groups(scores: Array, num_groups: int, top_groups: int) -> Array:
    """Bool [..., E]: whether the expert's group is among the token's best."""
    size = scores.shape[-1] // num_groups
    by_group = scores.reshape(*scores.shape[:-1], num_groups, size)
    best = _find_best(jnp.sort(by_group)[..., -2:].sum(axis=-1), top_groups)
    groups = lax.expand_dims(lax.iota(jnp.int32, scores.shape[-1]) // size, range(scores.ndim))
    return (best[..., None] == groups).any(axis=-2)


def _find_best(values: Array, count: int) -> Array:
    """The indices of `lax.top_k`, for which XLA would gather all tokens onto every device.

    A NaN comes first, so that it shows in the weights.
    """
    keys = jnp.where(jnp.isnan(values), -jnp.inf, -values)
    return jnp.argsort(keys, stable=True)[..., :count].astype(jnp.int32)


def _as_logits(value: Any) -> Array:
    logits = as_array("logits", value)
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise TypeError(f"logits must have a floating-point dtype; got {logits.dtype}")
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., experts]; got a scalar")
    # A token's choice needs all its logits.
    return splits.reshard(logits, splits.spec(*splits.typed_axes(logits)[:-1])).astype(jnp.float32)


def _as_bias(value: Any, logits: Array) -> Array:
    bias, num_experts = as_array("bias", value), logits.shape[-1]
    if bias.shape != (num_experts,):
        raise ValueError(f"bias must have shape [experts] = ({num_experts},); got {bias.shape}")
    bias = splits.reshard(bias, splits.spec()).astype(jnp.float32)
    return lax.expand_dims(bias, range(logits.ndim - 1))


def as_counts(num_experts: int, top_k: Any, groups: Any, top_groups: Any) -> tuple[int, int, int]:
    top_k = as_integer("top_k", top_k, least=1)
    groups = as_integer("num_groups", groups, least=1)
    top_groups = as_integer("top_groups", top_groups, least=1)
    if num_experts % groups != 0:
        raise ValueError(f"num_groups={groups} does not divide the {num_experts} experts")
    if top_groups > groups:
        raise ValueError(f"top_groups={top_groups} is more than num_groups={groups}")
    if top_k > (num_open := top_groups * num_experts // groups):
        where = f" in top_groups={top_groups} of num_groups={groups}" if groups > 1 else ""
        raise ValueError(f"top_k={top_k} is more than the {num_open} experts{where}")
    return top_k, groups, top_groups
