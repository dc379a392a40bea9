"""Which products the Hopper kernels serve, and the calls to them.

xla_ffi/handlers/matmul_handlers.cc receives the calls, and xla_ffi/matmul has the kernels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray

from jax_ep.backends import cuda, fp8
from jax_ep.matmul import activations, dtypes, stacks
from jax_ep.matmul.product import Product
from jax_ep.matmul.quantized import Block, Factor, Quantized, values_of
from jax_ep.matmul.stacks import Biases, Stacks
from jax_ep.runtime import build, native

_ROW_ALIGNMENT = 16  # In bytes, for tensor copies.
TILE_WIDTH = 256  # As in xla_ffi/matmul/matmul.h.
_FLOAT32 = np.dtype(np.float32)


def find_obstacle(product: Product, first: ShapedArray, second: ShapedArray) -> str | None:
    if obstacle := _find_gpu_obstacle():
        return obstacle
    if (wide := dtypes.of_sums(first.dtype, second.dtype, product.dtype)) != _FLOAT32:
        return f"they sum in float32, and this product needs {wide}"
    if any(product.scaled):
        for x, is_scaled in zip((first, second), product.scaled, strict=True):
            if is_scaled and x.dtype != jnp.float8_e4m3fn:
                return f"a Quantized factor holds {x.dtype}, and not float8_e4m3fn"
            if not is_scaled and x.dtype != jnp.bfloat16:
                return f"a Quantized factor meets one in {x.dtype}, and not in bfloat16"
    common = dtypes.holding(first.dtype, second.dtype)
    if common == _FLOAT32 and jnp.bfloat16 not in (first.dtype, second.dtype):
        if first.dtype != second.dtype:
            return "float16 cannot hold the gradient of the result. Cast rows and w to bfloat16"
        return "the product is in float32. Cast both rows and w to bfloat16 or float16"
    multiple = _ROW_ALIGNMENT // (1 if _has_scaled_weights(product) else 2)
    if odd := [size for x in (first, second) for size in x.shape[1:] if size % multiple]:
        return f"w has a side of {min(odd)}. Pad its last two dimensions to multiples of {multiple}"
    return None


def _find_gpu_obstacle() -> str | None:
    if (gpu := _local_gpu()) is None:
        return "this process has no GPU to fit them to"
    if gpu.compute_capability != "9.0":
        return f"they need a Hopper GPU, and this is an {gpu.device_kind}"
    try:
        _load_kernels(gpu)
    except native.KernelsUnavailable as reason:
        return str(reason)
    return None


def _has_scaled_weights(product: Product) -> bool:
    return product.name != "weights" and product.scaled[product.name == "outputs"]


def multiply(product: Product, *operands: Array) -> Array:
    first, second, bounds, *bias = product.unpack(operands)
    if _has_scaled_weights(product):
        common = np.dtype(jnp.bfloat16)
    else:
        first, second = (fp8.scale(*x) if isinstance(x, Quantized) else x for x in (first, second))
        common = dtypes.holding(first.dtype, second.dtype)
        if common == _FLOAT32:
            return _multiply_in_parts(product, first, second, bounds, bias)
        first, second = first.astype(common), second.astype(common)
    dtype = common if product.dtype == common else _FLOAT32
    like = ShapeDtypeStruct(product.shape(*operands[:3]), dtype)
    if product.name == "weights":
        result = _call("weights", [bounds, first, second], like)
    else:
        factors = (first, second) if product.name == "outputs" else (second, first)
        arrays = [bounds, factors, [x.astype(_FLOAT32) for x in bias]]
        result = _call(product.name, arrays, like, zero_tail=product.zero_tail)
    return result.astype(product.dtype)


def _multiply_in_parts(
    product: Product, first: Array, second: Array, bounds: Array, bias: Sequence[Array]
) -> Array:
    """One factor is bfloat16. The other, which is float32, is taken as a sum of two."""

    def split(x: Array) -> list[Array]:
        if dtypes.holding(x.dtype, jnp.bfloat16) == jnp.bfloat16:
            return [x]
        # A cast there and back would be optimised away.
        high = lax.reduce_precision(x.astype(_FLOAT32), exponent_bits=8, mantissa_bits=7)
        low = jnp.where(jnp.isfinite(high), x - high, 0)
        return [high.astype(jnp.bfloat16), low.astype(jnp.bfloat16)]

    wide = dataclasses.replace(product, dtype=_FLOAT32, scaled=(False, False))
    high, low = ((a, b, bounds) for a in split(first) for b in split(second))
    return (multiply(wide, *high, *bias) + multiply(wide, *low)).astype(product.dtype)


def project(
    rows: Factor, w: Stacks, biases: Sequence[Biases], bounds: Array, *, dtype: np.dtype
) -> Array:
    like = _rows_like(rows, w, 2, dtype)
    return _project("outputs", rows, [w], biases, bounds, like, zero_tail=False)


def project_up(
    rows: Factor,
    matrices: Sequence[Stacks],
    biases: Sequence[Biases],
    bounds: Array,
    *,
    activation: str,
    keep: bool,
    dtype: np.dtype,
) -> tuple[Factor, list[Array]]:
    like = _rows_like(rows, matrices[0], 2, dtype)
    activated = _quantized_like(like.shape) if isinstance(rows, Quantized) else like
    types, number = (activated, [like] * len(matrices) * keep), _number(activation)
    return _project("activation", rows, matrices, biases, bounds, types, activation=number)


def _project(
    name: str,
    rows: Factor,
    matrices: Sequence[Stacks],
    biases: Sequence[Biases],
    bounds: Array,
    types: Any,
    **attributes: Any,
) -> Any:
    parts = stacks.split(matrices, biases, bounds)
    calls = [[part.bounds, rows, part.matrices, part.biases] for part in parts]
    return _call_in_turns(name, calls, types, **attributes)


def differentiate_down(
    cotangent: Factor,
    down: Stacks,
    preactivations: Sequence[Array],
    row_weights: Array,
    bounds: Array,
    *,
    activation: str,
) -> tuple[list[Array], Array, Array, list[Quantized]]:
    like, count = _rows_like(cotangent, down, 1, preactivations[0].dtype), len(preactivations)
    per_tile = ShapeDtypeStruct((-(-like.shape[1] // TILE_WIDTH), like.shape[0]), _FLOAT32)
    in_fp8 = [_quantized_like(like.shape)] * count * isinstance(cotangent, Quantized)
    gradients, weighted, dots, quantized = _call_in_turns(
        "activation_grad",
        [[p.bounds, cotangent, p.matrices, row_weights] for p in stacks.split([down], [], bounds)],
        ([like] * count, like, per_tile, in_fp8),
        # The gradients replace them row by row, so a later stack still finds its own.
        overwritten=preactivations,
        activation=_number(activation),
    )
    # Not by a reduction, whose order is XLA's to choose in each program.
    return gradients, weighted, functools.reduce(jnp.add, dots), quantized


def sum_inputs(
    cotangents: Sequence[Factor], matrices: Sequence[Stacks], bounds: Array, *, dtype: np.dtype
) -> Array:
    calls = [
        [part.bounds, *zip(cotangents, part.matrices, strict=True)]
        for part in stacks.split(matrices, [], bounds)
    ]
    like = _rows_like(cotangents[0], matrices[0], 1, dtype)
    return _call_in_turns("inputs", calls, like, zero_tail=False)


def each_weights(
    rows: Array, cotangents: Sequence[Array], bounds: Array, *, dtype: np.dtype
) -> list[Array]:
    like = ShapeDtypeStruct((len(bounds) - 1, rows.shape[1], cotangents[0].shape[1]), dtype)
    return _call("weights", [bounds, rows, cotangents], [like] * len(cotangents))


def quantize(array: Array, *, block: Block) -> Quantized:
    stack = array.reshape(-1, *array.shape[-2:])
    call = jax.ffi.ffi_call("jax_ep_quantize", _quantized_like(stack.shape, block[0]))
    results = call(stack, has_square_blocks=block[0] > 1)
    return Quantized(*(x.reshape(*array.shape[:-2], *x.shape[1:]) for x in results))


# fused.py says what they compute.
_STEPS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (project, project_up, differentiate_down, sum_inputs, each_weights)
}


def find_step(name: str, product: Product) -> Callable[..., Any] | None:
    """For a product that has no obstacle. With FP8 matrices, the epilogues are in bfloat16."""
    takes_scales = _has_scaled_weights(product) and product.dtype == jnp.bfloat16
    return _STEPS[name] if takes_scales or not any(product.scaled) else None


def can_quantize(array: ShapedArray) -> bool:
    is_float = array.dtype.name in ("bfloat16", "float16", "float32")
    return is_float and array.shape[-1] % 8 == 0 and not _find_gpu_obstacle()


def _rows_like(rows: Factor, w: Stacks, side: int, dtype: np.dtype) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(values_of(rows)), values_of(w[0]).shape[side]), dtype)


def _quantized_like(shape: tuple[int, ...], height: int = 1) -> Any:
    scales = ShapeDtypeStruct(fp8.count_blocks(shape, height), _FLOAT32)
    return Quantized._make([ShapeDtypeStruct(shape, jnp.float8_e4m3fn), scales])


def _call_in_turns(
    name: str, calls: Sequence[Any], types: Any, overwritten: Any = (), **attributes: Any
) -> Any:
    """A launch writes only its groups' rows, so each can write into the results of the last.

    XLA drops that aliasing if it fuses a call with a slice of an operand or a result, as it does in
    loops. The barriers prevent it. They also let borrowed matrices travel until their turn.
    """
    if len(calls) == 1:
        return _call(name, calls[0], types, overwritten, **attributes)
    for operands in calls:
        if overwritten:
            overwritten, operands = lax.optimization_barrier((overwritten, operands))
        results = _call(name, operands, types, overwritten, **attributes)
        overwritten = jax.tree.leaves(lax.optimization_barrier(results))
    return jax.tree.unflatten(jax.tree.structure(types), overwritten)


def _call(name: str, operands: Any, types: Any, overwritten: Any = (), **attributes: Any) -> Any:
    """All three are pytrees. The first results take the places of the `overwritten` arrays."""
    read, reused = jax.tree.leaves(operands), jax.tree.leaves(overwritten)
    leaves, structure = jax.tree.flatten(types)
    attributes["num_shared_sms"] = np.int32(min(cuda.count_overlap_sms(), 1 << 16))
    call = jax.ffi.ffi_call(
        f"jax_ep_grouped_{name}",
        [ShapeDtypeStruct((1,), np.uint32), *leaves],
        input_output_aliases={len(read) + i: 1 + i for i in range(len(reused))},
    )
    return jax.tree.unflatten(structure, call(*read, *reused, **attributes)[1:])


def _number(activation: str) -> np.int64:
    return np.int64(list(activations.NAMED).index(activation))


def _load_kernels(gpu: Any) -> None:
    native.extension()
    build.check_device(gpu)


def _local_gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
