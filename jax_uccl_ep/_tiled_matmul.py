"""Grouped matrix products as loops of XLA's dense dot, with work proportional to the rows in use.

XLA wants static shapes. So an expert's rows are cut into full tiles and one last tile, of the
smallest of a few sizes that holds what is left.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep._placement import varying_axes
from jax_uccl_ep._primitive import vary

# More sizes waste fewer rows, but each is one more product to compile.
_TILE_SIZES = (16, 64, 128, 192, 256, 384, 512)


class _Tile:
    """`size` rows that include those from `start` to `end`, as far as these fit."""

    def __init__(self, size: int, start: jax.Array, end: jax.Array, capacity: int) -> None:
        self.size = size
        self.first = jnp.minimum(start, capacity - size)
        index = self.first + jnp.arange(size, dtype=jnp.int32)
        self.mine = ((index >= start) & (index < end))[:, None]

    def of(self, rows: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(rows, self.first, self.size)


def _bounds(group_sizes: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    ends = lax.associative_scan(
        lambda a, b: a + jnp.minimum(b, capacity - a), group_sizes.clip(0, capacity)
    )
    return jnp.concatenate([ends[:1] * 0, ends[:-1]]), ends


def _over_tiles(
    capacity: int,
    start: jax.Array,
    end: jax.Array,
    *,
    empty: Callable[[], jax.Array],
    first: Callable[[_Tile], jax.Array],
    then: Callable[[_Tile, jax.Array], jax.Array],
) -> jax.Array:
    """Folds one expert's tiles: `first` takes the one of uneven size, and `then` each full one."""
    full = min(capacity, _TILE_SIZES[-1])
    sizes = [size for size in _TILE_SIZES if size < full] + [full]
    full_tiles = jnp.maximum(end - start - 1, 0) // full
    rest = start + full_tiles * full

    def uneven(size: int) -> jax.Array:
        return first(_Tile(size, rest, end, capacity))

    choice = (end - rest > jnp.array([0, *sizes[:-1]], jnp.int32)).sum(dtype=jnp.int32)
    result = lax.switch(choice, [empty, *(functools.partial(uneven, size) for size in sizes)])
    if full == capacity:
        return result
    return lax.fori_loop(
        full_tiles * 0,
        full_tiles,
        lambda i, so_far: then(_Tile(full, start + i * full, end, capacity), so_far),
        result,
    )


def _dot(a: jax.Array, b: jax.Array, contracting: tuple[int, int]) -> jax.Array:
    wide: Any = jnp.float64 if a.dtype == jnp.float64 else jnp.float32
    dimensions = (((contracting[0],), (contracting[1],)), ((), ()))
    return lax.dot_general(a, b, dimensions, preferred_element_type=wide)


def rows_times_weights(
    rows: jax.Array, w: jax.Array, group_sizes: jax.Array, *, transposed: bool
) -> jax.Array:
    """`[C, H]` by `[El, H, N]`, or by `[El, N, H]` if `transposed`, gives `[C, N]`."""
    capacity = rows.shape[0]
    zeros = vary(jnp.zeros((capacity, w.shape[2 - transposed]), rows.dtype), varying_axes(rows))
    if rows.size == 0 or w.size == 0:
        return zeros
    starts, ends = _bounds(group_sizes, capacity)

    def expert(e: jax.Array, out: jax.Array) -> jax.Array:
        def write(tile: _Tile, out: jax.Array) -> jax.Array:
            product = _dot(tile.of(rows), w[e], (1, int(transposed))).astype(out.dtype)
            merged = jnp.where(tile.mine, product, tile.of(out))
            return lax.dynamic_update_slice_in_dim(out, merged, tile.first, 0)

        first = functools.partial(write, out=out)
        return _over_tiles(capacity, starts[e], ends[e], empty=lambda: out, first=first, then=write)

    return lax.fori_loop(0, w.shape[0], expert, zeros)


def rows_times_rows(left: jax.Array, right: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """`[C, H]` by `[C, N]`, summed over each expert's rows, gives `[El, H, N]`."""
    capacity, shape = left.shape[0], (left.shape[1], right.shape[1])
    if left.size == 0 or right.size == 0:
        return jnp.zeros((group_sizes.size, *shape), left.dtype)

    def product(tile: _Tile) -> jax.Array:
        # Both sides are masked: another expert's rows, or the tail, may hold NaN.
        a, b = (jnp.where(tile.mine, tile.of(rows), 0) for rows in (left, right))
        return _dot(a, b, (0, 0))

    def zeros() -> jax.Array:
        wide = jnp.float64 if left.dtype == jnp.float64 else jnp.float32
        return vary(jnp.zeros(shape, wide), varying_axes(left))

    def expert(bounds: tuple[jax.Array, jax.Array]) -> jax.Array:
        total = _over_tiles(
            capacity, *bounds, empty=zeros, first=product, then=lambda t, s: s + product(t)
        )
        return total.astype(left.dtype)

    return lax.map(expert, _bounds(group_sizes, capacity))
