"""Defines `ragged_all_to_all`, its primitive and its rules.

A call is two exchanges. The first swaps offsets and sizes, so that both ends can check each slice.
The second moves the rows. A derivative reuses the checked slices, and so is one exchange.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.varying import vary_together
from jax_uccl_ep._src.ops import slices
from jax_uccl_ep._src.ops.backends import lower_ragged
from jax_uccl_ep._src.ops.placement import Placement, Spec
from jax_uccl_ep._src.ops.primitive import array_type, define_per_platform
from jax_uccl_ep._src.ops.slices import Slices, Transfers
from jax_uccl_ep._src.runtime import faults
from jax_uccl_ep._src.runtime.group import Group, require_open
from jax_uccl_ep._src.runtime.jit_cache import cached_jit
from jax_uccl_ep._src.runtime.shared import shared_group

_WHERE = "ragged_all_to_all"
_INDEX_NAMES = ("input_offsets", "send_sizes", "output_offsets", "recv_sizes")
_IndexGroups = tuple[tuple[int, ...], ...]


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: str | Sequence[str],
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    group: Group | None = None,
) -> jax.Array:
    """Copies slices of `operand`'s rows into `output` on each rank, like JAX's own function.

    Call it inside `shard_map`. Each of R ranks has S slices for each rank, and slice i goes to rank
    `i // S`. Only the rows in a slice travel.

        result = output  # On rank r. Below, a name is that of rank q.
        for q in range(R):
            for i in range(r * S, (r + 1) * S):
                start, size, target = input_offsets[i], send_sizes[i], output_offsets[i]
                result[target : target + size] = operand[start : start + size]

    These are errors: a slice outside either array, a size that its receiver does not expect, and
    slices that overlap in `output`. Slices may overlap in `operand`, unless its gradient is taken.
    An error cannot raise inside a compiled program. It sets every bit of the result on the ranks
    that it concerns, which makes floats NaN. It is logged, and raised by the group's `check()`.

    Args:
      operand: `[N, ...]` rows to send, of any type.
      output: `[M, ...]`, of the same type and row shape. Rows that no slice reaches are kept.
      input_offsets: `[R * S]` integers, where each slice begins in `operand`.
      send_sizes: `[R * S]` integers, each slice's number of rows. An empty slice's offsets are
        ignored.
      output_offsets: `[R * S]` integers, where each slice begins in its receiver's `output`.
      recv_sizes: `[R * S]` integers, the number of rows in each slice that comes here, by sender.
      axis_name: A manual axis of the mesh, or a tuple of them from major to minor.
      axis_index_groups: Lists of equal length that hold each index along the axis once. Each list
        is then a separate set of R ranks.
      group: The group that moves the rows. By default the shared group for the mesh and axis.

    Returns:
      `[M, ...]`, like `output`.

    Example:
      >>> @jax.shard_map(mesh=jax.make_mesh((2,), ("expert",), (jax.sharding.AxisType.Auto,)),
      ...                in_specs=jax.P("expert"), out_specs=jax.P("expert"))
      ... def to_rank_0(x):
      ...     rank, sizes = jax.lax.axis_index("expert"), jnp.array([1, 0])
      ...     slices = 0 * sizes, sizes, rank * sizes, jnp.full(2, 1 - rank)
      ...     return ragged_all_to_all(x, jnp.zeros(2), *slices, axis_name="expert")
      >>> to_rank_0(jnp.array([7.0, 8.0])).tolist()
      [7.0, 8.0, 0.0, 0.0]
    """
    here = Placement.per_rank()
    group = _checked_group(here, checks.axis_names(axis_name), group)
    index_groups = _checked_index_groups(axis_index_groups, group.size)
    arrays = _checked_arrays(operand, output)
    indices = (input_offsets, send_sizes, output_offsets, recv_sizes)
    indices = _checked_indices(indices, len(index_groups[0]))
    return cached_jit(group, _on_mesh, group, here, index_groups)(*arrays, *indices)


def _checked_group(here: Placement, axes: tuple[str, ...], group: Group | None) -> Group:
    if not here.mesh.manual_axes:
        raise NameError(f"{_WHERE}: call it inside shard_map, where the axes {axes} are manual")
    if not axes or not set(axes) <= set(here.mesh.manual_axes):
        raise NameError(
            f"{_WHERE}: axis_name must be among the axes {here.mesh.manual_axes} that an enclosing "
            f"shard_map has made manual, got {axes}"
        )
    group = shared_group(here.mesh, axes) if group is None else require_open(_WHERE, group)
    if (group.axes, group.mesh.shape_tuple) != (axes, here.mesh.shape_tuple):
        raise ValueError(
            f"{_WHERE}: expected a group on the axes {axes} of the mesh {dict(here.mesh.shape)}, "
            f"got {group}"
        )
    return group


def _checked_index_groups(given: Any, ranks: int) -> _IndexGroups:
    if given is None:
        return (tuple(range(ranks)),)
    groups = tuple(tuple(map(int, members)) for members in given)
    if len(set(map(len, groups))) != 1 or sorted(sum(groups, ())) != list(range(ranks)):
        raise ValueError(
            f"{_WHERE}: axis_index_groups must be lists of equal length that hold each of the "
            f"{ranks} indices once, got {given}"
        )
    return groups


def _checked_arrays(operand: Any, output: Any) -> tuple[jax.Array, jax.Array]:
    operand = checks.array(f"{_WHERE}: operand", operand)
    output = checks.array(f"{_WHERE}: output", output)
    if operand.dtype != output.dtype or jax.dtypes.issubdtype(output.dtype, jax.dtypes.extended):
        raise TypeError(
            f"{_WHERE}: operand and output must hold numbers or bools of one dtype, got "
            f"{operand.dtype} and {output.dtype}"
        )
    if 0 in (operand.ndim, output.ndim) or operand.shape[1:] != output.shape[1:]:
        raise ValueError(
            f"{_WHERE}: operand and output must have shapes [N, ...] and [M, ...] with equal rows, "
            f"got {list(operand.shape)} and {list(output.shape)}"
        )
    for name, array in (("operand", operand), ("output", output)):
        checks.integer(f"{_WHERE}: the length of {name}", array.shape[0], low=0)
    return operand, output


def _checked_indices(indices: Sequence[Any], ranks: int) -> Any:
    arrays = []
    for name, value in zip(_INDEX_NAMES, indices, strict=True):
        arrays.append(array := checks.integer_array(f"{_WHERE}: {name}", value))
        if array.ndim != 1 or array.size == 0:
            raise ValueError(
                f"{_WHERE}: {name} must have shape [R * S] with S >= 1, got {list(array.shape)}"
            )
    if len(set(lengths := list(map(len, arrays)))) > 1 or lengths[0] % ranks:
        raise ValueError(
            f"{_WHERE}: the offsets and sizes must have one length, which is a multiple of the "
            f"{ranks} ranks, got {dict(zip(_INDEX_NAMES, lengths, strict=True))}"
        )
    return arrays


def _on_mesh(group: Group, here: Placement, index_groups: _IndexGroups, *arrays: Any) -> jax.Array:
    """Makes the rest of the mesh manual. An Explicit axis may go on sharding the rows' own axes."""
    rows = Spec(((), *Spec.of(arrays[1]).axes[1:]))
    on_rank = functools.partial(_on_rank, group, index_groups)
    result = here.run(on_rank, arrays, (rows, rows, *[Spec()] * len(_INDEX_NAMES)), rows)
    return here.reshard(Spec.of(arrays[1]), result)


