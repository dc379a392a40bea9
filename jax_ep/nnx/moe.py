"""`MoE`: a router, routed experts and shared experts, as a Flax NNX module."""

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import get_abstract_mesh
from jax.typing import ArrayLike, DTypeLike

from jax_ep.backends.interface import UNROUTED
from jax_ep.layers import routing
from jax_ep.layers.layer import Load
from jax_ep.layers.mlp import MATRICES
from jax_ep.layers.moe_mlp import SHAPES, as_activation, moe_mlp
from jax_ep.matmul import activations, dtypes
from jax_ep.matmul.quantized import WEIGHT_BLOCK, Quantized, dequantize, quantize, values_of
from jax_ep.nnx import families, tensors, variables
from jax_ep.nnx.checkpoint import Checkpoint
from jax_ep.nnx.variables import BalanceBias
from jax_ep.ops import axes, splits
from jax_ep.ops.arguments import FLOAT_TYPES, as_array, as_finite, as_flag, as_integer

_Axes = Hashable | tuple[Hashable, ...]
_SHARED_SHAPES = {"gate": "HS", "up": "HS", "down": "SH"}
_FIXED_BY_CHECKPOINT = "hidden", "width", "num_experts", "shared_width", "activation", "use_bias"
_LECUN_NORMAL = jax.nn.initializers.lecun_normal()
_KEYWORDS = inspect.getfullargspec(moe_mlp).kwonlyargs
_OPTIONS = [name for name in _KEYWORDS if name not in ("return_load", "slots")]


class Aux(NamedTuple):
    """What training needs besides the result.

    Attributes:
        balance_loss: float32 scalar: E times the sum over experts of their share of the entries
            times their mean share of the scores. It is 1 under even routing, and has no
            coefficient. Inside `shard_map` it is this rank's, to be averaged like any other loss.
        load: The layer's `jax_ep.Load`.
    """

    balance_loss: Array
    load: Load


