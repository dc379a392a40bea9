"""Which products the Hopper kernels serve, and the call to them.

The kernels are imported late: Pallas is slow to import, and of no use without a GPU.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray

from jax_ep.matmul import groups
from jax_ep.matmul.product import Product


def find_obstacle(product: Product, first: ShapedArray, second: ShapedArray) -> str | None:
    if (gpu := _local_gpu()) is None:
        return "this process has no GPU to fit them to"
    if gpu.compute_capability != "9.0":
        return f"they need a Hopper GPU, and this is an {gpu.device_kind}"
    if not first.dtype == second.dtype == product.dtype:
        return "they round to the dtype of rows and w. Leave out preferred_element_type"
    if product.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the product is in {product.dtype}. Cast both rows and w to bfloat16 or float16"
    try:
        from jax_ep.matmul.hopper_pipeline import SIDE
    except ImportError as error:
        return f"JAX cannot import Mosaic GPU ({error}). Install the cuda12 or cuda13 extra"
    if odd := [size for x in (first, second) for size in x.shape[1:] if size % SIDE]:
        return f"w has a side of {min(odd)}. Pad its last two dimensions to multiples of {SIDE}"
    return None


def multiply(
    product: Product, first: Array, second: Array, bounds: Array, bias: Array | None = None
) -> Array:
    from jax_ep.matmul import hopper_kernels

    kernel, num_sms = getattr(hopper_kernels, product.name), _local_gpu().core_count
    # The kernels count in 32 bits, whatever the program does.
    with jax.enable_x64(False):
        result = kernel(first, second, bounds, zero_tail=product.zero_tail, num_sms=num_sms)
    return result if bias is None else groups.add_bias(result, bias, bounds)


def _local_gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
