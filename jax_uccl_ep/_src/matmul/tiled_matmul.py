"""Computes grouped matrix products as loops of XLA's dense dot, over only the rows in use.

XLA needs static shapes. So an expert's rows are split into full tiles and one last tile, which has
the smallest of a few fixed sizes that holds the rest. In the shapes below, C is the capacity in
rows, El is the number of local experts, and H and N are widths.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep._src.core import compat
from jax_uccl_ep._src.core.checks import wide_type
from jax_uccl_ep._src.core.varying import vary, varying_axes

# More sizes waste fewer rows, but each is one more product to compile.
_TILE_SIZES = (4, 16, 64, 128, 192, 256, 384, 512)
_MOST_SIZES = 7  # This drops the smallest size unless the capacity is small, as in decoding.
# Wasted rows cost little if a matrix has fewer elements than this, so a few sizes are enough.
SMALL_MATRIX, _FEW_SIZES = 2**14, (16, 128, 256)


class _Tiling(NamedTuple):
    """How the experts' rows are split into tiles. Each field has one entry for each expert."""

    start: jax.Array
    full_tiles: jax.Array  # The last tile is not counted.
    last_start: jax.Array
    last_kind: jax.Array  # This is 1 + the index of the last tile's size, or 0 for no rows.
    end: jax.Array


def row_ranges(group_sizes: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """Returns where each expert's rows start and end, clipped to the capacity."""
    end = jnp.cumsum(group_sizes.clip(0, capacity), dtype=jnp.int32).clip(0, capacity)
    return jnp.concatenate([end[:1] * 0, end[:-1]]), end


def _tile_rows(group_sizes: jax.Array, capacity: int, elements: int) -> tuple[list[int], _Tiling]:
    choices = _FEW_SIZES if elements < SMALL_MATRIX else _TILE_SIZES
    full = min(capacity, choices[-1])
    sizes = [*(size for size in choices if size < full), full][-_MOST_SIZES:]
    start, end = row_ranges(group_sizes, capacity)
    full_tiles = jnp.maximum(end - start - 1, 0) // full
    last_start = start + full_tiles * full
    too_small = (end - last_start)[:, None] > jnp.array([[0, *sizes[:-1]]], jnp.int32)
    return sizes, _Tiling(start, full_tiles, last_start, too_small.sum(1, dtype=jnp.int32), end)


class Window:
    """`size` rows from `start`, moved back if they would overrun. `mask` marks `start:end`."""

    def __init__(self, size: int, start: jax.Array, end: jax.Array, capacity: int) -> None:
        self.size = size
        self.first = jnp.minimum(start, capacity - size)
        index = self.first + jnp.arange(size, dtype=jnp.int32)
        self.mask = ((index >= start) & (index < end))[:, None]

    def of(self, rows: jax.Array) -> jax.Array:
        return _slice(rows, self.first, self.size)


def _is_widened(array: jax.Array) -> bool:
    return compat.WIDENS_BFLOAT16_TO_SLICE and array.dtype == jnp.bfloat16


def _bits(array: jax.Array) -> jax.Array:
    """Returns the array in a dtype that XLA can slice and update in place."""
    return lax.bitcast_convert_type(array, jnp.uint16) if _is_widened(array) else array


def _slice(array: jax.Array, first: jax.Array, size: int) -> jax.Array:
    # Otherwise XLA hoists the bitcast out of the loop, and copies the array.
    if _is_widened(array):
        array, first = lax.optimization_barrier((array, first))
    return lax.bitcast_convert_type(
        lax.dynamic_slice_in_dim(_bits(array), first, size), array.dtype
    )


def dot(a: jax.Array, b: jax.Array, contracting: tuple[int, int]) -> jax.Array:
    dimensions = (((contracting[0],), (contracting[1],)), ((), ()))
    return lax.dot_general(a, b, dimensions, preferred_element_type=wide_type(a.dtype))


def zeros(shape: tuple[int, ...], dtype: Any, like: jax.Array) -> jax.Array:
    return vary(jnp.zeros(shape, dtype), varying_axes(like))


def rows_times_weights(
    rows: jax.Array, w: jax.Array, group_sizes: jax.Array, *, transposed: bool
) -> jax.Array:
    """Multiplies `[C, H]` rows by `[El, H, N]` matrices, or by `[El, N, H]` if `transposed`.

    Each tile size has its own loop, which updates the result in place. One loop around a `switch`
    would copy the whole result in each iteration.
    """
    capacity = rows.shape[0]
    out = zeros((capacity, w.shape[2 - transposed]), rows.dtype, rows)
    if rows.size == 0 or w.size == 0:
        return out
    sizes, tiling = _tile_rows(group_sizes, capacity, w.shape[1] * w.shape[2])

    def write_tiles(out: jax.Array, size: int, starts: jax.Array, counts: jax.Array) -> jax.Array:
        totals = jnp.cumsum(counts, dtype=jnp.int32)
        origins = starts - (totals - counts) * size

        def write(i: jax.Array, out: jax.Array) -> jax.Array:
            e = (totals <= i).sum(dtype=jnp.int32)
            tile = Window(size, origins[e] + i * size, tiling.end[e], capacity)
            product = dot(tile.of(rows), _slice(w, e, 1)[0], (1, int(transposed)))
            merged = jnp.where(tile.mask, _bits(product.astype(rows.dtype)), tile.of(out))
            return lax.dynamic_update_slice_in_dim(out, merged, tile.first, 0)

        return lax.fori_loop(totals[-1] * 0, totals[-1], write, out)

    out = _bits(out)
    for kind, size in enumerate(sizes, start=1):
        counts = (tiling.last_kind == kind).astype(jnp.int32)
        if size == sizes[-1]:
            out = write_tiles(out, size, tiling.start, tiling.full_tiles + counts)
        else:
            out = write_tiles(out, size, tiling.last_start, counts)
    return lax.bitcast_convert_type(out, rows.dtype)


def rows_times_rows(left: jax.Array, right: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Returns `left.T @ right` over each expert's rows: `[El, H, N]` from `[C, H]` and `[C, N]`."""
    capacity, shape = left.shape[0], (left.shape[1], right.shape[1])
    if left.size == 0 or right.size == 0 or group_sizes.size == 0:
        return zeros((group_sizes.size, *shape), left.dtype, left)
    sizes, tiling = _tile_rows(group_sizes, capacity, shape[0] * shape[1])

    def product(size: int, start: jax.Array, end: jax.Array) -> jax.Array:
        tile = Window(size, start, end, capacity)
        # Both sides are masked, because another expert's rows or the unused ones may hold NaN.
        a, b = (jnp.where(tile.mask, tile.of(rows), 0) for rows in (left, right))
        return dot(a, b, (0, 0))

    def expert(part: _Tiling) -> jax.Array:
        def add_full_tile(i: jax.Array, total: jax.Array) -> jax.Array:
            return total + product(sizes[-1], part.start + i * sizes[-1], part.end)

        branches = [functools.partial(zeros, shape, wide_type(left.dtype), left)]
        branches += [functools.partial(product, size, part.last_start, part.end) for size in sizes]
        total = lax.switch(part.last_kind, branches)
        if capacity > sizes[-1]:
            total = lax.fori_loop(part.full_tiles * 0, part.full_tiles, add_full_tile, total)
        return _bits(total.astype(left.dtype))

    return lax.bitcast_convert_type(lax.map(expert, tiling), left.dtype)
