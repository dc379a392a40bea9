"""What the Hopper kernels share: the order of tiles, a ring of stages, and the warpgroups' roles.

In each block one warpgroup, the loader, fills the ring by bulk copies. The others, the workers,
each multiply 64 rows of the tile and store them. The ring does not drain between tiles, so the
next tile's operands arrive while the last one is stored.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep import _compat

Ref = Any

SIDE = 64  # The rows of one wgmma, and the 16-bit values in one swizzled line of 128 bytes.
ROW_ALIGNMENT = 8  # Swizzled copies move whole pieces of this many rows.
BAND = 16  # Tiles run down bands this many tiles high, so that those in flight share operands.
RING_BYTES = 192 << 10


@dataclasses.dataclass(frozen=True)
class Tiling:
    num_workers: int
    width: int
    num_sms: int
    num_waves: int

    @property
    def height(self) -> int:
        return self.num_workers * SIDE

    @property
    def num_stages(self) -> int:
        return min(RING_BYTES // (2 * SIDE * (self.height + self.width)), 8)


class Tile(NamedTuple):
    group: Array
    start: Array  # The group's first row.
    end: Array
    row: Array  # The tile's corner in the result.
    column: Array
    num_steps: Array


class Buffers(NamedTuple):
    left: Ref  # [stage, worker, SIDE, SIDE]
    right: Ref
    filled: Ref  # A barrier for each stage.
    freed: Ref
    meeting: Ref  # A barrier of all workers.
    swizzled: Ref  # [worker, 2, SIDE, SIDE], for results.
    plain: Ref  # The same memory as [worker, SIDE, 2 * SIDE], of which any row can be copied.


class Product(Protocol):
    """What a kernel adds to the pipeline. It is made from the tiling and the kernel's refs."""

    def runs(self) -> Sequence[tuple[Array | int, Array | int]]:
        """Ranges of tile numbers. Each is spread evenly over the blocks."""

    def locate(self, number: Array) -> Tile: ...

    def sources(self, tile: Tile, step: Array) -> tuple[list[Ref], Ref]:
        """What a stage holds: each worker's left operand, and the right one."""

    def has_work(self, tile: Tile, worker: Array) -> Array | bool: ...

    def operands(
        self, tile: Tile, step: Array, worker: Array, buffers: Buffers, stage: Array
    ) -> tuple[Ref, Ref]:
        """Makes a filled stage ready for wgmma."""

    def store(self, tile: Tile, worker: Array, buffers: Buffers, values: Array) -> None: ...


def launch(
    make_product: Callable[..., Product],
    tiling: Tiling,
    operands: Sequence[Array],
    result: jax.ShapeDtypeStruct,
    right_shape: tuple[int, int],
    name: str,
) -> Array:
    def body(*refs: Ref, ring: Sequence[Ref], staging: Sequence[Ref]) -> None:
        product, buffers = make_product(tiling, *refs), Buffers(*ring, *staging)
        role = lax.axis_index("role")
        lax.cond(
            role == tiling.num_workers,
            lambda: _load(product, tiling, buffers),
            lambda: _work(product, tiling, buffers, role, result.dtype),
        )

    return plgpu.kernel(
        body,
        out_type=result,
        scratch_types=_scratch(tiling, right_shape, result.dtype),
        grid=(tiling.num_waves * tiling.num_sms,),
        grid_names=("block",),
        num_threads=tiling.num_workers + 1,
        thread_name="role",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*operands)


def _scratch(tiling: Tiling, right_shape: tuple[int, int], dtype: Any) -> dict[str, Any]:
    stages, workers = tiling.num_stages, tiling.num_workers
    swizzle = (plgpu.TilingTransform((ROW_ALIGNMENT, SIDE)), plgpu.SwizzleTransform(2 * SIDE))  # type: ignore[abstract, unused-ignore]
    swizzled = functools.partial(plgpu.SMEM, dtype=dtype, transforms=swizzle)
    ring = (
        swizzled((stages, workers, SIDE, SIDE)),
        swizzled((stages, *right_shape)),
        plgpu.Barrier(num_arrivals=workers + 1, num_barriers=stages),
        plgpu.Barrier(num_arrivals=workers, num_barriers=stages),
        plgpu.Barrier(num_arrivals=workers),
    )
    staging = _compat.ref_union(
        swizzled((workers, 2, SIDE, SIDE)), plgpu.SMEM((workers, SIDE, 2 * SIDE), dtype)
    )
    return {"ring": ring, "staging": staging}


