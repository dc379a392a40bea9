"""The module's kinds of variable, and how their arrays are made where they belong."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import NamedSharding, get_abstract_mesh, get_mesh
from jax.typing import DTypeLike

from jax_ep.backends import fp8
from jax_ep.backends.interface import FP8_GROUP
from jax_ep.matmul.quantized import Quantized, cuts_blocks, values_of
from jax_ep.nnx.tensors import SCALES, Reader, Readers, Shape
from jax_ep.ops import splits
from jax_ep.ops.axes import Axes
from jax_ep.ops.splits import Columns

Initializer = Callable[..., Array]


class BalanceBias(nnx.Variable):
    """Added to the scores when experts are chosen. It is no `Param`, so optimisers leave it."""


class QuantizedWeight(nnx.Variable):
    """The values or the scales of a matrix that is stored in FP8. It is not trained."""


def wrap(kind: type[nnx.Variable], array: Array, dims: Columns) -> nnx.Variable:
    """With Flax's annotation, from which an optimiser's state gets the same sharding."""
    # Types carry Explicit axes, and Flax refuses to apply an annotation on a mesh of both kinds.
    is_eager = None if get_abstract_mesh().are_all_axes_auto else False
    return kind(array, out_sharding=tuple(splits.spec(*dims)), eager_sharding=is_eager)


def dims_of(variable: nnx.Variable) -> Columns:
    """Layers may have been stacked, or unstacked by `scan`, without their annotations."""
    dims = splits.axes_of(jax.P(*variable.get_metadata("out_sharding")))
    return (((),) * variable.ndim + dims)[-variable.ndim :]


def stack(*layers: nnx.Variable) -> nnx.Variable:
    dims = ((), *dims_of(layers[0]))
    return wrap(type(layers[0]), place(jnp.stack([x[...] for x in layers]), dims), dims)


def _in_blocks(shape: Shape, dims: Columns) -> Columns:
    """How a matrix's scales are split: as it is, where that leaves whole blocks."""
    pairs = zip(shape[-2:], dims[-2:], strict=True)
    return (*dims[:-2], *(() if cuts_blocks(*pair) else pair[1] for pair in pairs))


def arrays_of(group: nnx.Dict, gathered: Axes = ()) -> dict[str, Any]:
    """With each FP8 matrix and its scales as one `Quantized`. `gathered` are manual axes."""
    arrays = {}
    for key, variable in vars(group).items():  # `nnx.tabulate` breaks a Dict's own methods.
        if isinstance(variable, nnx.Variable):
            array = variable[...]
            for axis, names in enumerate(dims_of(variable) if gathered else ()):
                if names := tuple(name for name in names if name in gathered):
                    array = lax.all_gather(array, names, axis=axis, tiled=True)
            is_frozen = isinstance(variable, QuantizedWeight)
            arrays[key] = lax.stop_gradient(array) if is_frozen else array
    return {
        key: Quantized(array, arrays[key + SCALES]) if key + SCALES in arrays else array
        for key, array in arrays.items()
        if not key.endswith(SCALES)
    }


def store(group: nnx.Dict, key: str, matrix: Array | Quantized) -> None:
    """Replaces a matrix, which may change between floats and FP8."""
    dims, values = dims_of(group[key]), values_of(matrix)
    if key + SCALES in group:
        del group[key + SCALES]
    if isinstance(matrix, Quantized):
        block_dims = _in_blocks(values.shape, dims)
        group[key + SCALES] = wrap(QuantizedWeight, place(matrix.scales, block_dims), block_dims)
    kind = QuantizedWeight if isinstance(matrix, Quantized) else nnx.Param
    group[key] = wrap(kind, place(values, dims), dims)


@functools.partial(jax.jit, static_argnums=1)
def place(array: Array, dims: Columns) -> Array:
    """Compiled, because an eager constraint on the Auto axes would undo the Explicit ones."""
    explicit = get_abstract_mesh().explicit_axes
    array = splits.reshard(array, splits.spec(*dims))
    if not get_abstract_mesh().auto_axes:
        return array
    return lax.with_sharding_constraint(
        array, splits.spec(*(splits.without(names, explicit) for names in dims))
    )


def initialize(
    shapes: Mapping[str, str],
    sizes: Mapping[str, int],
    axes: Mapping[str, Axes],
    dtype: DTypeLike,
    kernel_init: Initializer,
    rngs: nnx.Rngs,
) -> nnx.Dict:
    """`shapes` has a letter for each dimension, by which `sizes` and `axes` go. Biases are zero."""
    group: nnx.Dict[nnx.Variable] = nnx.Dict()
    for key, letters in shapes.items():
        shape = tuple(sizes[letter] for letter in letters)
        dims = tuple(axes.get(letter, ()) for letter in letters)
        initializer = jax.nn.initializers.zeros if key.endswith("bias") else kernel_init
        group[key] = wrap(nnx.Param, _draw(rngs.params(), initializer, shape, dtype, dims), dims)
    return group


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(key: Array, initializer: Initializer, shape: Shape, dtype: Any, dims: Columns) -> Array:
    """Compiled, so that each device makes only its own part."""
    if len(shape) < 3:
        if not isinstance(array := initializer(key, shape, dtype), Array):
            raise TypeError(
                "kernel_init must return a plain array, since MoE adds its own sharding"
            )
        return place(array, dims)
    keys = jax.random.split(key, shape[0])
    return place(jax.vmap(lambda key: initializer(key, shape[1:], dtype))(keys), dims)


def fill(group: nnx.Dict, readers: Readers, num_experts: int | None = None) -> None:
    """Gives an abstract group its arrays. `num_experts` is None if they do not lead with slots."""
    for key, old in list(group.items()):
        dims = dims_of(old)
        if key + SCALES not in readers:
            array = _load(readers[key], old.shape, old.dtype, dims, num_experts)
            group[key] = wrap(type(old), array, dims)
            continue
        values = _load(readers[key], old.shape, jnp.float8_e4m3fn, dims, num_experts)
        blocks, dims = fp8.count_blocks(old.shape, FP8_GROUP), _in_blocks(old.shape, dims)
        scales = _load(readers[key + SCALES], blocks, jnp.float32, dims, num_experts)
        store(group, key, Quantized(values, scales))


def _load(
    read: Reader, shape: Shape, dtype: DTypeLike, dims: Columns, num_experts: int | None
) -> Array:
    """Reads the parts that this process's devices hold. Slots past `num_experts` get zeros."""
    # Devices transpose many times as fast as NumPy.
    num_leading = 0 if num_experts is None else 1
    order = (*range(num_leading), *reversed(range(num_leading, len(shape))))
    stored_shape = tuple(shape[axis] for axis in order)
    sharding = NamedSharding(get_mesh(), splits.spec(*(dims[axis] for axis in order)))

    def read_part(index: Any) -> np.ndarray:
        if num_experts is None:
            return read()[index].astype(dtype)
        part = np.zeros(sharding.shard_shape(stored_shape), dtype)
        for slot, expert in enumerate(range(num_experts)[index[0]]):
            part[slot] = read(expert)[index[1:]]
        return part

    stored = jax.make_array_from_callback(stored_shape, sharding, read_part)
    # Waiting frees the copy before the next is made.
    return jnp.transpose(stored, order).block_until_ready()
