"""Runs a per-rank function on the mesh, whether the caller is inside `shard_map` or not.

Kernels see one device's arrays. So under plain `jit`, or a `shard_map` that leaves some axes
automatic, a call is wrapped in its own `shard_map` over the axes that are not yet manual.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jax_uccl_ep._src.core import checks, compat
from jax_uccl_ep._src.core.recompute import recompute
from jax_uccl_ep._src.core.varying import vary, varying_axes
from jax_uccl_ep._src.ops.routing import Routing
from jax_uccl_ep._src.runtime.group import Group, require_open

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Spec:
    """The sharding of one array: a `PartitionSpec` that can be narrowed to some mesh axes.

    Attributes:
      axes: The mesh axes that shard each axis of the array.
      stacked: Whether the global array stacks the ranks' arrays along an extra leading axis.
      reduced: The mesh axes along which the array is replicated, and its gradient is not summed.
    """

    axes: tuple[Axes, ...] = ()
    stacked: bool = False
    reduced: frozenset[str] = frozenset()

    @classmethod
    def of(cls, array: jax.Array) -> Self:
        """Returns the sharding of `array` over the Explicit mesh axes."""
        entries = tuple(jax.typeof(array).sharding.spec.partitions)
        return cls(tuple(map(checks.axis_names, entries + (None,) * (array.ndim - len(entries)))))

    def partition(self, among: Sequence[str]) -> PartitionSpec:
        """Returns the `PartitionSpec` that uses only the mesh axes in `among`."""
        entries = (tuple(a for a in axes if a in among) or None for axes in self.axes)
        return PartitionSpec(*entries, reduced=self.reduced.intersection(among))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where on the mesh a call is made, and how its tokens are sharded. It is hashable.

    Attributes:
      mesh: A `Mesh`, or the `AbstractMesh` of the context.
      token_axes: The mesh axes that shard each leading axis of the tokens. It is None inside a
        `shard_map` over the expert axes, where the caller's arrays are already per rank.
      check_vma: The setting of the enclosing `shard_map`, or True if there is none.
      vmapped: The Explicit mesh axes that shard an enclosing `vmap`'s batch. They are recorded
        because a derivative may be traced after that `vmap` has ended.
    """

    mesh: Any
    token_axes: tuple[Axes, ...] | None
    check_vma: bool
    vmapped: frozenset[str]

    @classmethod
    def per_rank(cls) -> Self:
        """Returns the placement of a call, in the current context, on one rank's arrays."""
        mesh = jax.sharding.get_abstract_mesh()
        # An inner shard_map must have the outer one's check_vma, or gradients are wrong.
        checked = not mesh.manual_axes or bool(varying_axes(lax.axis_index(mesh.manual_axes)))
        return cls(mesh, None, checked, compat.explicitly_vmapped_axes())

    @staticmethod
    def for_tokens(
        where: str, group: Group, x: jax.Array, token_spec: Any, exclude: Collection[str] = ()
    ) -> "Placement":
        """Returns the placement that `dispatch` chooses for the tokens `x` and its `token_spec`.

        By default tokens are not sharded over the mesh axes in `exclude`. The shards need not
        divide `x` evenly. Errors start with `where`.
        """
        here, per_rank = _context(where, group)
        if per_rank:
            if token_spec is not None:
                raise ValueError(
                    f"{where}: token_spec is for global arrays, so inside shard_map it must be "
                    f"None, got {token_spec}"
                )
            return here
        if not (leading := x.ndim - 1):
            raise ValueError(f"{where}: a global x must have shape [T, ..., H], got {[*x.shape]}")
        if token_spec is None:
            axes = _default_token_axes(here, group, x, exclude)
        else:
            axes = _checked_token_axes(where, here, group, token_spec, leading)
        return dataclasses.replace(here, token_axes=axes + ((),) * (leading - len(axes)))

    @property
    def free_axes(self) -> Axes:
        """The mesh axes that `run` makes manual."""
        taken = self.vmapped.union(self.mesh.manual_axes)
        return tuple(a for a in self.mesh.axis_names if a not in taken)

    @property
    def shard_axes(self) -> Axes:
        return sum(self.token_axes or (), ())

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The shape that precedes a rank's own: `(shards,)` on global arrays, or else `()`."""
        return () if self.token_axes is None else (self.count(self.shard_axes),)

    def count(self, axes: Axes) -> int:
        """Returns the number of shards that these mesh axes make."""
        return math.prod(self.mesh.shape[a] for a in axes)

    def width_axes(self, array: jax.Array) -> Axes:
        """Returns the mesh axes that shard the last axis of `array`, and do not shard tokens."""
        return tuple(a for a in Spec.of(array).axes[-1] if a not in self.shard_axes)

    def tokens(self, leading: int, width: Axes = ()) -> Spec:
        """Returns the spec of an array with `leading` token axes, and a last one over `width`."""
        return Spec((*(self.token_axes or ((),) * leading), width))

    def ranks(self, *axes: Axes) -> Spec:
        """Returns the spec of an array that each rank has its own of, sharded over `axes`."""
        return Spec(axes) if self.token_axes is None else Spec((self.shard_axes, *axes), True)

    def reshard(self, spec: Spec, array: jax.Array) -> jax.Array:
        """Reshards `array` to `spec` over the Explicit mesh axes."""
        if not self.mesh.explicit_axes:
            return array
        wanted = spec.partition(self.mesh.explicit_axes)
        return jax.sharding.reshard(array, NamedSharding(self.mesh, wanted))

    def _keeping_reduced(self, spec: Spec, array: jax.Array) -> Spec:
        """Adds the axes that shard the tokens and for which `array` is marked `reduced`."""
        if self.free_axes != self.mesh.axis_names:  # JAX needs one shard_map over the whole mesh.
            return spec
        marked = jax.typeof(array).sharding.spec.reduced.intersection(self.shard_axes)
        return dataclasses.replace(spec, reduced=marked.difference(*spec.axes))

    def run(self, function: Callable[..., Any], args: Any, in_specs: Any, out_specs: Any) -> Any:
        """Calls `function` on each device's part of `args`, as `shard_map` does with its specs.

        An argument that is `reduced` along axes that shard the tokens arrives varying along them,
        and its gradient stays unreduced.
        """
        if not self.free_axes:
            return function(*args)

        def each(change: Callable[[Spec, jax.Array], Any], specs: Any, tree: Any) -> Any:
            return jax.tree.map(change, jax.tree.broadcast(specs, tree), tree)

        in_specs = each(self._keeping_reduced, in_specs, args)

        def on_device(*parts: Any) -> Any:
            parts = each(lambda spec, a: vary(a, spec.reduced), in_specs, parts)
            parts = each(lambda spec, a: a[0] if spec.stacked else a, in_specs, parts)
            return each(lambda spec, a: a[None] if spec.stacked else a, out_specs, function(*parts))

        def empty_part(spec: Spec, array: jax.Array) -> jax.Array:
            axes = spec.axes + ((),) * (array.ndim - len(spec.axes))
            shape = [size // self.count(a) for size, a in zip(array.shape, axes, strict=True)]
            return jnp.zeros(shape, array.dtype)

        # JAX cannot lower the residuals of a nested shard_map. `checkpoint` removes them, and
        # `recompute` keeps an outer checkpoint policy from adding new ones.
        nested = self.mesh.manual_axes and self.check_vma
        if nested:
            on_device = jax.checkpoint(on_device, prevent_cse=False)
        shard_map = functools.partial(
            jax.shard_map,
            mesh=self.mesh,
            out_specs=jax.tree.map(lambda spec: spec.partition(self.free_axes), out_specs),
            axis_names=frozenset(self.free_axes),
            check_vma=self.check_vma,
        )
        if not any(leaf.size for leaf in jax.tree.leaves(args)):
            # XLA cannot compile a shard_map whose operands are all empty.
            return shard_map(lambda: on_device(*each(empty_part, in_specs, args)), in_specs=())()
        partitions = jax.tree.map(lambda spec: spec.partition(self.free_axes), in_specs)
        sharded = each(self.reshard, in_specs, args)
        mapped = shard_map(on_device, in_specs=partitions)
        return recompute(mapped, *sharded) if nested else mapped(*sharded)


def _context(where: str, group: Group) -> tuple[Placement, bool]:
    """Returns a placement with no token axes yet, and whether the expert axes are manual."""
    here = Placement.per_rank()
    if here.mesh.empty:
        return dataclasses.replace(here, mesh=group.mesh), False
    if here.mesh.shape_tuple != group.mesh.shape_tuple:
        raise ValueError(
            f"{where}: expected the group's mesh {dict(group.mesh.shape)}, but is called under "
            f"the mesh {dict(here.mesh.shape)}"
        )
    manual = [a for a in group.axes if a in here.mesh.manual_axes]
    if 0 < len(manual) < len(group.axes):
        raise ValueError(
            f"{where}: shard_map must make all of the expert axes {group.axes} manual or none, "
            f"got only {tuple(manual)}"
        )
    return here, bool(manual)


def _default_token_axes(
    here: Placement, group: Group, x: jax.Array, exclude: Collection[str]
) -> tuple[Axes, ...]:
    *own, width = Spec.of(x).axes
    if set(group.axes) <= set(sum(own, ())):
        return tuple(own)
    taken = compat.spmd_vmapped_axes().union(width, exclude).difference(group.axes)
    return (tuple(a for a in here.free_axes if a not in taken),)


def _checked_token_axes(
    where: str, here: Placement, group: Group, token_spec: Any, leading: int
) -> tuple[Axes, ...]:
    if not isinstance(token_spec, PartitionSpec):
        raise TypeError(f"{where}: token_spec must be a PartitionSpec, got {token_spec!r}")
    axes = tuple(map(checks.axis_names, token_spec.partitions))
    names = sum(axes, ())
    if any(axes[leading:]):
        problem = f"may shard only the {leading} leading axes of x"
    elif len(set(names)) < len(names) or not set(names) <= set(here.free_axes):
        problem = f"must name distinct axes among {here.free_axes}"
    elif not set(group.axes) <= set(names):
        problem = f"must include the expert axes {group.axes}"
    else:
        return axes[:leading]
    raise ValueError(f"{where}: token_spec {problem}, got {token_spec}")


def place_routing(where: str, routing: Routing) -> Placement:
    here, per_rank = _context(where, routing._scheme.group)
    if not per_rank:
        if routing._token_axes is None:
            raise ValueError(
                f"{where}: this Routing was made inside shard_map, so it must be used inside one"
            )
        here = dataclasses.replace(here, token_axes=routing._token_axes)
    if routing.status.shape != here.stack_shape:
        raise ValueError(
            f"{where}: expected the Routing of one dispatch, whose status has shape "
            f"{list(here.stack_shape)} here, got {list(routing.status.shape)}: index away any axes "
            f"that were added to its leaves"
        )
    return here


def place_open_routing(where: str, routing: Any) -> Placement:
    """Acts as `place_routing` for an exchange, which needs a real routing of an open group."""
    if not isinstance(routing, Routing):
        raise TypeError(
            f"{where}: routing must be the Routing that dispatch returned, "
            f"got {type(routing).__name__}"
        )
    require_open(where, routing._scheme.group)
    return place_routing(where, routing)


def place_finish(group: Group, started: Placement) -> Placement:
    """Returns the placement of a finish, which may be in a different `jit` than its start."""
    require_open("Pending.finish", group)
    here, per_rank = _context("Pending.finish", group)
    if per_rank != (started.token_axes is None):
        side = "inside" if started.token_axes is None else "outside"
        raise ValueError(f"Pending.finish: it was started {side} shard_map, so must be finished so")
    return dataclasses.replace(here, token_axes=started.token_axes)


def require_rows(where: str, rows: jax.Array, routing: Routing) -> None:
    if rows.shape[:-1] != routing.expert_index.shape:
        expected = ", ".join(map(str, routing.expert_index.shape))
        raise ValueError(
            f"{where} must have shape [{expected}, H], like the rows that dispatch returned, "
            f"got {list(rows.shape)}"
        )