class MoE(nnx.Module):
    """A whole mixture-of-experts block, without a norm or a residual connection.

    Make it under `jax.set_mesh`. It then takes global arrays, or one rank's inside `shard_map`.
    There, split its state by `nnx.get_partition_spec`, and keep tokens whole along `feature_axes`.

    Args:
        hidden: H, a token's size.
        width: F, a routed expert's width.
        num_experts: E. It need not be a multiple of the number of ranks.
        top_k: How many routed experts a token gets.
        axis_name: The mesh axis, or tuple of axes, over which the experts are spread.
        rngs: Its `params` stream initialises the matrices.
        shared_width: The width of all shared experts together, which every token passes through.
        activation: As in `moe_mlp`. A function must take `(gate, up)`.
        use_bias: Gives the router's logits and the routed experts' products a bias.
        score: As in `route`, like `num_groups`, `top_groups`, `normalize` and `scale`.
        bias_speed: If given, the choice of experts has a bias, which `update_bias` moves by this.
        balance_sequences: Takes the balancing loss for each sequence, along the last leading
            dimension, and not for the whole batch.
        dtype: That of the experts' arithmetic and of the tokens that are sent.
        param_dtype: That of the experts' parameters. The router's are float32, and its
            product has JAX's default matmul precision.
        kernel_init: Initialises each matrix by itself. The default is `lecun_normal()`.
        fsdp_axes: Mesh axes over which the experts' H is split between calls.
        feature_axes: Mesh axes over which F and the shared width are split.
        **options: Further keywords for `moe_mlp`, such as `compute_dtype`, `spare_experts`,
            `capacity_factor` and `token_axes`.

    Attributes:
        num_slots: E, padded with idle experts to a multiple of the ranks. `experts` lead with it.
        router: `"kernel"` [H, E], and perhaps `"bias"` and the `BalanceBias` `"balance"`, both [E].
        experts: The `params` of `moe_mlp`. An FP8 matrix such as `"up"` also has `"up_scales"`.
        shared: Likewise without E or biases, and empty if there are no shared experts.
    """

    def __init__(
        self,
        hidden: int,
        width: int,
        num_experts: int,
        top_k: int,
        *,
        axis_name: _Axes,
        rngs: nnx.Rngs,
        shared_width: int = 0,
        activation: str | Callable[..., Array] = "swiglu",
        use_bias: bool = False,
        score: str = "softmax",
        num_groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
        bias_speed: float | None = None,
        balance_sequences: bool = False,
        dtype: DTypeLike = jnp.bfloat16,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Callable[..., Array] | None = None,
        fsdp_axes: _Axes | None = None,
        feature_axes: _Axes | None = None,
        **options: Any,
    ) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"MoE takes no keyword {unknown[0]!r}")
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs; got {type(rngs).__name__}")
        self.options = nnx.static(tuple(options.items()))
        self.hidden = as_integer("hidden", hidden, least=1)
        self.num_experts = as_integer("num_experts", num_experts, least=1)
        self.top_k, self.num_groups, self.top_groups = routing.as_counts(
            self.num_experts, top_k, num_groups, top_groups
        )
        self.score, self.normalize = routing.as_score(score), as_flag("normalize", normalize)
        self.scale = as_finite("scale", scale)
        self.bias_speed = None if bias_speed is None else as_finite("bias_speed", bias_speed)
        self.balance_sequences = as_flag("balance_sequences", balance_sequences)
        self.dtype = _as_dtype("dtype", dtype)
        has_gate = str(activation).strip().lower() not in activations.UNGATED
        self.activation = as_activation(activation, has_gate)
        self.axis_name = _as_expert_axes(axis_name)
        self.num_slots = self.num_experts + -self.num_experts % axes.count_devices(self.axis_name)

        self.width = width = as_integer("width", width, least=1)
        self.shared_width = shared_width = as_integer("shared_width", shared_width, least=0)
        self.fsdp_axes = fsdp = _as_splitting("fsdp_axes", fsdp_axes, self.axis_name, hidden=hidden)
        taken, widths = self.axis_name + fsdp, {"width": width, "shared_width": shared_width}
        self.feature_axes = _as_splitting("feature_axes", feature_axes, taken, **widths)
        make = functools.partial(
            variables.initialize,
            sizes={"E": self.num_slots, "H": self.hidden, "F": width, "S": shared_width},
            axes={"E": self.axis_name, "H": fsdp, "F": self.feature_axes, "S": self.feature_axes},
            dtype=_as_dtype("param_dtype", param_dtype),
            kernel_init=kernel_init or _LECUN_NORMAL,
            rngs=rngs,
        )
        router = {"kernel": "HE"} | ({"bias": "E"} if as_flag("use_bias", use_bias) else {})
        sizes = {"H": self.hidden, "E": self.num_experts}
        self.router = make(router, sizes=sizes, axes={}, dtype=jnp.float32)
        if bias_speed is not None:
            zeros = variables.place(jnp.zeros(self.num_experts, jnp.float32), ((),))
            self.router["balance"] = variables.wrap(BalanceBias, zeros, ((),))
        matrices = [key for key in MATRICES if has_gate or key != "gate"]
        biases = [f"{key}_bias" for key in matrices if use_bias]
        self.experts = make({key: SHAPES[key] for key in matrices + biases})
        self.shared = make({key: _SHARED_SHAPES[key] for key in matrices if shared_width})

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        layer: int,
        *,
        axis_name: _Axes,
        dtype: DTypeLike = jnp.bfloat16,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Loads one layer's block from Hugging Face safetensors, under the current mesh.

        It reads Mixtral, Qwen3-MoE, DeepSeek-V3, gpt-oss and Granite. Matrices in FP8 blocks stay
        so, and those in MXFP4 are dequantised. A process reads, or downloads the files of, only
        its own devices' experts. Call it on every process, and outside `jit`.

        Args:
            folder_or_hub_id: A folder with `config.json` and the safetensors, or a model's name.
            layer: The layer's index, from 0.
            axis_name: As for `MoE`.
            dtype: As for `MoE`. It is also the default `param_dtype`.
            revision: The branch, tag or commit of a model on the hub.
            **options: Keywords of `MoE`. They override the checkpoint's settings, but not
                its sizes, `activation` or `use_bias`.

        Raises:
            CheckpointError: It names the unknown family, the dense layer, or the file or tensor
                that is missing, damaged or left over.
        """
        layer, axis_name = as_integer("layer", layer, least=0), _as_expert_axes(axis_name)
        if isinstance(jnp.zeros(()), jax.core.Tracer):
            raise ValueError("from_pretrained reads files, so call it outside jit and eval_shape")
        checkpoint = Checkpoint(folder_or_hub_id, revision)
        stored = families.read_arguments(checkpoint)
        if fixed := [name for name in options if name in _FIXED_BY_CHECKPOINT]:
            raise TypeError(
                f"from_pretrained takes no {fixed[0]}, since the checkpoint decides that"
            )
        if "bias_speed" in stored and options.get("bias_speed", 0) is None:
            raise ValueError("bias_speed=None would drop the checkpoint's bias; 0 freezes it")
        readers = tensors.find_readers(checkpoint, layer, stored)
        options = stored | {"dtype": dtype, "param_dtype": dtype} | options
        module = nnx.eval_shape(lambda: cls(**options, axis_name=axis_name, rngs=nnx.Rngs(0)))
        # A bias that the checkpoint lacks starts from zero.
        readers["router"].setdefault("balance", lambda: np.zeros(module.num_experts))
        variables.fill(module.router, readers["router"])
        variables.fill(module.shared, readers.get("shared", {}))
        variables.fill(module.experts, readers["experts"], module.num_experts)
        return module

    @classmethod
    def stack(cls, layers: Sequence[Self]) -> Self:
        """Makes one module for `nnx.scan`, whose arrays and annotations lead with the layers."""
        _as_expert_axes(layers[0].axis_name)
        return jax.tree.map(variables.stack, *layers, is_leaf=lambda x: isinstance(x, nnx.Variable))

    @overload
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = ..., return_aux: Literal[False] = ...
    ) -> Array: ...

    @overload
    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = ..., return_aux: Literal[True]
    ) -> tuple[Array, Aux]: ...

    def __call__(
        self, x: ArrayLike, *, mask: ArrayLike | None = None, return_aux: bool = False
    ) -> Array | tuple[Array, Aux]:
        """Returns an array like `x`. It changes nothing in the module.

        Args:
            x: Floats [..., H].
            mask: Bool [...], False for padding. Such tokens may hold anything. They are not sent,
                give zeros, and count in neither the loss nor the load.
            return_aux: Return a pair of the result and an `Aux`.
        """
        given = self._as_tokens(x)
        # A device needs whole tokens, and the same ones as those that share its experts' width.
        leading = (
            splits.without(names, self.feature_axes) for names in splits.typed_axes(given)[:-1]
        )
        x = splits.reshard(given, splits.spec(*leading))
        is_real = None if mask is None else _as_mask(mask, x)[..., None]
        x = _zero_padding(x, is_real)
        if x.ndim == 1:
            x, is_real = jax.tree.map(lambda a: a[None], (x, is_real))
        logits, expert_ids, weights = self._route(x)
        if is_real is not None:
            expert_ids = jnp.where(is_real, expert_ids, UNROUTED)
        y = moe_mlp(
            x := x.astype(self.dtype),
            expert_ids,
            weights,
            self._read(self.experts, self.width),
            num_experts=self.num_slots,
            axis_name=self.axis_name,
            activation=self.activation,
            feature_axes=self.feature_axes or None,
            return_load=as_flag("return_aux", return_aux),
            **dict(self.options),
        )
        y, load = y if return_aux else (y, None)
        y = splits.reshard(y, jax.typeof(x).sharding.spec)
        if self.shared_width:
            y += _zero_padding(self._apply_shared(x), is_real)
        y = splits.reshard(y.reshape(given.shape), jax.typeof(given).sharding.spec)
        if load is None:
            return y.astype(given.dtype)
        load = load._replace(expert_counts=load.expert_counts[: self.num_experts])
        counts = None if self.balance_sequences else load.expert_counts
        loss = routing.balance_loss(logits, self.score, expert_ids, counts)
        return y.astype(given.dtype), Aux(loss, load)

    def update_bias(self, expert_counts: ArrayLike) -> None:
        """Lowers the bias of each expert above the mean load, and raises that of each below it.

        This is how DeepSeek-V3 balances. Call it once a step, outside what you differentiate.

        Args:
            expert_counts: [E], the step's `aux.load.expert_counts`. Sum them over micro-batches
                and, inside `shard_map`, over data-parallel groups. Stacked layers take [layers, E].
        """
        if self.bias_speed is None:
            raise ValueError("update_bias needs a module that was made with bias_speed")
        bias, counts = self.router["balance"], as_array("expert_counts", expert_counts)
        if counts.shape != bias.shape:
            raise ValueError(f"expert_counts must have shape {bias.shape}; got {counts.shape}")
        if bias.dtype != jnp.float32:
            raise TypeError(
                f"the bias must stay in float32, as {bias.dtype} would lose the updates"
            )
        counts = counts.astype(jnp.float32)
        excess = counts * self.num_experts - counts.sum(axis=-1, keepdims=True)
        bias[...] -= self.bias_speed * jnp.sign(excess)

    def quantize(self) -> None:
        """Stores the experts' matrices in FP8, for serving. They are then no longer trained."""
        for group, key, matrix in self._matrices():
            if not isinstance(matrix, Quantized):
                variables.store(group, key, quantize(matrix, WEIGHT_BLOCK))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> None:
        """Makes FP8 matrices into parameters of this dtype, so that they can be trained."""
        for group, key, matrix in self._matrices():
            if isinstance(matrix, Quantized):
                variables.store(group, key, dequantize(matrix, dtype))

    def _matrices(self) -> Iterator[tuple[nnx.Dict, str, Any]]:
        _as_expert_axes(self.axis_name)
        for group in self.experts, self.shared:
            for key in MATRICES:
                if key in group:
                    yield group, key, variables.arrays_of(group)[key]

    def _as_tokens(self, value: Any) -> Array:
        x = as_array("x", value)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError(f"x must have a floating-point dtype; got {x.dtype}")
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"x must have shape [..., {self.hidden}]; got {x.shape}")
        return x

    def _route(self, x: Array) -> tuple[Array, Array, Array]:
        router = variables.arrays_of(self.router)
        logits = x.astype(jnp.float32) @ router["kernel"].astype(jnp.float32)
        if "bias" in router:
            logits += lax.expand_dims(router["bias"], range(x.ndim - 1))
        return logits, *routing.route(
            logits,
            self.top_k,
            score=self.score,
            bias=router.get("balance"),
            num_groups=self.num_groups,
            top_groups=self.top_groups,
            normalize=self.normalize,
            scale=self.scale,
        )

    def _read(self, group: nnx.Dict, width: int) -> dict[str, Any]:
        """Inside `shard_map`, it gathers H and checks that F is this device's share."""
        params = variables.arrays_of(group, _manual(self.fsdp_axes))
        wanted = self.hidden, width // axes.count_devices(_manual(self.feature_axes))
        if (found := values_of(params["up"]).shape[-2:]) != wanted:
            raise ValueError(
                f"an expert's 'up' has shape {found}, and should have {wanted}; inside shard_map, "
                "split the module's state as nnx.get_partition_spec says"
            )
        return params

    def _apply_shared(self, x: Array) -> Array:
        """Every device has these experts, or its share of their width."""
        summed, w = _manual(self.feature_axes), {}
        features = splits.without(self.feature_axes, summed)
        for key, matrix in self._read(self.shared, self.shared_width).items():
            matrix = dequantize(matrix, x.dtype) if isinstance(matrix, Quantized) else matrix
            dims = (features if letter == "S" else () for letter in _SHARED_SHAPES[key])
            w[key] = splits.reshard(matrix.astype(x.dtype), splits.spec(*dims))
        projections = [x @ w[key] for key in ("gate", "up") if key in w]
        inner = activations.apply(self.activation, projections).astype(x.dtype)
        sharding = jax.typeof(x).sharding if get_abstract_mesh().explicit_axes else None
        y = jnp.matmul(inner, w["down"], out_sharding=sharding)
        return lax.psum(y, summed) if summed else y


