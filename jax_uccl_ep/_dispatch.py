"""`dispatch`: routing and scatter in one trip."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from jax_uccl_ep import _checks
from jax_uccl_ep._capacity import Capacity, check_capacity, rows_per_rank
from jax_uccl_ep._group import Group, require_experts, require_open
from jax_uccl_ep._placement import Placement, place_tokens, varying_axes
from jax_uccl_ep._primitive import array_type, define_exchange, vary
from jax_uccl_ep._routing import ROUTING_NAME, TOKENS_NAME, Routing, Scheme, split_plan
from jax_uccl_ep._scatter import as_vectors, row_types, scatter, value_specs

_INT32 = np.iinfo(np.int32)


def dispatch(
    x: Any,
    expert_ids: jax.Array | np.ndarray,
    weights: jax.Array | np.ndarray | None = None,
    *,
    group: Group,
    num_experts: int,
    capacity: Capacity,
    on_overflow: Literal["error", "drop"] = "error",
    align: int = 1,
    zero_padding: bool = True,
    token_spec: jax.sharding.PartitionSpec | None = None,
) -> tuple[Any, Routing]:
    """Sends each token to the ranks of its experts, where it gets one row for each of them.

    With R ranks, T tokens on each, and El = E / R experts on each, rank r receives:

        rows = sorted((e, rank, t, k) for rank in range(R) for t in range(T)
                      for k, e in enumerate(expert_ids[rank][t]) if e >= 0)
        tokens[r] = [x[rank][t] for e, rank, t, k in rows if e // El == r]  # Then zeros.

    Call it inside `shard_map` on one rank's arrays, or anywhere else on global ones. An overflow
    or an invalid id cannot raise inside a compiled program. It sets `routing.status`, makes
    `combine` give NaN on the whole slice, is logged, and is raised by `group.check()`.

    Args:
      x: `[..., H]` tokens, or a pytree of such arrays. FP8 and integer leaves have no gradient.
      expert_ids: `[..., K]` integers in `[-1, num_experts)`. An id of -1 means no expert.
      weights: `[..., K]` floats, by which `combine` multiplies. None means ones.
      group: The ranks.
      num_experts: E, a multiple of the group's size.
      capacity: C, the rows per rank: an int, "worst_case" (enough if no token repeats an id), or a
        `CapacityFactor`.
      on_overflow: "error", or "drop" to trim the busiest experts until the rows fit.
      align: Pads each expert's rows to a multiple of this.
      zero_padding: If False, the unused rows after the last expert's are left unwritten.
      token_spec: For global arrays: how the leading axes are cut into shards. It must include the
        expert axis. By default `x`'s own sharding if that is Explicit and does, and otherwise the
        first axis over the whole mesh.

    Returns:
      The `[C, H]` rows, or `[S, C, H]` for S shards of global arrays, and the `Routing`.

    Example:
      >>> with Group(jax.make_mesh((2,), ("expert",)), "expert") as group:
      ...     x, ids = jnp.array([[1.0], [2.0]]), jnp.array([[1], [0]])
      ...     tokens, routing = dispatch(x, ids, group=group, num_experts=2, capacity=2)
      >>> tokens.tolist()
      [[[2.0], [0.0]], [[1.0], [0.0]]]
    """
    group = require_open("dispatch", group)
    scheme = Scheme(
        group,
        require_experts("dispatch", num_experts, group),
        _checks.integer("dispatch: align", align),
        _checks.flag("dispatch: zero_padding", zero_padding),
    )
    check_capacity("dispatch: capacity", capacity, scheme.align)
    drop = _checks.one_of("dispatch: on_overflow", on_overflow, ["error", "drop"]) == "drop"
    ids = _checked_ids(expert_ids)
    if getattr(x, "shape", ())[:-1] == ids.shape:
        raise ValueError(
            f"dispatch: expert_ids must have shape [..., K], got {list(ids.shape)} for x of shape "
            f"{list(x.shape)}: for top-1, pass expert_ids[..., None]"
        )
    leaves, tree = _checks.token_leaves("dispatch: x", x, ids.shape[:-1])
    placement = place_tokens("dispatch", group, leaves[0], token_spec)
    values = [_checked_weights(weights, ids), *leaves]
    rows, routing = _dispatch(placement, scheme, capacity, drop, ids, values)
    return tree.unflatten(rows), routing


def _checked_ids(expert_ids: Any) -> jax.Array:
    if isinstance(expert_ids, np.ndarray) and np.issubdtype(expert_ids.dtype, np.integer):
        expert_ids = _saturate(expert_ids)  # Before JAX can wrap 64-bit ids into valid ones.
    ids = _checks.array("dispatch: expert_ids", expert_ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"dispatch: expert_ids must be integers, got {ids.dtype}")
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(
            f"dispatch: expert_ids must have shape [..., K] with K >= 1, got {list(ids.shape)}"
        )
    return ids


def _saturate(ids: Any) -> Any:
    """Converts to int32, so that an id too large for it stays invalid."""
    if ids.dtype.itemsize >= 4 and ids.dtype != np.int32:
        low, high = np.array([max(np.iinfo(ids.dtype).min, _INT32.min), _INT32.max], ids.dtype)
        ids = ids.clip(low, high)
    return ids.astype(np.int32)


def _checked_weights(weights: Any, ids: jax.Array) -> jax.Array | None:
    if weights is None:
        return None
    checked = _checks.array("dispatch: weights", weights)
    if not jnp.issubdtype(checked.dtype, jnp.floating):
        raise TypeError(f"dispatch: weights must be floats, got {checked.dtype}")
    if checked.shape != ids.shape:
        raise ValueError(
            f"dispatch: weights must have the shape of expert_ids, {list(ids.shape)}, "
            f"got {list(checked.shape)}"
        )
    return checked


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _dispatch(
    placement: Placement, scheme: Scheme, capacity: Capacity, drop: bool, ids: Any, values: Any
) -> tuple[list[jax.Array], Routing]:
    """`values` are the weights, or None, and then the leaves of `x`."""
    weights, *leaves = values
    if weights is not None:
        weights = weights.astype(_checks.wide_type(*(leaf.dtype for leaf in leaves)))
    rows, routing = _route(placement, scheme, capacity, drop, ids, [weights, *leaves])
    return checkpoint_name(rows, TOKENS_NAME), checkpoint_name(routing, ROUTING_NAME)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2, 3))
def _route(
    placement: Placement, scheme: Scheme, capacity: Capacity, drop: bool, ids: Any, values: Any
) -> tuple[list[jax.Array], Routing]:
    def on_rank(ids: jax.Array, values: Any) -> Any:
        rows, routing = _dispatch_on_rank(scheme, capacity, drop, ids, *values)
        return rows, dataclasses.replace(routing, _token_axes=placement.token_axes)

    token_specs, (ranks, *row_specs) = value_specs(placement, values)
    specs: dict[str, Any] = {field.name: ranks for field in dataclasses.fields(Routing)}
    specs.update(kept=token_specs[0], _scheme=scheme, _token_axes=placement.token_axes)
    return placement.run(
        on_rank, (ids, values), (token_specs[0], token_specs), (row_specs, Routing(**specs))
    )


@functools.partial(_route.defjvp, symbolic_zeros=True)
def _route_jvp(
    placement: Placement,
    scheme: Scheme,
    capacity: Capacity,
    drop: bool,
    primals: Any,
    tangents: Any,
) -> tuple[Any, Any]:
    """The routing is constant, and the tangents follow it."""
    _, routing = results = _route(placement, scheme, capacity, drop, *primals)
    zero_rows, zero_routing = jax.tree.map(
        lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), results
    )
    changes = [
        t if isinstance(t, jax.Array) and t.dtype in _checks.FLOATS else None for t in tangents[1]
    ]
    if all(change is None for change in changes):
        return results, (zero_rows, zero_routing)
    # Named here too, or a policy that saves the routing would still redo the dispatch for this.
    moved = scatter(placement, scheme, checkpoint_name(routing._plan, ROUTING_NAME), changes)
    zeros = [zero_routing.weights, *zero_rows]
    weights, *rows = (zero if m is None else m for m, zero in zip(moved, zeros, strict=True))
    return results, (rows, dataclasses.replace(zero_routing, weights=weights))


def _dispatch_on_rank(
    scheme: Scheme,
    capacity: Capacity,
    drop: bool,
    ids: jax.Array,
    weights: jax.Array | None,
    *leaves: jax.Array,
) -> tuple[list[jax.Array], Routing]:
    ranks, tokens, top_k = scheme.group.size, math.prod(ids.shape[:-1]), ids.shape[-1]
    most_rows = ranks * tokens * top_k + (scheme.local_experts + 1) * (scheme.align - 1)
    if most_rows > _INT32.max:
        raise ValueError(
            f"dispatch: rows are counted in int32, but {ranks} ranks x {tokens} tokens x top-"
            f"{top_k} with align={scheme.align} can make {most_rows}: send fewer tokens per call"
        )
    rows = rows_per_rank(
        capacity,
        ranks=ranks,
        tokens=tokens,
        top_k=top_k,
        local_experts=scheme.local_experts,
        align=scheme.align,
    )
    wide = _checks.wide_type(*(leaf.dtype for leaf in leaves))
    scalars = jnp.ones(ids.shape, wide) if weights is None else weights
    scheme.require_fit("dispatch", top_k, leaves, scalars)

    # The plan depends on the ids alone. So it stays the same along an axis that only shards H.
    flat_ids = vary(_saturate(ids).reshape(tokens, top_k), scheme.group.axes)
    values = [vary(as_vectors(value), varying_axes(flat_ids)) for value in (scalars, *leaves)]
    plan, (group_sizes, demand, row_weights, *row_leaves) = split_plan(
        dispatch_p.bind(flat_ids, *values, scheme=scheme, capacity=rows, drop=drop)
    )
    routing = Routing(
        group_sizes=group_sizes,
        expert_index=plan.expert_index,
        weights=row_weights,
        demand=demand,
        kept=(plan.ids >= 0).reshape(ids.shape),
        status=plan.status,
        _ids=plan.ids,
        _arrivals=plan.arrivals,
        _source_starts=plan.source_starts,
        _scheme=scheme,
        _token_axes=None,
    )
    return row_leaves, routing


def _dispatch_types(
    ids: ShapedArray, *values: ShapedArray, scheme: Scheme, capacity: int, drop: bool
) -> list[ShapedArray]:
    """The plan, then `group_sizes`, `demand`, the rows' weights and the rows."""
    plan = [ids.shape, (capacity, 2), (scheme.group.size + 1,), (capacity,), ()]
    counts = [(scheme.local_experts,)] * 2
    return [array_type(ids, shape) for shape in plan + counts] + row_types(values, capacity, True)


dispatch_p = define_exchange("dispatch", _dispatch_types)