def place_in_bands(number: Array, num_down: Array | int, num_across: int) -> tuple[Array, Array]:
    """The row and column, in tiles, of a matrix's tile of this number."""
    top = lax.div(number, BAND * num_across) * BAND
    height, rest = jnp.minimum(num_down - top, BAND), number - top * num_across
    return top + lax.rem(rest, height), lax.div(rest, height)


def _for_each_tile(product: Product, tiling: Tiling, visit: Callable[[Tile, Array], None]) -> None:
    """Calls `visit(tile, steps so far)` for this block's tiles.

    Tiles are dealt in rounds of one for each SM, and a wave of blocks takes a share of the rounds.
    One wave would do on an idle GPU, but takes twice as long if another kernel holds a single SM.
    """
    block, num_sms = lax.axis_index("block"), tiling.num_sms
    wave, seat = lax.div(block, num_sms), lax.rem(block, num_sms)
    shares, total = [], jnp.int32(0)
    for begin, end in product.runs():
        num_rounds = lax.div(end - begin - seat + num_sms - 1, num_sms)
        first, last = (lax.div(num_rounds * (wave + i), tiling.num_waves) for i in (0, 1))
        shares.append((total, begin + seat + (first - total) * num_sms))
        total += last - first

    def one_tile(turn: Array, count: Array) -> Array:
        origin = shares[0][1]
        for first_turn, later_origin in shares[1:]:
            origin = jnp.where(turn >= first_turn, later_origin, origin)
        tile = product.locate(origin + turn * num_sms)
        visit(tile, count)
        return count + tile.num_steps

    lax.fori_loop(0, total, one_tile, jnp.int32(0))


def _load(product: Product, tiling: Tiling, buffers: Buffers) -> None:
    def visit(tile: Tile, count: Array) -> None:
        @pl.loop(0, tile.num_steps)
        def _(step: Array) -> None:
            stage = lax.rem(count + step, tiling.num_stages)
            is_reused = count + step >= tiling.num_stages
            pl.when(is_reused)(lambda: plgpu.barrier_wait(buffers.freed.at[stage]))
            lefts, right = product.sources(tile, step)
            filled = buffers.filled.at[stage]
            plgpu.copy_gmem_to_smem(right, buffers.right.at[stage], filled)
            for worker, left in enumerate(lefts):
                plgpu.copy_gmem_to_smem(left, buffers.left.at[stage, worker], filled)

    if tiling.num_workers > 1:
        plgpu.set_max_registers(40, action="decrease")
    _for_each_tile(product, tiling, visit)


def _work(product: Product, tiling: Tiling, buffers: Buffers, worker: Array, dtype: Any) -> None:
    def free(count: Array) -> None:
        plgpu.barrier_arrive(buffers.freed.at[lax.rem(count, tiling.num_stages)])

    def multiply(tile: Tile, count: Array, total: Ref) -> Array:
        @pl.loop(0, tile.num_steps)
        def _(step: Array) -> None:
            stage = lax.rem(count + step, tiling.num_stages)
            plgpu.barrier_wait(buffers.filled.at[stage])
            plgpu.wgmma(total, *product.operands(tile, step, worker, buffers, stage))
            # This step's wgmma stays in flight, so it is the last step's stage that is free.
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: free(count + step - 1))

        return total[...]

    def compute(tile: Tile, count: Array) -> None:
        accumulator = plgpu.ACC((SIDE, tiling.width), jnp.float32)
        values = pl.run_scoped(functools.partial(multiply, tile, count), accumulator)
        pl.when(tile.num_steps > 0)(lambda: free(count + tile.num_steps - 1))
        product.store(tile, worker, buffers, values.astype(dtype))

    def stand_by(tile: Tile, count: Array) -> None:
        @pl.loop(count, count + tile.num_steps)
        def _(count: Array) -> None:
            plgpu.barrier_wait(buffers.filled.at[lax.rem(count, tiling.num_stages)])
            free(count)

    def visit(tile: Tile, count: Array) -> None:
        lax.cond(product.has_work(tile, worker), compute, stand_by, tile, count)

    if tiling.num_workers > 1:
        plgpu.set_max_registers(232, action="increase")
    _for_each_tile(product, tiling, visit)
    plgpu.wait_smem_to_gmem(0)


def store_whole(values: Array, staging: Ref, target: Ref, row: Array, column: Array) -> None:
    """Stores through two buffers in turn, so that one is filled while the other is copied."""
    for index, offset in enumerate(range(0, values.shape[1], SIDE)):
        if index != 1:
            plgpu.wait_smem_to_gmem(min(index, 1), wait_read_only=True)
        buffer = staging.at[index % 2]
        buffer[...] = values[:, offset : offset + SIDE]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target.at[pl.ds(row, SIDE), pl.ds(column + offset, SIDE)])