def _on_rank(
    group: Group, index_groups: _IndexGroups, operand: jax.Array, output: jax.Array, *indices: Any
) -> jax.Array:
    transfers = _swap_indices(group, index_groups, jnp.stack(list(map(checks.saturate, indices))))
    sent, received, fault = slices.checked(transfers, len(operand), len(output))
    rows = _as_rows(operand), _as_rows(output)
    result = _move(group, *rows, sent, received, fault, overlap=faults.OUTPUTS_OVERLAP)
    return result.astype(output.dtype).reshape(output.shape)


def _as_rows(array: jax.Array) -> jax.Array:
    """Flattens each row, and widens its elements to whole bytes in which any bits are valid."""
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    if rows.dtype != jnp.bool_ and jax.dtypes.itemsize_bits(rows.dtype) >= 8:
        return rows
    return rows.astype(jnp.float8_e4m3fn if jnp.issubdtype(rows.dtype, jnp.floating) else jnp.int8)


def _swap_indices(group: Group, index_groups: _IndexGroups, indices: jax.Array) -> Transfers:
    """Tells each rank of the `[4, R * S]` offsets and sizes that concern it, and learns theirs."""
    ranks, rank = group.size, lax.axis_index(group.axes).astype(jnp.int32)
    members = np.array(index_groups)
    index_group, index_in_group = (
        a.astype(np.int32) for a in np.divmod(members.ravel().argsort(), members.shape[1])
    )
    # From here on there is a row for every rank of the axis. Those of other index groups are empty.
    ours = indices.reshape(len(indices), members.shape[1], -1).swapaxes(0, 1)[index_in_group]
    if len(members) > 1:
        ours = jnp.where((jnp.asarray(index_group)[rank] == index_group)[:, None, None], ours, 0)

    peers = jnp.arange(ranks, dtype=jnp.int32)[:, None]
    ones, rows = jnp.ones_like(peers), ours.reshape(ranks, -1)
    one_each = Slices(peers, ones)
    no_fault = jnp.zeros(faults.FIELDS, jnp.int32)
    theirs = _move(group, rows, jnp.zeros_like(rows), one_each, one_each, no_fault, overlap=0)
    theirs = theirs.reshape(ours.shape)

    def both(of_sent: Any, of_received: Any) -> jax.Array:
        return jnp.stack([jnp.broadcast_to(a, ours[:, 0].shape) for a in (of_sent, of_received)])

    within = jnp.arange(count := ours.shape[2], dtype=jnp.int32)[None]
    return Transfers(
        both(rank, peers),
        both(
            index_in_group[:, None] * count + within,
            jnp.asarray(index_in_group)[rank] * count + within,
        ),
        input_offsets=both(ours[:, 0], theirs[:, 0]),
        send_sizes=both(ours[:, 1], theirs[:, 1]),
        output_offsets=both(ours[:, 2], theirs[:, 2]),
        recv_sizes=both(theirs[:, 3], ours[:, 3]),
    )


