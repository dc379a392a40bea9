"""`moe_mlp`: the whole layer with fused experts. Its arguments, and tensor parallelism."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec, get_abstract_mesh
from jax.typing import ArrayLike, DTypeLike

from jax_ep import _compat
from jax_ep.backends.interface import FP8_GROUP
from jax_ep.layers import mlp
from jax_ep.layers.balance.groups import DEFAULT_MAX_IMBALANCE, Balance
from jax_ep.layers.layer import Layer
from jax_ep.layers.tokens import Tokens, deal, guess_tensor_axes
from jax_ep.matmul import activations, dtypes, quantized
from jax_ep.matmul.activations import Activation
from jax_ep.matmul.quantized import FactorLike, Quantized, values_of
from jax_ep.ops import axes, payload, splits
from jax_ep.ops.arguments import FLOAT_TYPES, as_array, as_flag, as_weights
from jax_ep.ops.plan import as_ids

SHAPES = {
    "gate": "EHF",
    "up": "EHF",
    "down": "EFH",
    "gate_bias": "EF",
    "up_bias": "EF",
    "down_bias": "EH",
}


def moe_mlp(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike | None,
    params: Mapping[str, FactorLike],
    *,
    num_experts: int,
    axis_name: Hashable | tuple[Hashable, ...],
    activation: str | Callable[..., Array] = "swiglu",
    compute_dtype: DTypeLike | None = None,
    capacity: int | None = None,
    capacity_factor: float | None = None,
    alignment: int = 1,
    backend: str = "auto",
    wire_dtype: DTypeLike | None = None,
    zero_tail: bool = True,
    token_axes: Hashable | tuple[Hashable, ...] | PartitionSpec | None = None,
    hidden_axes: Hashable | tuple[Hashable, ...] | None = None,
    feature_axes: Hashable | tuple[Hashable, ...] | None = None,
    return_load: bool = False,
    precise_gradients: bool = True,
    spare_experts: int = 0,
    max_imbalance: float = DEFAULT_MAX_IMBALANCE,
    slots: ArrayLike | None = None,
) -> Any:
    """`moe` with experts `act(x @ gate + gate_bias, x @ up + up_bias) @ down + down_bias`.

    Keywords that are not described here are those of `moe`. It has first derivatives, in reverse
    mode. Its backward pass keeps only the preactivations and the plan, and dispatches `x` again. A
    NaN or an Inf in a token harms only that token and its experts' gradients.

    | `activation` | function |
    |---|---|
    | `"swiglu"` | `silu(gate) * up` |
    | `"geglu"` | `gelu(gate, approximate=True) * up` |
    | `"swiglu_oai"` | `g * sigmoid(1.702 * g) * (clip(up, -7, 7) + 1)`, with `g = min(gate, 7)` |
    | `"gelu"` | `gelu(up, approximate=True)`, with no gate |
    | `"relu2"` | `relu(up) ** 2`, with no gate |

    With at most 256 tokens a rank and 4096 in the group, the default capacity is the worst case, so
    there is one round. With at most 256 tokens a rank and that capacity, which a larger group can
    ask for with `capacity_factor=R`, it plans and dispatches in one exchange, unless the compiler
    has a mesh axis of its own. It always uses `combine`, because across domains
    `low_latency_combine` rounds differently, and a token's bits would depend on the batch size.

    With `compute_dtype=jnp.float8_e4m3fn`, both passes send and multiply in FP8, with float32 sums:

    - Tokens travel by `dispatch_fp8`, and are multiplied as they arrive.
    - Each pass quantises float matrices from their own dtype, as `quantize(w, (128, 128))` does.
    - The activation is computed in float32 from projections in the dtype of `x`, and is quantised
      in blocks of 1 x 128.
    - The gradients of the result and of the projections are quantised in blocks of 1 x 128 without
      the floor of 1e-4, so that tiny gradients survive. The result's gradient travels in FP8.
    - The matrices' gradients are products in the dtype of `x`, and pass straight through the
      quantisation.
    - Biases and combine stay in the dtype of `x`.

    Args:
        x: bfloat16, float16 or float32 [..., H]. Each device needs all of H.
        expert_ids: Integers [..., K].
        weights: Floats [..., K], or None for ones.
        params: A mapping with `"up"` [E, H, F] and `"down"` [E, F, H], and any of `"gate"`
            [E, H, F], `"gate_bias"` and `"up_bias"` [E, F], and `"down_bias"` [E, H]. They are cast
            to the dtype of `x`, and each gradient has its parameter's dtype. Inside a `shard_map`
            over `axis_name`, E is this rank's share. Any matrix may be `Quantized` in blocks of
            128 x 128, and its gradient is then zero.
        activation: A name from the table above, which on Hopper is fused into the products. Or an
            elementwise function of `(gate, up)` or of `(up)` in float32, which is not fused, and
            gets no gradient for what it closes over.
        compute_dtype: `jnp.float8_e4m3fn`, or by default the dtype of `x`.
        zero_tail: Has no effect, since nothing reads the tail.
        feature_axes: The mesh axes that split F. The devices' results are summed, and `down_bias`
            is added once. For global arrays the default is the Explicit axes in the type of
            `"up"`, and the Auto axes with names such as "tensor" or "model". Inside `shard_map`,
            name the axis if you have split F, and give its devices the same tokens. In FP8, each
            device's share of F must be a multiple of 128: otherwise axes that you name are a
            `ValueError`, and along others the matrices are gathered.

    Returns:
        An array like `x`, or with `return_load` a pair of that and a `Load`.
    """
    experts, ids = axes.expert_axes(axis_name), as_ids(expert_ids, any_leading=True)
    x = _as_tokens(x, ids.shape[:-1])
    compute_dtype = _as_compute_dtype(compute_dtype, x)
    weights = None if weights is None else as_weights(weights, ids.shape)
    payload.choose_encoding(wire_dtype)
    as_flag("zero_tail", zero_tail)
    _check_keys(params)
    tokens = deal(experts, [ids, x], token_axes, hidden_axes, has_params=True)
    types: dict[str, Any] = {"wire_dtype": wire_dtype, "compute_dtype": compute_dtype}
    layer = Layer.make(
        functools.partial(mlp.serve, **types),
        as_activation(activation, "gate" in params),
        ids,
        experts,
        tokens,
        balance=Balance.make(experts, num_experts, slots, spare_experts, max_imbalance),
        capacity=capacity,
        capacity_factor=capacity_factor,
        alignment=alignment,
        backend=backend,
        precise_gradients=precise_gradients,
        return_load=return_load,
        plan_and_dispatch=functools.partial(mlp.plan_and_dispatch, **types),
        serve_borrows=True,
    )
    arrays = _as_params(params, layer.num_given_experts, x.shape[-1])
    has_blocks = compute_dtype != x.dtype or any(isinstance(w, Quantized) for w in arrays.values())
    up = values_of(arrays["up"])
    features = _choose_feature_axes(feature_axes, experts, tokens, up, has_blocks)
    adapt = functools.partial(_keep_one_down_bias, features)
    if tokens:
        names = {"E": experts, "H": (), "F": features}
        specs = {key: splits.spec(*map(names.__getitem__, SHAPES[key])) for key in arrays}
        specs = {key: quantized.spec_for(arrays[key], spec) for key, spec in specs.items()}
        y, load = layer.on_all_ranks(tokens, (x, ids, weights, arrays), features, specs, adapt)
    else:
        y, load = layer.on_one_rank(x, ids, weights, adapt(arrays))
        y = lax.psum(y, features) if features else y
    return (y, load) if return_load else y


def _keep_one_down_bias(features: axes.Axes, params: mlp.Params) -> mlp.Params:
    """The results of the devices on `features` are summed, so all but the first get zeros."""
    if not features or "down_bias" not in params:
        return params
    return params | {"down_bias": jnp.where(lax.axis_index(features) == 0, params["down_bias"], 0)}


def _choose_feature_axes(
    given: Any, experts: axes.Axes, tokens: Tokens | None, up: Array, has_blocks: bool
) -> axes.Axes:
    if given is None:
        return _guess_feature_axes(tokens, up, FP8_GROUP if has_blocks else 1) if tokens else ()
    mesh, width = get_abstract_mesh(), up.shape[2]
    names = axes.as_axes("feature_axes", given)
    if tokens is None:
        allowed, where = splits.without(mesh.manual_axes, experts), "of this shard_map"
    else:
        allowed = splits.without(mesh.axis_names, mesh.manual_axes + tokens.split.tokens)
        where = "that split no tokens"
    if splits.without(names, allowed):
        raise ValueError(f"feature_axes must be among the axes {where}, {allowed!r}; got {given!r}")
    if tokens and width % axes.count_devices(names) != 0:
        raise ValueError(
            f"params['up'] has shape {up.shape}, whose F is not a multiple of the "
            f"{axes.count_devices(names)} devices on feature_axes={given!r}"
        )
    whole = width if tokens else width * axes.count_devices(names)
    if has_blocks and quantized.cuts_blocks(whole, names):
        raise ValueError(
            f"feature_axes={given!r} leaves each device {whole // axes.count_devices(names)} of F, "
            f"which cuts the blocks of {FP8_GROUP} that share an FP8 scale; make that a multiple "
            f"of {FP8_GROUP}, or do not split F"
        )
    return names


def _guess_feature_axes(tokens: Tokens, up: Array, block_side: int) -> axes.Axes:
    taken = (*tokens.split.tokens, *_compat.spmd_axes())
    typed = splits.without(splits.typed_axes(up)[2], taken)
    for names in typed + splits.without(guess_tensor_axes(), taken), typed:
        if not quantized.cuts_blocks(up.shape[2], names, block_side):
            return tuple(name for name in names if axes.count_devices([name]) > 1)
    return ()


def _as_tokens(x: Any, leading: tuple[int, ...]) -> Array:
    x = as_array("x", x)
    if x.dtype not in FLOAT_TYPES:
        raise TypeError(f"x must be bfloat16, float16 or float32; got {x.dtype}")
    if x.shape[:-1] != leading:
        sizes = ", ".join(map(str, leading))
        raise ValueError(f"x must have shape [{sizes}, hidden], like expert_ids; got {x.shape}")
    return x


def _as_compute_dtype(value: Any, x: Array) -> np.dtype:
    dtype = x.dtype if value is None else dtypes.as_float("compute_dtype", value)
    if dtype not in (x.dtype, jnp.float8_e4m3fn):
        raise ValueError(
            f"compute_dtype must be None or the dtype of x, {x.dtype}, or jnp.float8_e4m3fn, since "
            f"moe_mlp multiplies in no other; got {value!r}"
        )
    return dtype


def _check_keys(params: Any) -> None:
    if not isinstance(params, Mapping):
        raise TypeError(
            f"params must be a mapping with 'up' and 'down'; got {type(params).__name__}"
        )
    if unknown := [key for key in params if key not in SHAPES]:
        raise ValueError(f"params has the key {unknown[0]!r}, which is none of {list(SHAPES)}")
    for key in "up", "down", *["gate"] * ("gate_bias" in params):
        if key not in params:
            raise ValueError(f"params needs the key {key!r}; it has {list(params)}")


def _as_params(params: Mapping[str, Any], num_experts: int, hidden: int) -> mlp.Params:
    factors = {key: _as_param(key, value) for key, value in params.items()}
    arrays = {key: values_of(factor) for key, factor in factors.items()}
    sizes = {"E": num_experts, "H": hidden, "F": (0, *arrays["up"].shape)[-1]}
    for key in sorted(arrays, key=lambda key: key != "up"):
        array, wanted = arrays[key], tuple(sizes[letter] for letter in SHAPES[key])
        if array.shape != wanted:
            raise ValueError(
                f"params[{key!r}] must have shape [{', '.join(SHAPES[key])}] = {wanted}; got "
                f"{array.shape}. Inside shard_map, E is this rank's share of the experts or slots"
            )
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"params[{key!r}] must have a floating-point dtype; got {array.dtype}")
    return factors


def _as_param(key: str, value: Any) -> quantized.Factor:
    if key in mlp.MATRICES:
        return quantized.as_factor(f"params[{key!r}]", value, quantized.WEIGHT_BLOCK)
    return as_array(f"params[{key!r}]", value)


def as_activation(activation: Any, has_gate: bool) -> Activation:
    if isinstance(activation, str):
        name = activation.strip().lower()
        if name not in activations.NAMED:
            raise ValueError(
                f"activation must be a function or one of {list(activations.NAMED)}; got "
                f"{activation!r}"
            )
        if (name in activations.GATED) != has_gate:
            others = list(activations.GATED if has_gate else activations.UNGATED)
            raise ValueError(
                f"activation={name!r} {'takes no' if has_gate else 'needs'} params['gate']; "
                f"these params suit {others}"
            )
        return name
    if not callable(activation):
        raise TypeError(f"activation must be a name or a function; got {type(activation).__name__}")
    return activation
