"""Lowers the exchanges to plain JAX and `all_to_all`, for platforms that have no kernels.

Each of R ranks sends all its T tokens of H elements to every rank, so the traffic and temporaries
are `[R, T, H]` whatever the routing. A dispatch makes the same `Plan` as the kernels do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_uccl_ep._src.core import checks, fp8
from jax_uccl_ep._src.ops.backends import native
from jax_uccl_ep._src.ops.routing import Plan, Scheme, split_plan
from jax_uccl_ep._src.ops.slices import Slices
from jax_uccl_ep._src.runtime import faults
from jax_uccl_ep._src.runtime.backends import XlaBackend
from jax_uccl_ep._src.runtime.group import Group

_Operand = tuple[jax.Array, jax.Array | None]  # [C, H] rows and their [C] weights.


def _count(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def _exchange(group: Group, blocks: jax.Array) -> jax.Array:
    """Swaps `[R, ...]` blocks. Floats travel as bits, because XLA may widen narrow ones."""
    if blocks.size == 0:
        return blocks
    if not jnp.issubdtype(blocks.dtype, jnp.floating):
        return lax.all_to_all(blocks, group.axes, 0, 0, tiled=True)
    bits = lax.bitcast_convert_type(blocks, f"uint{8 * blocks.dtype.itemsize}")
    return lax.bitcast_convert_type(_exchange(group, bits), blocks.dtype)


def _take(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `rows[index]`, with zeros where the index is negative."""
    zeros = jnp.zeros((*index.shape, *rows.shape[1:]), rows.dtype)
    if rows.size == 0:
        return zeros
    present = jnp.expand_dims(index >= 0, tuple(range(index.ndim, zeros.ndim)))
    return jnp.where(present, jnp.take(rows, index, axis=0, mode="clip"), zeros)


def _place(size: int, index: jax.Array, values: jax.Array) -> jax.Array:
    """Returns an array of -1 with `values` at `index`, except where the index is negative."""
    empty = jnp.full((size + 1, *values.shape[1:]), -1, jnp.int32)
    return empty.at[jnp.where(index < 0, size, index)].set(values, mode="drop")[:size]


def _starts(sizes: jax.Array) -> jax.Array:
    return jnp.cumsum(sizes, dtype=jnp.int32) - sizes


def _nan_on_error(plan: Plan, value: jax.Array) -> jax.Array:
    return jnp.where(plan.status != 0, jnp.nan, value) if value.dtype in checks.FLOATS else value


def _sources(plan: Plan) -> tuple[jax.Array, jax.Array]:
    """Returns each arrival's index among all ranks' slots, and its row. Unused ones are -1."""
    slot, row = plan.arrivals.T
    source = jnp.searchsorted(plan.source_starts[1:], _count(len(row)), side="right")
    return jnp.where(row < 0, -1, source.astype(jnp.int32) * plan.ids.size + slot), row


