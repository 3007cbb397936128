"""Finds the mesh of the caller's context, and the mesh axes that a name stands for."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from jax_uccl_ep._src.core import checks, compat

AxisName = str | tuple[str, ...]

_USUAL_EXPERT_AXIS = "expert"


def context_mesh(where: str) -> Mesh | AbstractMesh:
    """Returns the mesh of the enclosing `shard_map`, `jax.set_mesh` or `with mesh:`.

    While tracing, the first two give an abstract mesh, because JAX reuses a trace on other devices.
    """
    mesh: Mesh | AbstractMesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = compat.entered_mesh()
    elif not compat.is_tracing() and (concrete := jax.sharding.get_mesh()).abstract_mesh == mesh:
        mesh = concrete
    if mesh.empty:
        raise ValueError(
            f"{where}: there is no mesh in which to look for the expert axis: call it inside "
            f"shard_map or under jax.set_mesh, or name the mesh with shared_group(mesh, axis)"
        )
    return mesh


def mesh_axes(
    mesh: Mesh | AbstractMesh, names: Any, taken: Collection[str] = ()
) -> tuple[str, ...]:
    """Returns `names` as a tuple, with each of Flax's logical axis names replaced by its mesh axes.

    As in Flax, a name gets the first of its rules in force that needs no axis in `taken`, and no
    axes if there is none. A name that the mesh has, or that has no rule, stays as it is.
    """
    axes: list[str] = []
    for name in checks.axis_names(names):
        rules = [] if name in mesh.axis_names else list(_logical_rules(name))
        free = (rule for rule in rules if {*taken, *axes}.isdisjoint(rule))
        axes += next(free, ()) if rules else [name]
    return tuple(axes)


def expert_axes(where: str, mesh: Mesh | AbstractMesh, names: Any) -> tuple[str, ...]:
    """Returns the mesh axes that `names` stands for. None stands for "expert", or the only axis."""
    if names is None:
        if len(mesh.axis_names) > 1 and _USUAL_EXPERT_AXIS not in mesh.axis_names:
            raise ValueError(
                f"{where}: the mesh {mesh.axis_names} has no axis {_USUAL_EXPERT_AXIS!r}, so name "
                f"the expert axis, or pass a group"
            )
        names = _USUAL_EXPERT_AXIS if len(mesh.axis_names) > 1 else mesh.axis_names
    if not all(isinstance(name, str) for name in checks.axis_names(names)):
        raise TypeError(
            f"{where}: the expert axis must be a name or a tuple of them, got {names!r}"
        )
    axes = mesh_axes(mesh, names)
    if not axes or len(set(axes)) < len(axes) or not set(axes) <= set(mesh.axis_names):
        meaning = "" if axes == checks.axis_names(names) else f", which Flax's rules map to {axes}"
        raise ValueError(
            f"{where}: the expert axis must name distinct axes of the mesh {mesh.axis_names}, "
            f"directly or by Flax's logical axis rules, got {names!r}{meaning}"
        )
    return axes


def _logical_rules(name: str) -> Iterator[tuple[str, ...]]:
    # Linen and NNX keep their rules in this module. Until it is imported there can be none.
    if (spmd := sys.modules.get("flax.core.spmd")) is not None:
        for logical, axes in spmd.get_logical_axis_rules() or ():
            if logical == name:
                yield checks.axis_names(axes)
