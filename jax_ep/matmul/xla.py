"""The grouped products as `lax.ragged_dot_general`, where XLA has a kernel for it.

Elsewhere XLA multiplies every row by every matrix, which is far slower than our loops. So one small
product of each kind is compiled first, once in each process, to see what XLA does with it.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from jax_ep import _compat
from jax_ep.matmul import dtypes, groups
from jax_ep.matmul.product import Product

_CONTRACTED = {"outputs": ((1,), (1,)), "inputs": ((1,), (2,)), "weights": ((0,), (0,))}
_CUDNN_SIDE_MULTIPLE = 8  # Its copies need rows that start 16 bytes apart.


def find_tpu_obstacle(product: Product, first: ShapedArray, second: ShapedArray) -> str | None:
    if not _compat.keeps_ragged_dot():
        return "JAX is set to expand ragged_dot"
    if {first.dtype.name, second.dtype.name, product.dtype.name} - {"bfloat16", "float32"}:
        return "the product is in neither bfloat16 nor float32"
    return None


def find_cudnn_obstacle(product: Product, first: ShapedArray, second: ShapedArray) -> str | None:
    names = {first.dtype.name, second.dtype.name, product.dtype.name}
    if names not in ({"bfloat16"}, {"float16"}):
        return "the factors and the result are not all bfloat16 or all float16"
    if any(size % _CUDNN_SIDE_MULTIPLE for x in (first, second) for size in x.shape[1:]):
        return f"a side of w is not a multiple of {_CUDNN_SIDE_MULTIPLE}"
    if not (_compat.keeps_ragged_dot() and _has_kernel("cuda", product.name, product.dtype)):
        return "XLA does not give this product to cuDNN"
    return None


@functools.cache
def _has_kernel(platform: str, name: str, dtype: np.dtype) -> bool:
    """Compiles a small product, and sees whether XLA kept it whole.

    That depends on XLA's version and flags, the GPU, and the versions of cuDNN and cuBLAS. Some
    combinations pass XLA's own conditions and then fail to compile.
    """
    try:
        # A new thread is outside the mesh and the trace of the program that is being lowered.
        with ThreadPoolExecutor(1) as thread:
            return " ragged-dot(" in thread.submit(_compile_sample, platform, name, dtype).result()
    except RuntimeError:
        return False


def _compile_sample(platform: str, name: str, dtype: np.dtype) -> str:
    shapes = (256, 128), (256, 128) if name == "weights" else (2, 128, 128)
    factors = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    with jax.default_device(jax.local_devices(backend=platform)[0]):
        product = jax.jit(functools.partial(_ragged_dot, name, dtype))
        lowered = product.lower(*factors, jax.ShapeDtypeStruct((2,), np.int32))
    # Other processes may not be asking.
    return lowered.compile({"xla_gpu_shard_autotuning": False}).as_text() or ""


def multiply(
    product: Product,
    first: Array,
    second: Array,
    bounds: Array,
    bias: Array | None = None,
    *,
    sums: Any,
) -> Array:
    """`sums` is the dtype to ask XLA for, or None for the product's own."""
    left, right = (second, first) if product.name == "inputs" else (first, second)
    common = dtypes.holding(left.dtype, right.dtype)
    left, right = left.astype(common), right.astype(common)
    # XLA's first group starts at row 0, and cuDNN's last one runs on to the end of the tail.
    sizes = jnp.diff(bounds[1:], prepend=0)
    rows = jnp.arange(len(left), dtype=jnp.int32)[:, None]
    is_used = (bounds[0] <= rows) & (rows < bounds[-1])
    if product.name == "weights":
        left, right = jnp.where(is_used, left, 0), jnp.where(is_used, right, 0)
    result = _ragged_dot(product.name, sums or product.dtype, left, right, sizes)
    if bias is not None:
        result += groups.spread(bias.astype(result.dtype), bounds, len(result))
    if product.zero_tail and product.name != "weights":
        result = jnp.where(is_used, result, 0)
    return result.astype(product.dtype)


def _ragged_dot(name: str, dtype: Any, left: Array, right: Array, sizes: Array) -> Array:
    numbers = lax.RaggedDotDimensionNumbers(
        (_CONTRACTED[name], ((), ())), [0], [] if name == "weights" else [0]
    )
    # The caller's default precision is about float32 factors.
    precision = None if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.ragged_dot_general(left, right, sizes, numbers, precision, dtype)
