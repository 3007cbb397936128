"""Reads and sets the mesh axes along which a value varies, a part of its type in `shard_map`."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax


def varying_axes(value: Any) -> frozenset[Any]:
    """Returns the manual mesh axes along which `value` may differ between devices."""
    return jax.typeof(value).manual_axis_type.varying


def vary(value: jax.Array, axes: Iterable[Any]) -> jax.Array:
    """Marks `value` as varying along the manual mesh `axes`.

    Its gradient is summed over them, but stays unreduced along those for which it is `reduced`.
    """
    axes = frozenset(axes)
    if reduced := jax.typeof(value).manual_axis_type.reduced.intersection(axes):
        value = lax.pcast(value, tuple(sorted(reduced)), to="varying")
    missing = set(axes) - varying_axes(value)
    return lax.pcast(value, tuple(sorted(missing)), to="varying") if missing else value


def vary_together(values: Sequence[jax.Array], axes: Iterable[Any] = ()) -> list[jax.Array]:
    union = set(axes).union(*map(varying_axes, values))
    return [vary(value, union) for value in values]
