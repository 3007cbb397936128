"""Defines `grouped_swiglu`, whose cost on a GPU does not depend on how many rows are unused."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.typing import DTypeLike

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.jaxprs import nonzero_indices, replaced
from jax_uccl_ep._src.core.varying import vary_together
from jax_uccl_ep._src.matmul import gpu_matmul
from jax_uccl_ep._src.matmul.grouped_matmul import grouped_matmul
from jax_uccl_ep._src.ops.primitive import array_type, define
from jax_uccl_ep._src.runtime.group import Group


def grouped_swiglu(
    rows: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, group_sizes: jax.Array
) -> jax.Array:
    """Runs one rank's SwiGLU experts, and leaves the result's unused rows unwritten.

        result[r] = (silu(rows[r] @ gate[e]) * (rows[r] @ up[e])) @ down[e]  # r is a row of e.

    Three calls of `grouped_matmul` would zero the unused rows, and the activation would pass over
    them. On a GPU this touches none of them, which suits a worst-case capacity. Its derivatives are
    those of the three calls, and do pass over them.

    Args:
      rows: `[C, H]`, for a capacity of C and a width of H.
      gate: `[El, H, I]` for the rank's El experts, in the dtype of `rows`.
      up: `[El, H, I]`, likewise.
      down: `[El, I, H2]`, likewise.
      group_sizes: `[El]` int32, each expert's number of rows.

    Returns:
      `[C, H2]`.
    """
    given = {"rows": rows, "gate": gate, "up": up, "down": down, "group_sizes": group_sizes}
    operands = [checks.array(f"grouped_swiglu: {name}", value) for name, value in given.items()]
    return swiglu_p.bind(*vary_together(operands))[0]


def unused_rows_are_free(group: Group, dtype: DTypeLike, local_experts: int) -> bool:
    """Returns whether neither the group's calls nor `grouped_swiglu` spend time on unused rows.

    That takes the GPU kernels, on GPUs or on the SIMT executor, and the grouped GEMM's kernels.
    """
    name = jnp.dtype(dtype).name
    return group._backend.on_device and gpu_matmul.obstacle("cuda", name, local_experts) is None


def _unfused(
    rows: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, sizes: jax.Array
) -> jax.Array:
    inner = jax.nn.silu(grouped_matmul(rows, gate, sizes)) * grouped_matmul(rows, up, sizes)
    return grouped_matmul(inner, down, sizes)


def _types(rows: Any, gate: Any, up: Any, down: Any, sizes: Any) -> list[ShapedArray]:
    operands = rows, gate, up, down, sizes
    if not (
        [operand.ndim for operand in operands] == [2, 3, 3, 3, 1]
        and gate.shape == up.shape == (sizes.size, rows.shape[1], down.shape[1])
        and down.shape[0] == sizes.size
        and rows.dtype == gate.dtype == up.dtype == down.dtype
        and sizes.dtype == "int32"
    ):
        raise ValueError(
            f"grouped_swiglu: expected [C, H], [El, H, I], [El, H, I] and [El, I, H2] of one dtype "
            f"and int32[El], got {', '.join(operand.str_short() for operand in operands)}"
        )
    return [array_type(rows, (rows.shape[0], down.shape[2]))]


def _jvp(primals: Any, tangents: Any) -> Any:
    perturbed = nonzero_indices(tangents)
    return jax.jvp(
        lambda *values: [_unfused(*replaced(primals, perturbed, values))],
        [primals[i] for i in perturbed],
        [tangents[i] for i in perturbed],
    )


swiglu_p = define("grouped_swiglu", _types, lambda *operands: [_unfused(*operands)])
swiglu_p.def_impl(jax.jit(swiglu_p.bind))
gpu_matmul.register(swiglu_p, "swiglu", _unfused, _unfused)
ad.primitive_jvps[swiglu_p] = _jvp
