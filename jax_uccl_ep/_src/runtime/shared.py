"""Shared groups, which code that has only a mesh can ask for from anywhere, even while tracing."""

import collections
import contextlib
import os
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh

from jax_uccl_ep._src.core import compat, environment
from jax_uccl_ep._src.runtime import late_binding, shared_options
from jax_uccl_ep._src.runtime.group import Group, require_open
from jax_uccl_ep._src.runtime.settings import SHARED_NAME
from jax_uccl_ep._src.topology.axes import AxisName, context_mesh, expert_axes

_TOTALS = ("calls", "commands", "bytes_direct", "bytes_network", "bytes_held")

_groups: dict[tuple[Mesh | AbstractMesh, tuple[str, ...]], "SharedGroup"] = {}


def shared_group(mesh: Mesh | AbstractMesh | None = None, axis: AxisName | None = None) -> Group:
    """Returns this process's shared group for a mesh and axis. It may be called while tracing.

    Asking for the group connects nothing, and neither does compiling. It connects when the first
    program that uses it is launched, on that program's devices. That launch waits for the other
    processes to make theirs, and raises any error of the set-up. On an abstract mesh, methods such
    as `check()` cover every mesh of that shape on which a program has run. On a concrete
    mesh they cover only the programs that ran on its devices.

    `close()` frees the group until the next such launch, so all processes must close it or none.

    Args:
      mesh: A `Mesh` or an `AbstractMesh`. By default that of the enclosing `shard_map`,
        `jax.set_mesh` or `with mesh:`.
      axis: The name of the expert axis, or a tuple of names from major to minor. A name may be one
        of Flax's logical axis names. By default "expert", or the mesh's only axis.

    Example:
      >>> mesh = jax.make_mesh((2,), ("expert",))
      >>> with jax.set_mesh(mesh):
      ...     x, ids = jnp.array([[1.0], [2.0]]), jnp.array([[1], [0]])
      ...     tokens, _ = dispatch(x, ids, axis_name="expert", num_experts=2, capacity=1)
      >>> with shared_group(mesh, "expert") as group:
      ...     group.check()
      ...     group.stats()["calls"]
      2
    """
    return _shared_group("shared_group", mesh, axis)


def configure_shared_groups(**options: Any) -> None:
    """Sets the options of this process's shared groups. Call it before any of them connects.

    It takes the keyword arguments of `Group`, except `name` and `connect`. They add to those of
    earlier calls, and None restores an option's default. They take precedence over the
    `JAX_UCCL_EP_SHARED_*` variables.

    Example:
      >>> configure_shared_groups(transport="tcp", timeout=60)
      >>> configure_shared_groups(transport=None, timeout=None)
    """
    where, before = "configure_shared_groups", shared_options.current()
    configured = shared_options.configured | options
    shared_options.check(where, before | configured)
    configured = {name: value for name, value in configured.items() if value is not None}
    if configured == shared_options.configured:
        return
    if late_binding.connected:
        raise ValueError(
            f"{where}: {next(iter(late_binding.connected.values()))} is already connected with "
            f"other options: configure it before its first program runs, or close it"
        )
    groups, given = list(_groups.values()), environment.shared_options() | configured
    for group in groups:  # If one of them refuses the options, none may have changed.
        Group(group.mesh, group.axes, connect=False, **given)
    shared_options.configured = configured
    for group in groups:
        group._plan(group.mesh, group.axes)
    if _groups:  # The options shape the programs, so functions must be traced again.
        jax.clear_caches()


def group_for(where: str, group: Any, axis_name: Any = None) -> Group:
    """Returns the open group that a call's `group` and `axis_name` arguments stand for."""
    if isinstance(group, Group):
        if axis_name is not None and expert_axes(where, group.mesh, axis_name) != group.axes:
            raise ValueError(f"{where}: axis_name is {axis_name!r}, but the group is {group}")
        return require_open(where, group)
    if not isinstance(group, str | tuple | list | None):
        raise TypeError(
            f"{where}: group must be a Group or the name of an axis, got {type(group).__name__}"
        )
    if group is not None and axis_name is not None:
        raise TypeError(f"{where}: name the expert axis in group or in axis_name, but not in both")
    return _shared_group(where, None, axis_name if group is None else group)


