"""Lowers grouped matrix products on CPUs, each to one call of our own kernels.

The alternative is the tiled loop, which takes far longer to compile, and copies each matrix. It is
kept for large matrices on processors for which XLA's dot has better instructions than we do.
"""

import functools
from typing import Any

import jax
from jax.interpreters import mlir

from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.matmul import tiled_matmul

_MATMUL, _OUTER = "jax_uccl_ep.grouped_matmul", "jax_uccl_ep.grouped_outer"
_FEW_ROWS = 48  # Up to this many rows of capacity per expert, packing a matrix does not pay.

jax.ffi.register_ffi_target(_MATMUL, native.grouped_matmul_handler(), platform="cpu")
jax.ffi.register_ffi_target(_OUTER, native.grouped_outer_handler(), platform="cpu")


def lower_rows_times_weights(context: Any, *operands: Any, transposed: bool) -> Any:
    rows, w, _ = context.avals_in
    few_rows = not transposed and rows.shape[0] <= _FEW_ROWS * w.shape[0]
    if _can_call_kernels(context) and (few_rows or _kernel_is_fast(w)):
        call = jax.ffi.ffi_lowering(_MATMUL)
        return call(context, *operands, transposed=transposed, few_rows=few_rows)
    loop = functools.partial(tiled_matmul.rows_times_weights, transposed=transposed)
    return mlir.lower_fun(loop, multiple_results=False)(context, *operands)


def lower_rows_times_rows(context: Any, *operands: Any) -> Any:
    if _can_call_kernels(context) and _kernel_is_fast(*context.avals_out):
        return jax.ffi.ffi_lowering(_OUTER)(context, *operands)
    return mlir.lower_fun(tiled_matmul.rows_times_rows, multiple_results=False)(context, *operands)


def _can_call_kernels(context: Any) -> bool:
    # An exported program may run without this library.
    exporting = context.module_context.lowering_parameters.for_export
    return not exporting and all(operand.size for operand in context.avals_in)


def _kernel_is_fast(matrices: Any) -> bool:
    is_small = matrices.shape[1] * matrices.shape[2] < tiled_matmul.SMALL_MATRIX
    return is_small or native.block_product_is_tuned(matrices.dtype.itemsize == 2)
