"""The grouped products as Mosaic GPU kernels, for Hopper and 16-bit floats.

A group's tiles start at its first row, rounded down to `ROW_ALIGNMENT`, so they may take in rows
of its neighbours. Where rows are multiplied one by one, those results are not stored. Where rows
are summed, they are first replaced by zeros in both operands.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ep import _compat
from jax_ep.matmul import hopper_pipeline as pipeline
from jax_ep.matmul.hopper_pipeline import ROW_ALIGNMENT, SIDE, Buffers, Ref, Tile, Tiling

MAX_WAVES = 8
STEPS_PER_WAVE = 64  # At least, so that refilling the ring for each wave costs little.


def outputs(rows: Array, w: Array, bounds: Array, *, zero_tail: bool, num_sms: int) -> Array:
    return _map_rows(rows, w, bounds, False, zero_tail, num_sms)


def inputs(w: Array, rows: Array, bounds: Array, *, zero_tail: bool, num_sms: int) -> Array:
    return _map_rows(rows, w, bounds, True, zero_tail, num_sms)


def weights(left: Array, right: Array, bounds: Array, *, zero_tail: bool, num_sms: int) -> Array:
    num_groups, height, width = len(bounds) - 1, left.shape[1], right.shape[1]
    tiling = choose_tiling(num_groups, height, width, len(left) // num_groups, num_sms)
    result = jax.ShapeDtypeStruct((num_groups, height, width), left.dtype)
    operands = _pad_rows(left), _pad_rows(right), bounds
    right_shape = SIDE, tiling.width
    return pipeline.launch(_SumRows, tiling, operands, result, right_shape, "grouped_weights")


def _map_rows(
    rows: Array, w: Array, bounds: Array, transposed: bool, zero_tail: bool, num_sms: int
) -> Array:
    padded, width = _pad_rows(rows), w.shape[1 if transposed else 2]
    num_used = min(len(w), len(rows))
    tiling = choose_tiling(num_used, pl.cdiv(len(rows), num_used), width, rows.shape[1], num_sms)
    # The tail is one more group, whose tiles take no steps.
    bounds = jnp.append(bounds, len(rows) if zero_tail else bounds[-1])
    result = pipeline.launch(
        functools.partial(_MapRows, transposed),
        tiling,
        (padded, w, bounds, *_number_strips(bounds, len(rows), tiling.height)),
        jax.ShapeDtypeStruct((len(padded), width), rows.dtype),
        (tiling.width, SIDE) if transposed else (SIDE, tiling.width),
        "grouped_inputs" if transposed else "grouped_outputs",
    )
    return result[: len(rows)]


def choose_tiling(count: int, height: int, width: int, depth: int, num_sms: int) -> Tiling:
    """For `count` matmuls of about this size."""
    num_workers = 2 if height > SIDE else 1
    num_strips = count * pl.cdiv(height, num_workers * SIDE)

    def cost(tile_width: int) -> int:
        num_rounds = pl.cdiv(num_strips * pl.cdiv(width, tile_width), num_sms)
        return num_rounds * (tile_width + SIDE)

    tile_width = min((n for n in (256, 192, 128, 64) if n <= width), key=cost)
    num_steps = num_strips * pl.cdiv(width, tile_width) * pl.cdiv(depth, SIDE)
    num_waves = min(max(num_steps // (num_sms * STEPS_PER_WAVE), 1), MAX_WAVES)
    return Tiling(num_workers, tile_width, num_sms, num_waves)


def _pad_rows(x: Array) -> Array:
    num_rows = max(pl.cdiv(len(x), ROW_ALIGNMENT) * ROW_ALIGNMENT, SIDE)
    return jnp.pad(x, ((0, num_rows - len(x)), (0, 0))) if num_rows > len(x) else x


def _align(row: Array) -> Array:
    return row & -ROW_ALIGNMENT


def _corner(index: Array, length: int, limit: int) -> Array:
    """A last tile moves back to fit, since Mosaic does not clip a store that is contiguous.

    Where it overlaps its neighbour, both write the same bits.
    """
    return jnp.minimum(index * length, limit - length)


def _count_windows(start: Array, end: Array, length: int) -> Array:
    return jnp.where(end > start, lax.div(end - _align(start) + length - 1, length), 0)


def _number_strips(bounds: Array, num_rows: int, height: int) -> tuple[Array, Array]:
    """Each group's first strip, which is a row of tiles, and each strip's group."""
    counts = _count_windows(bounds[:-1], bounds[1:], height)
    firsts = jnp.cumsum(jnp.pad(counts, (1, 0)))
    most = (num_rows + len(counts) * (ROW_ALIGNMENT + height)) // height
    return firsts, (firsts[1:] <= jnp.arange(most)[:, None]).sum(1)


@dataclasses.dataclass
class _MapRows:
    """Each row times its group's matrix, or that matrix's transpose."""

    transposed: bool
    tiling: Tiling
    rows: Ref
    w: Ref
    bounds: Ref
    first_strips: Ref
    strip_groups: Ref
    result: Ref

    @property
    def num_across(self) -> int:
        return pl.cdiv(self.result.shape[1], self.tiling.width)

    def runs(self) -> Sequence[tuple[Array | int, Array | int]]:
        tail, end = (self.first_strips[self.w.shape[0] + i] * self.num_across for i in (0, 1))
        return [(0, tail), (tail, end)]

    def locate(self, number: Array) -> Tile:
        group = self.strip_groups[lax.div(number, self.num_across)]
        start, end = self.bounds[group], self.bounds[group + 1]
        first, last = self.first_strips[group], self.first_strips[group + 1]
        down, across = pipeline.place_in_bands(
            number - first * self.num_across, last - first, self.num_across
        )
        row = _align(start) + down * self.tiling.height
        column = _corner(across, self.tiling.width, self.result.shape[1])
        num_steps = jnp.where(group < self.w.shape[0], self.rows.shape[1] // SIDE, 0)
        return Tile(group, start, end, row, column, num_steps)

    def sources(self, tile: Tile, step: Array) -> tuple[list[Ref], Ref]:
        depth, columns = pl.ds(step * SIDE, SIDE), pl.ds(tile.column, self.tiling.width)
        tops = [tile.row + offset for offset in range(0, self.tiling.height, SIDE)]
        piece = (columns, depth) if self.transposed else (depth, columns)
        lefts = [self.rows.at[pl.ds(top, SIDE), depth] for top in tops]
        return lefts, self.w.at[tile.group, *piece]

    def has_work(self, tile: Tile, worker: Array) -> Array:
        return tile.row + worker * SIDE < tile.end

    def operands(
        self, tile: Tile, step: Array, worker: Array, buffers: Buffers, stage: Array
    ) -> tuple[Ref, Ref]:
        left, right = buffers.left.at[stage, worker], buffers.right.at[stage]
        return left, right.transpose((1, 0)) if self.transposed else right

    def store(self, tile: Tile, worker: Array, buffers: Buffers, values: Array) -> None:
        top = tile.row + worker * SIDE
        first, last = jnp.maximum(tile.start - top, 0), jnp.minimum(tile.end - top, SIDE)
        swizzled, plain = buffers.swizzled.at[worker], buffers.plain.at[worker]

        @pl.when(last - first == SIDE)
        def _() -> None:
            pipeline.store_whole(values, swizzled, self.result, top, tile.column)

        @pl.when(last - first < SIDE)
        def _() -> None:
            for offset in range(0, self.tiling.width, 2 * SIDE):
                piece = values[:, offset : offset + 2 * SIDE]
                _store_rows(piece, first, last, plain, self.result, top, tile.column + offset)


def _store_rows(
    values: Array, first: Array, last: Array, staging: Ref, target: Ref, top: Array, column: Array
) -> None:
    """Stores `values[first:last]`, in copies of fixed sizes since those are all there are."""
    width = values.shape[1]

    def copy(row: Array, length: int) -> None:
        window = target.at[pl.ds(top + row, length), pl.ds(column, width)]
        plgpu.copy_smem_to_gmem(staging.at[pl.ds(row, length), :width], window)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    _compat.store_despite_bank_conflicts(staging.at[:, :width], values)
    plgpu.commit_smem()
    if width == staging.shape[1]:
        num_eights = lax.div(last - first, 8)
        pl.loop(0, num_eights)(lambda index: copy(first + 8 * index, 8))
        first += 8 * num_eights
    pl.loop(first, last)(lambda row: copy(row, 1))


@dataclasses.dataclass
class _SumRows:
    """For each group, the sum of the outer products of its rows in two arrays."""

    tiling: Tiling
    left: Ref
    right: Ref
    bounds: Ref
    result: Ref

    @property
    def tiles_per_group(self) -> tuple[int, int]:
        _, height, width = self.result.shape
        return pl.cdiv(height, self.tiling.height), pl.cdiv(width, self.tiling.width)

    def runs(self) -> Sequence[tuple[Array | int, Array | int]]:
        num_down, num_across = self.tiles_per_group
        return [(0, self.result.shape[0] * num_down * num_across)]

    def locate(self, number: Array) -> Tile:
        num_down, num_across = self.tiles_per_group
        group, rest = (f(number, num_down * num_across) for f in (lax.div, lax.rem))
        start, end = self.bounds[group], self.bounds[group + 1]
        down, across = pipeline.place_in_bands(rest, num_down, num_across)
        row = _corner(down, self.tiling.height, self.result.shape[1])
        column = _corner(across, self.tiling.width, self.result.shape[2])
        return Tile(group, start, end, row, column, _count_windows(start, end, SIDE))

    def sources(self, tile: Tile, step: Array) -> tuple[list[Ref], Ref]:
        rows = pl.ds(_align(tile.start) + step * SIDE, SIDE)
        offsets = range(0, self.tiling.height, SIDE)
        lefts = [self.left.at[rows, pl.ds(tile.row + offset, SIDE)] for offset in offsets]
        return lefts, self.right.at[rows, pl.ds(tile.column, self.tiling.width)]

    def has_work(self, tile: Tile, worker: Array) -> bool:
        return True

    def operands(
        self, tile: Tile, step: Array, worker: Array, buffers: Buffers, stage: Array
    ) -> tuple[Ref, Ref]:
        left, right = buffers.left.at[stage, worker], buffers.right.at[stage]
        top = _align(tile.start) + step * SIDE
        first, last = tile.start - top, tile.end - top

        @pl.when((first > 0) | (last < SIDE))
        def _() -> None:
            _keep_rows(left, first, last)
            for index, offset in enumerate(range(0, self.tiling.width, SIDE)):
                keep = functools.partial(_keep_rows, right.at[:, offset : offset + SIDE])
                is_mine = worker == index % self.tiling.num_workers
                pl.when(is_mine)(functools.partial(keep, first, last))
            # Each worker's wgmma reads, through the async proxy, what all of them have written.
            plgpu.commit_smem()
            plgpu.barrier_arrive(buffers.meeting)
            plgpu.barrier_wait(buffers.meeting)

        return left.transpose((1, 0)), right

    def store(self, tile: Tile, worker: Array, buffers: Buffers, values: Array) -> None:
        staging, target = buffers.swizzled.at[worker], self.result.at[tile.group]
        pipeline.store_whole(values, staging, target, tile.row + worker * SIDE, tile.column)


def _keep_rows(square: Ref, first: Array, last: Array) -> None:
    row = plgpu.broadcasted_iota(jnp.int32, square.shape, 0, layout=plgpu.Layout.WGMMA)
    square[...] = jnp.where((first <= row) & (row < last), square[...], 0)