def _shared_group(where: str, mesh: Any, axis: Any) -> Group:
    mesh = context_mesh(where) if mesh is None else mesh
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(
            f"{where}: mesh must be a Mesh or an AbstractMesh, got {type(mesh).__name__}"
        )
    if mesh.manual_axes:  # A group outlives the shard_map in which it is asked for.
        kinds = (AxisType.Auto if kind == AxisType.Manual else kind for kind in mesh.axis_types)
        mesh = mesh.update(axis_types=tuple(kinds))
    key = mesh, expert_axes(where, mesh, axis)
    return _groups.get(key) or _groups.setdefault(key, SharedGroup(*key))


class SharedGroup(Group):
    """Traces as a group that is not connected, and stands for those that its programs connect."""

    def __init__(self, mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> None:
        self._unchecked: list[Group] = []  # These were closed with no chance to raise an error.
        self._plan(mesh, axes)

    def _plan(self, mesh: Mesh | AbstractMesh, axes: tuple[str, ...]) -> None:
        super().__init__(mesh, axes, name=SHARED_NAME, connect=False, **shared_options.current())
        self._key = late_binding.placeholder(self._ranks)
        self._scratch_layout = self._backend.scratch_layout_for_any_hosts()

    def _as_traced(self) -> Group:
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.shape_tuple != self.mesh.shape_tuple:
            return self
        return _shared_group("shared_group", mesh, self.axes)

    def _connected(self) -> list[Group]:
        groups = self._connected_on_any_devices()
        return [g for g in groups if self._ranks.is_abstract or g._key == self._settings.key]

    def _connected_on_any_devices(self) -> list[Group]:
        groups, shape = list(late_binding.connected.values()), self.mesh.shape_tuple
        return [g for g in groups if (g.mesh.shape_tuple, g.axes) == (shape, self.axes)]

    def _note_fault(self, fault: list[int]) -> None:
        # A callback is not told its mesh, so the group of every mesh of this shape gets the fault.
        for group in self._connected_on_any_devices():
            group._note_fault(fault)

    @property
    def buffer_bytes(self) -> int:
        return max((g.buffer_bytes for g in self._connected()), default=self._layout.buffer_bytes)

    def describe(self) -> str:
        return "\n".join(group.describe() for group in self._connected()) or super().describe()

    def stats(self) -> dict[str, int]:
        kinds = ("bytes_to_rank", "wait_ns_for_rank")
        by_rank = [f"{kind}_{rank}" for kind in kinds for rank in range(self.size)]
        totals = collections.Counter(dict.fromkeys([*_TOTALS, *by_rank], 0))
        for group in self._connected():
            totals.update(group.stats())
        return dict(totals)

    def flight_record(self) -> str:
        records = [group.flight_record() for group in self._connected()]
        return "\n".join(records or [f"{self!r} is not connected"])

    def trace(self, path: str | os.PathLike[str]) -> Any:
        if len(groups := self._connected()) != 1:
            raise ValueError(
                f"Group.trace: a program must have run on one mesh of {self!r}, but {len(groups)} "
                f"are connected"
            )
        return groups[0].trace(path)

    def check(self) -> None:
        super().check()  # This refuses to run while tracing.
        while self._unchecked:
            self._unchecked.pop().close()
        for group in self._connected():
            group.check()

    def close(self) -> None:
        self.__exit__(None, None, None)

    def __exit__(self, *failure: Any) -> None:
        groups = [*self._unchecked, *self._connected()]
        # An exception is never replaced, so the groups keep their errors for check() or close().
        self._unchecked = [] if failure[1] is None else groups
        with contextlib.ExitStack() as closing:  # These run last to first, whatever is raised.
            closing.callback(compat.forget_fast_launches)  # A later launch must connect again.
            for group in self._connected():
                closing.callback(late_binding.connected.pop, group._key, None)
            for group in groups:
                closing.callback(group.__exit__, *failure)