def _manual(names: axes.Axes) -> axes.Axes:
    return tuple(name for name in names if name in get_abstract_mesh().manual_axes)


def _as_expert_axes(axis_name: Any) -> axes.Axes:
    if get_abstract_mesh().empty or _manual(names := axes.expert_axes(axis_name)):
        raise ValueError("make or change MoE under jax.set_mesh, and not inside shard_map")
    return names


def _as_dtype(name: str, value: Any) -> np.dtype:
    if (dtype := dtypes.as_float(name, value)) not in FLOAT_TYPES:
        raise TypeError(
            f"{name} must be bfloat16, float16 or float32; got {dtype}. For FP8, pass "
            "compute_dtype or call quantize()"
        )
    return dtype


def _as_splitting(keyword: str, value: Any, taken: axes.Axes, **sizes: int) -> axes.Axes:
    names = splits.free_axes(keyword, value)
    if splits.without(names, taken) != names:
        raise ValueError(f"{keyword}={value!r} overlaps {taken!r}, which split the experts already")
    for name, size in sizes.items():
        if size % (count := axes.count_devices(names)) != 0:
            raise ValueError(
                f"{name}={size} is not a multiple of the {count} devices on {keyword}={value!r}"
            )
    return names


def _as_mask(value: Any, x: Array) -> Array:
    mask = as_array("mask", value)
    if jnp.issubdtype(mask.dtype, jnp.floating):
        raise TypeError(f"mask must be bool or integers, with 0 for padding; got {mask.dtype}")
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask must have shape {x.shape[:-1]}, like x; got {mask.shape}")
    return splits.reshard(mask.astype(bool), splits.spec(*splits.typed_axes(x)[:-1]))


def _zero_padding(x: Array, is_real: Array | None) -> Array:
    return x if is_real is None else jnp.where(is_real, x, 0)
