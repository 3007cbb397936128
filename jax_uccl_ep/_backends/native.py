"""Calls to the FFI handlers. xla_ffi/handlers.cc gives the operands and results of each."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_uccl_ep import _sites
from jax_uccl_ep._extension import native
from jax_uccl_ep._group import Group
from jax_uccl_ep._placement import varying_axes
from jax_uccl_ep._routing import Scheme

_PREFIX = "jax_uccl_ep."

for _name, _handler in native.cpu_handlers().items():
    jax.ffi.register_ffi_target(_PREFIX + _name, _handler, platform="cpu")


def call(
    name: str,
    scheme: Scheme,
    operands: Sequence[jax.Array],
    result_types: Sequence[Any],
    *,
    capacity: int | None = None,
    drop: bool = False,
    scalars: bool = False,
    scales: int = 0,
) -> Sequence[jax.Array]:
    """At most one of `drop`, `scalars` and `scales` applies to an operation."""
    del capacity  # The handler reads it off the results.
    group = scheme.group
    results = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in result_types]
    if name == "dispatch":
        words = group._layout.dispatch_scratch_words(operands[0].size, scheme.num_experts)
        results.append(jax.ShapeDtypeStruct((words,), np.int32))
    # The primitive has settled the results' types. `ffi_call` only wants its operands alike.
    alike = [
        lax.pcast(
            x, tuple(a for a in group.mesh.axis_names if a not in varying_axes(x)), to="varying"
        )
        for x in (group._ranks.position(), *operands)
    ]
    return jax.ffi.ffi_call(_PREFIX + name, results)(
        *alike,
        group=group._key,
        site=_sites.PLACEHOLDER,
        experts=np.int32(scheme.num_experts),
        align=np.int32(scheme.align),
        zero_padding=scheme.zero_padding,
        option=np.int32(drop or scalars or scales),
    )[: len(result_types)]


def report(group: Group, fault: jax.Array) -> jax.Array:
    """Hands a routing fault to the group, and returns its status."""
    status = jax.ShapeDtypeStruct((), np.int32)
    return jax.ffi.ffi_call(_PREFIX + "report", status)(fault, group=group._key)
