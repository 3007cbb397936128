"""Defines `dispatch` and `dispatch_start`, their primitive and their derivative.

A call goes from `checked_request` through the jitted `_dispatch` and `_dispatch_on_mesh` to
`_dispatch_on_rank`. That binds `dispatch_p`, which routes and sends the tokens in one exchange.
"""

import dataclasses
import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray

from jax_uccl_ep._src.core import checks, fp8
from jax_uccl_ep._src.core.varying import vary, varying_axes
from jax_uccl_ep._src.ops import scatter, stages
from jax_uccl_ep._src.ops.options import Capacity, CapacityFactor, DispatchOptions
from jax_uccl_ep._src.ops.pending import Pending, begin
from jax_uccl_ep._src.ops.placement import Placement
from jax_uccl_ep._src.ops.primitive import array_type, define_exchange
from jax_uccl_ep._src.ops.routing import ROUTING_NAME, Routing, Scheme, split_plan
from jax_uccl_ep._src.runtime.group import Group
from jax_uccl_ep._src.runtime.jit_cache import cached_jit
from jax_uccl_ep._src.topology.axes import AxisName


def dispatch(
    x: Any,
    expert_ids: jax.Array | np.ndarray,
    weights: jax.Array | np.ndarray | None = None,
    *,
    group: Group | AxisName | None = None,
    axis_name: AxisName | None = None,
    num_experts: int,
    capacity: Capacity,
    on_overflow: Literal["error", "drop"] = "error",
    align: int = 1,
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
    wire_dtype: Any = None,
    zero_padding: bool = True,
    token_spec: jax.sharding.PartitionSpec | None = None,
) -> tuple[Any, Routing]:
    """Sends each token to the ranks that hold its experts, as one row for each expert.

    Each of the R ranks has T tokens of width H, and El = E / R experts. A token chooses K experts,
    and each choice is called a slot. Rank r receives:

        rows = sorted((e, rank, t, k) for rank in range(R) for t in range(T)
                      for k, e in enumerate(expert_ids[rank][t]) if e >= 0)
        tokens[r] = [x[rank][t] for e, rank, t, k in rows if e // El == r]  # Then zeros.

    Call it inside `shard_map` on one rank's arrays, or anywhere else on global ones. An overflow
    or an invalid id cannot raise inside a compiled program. It sets `routing.status`, makes
    `combine` give NaN on all R ranks, is logged, and is raised by `group.check()`.

    Args:
      x: `[..., H]` tokens, or a pytree of such arrays. Integer leaves have no gradient.
      expert_ids: `[..., K]` integers in `[-1, num_experts)`. An id of -1 means no expert.
      weights: `[..., K]` floats, by which `combine` multiplies. None means ones.
      group: The ranks that hold the experts: a `Group`, or the name of an axis as for `axis_name`.
      axis_name: The expert axis of the context's mesh, whose `shared_group` is then used. It may be
        a tuple, or one of Flax's logical axis names. By default "expert", or the mesh's only axis.
      num_experts: E, the number of experts, a multiple of the group's size.
      capacity: C, the rows per rank: an int, "worst_case" (enough if no token repeats an id), or a
        `CapacityFactor`.
      on_overflow: "error", or "drop" to trim the busiest experts until the rows fit.
      align: Pads each expert's rows to a multiple of this.
      mode: How this call, and all later ones on its routing, reach other hosts. "low_latency" goes
        straight to each rank. "high_throughput" crosses to each host once, where a rank forwards
        it. "auto" picks by T.
      wire_dtype: `jnp.float8_e4m3fn`, or an `Fp8` with options, quantises the float arrays of `x`
        on the wire. This rank's own rows are rounded alike. Derivatives are not quantised.
      zero_padding: If False, the unused rows after the last expert's are left unwritten.
      token_spec: For global arrays: how the leading axes of `x` are sharded. It must include the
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
    options = DispatchOptions.among(locals())
    request, ids, values = checked_request("dispatch", options, x, expert_ids, weights)
    return request.finish(None, ids, values)


def dispatch_start(
    x: Any,
    expert_ids: jax.Array | np.ndarray,
    weights: jax.Array | np.ndarray | None = None,
    *,
    group: Group | AxisName | None = None,
    axis_name: AxisName | None = None,
    num_experts: int,
    capacity: Capacity,
    on_overflow: Literal["error", "drop"] = "error",
    align: int = 1,
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
    wire_dtype: Any = None,
    zero_padding: bool = True,
    token_spec: jax.sharding.PartitionSpec | None = None,
) -> Pending[tuple[Any, Routing]]:
    """Starts a `dispatch` with the same arguments, so that other work can overlap its transfers.

    Returns:
      A `Pending`, whose `finish()` gives the rows and the `Routing`.
    """
    options = DispatchOptions.among(locals())
    request, ids, values = checked_request("dispatch", options, x, expert_ids, weights)
    return begin(request, [ids, values])


@dataclasses.dataclass(frozen=True)
class Request:
    """The static part of a dispatch. `values` below is `[weights or None, *leaves of x]`."""

    placement: Placement
    scheme: Scheme
    capacity: Capacity
    drop: bool
    wire: fp8.Fp8 | None
    tree: Any  # This is the pytree structure of `x`.

    def rows(self, ids_shape: tuple[int, ...]) -> int:
        """Returns the capacity in rows, given the shape of one rank's expert ids."""
        tokens, top_k = math.prod(ids_shape[:-1]), ids_shape[-1]
        experts, align = self.scheme.local_experts, self.scheme.align
        rows = self.scheme.group.size * tokens * min(top_k, experts)
        if isinstance(self.capacity, CapacityFactor):
            # The factor is read as a decimal, because in binary 1.1 * 10 is just over 11.
            rows = min(rows, math.ceil(Fraction(str(self.capacity.factor)) * tokens * top_k))
        elif not isinstance(self.capacity, str):
            return int(self.capacity)
        return -(-(rows + experts * (align - 1)) // align) * align

    def most_rows(self, ids_shape: tuple[int, ...]) -> int:
        """Returns the most rows that a rank can need, even if tokens repeat an expert id."""
        slots, align = self.scheme.group.size * math.prod(ids_shape), self.scheme.align
        return (slots + self.scheme.local_experts * (align - 1)) // align * align

    def start(self, ids: jax.Array, values: Any) -> stages.Started:
        return cached_jit(self.scheme.group, _dispatch_start, self)(ids, values)

    def finish(self, started: Any, ids: jax.Array, values: Any) -> tuple[Any, Routing]:
        """Finishes what `start` began, or runs the whole dispatch if `started` is None."""
        return cached_jit(self.scheme.group, _dispatch, self)(started, ids, values)


def checked_request(
    where: str,
    options: DispatchOptions,
    x: Any,
    expert_ids: Any,
    weights: Any,
    exclude: Collection[str] = (),
) -> tuple[Request, jax.Array, list[Any]]:
    """Checks the arguments of a dispatch, and returns its request, expert ids and values."""
    options = options.checked(where)
    group, wire = options.group._as_traced(), options.wire_dtype
    # Unwritten rows may hold a NaN or an infinity, which JAX's debug checks would report.
    zero_padding = options.zero_padding or jax.debug_nans.value or jax.debug_infs.value
    scheme = Scheme(group, options.num_experts, options.align, zero_padding, options.mode)
    ids = checks.expert_ids(f"{where}: expert_ids", expert_ids)
    if getattr(x, "shape", ())[:-1] == ids.shape:
        raise ValueError(
            f"{where}: expert_ids must have shape [..., K], got {list(ids.shape)} for x of shape "
            f"{list(x.shape)}: for top-1, pass expert_ids[..., None]"
        )
    leaves, tree = checks.token_leaves(f"{where}: x", x, ids.shape[:-1])
    placement = Placement.for_tokens(where, group, leaves[0], options.token_spec, exclude)
    for size, axes in zip(ids.shape, placement.token_axes or (), strict=False):
        if size % placement.count(axes):
            raise ValueError(
                f"{where}: the leading shape {list(ids.shape[:-1])} must divide into "
                f"{placement.count(axes)} shards over the mesh axes {axes}: pad with tokens whose "
                f"expert id is -1, or shard other axes with token_spec"
            )
    for leaf in leaves:
        shards = placement.count(placement.width_axes(leaf))
        if fp8.is_quantised(wire, leaf) and shards > 1 and leaf.shape[-1] % (shards * fp8.BLOCK):
            raise ValueError(
                f"{where}: with a wire_dtype, each of the {shards} shards of H must be whole "
                f"blocks of {fp8.BLOCK} channels, got H = {leaf.shape[-1]}"
            )
    drop = options.on_overflow == "drop"
    request = Request(placement, scheme, options.capacity, drop, wire, tree)
    return request, ids, [checks.weights(f"{where}: weights", weights, ids), *leaves]


def _with_wide_weights(values: list[Any]) -> list[Any]:
    weights, *leaves = values
    wide = checks.wide_type(*(leaf.dtype for leaf in leaves))
    return [None if weights is None else weights.astype(wide), *leaves]


def _dispatch(request: Request, started: Any, ids: jax.Array, values: Any) -> tuple[Any, Routing]:
    values = _with_wide_weights(values)
    rows, routing = _dispatch_on_mesh(request, started, ids, lax.stop_gradient(values))
    # The dispatch above has no derivative: the tangents are scattered along its plan. The plan is
    # named for checkpoint policies first, or one that saves it would still dispatch again.
    plan = checkpoint_name(routing._plan, ROUTING_NAME)
    primals = [r.handle if isinstance(r, fp8.Fp8Rows) else scatter.name_fp8(r) for r in rows]
    weights, *primals = scatter.with_scattered_tangents(
        request.placement, request.scheme, plan, [routing.weights, *primals], values
    )

    def finished(leaf: Any, primal: jax.Array) -> Any:
        if not isinstance(leaf, fp8.Fp8Rows):
            return scatter.name_others(primal)
        quantised, scales, _ = jax.tree.leaves(leaf)
        return fp8.Fp8Rows(scatter.name_fp8(quantised), scatter.name_others(scales), primal)

    routing = checkpoint_name(dataclasses.replace(routing, weights=weights), ROUTING_NAME)
    return request.tree.unflatten(map(finished, rows, primals)), routing


def _dispatch_on_mesh(
    request: Request, started: Any, ids: Any, values: Any
) -> tuple[list[Any], Routing]:
    placement = request.placement

    def on_rank(started: Any, ids: jax.Array, values: Any) -> Any:
        rows, routing = _dispatch_on_rank(request, started, ids, values)
        return rows, dataclasses.replace(routing, _token_axes=placement.token_axes)

    token_specs, (ranks, *row_specs) = scatter.value_specs(placement, values)
    specs: dict[str, Any] = {field.name: ranks for field in dataclasses.fields(Routing)}
    specs.update(kept=token_specs[0], _scheme=request.scheme, _token_axes=placement.token_axes)
    in_specs = (ranks, token_specs[0], token_specs)
    return placement.run(on_rank, (started, ids, values), in_specs, (row_specs, Routing(**specs)))


def _dispatch_start(request: Request, ids: jax.Array, values: Any) -> stages.Started:
    def on_rank(ids: jax.Array, values: Any) -> stages.Started:
        operands, params = _operands(request, ids, *values)
        return stages.start(dispatch_p, *operands, **params)

    placement, values = request.placement, _with_wide_weights(values)
    token_specs, _ = scatter.value_specs(placement, values)
    return placement.run(on_rank, (ids, values), (token_specs[0], token_specs), placement.ranks())


def _operands(
    request: Request, ids: jax.Array, weights: jax.Array | None, *leaves: jax.Array
) -> tuple[list[jax.Array], dict[str, Any]]:
    """Returns the operands and the parameters of `dispatch_p` on one rank."""
    scheme, wire = request.scheme, request.wire
    ranks, tokens, top_k = scheme.group.size, math.prod(ids.shape[:-1]), ids.shape[-1]
    most_rows = request.most_rows(ids.shape) + scheme.align - 1
    if most_rows > np.iinfo(np.int32).max:
        raise ValueError(
            f"dispatch: rows are counted in int32, but {ranks} ranks x {tokens} tokens x top-"
            f"{top_k} with align={scheme.align} can make {most_rows}: send fewer tokens per call"
        )
    rows = request.rows(ids.shape)
    wide = checks.wide_type(*(leaf.dtype for leaf in leaves))
    scalars = jnp.ones(ids.shape, wide) if weights is None else weights
    scheme.require_fit("dispatch", top_k, leaves, scalars, wire)
    if wire:  # The kernels quantise from float32 or narrower.
        leaves = tuple(x.astype(jnp.float32) if x.dtype == jnp.float64 else x for x in leaves)

    # The plan depends only on the ids, so it does not vary along an axis that only shards H.
    flat_ids = vary(checks.saturate(ids).reshape(tokens, top_k), scheme.group.axes)
    values = [vary(scatter.as_vectors(v), varying_axes(flat_ids)) for v in (scalars, *leaves)]
    params = {"scheme": scheme, "capacity": rows, "drop": request.drop, "wire": wire}
    return [flat_ids, *values], params


def _dispatch_on_rank(
    request: Request, started: stages.Started | None, ids: jax.Array, values: Any
) -> tuple[list[Any], Routing]:
    operands, params = _operands(request, ids, *values)
    plan, (group_sizes, demand, needed, row_weights, *arrays) = split_plan(
        stages.finish(dispatch_p, started, *operands, **params)
    )

    def take_rows(leaf: jax.Array) -> Any:
        rows = arrays.pop(0)
        if not fp8.is_kept(request.wire, leaf):
            return rows.astype(leaf.dtype)
        # The handle is -0, because adding that changes nothing, not even the sign of a zero.
        return fp8.Fp8Rows(rows, arrays.pop(0), jnp.full_like(rows, -0.0, leaf.dtype))

    routing = Routing(
        group_sizes=group_sizes,
        expert_index=plan.expert_index,
        weights=row_weights,
        demand=demand,
        capacity_needed=needed,
        kept=(plan.ids >= 0).reshape(ids.shape),
        status=plan.status,
        _ids=plan.ids,
        _arrivals=plan.arrivals,
        _source_starts=plan.source_starts,
        _scheme=request.scheme,
        _token_axes=None,
    )
    return [take_rows(leaf) for leaf in values[1:]], routing


def _dispatch_types(
    ids: ShapedArray,
    *values: ShapedArray,
    scheme: Scheme,
    capacity: int,
    drop: bool,
    wire: fp8.Fp8 | None,
) -> list[ShapedArray]:
    """Gives the types of the plan, `group_sizes`, `demand`, `capacity_needed`, weights and rows."""
    starts = scheme.layout_words(ids.shape[0]) + scheme.group.size + 1
    plan = [ids.shape, (capacity, 2), (starts,), (capacity,), ()]
    counts = [(scheme.local_experts,), (scheme.local_experts,), ()]
    weights, *leaves = scatter.row_types(values, capacity, True)
    types = [*(array_type(ids, shape) for shape in plan + counts), weights]
    for rows in leaves:
        if fp8.is_kept(wire, rows):
            types.append(array_type(rows, rows.shape, jnp.float8_e4m3fn))
            types.append(array_type(rows, (capacity, fp8.blocks(rows.shape[1])), jnp.float32))
        else:
            types.append(rows)
    return types


dispatch_p = define_exchange("dispatch", _dispatch_types)
