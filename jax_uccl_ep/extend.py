"""Tools for authors of layers. `jax_uccl_ep.flax` is built on these and the main API alone.

A layer checks its arguments with `checks` and `DispatchOptions`. It finds out whether it was given
global or per-rank arrays with `Placement.for_tokens`, and calls its per-rank function through
`Placement.run`. `cached_jit` compiles that without keeping the group alive once it is closed.
`group_for` turns its `group` and `axis_name` into a group, and `mesh_axes` its logical axis names
into the mesh's.
If `unused_rows_are_free`, a worst-case capacity with `grouped_swiglu` costs only memory.
"""

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.agreement import first_proposal
from jax_uccl_ep._src.core.compat import spmd_vmapped_axes
from jax_uccl_ep._src.core.inference import unless_differentiated
from jax_uccl_ep._src.core.varying import vary, varying_axes
from jax_uccl_ep._src.matmul.grouped_swiglu import grouped_swiglu, unused_rows_are_free
from jax_uccl_ep._src.ops.options import Capacity, DispatchOptions
from jax_uccl_ep._src.ops.placement import Placement, Spec
from jax_uccl_ep._src.runtime.group import require_open
from jax_uccl_ep._src.runtime.jit_cache import WeakFunction, cached_jit
from jax_uccl_ep._src.runtime.shared import group_for
from jax_uccl_ep._src.topology.axes import mesh_axes

__all__ = [
    "Capacity",
    "DispatchOptions",
    "Placement",
    "Spec",
    "WeakFunction",
    "cached_jit",
    "checks",
    "first_proposal",
    "group_for",
    "grouped_swiglu",
    "mesh_axes",
    "require_open",
    "spmd_vmapped_axes",
    "unless_differentiated",
    "unused_rows_are_free",
    "vary",
    "varying_axes",
]