def _move(
    group: Group,
    operand: jax.Array,
    output: jax.Array,
    sent: Slices,
    received: Slices,
    fault: jax.Array,
    *,
    overlap: int,
) -> jax.Array:
    """Binds `ragged_p`. Unless `overlap` is zero, it is the status if received slices overlap."""
    operands = vary_together([operand, output, *sent, *received, fault], group.axes)
    return ragged_p.bind(*operands, group=group, overlap=overlap)[0]


def _split(indices: Sequence[jax.Array]) -> tuple[Slices, Slices, jax.Array]:
    return Slices(*indices[:2]), Slices(*indices[2:4]), indices[4]


def _types(_operand: ShapedArray, output: ShapedArray, *_: Any, **__: Any) -> list[ShapedArray]:
    return [array_type(output, output.shape)]


def _lowering(
    operand: jax.Array, output: jax.Array, *indices: Any, group: Group, overlap: int, for_gpu: bool
) -> list[jax.Array]:
    sent, received, fault = _split(indices)
    if overlap:
        fault = slices.with_overlap(fault, received, overlap, lax.axis_index(group.axes))
    return [lower_ragged(group, operand, output, sent, received, fault, for_gpu=for_gpu)]


def _jvp(primals: Any, tangents: Any, *, group: Group, overlap: int) -> tuple[Any, Any]:
    def move(rows: Sequence[jax.Array]) -> list[jax.Array]:
        return [_move(group, rows[0], rows[1], *_split(primals[2:]), overlap=overlap)]

    return move(primals), move(list(map(ad.instantiate_zeros, tangents[:2])))


def _transpose(
    cotangents: Any, operand: Any, output: Any, *indices: Any, group: Group, overlap: int
) -> list[Any]:
    (cotangent,), (sent, received, fault) = cotangents, _split(indices)
    results: list[Any] = [None] * (2 + len(indices))
    if isinstance(cotangent, ad.Zero):
        return results
    if ad.is_undefined_primal(operand):
        zeros = jnp.zeros(operand.aval.shape, cotangent.dtype)
        opposite = faults.OUTPUTS_OVERLAP + faults.INPUTS_OVERLAP - overlap
        results[0] = _move(group, cotangent, zeros, received, sent, fault, overlap=opposite)
    if ad.is_undefined_primal(output):
        overwritten = received.covers(len(cotangent))[:, None]
        results[1] = jnp.where(overwritten, jnp.zeros_like(cotangent), cotangent)
    return results


ragged_p = define_per_platform("ragged_all_to_all", _types, _lowering)
ad.primitive_jvps[ragged_p] = _jvp
ad.primitive_transposes[ragged_p] = _transpose
