"""Gives a program its shared groups: names them as it is compiled, and connects them as it starts.

JAX traces and lowers a program without its devices, and reuses the result on any mesh of that
shape. So a call on a shared group is lowered with a placeholder, which names only the mesh's shape
and the axes. Compilation is the first step that knows the devices, and there the placeholder
becomes the key of the group on those devices. That precedes the look-up in the persistent cache.

Nothing is connected until the program is launched. Processes may trace and compile what they like,
but JAX has all of a mesh's processes launch a program, so that is where set-up can be collective.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import AxisType, Mesh

from jax_uccl_ep._src.core import compat
from jax_uccl_ep._src.core.errors import CommunicationError
from jax_uccl_ep._src.hlo import sites
from jax_uccl_ep._src.runtime import shared_options
from jax_uccl_ep._src.runtime.group import Group
from jax_uccl_ep._src.runtime.settings import SHARED_NAME
from jax_uccl_ep._src.topology.ranks import Ranks

connected: dict[str, Group] = {}  # By key.
_connecting: dict[str, threading.Lock] = {}  # By key.
_placeholders: dict[str, Ranks] = {}
# JAX finds a compiled program by the identity of its module, so each copy is made only once.
_copies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def placeholder(ranks: Ranks) -> str:
    """Returns what stands in a lowered program for the shared group on any mesh of this shape."""
    _intercept()
    abstract = Ranks(ranks.mesh.abstract_mesh, ranks.axes)
    _placeholders[key := abstract.key(SHARED_NAME)] = abstract
    return key


@dataclasses.dataclass(frozen=True)
class _Connect(compat.BeforeLaunch):
    """Connects one shared group, unless it is connected. An executable holds one for each."""

    ranks: Ranks
    key: str

    def __call__(self) -> None:
        # Another thread holds the lock only for its own set-up, in which each wait has a deadline.
        with _connecting.setdefault(self.key, threading.Lock()):
            if self.key in connected:
                return
            with compat.outside_transforms():
                options = shared_options.current()
                group = Group(self.ranks.mesh, self.ranks.axes, name=SHARED_NAME, **options)
            if not group._backend.scratch_suffices(group._layout):
                group.close()
                raise CommunicationError(
                    f"the hosts of {group} have such different numbers of ranks that its programs "
                    f"have too little scratch memory: pass ranks_per_host=8 to "
                    f"configure_shared_groups, or use a Group"
                )
            connected[self.key] = group

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Lets a serialised executable connect, in a process that has traced nothing."""
        vars(self).update(state)
        _intercept()


def _bind(module: ir.Module, devices: Sequence[Any]) -> tuple[ir.Module, list[_Connect]]:
    """Returns `module` with the keys of the groups on `devices`, and what connects those groups."""
    if (known := _copies.get(module, {}).get(devices)) is not None:
        return known
    bytecode, steps = mlir.module_to_bytecode(module), []
    for mark, abstract in sorted(_placeholders.copy().items()):  # All processes use this order.
        shape, names = abstract.mesh.axis_sizes, abstract.mesh.axis_names
        if mark.encode() in bytecode and abstract.mesh.size == len(devices):
            mesh = Mesh(np.reshape(np.array(devices), shape), names, (AxisType.Auto,) * len(names))
            ranks = Ranks(mesh, abstract.axes)
            steps.append(_Connect(ranks, ranks.key(SHARED_NAME)))
            # A key is as long as its placeholder, so the bytecode's offsets stay valid.
            bytecode = bytecode.replace(mark.encode(), steps[-1].key.encode())
    if not steps:
        return module, []
    sites.register_pass(devices[0])
    bound = ir.Module.parse(bytecode, context=module.context), steps
    return _copies.setdefault(module, {}).setdefault(devices, bound)


@functools.cache
def _intercept() -> None:
    compat.intercept_compilation(_bind)
