"""Defines `moe`, which runs dispatch, experts and combine in rounds until no token is left."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.varying import vary, varying_axes
from jax_uccl_ep._src.moe.rounds import sum_rounds
from jax_uccl_ep._src.ops.combine import combine
from jax_uccl_ep._src.ops.dispatch import Request, checked_request
from jax_uccl_ep._src.ops.options import Capacity, CapacityFactor, DispatchOptions
from jax_uccl_ep._src.ops.placement import Placement, Spec
from jax_uccl_ep._src.ops.routing import Routing
from jax_uccl_ep._src.runtime.group import Group
from jax_uccl_ep._src.runtime.jit_cache import WeakFunction, cached_jit
from jax_uccl_ep._src.runtime.shared import group_for
from jax_uccl_ep._src.topology.axes import AxisName

ExpertFn = Callable[[Any, Any, Routing], jax.Array]
DEFAULT_CAPACITY = CapacityFactor(1.25)


def moe(
    x: Any,
    expert_ids: jax.Array | np.ndarray,
    weights: jax.Array | np.ndarray | None,
    expert_fn: ExpertFn,
    params: Any,
    *,
    group: Group | AxisName | None = None,
    axis_name: AxisName | None = None,
    num_experts: int,
    capacity: Capacity = DEFAULT_CAPACITY,
    param_specs: Any = None,
    align: int = 1,
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
    wire_dtype: Any = None,
    zero_padding: bool = True,
    token_spec: PartitionSpec | None = None,
) -> jax.Array:
    """Runs each token through its experts and sums the results. It never drops a token.

        y[t] = sum(weights[t][k] * expert(params[expert_ids[t][k]], x[t]) for k in range(K))

    Each round dispatches as many (token, expert) pairs as fit in the capacity, calls `expert_fn`,
    and combines. There are as many rounds as the busiest rank needs, and memory does not grow with
    them. The rounds, and their gradients, are summed in float32 or wider. The result's last bits
    may depend on the number of rounds.

    Args:
      x: `[..., H]` tokens of width H, or a pytree of such arrays.
      expert_ids: `[..., K]` integers, each token's K experts, or -1 for none. An invalid id makes
        the result NaN, and `group.check()` raise.
      weights: `[..., K]` floats. None means ones.
      expert_fn: `expert_fn(local_params, tokens, routing)` takes one rank's `[C, H]` rows to
        `[C, H2]`. It must treat rows independently, and may see a round with none in use. It may
        communicate over other mesh axes. As in `lax.scan`, a function's trace is reused, with what
        it closed over then. Any other callable is traced on each call.
      params: A pytree of arrays that lead with all E experts, or a rank's inside `shard_map`.
      group: The ranks that hold the experts, as for `dispatch`.
      axis_name: As for `dispatch`.
      num_experts: E, the number of experts, a multiple of the group's size.
      capacity: C, the rows per rank, as for `dispatch`. Less saves memory, and more saves rounds.
      param_specs: For global arrays: a `PartitionSpec`, or a prefix of `params` made of them, that
        selects the part that `expert_fn` gets. Each starts with the expert axis. By default it gets
        whole experts. The default `token_spec` leaves out the other axes that these name.
      align: As for `dispatch`.
      mode: As for `dispatch`.
      wire_dtype: As for `dispatch`.
      zero_padding: As for `dispatch`.
      token_spec: As for `dispatch`.

    Returns:
      `[..., H2]` with the leading shape of `x`, sharded as `token_spec`.

    Example:
      >>> def scale(factors, tokens, routing):
      ...     return tokens * factors[routing.expert_index, None]
      >>> with Group(jax.make_mesh((2,), ("expert",)), "expert") as group:
      ...     x, ids, factors = jnp.ones((4, 1)), jnp.ones((4, 1), int), jnp.array([2.0, 3.0])
      ...     y = moe(x, ids, None, scale, factors, group=group, num_experts=2, capacity=1)
      >>> y.tolist()
      [[3.0], [3.0], [3.0], [3.0]]
    """
    group = group_for("moe", group, axis_name)
    options = DispatchOptions.among(locals(), on_overflow="drop")
    if not callable(expert_fn):
        raise TypeError(f"moe: expert_fn must be callable, got {type(expert_fn).__name__}")
    specs = _checked_specs(group, param_specs, params)
    inside_experts = {a for spec in specs for axes in spec.axes[1:] for a in axes}
    request, ids, values = checked_request("moe", options, x, expert_ids, weights, inside_experts)
    if request.placement.token_axes is None and param_specs is not None:
        raise ValueError(
            f"moe: param_specs is for global arrays, so inside shard_map it must be None, "
            f"got {param_specs}"
        )
    params = _checked_params(request, specs, params)
    if not _is_plain(expert_fn):  # A module may have changed since it was last traced.
        expert_fn = functools.partial(expert_fn)
    weak = WeakFunction(expert_fn)
    return cached_jit(group, _moe, request, weak, specs, uses=(weak,))(ids, values, params)


def _is_plain(function: Any) -> bool:
    return inspect.isfunction(function.func if type(function) is functools.partial else function)


def _checked_specs(group: Group, param_specs: Any, params: Any) -> tuple[Spec, ...]:
    """Returns one spec for each leaf of `params`."""
    given = PartitionSpec(group.axes) if param_specs is None else param_specs
    try:
        leaves = jax.tree.leaves(jax.tree.broadcast(given, params))
    except ValueError as error:
        raise ValueError(f"moe: param_specs must be a prefix of params: {error}") from None
    if len(leaves) != len(jax.tree.leaves(params)) or not all(
        isinstance(leaf, PartitionSpec) for leaf in leaves
    ):
        raise TypeError(f"moe: param_specs must be made of PartitionSpecs, got {param_specs!r}")
    specs = tuple(Spec(tuple(map(checks.axis_names, leaf.partitions))) for leaf in leaves)
    for leaf, spec in zip(leaves, specs, strict=True):
        names = sum(spec.axes, ())
        if spec.axes[:1] != (group.axes,):
            raise ValueError(
                f"moe: each of param_specs must start with the expert axes {group.axes}, got {leaf}"
            )
        if len(set(names)) < len(names) or not set(names) <= set(group.mesh.axis_names):
            raise ValueError(
                f"moe: each of param_specs must name distinct axes among {group.mesh.axis_names}, "
                f"got {leaf}"
            )
    return specs


def _checked_params(request: Request, specs: tuple[Spec, ...], params: Any) -> Any:
    placement, scheme = request.placement, request.scheme
    per_rank = placement.token_axes is None
    experts = scheme.local_experts if per_rank else scheme.num_experts
    named, structure = jax.tree.flatten_with_path(params)
    leaves = []
    for (path, value), spec in zip(named, specs, strict=True):
        name = f"moe: params{jax.tree_util.keystr(path)}"
        leaves.append(leaf := checks.array(name, value))
        if leaf.shape[:1] != (experts,):
            whose = "this rank's" if per_rank else "all"
            raise ValueError(
                f"{name} must lead with {whose} {experts} experts, got shape {list(leaf.shape)}"
            )
        shards = [placement.count(axes) for axes in spec.axes[1:]]
        if len(shards) >= leaf.ndim or any(map(int.__mod__, leaf.shape[1:], shards)):
            raise ValueError(
                f"{name} of shape {list(leaf.shape)} cannot be cut as "
                f"{spec.partition(placement.mesh.axis_names)}"
            )
    return jax.tree.unflatten(structure, leaves)


def _moe(
    request: Request,
    expert_fn: ExpertFn,
    specs: tuple[Spec, ...],
    ids: jax.Array,
    values: list[Any],
    params: Any,
) -> jax.Array:
    placement = request.placement
    if placement.token_axes is None:
        return _on_rank(request, expert_fn, ids, values, params)

    def on_rank(*arguments: Any) -> jax.Array:
        y = _on_rank(request, expert_fn, *arguments)
        if stray := varying_axes(y).intersection(placement.free_axes) - set(placement.shard_axes):
            raise ValueError(
                f"moe: the result of expert_fn differs along {tuple(sorted(stray))}, where the "
                f"tokens do not: lax.psum it over those axes, or put them in token_spec"
            )
        return y

    tokens = placement.tokens(ids.ndim - 1)
    in_specs = (tokens, tokens, jax.tree.unflatten(jax.tree.structure(params), specs))
    return placement.run(on_rank, (ids, values, params), in_specs, tokens)


def _on_rank(
    request: Request, expert_fn: ExpertFn, ids: jax.Array, values: list[Any], params: Any
) -> jax.Array:
    group = request.scheme.group
    ids = vary(checks.saturate(ids), group.axes)
    # The transpose of `vary` is a psum of the whole gradient, so it is kept outside the rounds.
    axes = varying_axes(ids).union(*map(varying_axes, jax.tree.leaves(values)))
    values, params = jax.tree.map(lambda leaf: vary(leaf, axes), (values, params))

    def one_round(ids: jax.Array, arguments: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        (values, params), here = arguments, Placement.per_rank()
        with jax.named_scope("dispatch"):
            tokens, routing = dataclasses.replace(request, placement=here).finish(None, ids, values)
        with jax.named_scope("experts"):
            out = _checked_result(expert_fn(params, tokens, routing), routing)
        with jax.named_scope("combine"):
            y = combine(out, routing)
        # An overflowing rank handles a full capacity of rows in each round.
        further = jnp.maximum(routing.capacity_needed - 1, 0) // max(len(routing.expert_index), 1)
        return jnp.where(routing.kept, -1, ids), further, y

    if request.rows(ids.shape) >= request.most_rows(ids.shape):
        return one_round(ids, (values, params))[2]
    return sum_rounds(one_round, ids, (values, params), group.axes)


def _checked_result(out: Any, routing: Routing) -> jax.Array:
    rows = checks.float_array("moe: the result of expert_fn", out)
    if rows.shape[:-1] != routing.expert_index.shape:
        raise ValueError(
            f"moe: the result of expert_fn must have shape [{len(routing.expert_index)}, H2], one "
            f"row for each of its tokens, got {list(rows.shape)}"
        )
    return rows
