"""Lowers an exchange for its group's backend: this library's kernels, or XLA's collectives."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_uccl_ep._src.ops.backends import native, xla
from jax_uccl_ep._src.ops.routing import Scheme
from jax_uccl_ep._src.runtime.backends import Backend, NativeBackend, XlaBackend
from jax_uccl_ep._src.runtime.group import Group

_LOWERINGS: dict[type[Backend], Any] = {NativeBackend: native, XlaBackend: xla}


def lower_exchange(
    exchange: Primitive, *operands: jax.Array, scheme: Scheme, **params: Any
) -> Sequence[jax.Array]:
    """Computes the results of `exchange`, inside the lowering rule of a primitive.

    `params` are the primitive's own, and `for_gpu`, which tells the platform being compiled for. A
    backend that has stages may also get `starting=True`, or the `ticket` of a start to finish.
    """
    backend = scheme.group._backend
    return _LOWERINGS[type(backend)].lower(backend, exchange, scheme, operands, **params)


def lower_ragged(group: Group, *operands: Any, for_gpu: bool) -> jax.Array:
    """Computes a ragged all-to-all from its operand, output, slices and fault."""
    return _LOWERINGS[type(group._backend)].lower_ragged(group, *operands, for_gpu=for_gpu)
