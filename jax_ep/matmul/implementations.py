"""Picks the kernels or the portable loops when a grouped product is lowered."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.sharding import get_abstract_mesh

from jax_ep import _compat
from jax_ep.backends.selection import repeat_along_other_axes
from jax_ep.matmul import any_device
from jax_ep.runtime.errors import FallbackWarning


def register(primitive: Primitive, product: str) -> None:
    for platform, rule in {"cuda": _lower_on_nvidia, None: _lower_portably}.items():
        _compat.register_lowering(primitive, functools.partial(rule, product), platform)


def _lower_portably(
    product: str, ctx: _compat.LoweringContext, *operands: Any, zero_tail: bool
) -> Sequence[Any]:
    return _compat.lower_fun(getattr(any_device, product), multiple_results=False)(ctx, *operands)


def _lower_on_nvidia(
    product: str, ctx: _compat.LoweringContext, *operands: Any, zero_tail: bool
) -> Sequence[Any]:
    gpu = _local_gpu()
    if obstacle := _find_obstacle(gpu, ctx.avals_in[:2]):
        _warn_once(f"is using slower loops and not its kernels, because {obstacle}")
        return _lower_portably(product, ctx, *operands, zero_tail=zero_tail)
    from jax_ep.matmul import hopper

    def run(*arrays: Array) -> Array:
        # The kernels count in 32 bits, whatever the program does.
        with jax.enable_x64(False):
            return getattr(hopper, product)(*arrays, zero_tail=zero_tail, num_sms=gpu.core_count)

    mesh = get_abstract_mesh()
    if mesh.empty or mesh.are_all_axes_manual:
        return _compat.lower_fun(run, multiple_results=False)(ctx, *operands)
    # The compiler cannot partition a kernel, so it is repeated along any axes left to it.
    if auto_axes := tuple(name for name in mesh.auto_axes if mesh.shape[name] > 1):
        _warn_once(
            f"gathers its operands along the Auto axes {auto_axes!r} and repeats its work on "
            "each of their devices. To split it, make them Explicit or manual, or name those that "
            "split the rows in axis_name"
        )
    repeated = repeat_along_other_axes(run, check_vma=False)
    return _compat.lower_fun(repeated, multiple_results=False)(ctx, *operands)


def _local_gpu() -> Any:
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None


def _find_obstacle(gpu: Any, factors: Sequence[Any]) -> str | None:
    if gpu is None:
        return "this process has no GPU to fit them to"
    if gpu.compute_capability != "9.0":
        return f"they need a Hopper GPU, and this is an {gpu.device_kind}"
    if (dtype := factors[0].dtype) not in (jnp.bfloat16, jnp.float16):
        return f"the product is in {dtype}. Cast both rows and w to bfloat16 or float16"
    try:
        # Not at the top: Pallas is slow to import, and of no use without a GPU.
        from jax_ep.matmul.hopper_pipeline import SIDE
    except ImportError as error:
        return f"JAX cannot import Mosaic GPU ({error}). Install the cuda12 or cuda13 extra"
    if odd := [size for x in factors for size in x.shape[1:] if size % SIDE]:
        return f"w has a side of {min(odd)}. Pad its last two dimensions to multiples of {SIDE}"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"jax_ep.grouped_matmul {message}.", FallbackWarning, stacklevel=1)