def _to_rows(scheme: Scheme, plan: Plan, values: Sequence[jax.Array], scalars: bool) -> list[Any]:
    ranks, (tokens, top_k) = scheme.group.size, plan.ids.shape
    slot, row = _sources(plan)
    slot_of_row = _place(len(row), row, slot)
    results = []
    for i, value in enumerate(values):
        everyone = _exchange(scheme.group, jnp.broadcast_to(value, (ranks, *value.shape)))
        if scalars and i == 0:
            results.append(_take(everyone.ravel(), slot_of_row))
        else:
            vectors = everyone.reshape(ranks * tokens, value.shape[1])
            results.append(_take(vectors, slot_of_row // top_k))
    return results


def _over_wire(scheme: Scheme, plan: Plan, leaf: jax.Array, wire: fp8.Fp8 | None) -> list[Any]:
    if wire is None or not fp8.is_quantised(wire, leaf):
        return _to_rows(scheme, plan, [leaf], scalars=False)
    values, scales = _to_rows(scheme, plan, fp8.quantise(leaf, wire), scalars=False)
    return [values, scales] if wire.keep else [fp8.dequantise(values, scales, leaf.dtype)]


def _rows_of_slots(scheme: Scheme, plan: Plan) -> jax.Array:
    """Returns `[R, T, K]`: the row that each rank's slot has on this rank, or -1."""
    shape = (scheme.group.size, *plan.ids.shape)
    return _place(int(np.prod(shape)), *_sources(plan)).reshape(shape)


def _sum_rows(scheme: Scheme, plan: Plan, operands: Sequence[_Operand]) -> jax.Array:
    row_of_slot, dtype = _rows_of_slots(scheme, plan), operands[0][0].dtype

    def term(k: int, rows: jax.Array, weights: jax.Array | None) -> jax.Array:
        taken = _take(rows, row_of_slot[..., k]).astype(checks.wide_type(dtype))
        return taken if weights is None else taken * _take(weights, row_of_slot[..., k])[..., None]

    terms = (term(k, *operand) for k in range(plan.ids.shape[1]) for operand in operands)
    partial_sums = _exchange(scheme.group, functools.reduce(jnp.add, terms).astype(dtype))
    return partial_sums.sum(0, dtype=checks.wide_type(dtype)).astype(dtype)


def _rows_kept(demand: jax.Array, capacity: int, align: int) -> jax.Array:
    """Trims the busiest experts, counting in blocks of `align` rows."""
    blocks, room = -(-demand // align), capacity // align
    # If the i idlest experts keep all their blocks, the others can have an equal share of the rest.
    limit = ((room - _starts(jnp.sort(blocks))) // (len(blocks) - _count(len(blocks)))).max()
    kept, trimmed = jnp.minimum(blocks, limit), (blocks > limit).astype(jnp.int32)
    kept += jnp.where(_starts(trimmed) < room - kept.sum(dtype=jnp.int32), trimmed, 0)
    return jnp.minimum(demand, kept * align)


def _find_fault(
    scheme: Scheme, ids: jax.Array, rows: jax.Array, capacity: int, drop: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the most `rows` on any rank, and the fault `(status, rank, found, limit, token)`."""
    group, flat = scheme.group, jnp.append(ids.ravel(), jnp.int32(0))
    bad = (flat < -1) | (flat >= scheme.num_experts)
    slot = bad.argmax().astype(jnp.int32)
    mine = jnp.stack([bad.any().astype(jnp.int32), flat[slot], slot // ids.shape[1], rows])
    has_bad, bad_id, token, needed = _exchange(group, jnp.broadcast_to(mine, (group.size, 4))).T
    first, worst = has_bad.argmax().astype(jnp.int32), needed.argmax().astype(jnp.int32)
    bad_fault = [faults.BAD_EXPERT_ID, first, bad_id[first], scheme.num_experts, token[first]]
    status = jnp.where((needed[worst] > capacity) & (not drop), faults.OVERFLOW, 0)
    return needed[worst], jnp.where(
        has_bad[first] > 0,
        jnp.array(bad_fault, jnp.int32),
        jnp.array([status, worst, needed[worst], capacity, 0], jnp.int32),
    )


def report_by_callback(group: Group, fault: jax.Array) -> jax.Array:
    """Reports where no FFI handler can. JAX does not cache a program that holds a callback."""

    def note(fields: Any) -> Any:
        group._note_fault([int(field) for field in np.asarray(fields)])
        return fields[0]

    def call_host() -> jax.Array:
        # Adding a zero that varies as the fault does gives both branches one type.
        return jax.pure_callback(note, jax.ShapeDtypeStruct((), np.int32), fault) + 0 * fault[0]

    with jax.named_scope(group._key):  # A shared group is connected for programs that name it.
        return lax.cond(fault[0] != 0, call_host, lambda: fault[0])


def _report(group: Group, fault: jax.Array) -> jax.Array:
    return (native.report if group._ranks.platform == "cpu" else report_by_callback)(group, fault)


def dispatch(
    scheme: Scheme,
    ids: jax.Array,
    *values: jax.Array,
    capacity: int,
    drop: bool,
    wire: fp8.Fp8 | None,
) -> list[jax.Array]:
    group, experts, align = scheme.group, scheme.local_experts, scheme.align
    local = ids[None] - experts * _count(group.size)[:, None, None]
    is_theirs = (ids >= 0)[None] & (local >= 0) & (local < experts)
    expert = _exchange(group, jnp.where(is_theirs, local, experts)).ravel()  # [R * T * K]

    demand = jnp.zeros(experts + 1, jnp.int32).at[expert].add(1)
    position = _place(expert.size, jnp.argsort(expert, stable=True), _count(expert.size))
    ordinal = position - _starts(demand)[expert]
    demand = demand[:experts]
    rows = (-(-demand // align) * align).sum(dtype=jnp.int32)
    needed, fault = _find_fault(scheme, ids, rows, capacity, drop)
    status = _report(group, fault)

    kept = _rows_kept(demand, capacity, align)
    sizes = -(-kept // align) * align
    # The status is never negative. Depending on it keeps XLA from discarding the report.
    live = (ordinal < jnp.append(kept, jnp.int32(0))[expert]) & (status >= 0)
    row = jnp.where(live, _starts(sizes)[jnp.minimum(expert, experts - 1)] + ordinal, -1)
    live_slots = live.reshape(group.size, *ids.shape)
    slot = jnp.tile(_count(ids.size), group.size)
    arrival = jnp.where(live, _starts(live.astype(jnp.int32)), -1)
    from_each = jnp.append(live_slots.sum((1, 2), dtype=jnp.int32), jnp.int32(0))
    plan = Plan(
        ids=jnp.where(_exchange(group, live_slots).any(0), ids, -1),
        arrivals=_place(capacity, arrival, jnp.stack([slot, row], axis=1)),
        source_starts=_starts(from_each),
        expert_index=_place(capacity, row, expert),
        status=status,
    )
    results = _to_rows(scheme, plan, values[:1], scalars=True)
    for leaf in values[1:]:
        results += _over_wire(scheme, plan, leaf, wire)
    return [*plan, sizes, demand, needed, *results]


def scatter(scheme: Scheme, *operands: jax.Array, scalars: bool) -> list[jax.Array]:
    plan, values = split_plan(operands)
    return [_nan_on_error(plan, r) for r in _to_rows(scheme, plan, values, scalars)]


def gather(scheme: Scheme, *operands: jax.Array, scalars: bool) -> list[jax.Array]:
    plan, values = split_plan(operands)
    results = [_sum_rows(scheme, plan, [(rows, None)]) for rows in values[scalars:]]
    if scalars:
        returned = _exchange(scheme.group, _take(values[0], _rows_of_slots(scheme, plan)))
        results.insert(0, returned.sum(0))  # At most one rank has each slot.
    return [_nan_on_error(plan, result) for result in results]


def combine(scheme: Scheme, *operands: jax.Array) -> list[jax.Array]:
    plan, values = split_plan(operands)
    pairs = list(zip(values[::2], values[1::2], strict=True))
    return [_nan_on_error(plan, _sum_rows(scheme, plan, pairs))]


def spread(scheme: Scheme, *operands: jax.Array, scales: int) -> list[jax.Array]:
    plan, (x, *others) = split_plan(operands)
    rows = _to_rows(scheme, plan, [x], scalars=False)[0].astype(checks.wide_type(x.dtype))
    live = plan.expert_index >= 0
    scaled = [
        jnp.where(live[:, None], rows * w[:, None], 0).astype(x.dtype) for w in others[:scales]
    ]
    dots = [jnp.where(live, (rows * a.astype(rows.dtype)).sum(1), 0) for a in others[scales:]]
    return [_nan_on_error(plan, result) for result in scaled + dots]


_EXCHANGES: dict[str, Callable[..., list[jax.Array]]] = {
    f"ep_{exchange.__name__}": exchange for exchange in (dispatch, scatter, gather, combine, spread)
}


def lower(
    _: XlaBackend,
    exchange: Primitive,
    scheme: Scheme,
    operands: Sequence[jax.Array],
    *,
    for_gpu: bool,
    **params: Any,
) -> list[jax.Array]:
    return _EXCHANGES[exchange.name](scheme, *operands, **params)


def lower_ragged(
    group: Group,
    operand: jax.Array,
    output: jax.Array,
    sent: Slices,
    received: Slices,
    fault: jax.Array,
    *,
    for_gpu: bool,
) -> jax.Array:
    """Lays each rank's slices end to end, in a block that is as long as they could be."""
    place = _count(max(len(operand), len(output)))

    @jax.vmap
    def rows_in_block(offsets: jax.Array, sizes: jax.Array, ends: jax.Array) -> jax.Array:
        which = jnp.minimum(jnp.searchsorted(ends, place, side="right"), len(ends) - 1)
        return jnp.where(place < ends[-1], (offsets + sizes - ends)[which] + place, -1)

    blocks = _exchange(group, _take(operand, rows_in_block(*sent, sent.ends())))
    targets = rows_in_block(*received, received.ends())
    result = output.at[targets].set(blocks, mode="drop", wrap_negative_indices=False)
    all_bits_set = np.full(output.dtype.itemsize, 255, np.uint8).view(output.dtype)[0]
    return jnp.where(_report(group, fault) != 0, all_bits_set, result)
