"""Defines `grouped_matmul`, and the two primitives that differentiate it to any order.

`matmul_p` multiplies rows by matrices, and `outer_p` gives the gradient of the matrices.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.fp8 import Fp8Rows
from jax_uccl_ep._src.core.tangents import or_zeros
from jax_uccl_ep._src.core.varying import vary_together
from jax_uccl_ep._src.matmul import cpu_matmul, fixed_matmul, gpu_matmul, tiled_matmul
from jax_uccl_ep._src.ops.placement import Axes, Placement, Spec, place_routing, require_rows
from jax_uccl_ep._src.ops.primitive import array_type, define, nonzero
from jax_uccl_ep._src.ops.routing import Routing

_PRODUCTS_NAME = "ep_products"


def grouped_matmul(
    tokens: jax.Array | Fp8Rows, w: jax.Array, routing: Routing | jax.Array
) -> jax.Array:
    """Multiplies each expert's rows by that expert's matrix.

        result[r] = tokens[r] @ w[e]  # For the rows r of expert e. Later, unused rows are zero.

    The work is proportional to the rows in use, and sums are in float32 or wider. An expert with
    no rows gets a zero gradient. On a GPU it is one Triton kernel, as is each gradient. Where that
    cannot run, it logs why and is a loop whose work is proportional to the capacity. On a CPU it
    is our own kernel, or a loop of dense products where XLA has better code for the processor.
    A `jax.checkpoint` policy can save the result by the name "ep_products".

    Args:
      tokens: `[C, H]` rows, for a capacity of C and a width of H, or `[S, C, H]` for S shards of
        global arrays. `Fp8Rows` are dequantised.
      w: `[El, H, N]` for a rank's El experts, or `[E, H, N]` for all E on global arrays.
      routing: What `dispatch` returned. For one rank's arrays, `[El]` group sizes will do.

    Returns:
      `[C, N]` or `[S, C, N]`, in the dtype that `tokens` and `w` promote to.
    """
    if isinstance(tokens, Fp8Rows):
        tokens = tokens.dequantise()
    tokens = checks.float_array("grouped_matmul: tokens", tokens)
    w = checks.float_array("grouped_matmul: w", w)
    expert_axes: Axes = ()
    if isinstance(routing, Routing):
        placement, sizes = place_routing("grouped_matmul", routing), routing.group_sizes
        require_rows("grouped_matmul: tokens", tokens, routing)
        expert_axes = routing._scheme.group.axes if placement.stack_shape else ()
    else:
        placement, sizes = Placement.per_rank(), _checked_sizes(routing, tokens)
    experts = sizes.shape[-1] * placement.count(expert_axes)
    if w.ndim != 3 or w.shape[:2] != (experts, tokens.shape[-1]):
        whose = "all the" if expert_axes else "only this rank's"
        raise ValueError(
            f"grouped_matmul: w must have shape [{experts}, {tokens.shape[-1]}, N], "
            f"got {list(w.shape)}: it holds {whose} experts"
        )
    return _grouped_matmul(placement, expert_axes, tokens, w, sizes)


def _checked_sizes(group_sizes: Any, tokens: jax.Array) -> jax.Array:
    sizes = checks.array("grouped_matmul: routing, if not a Routing,", group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"grouped_matmul: group sizes must be integers, got {sizes.dtype}")
    if sizes.ndim != 1 or tokens.ndim != 2:
        raise ValueError(
            f"grouped_matmul: plain group sizes are for one rank's arrays, [El] and [C, H], got "
            f"{list(sizes.shape)} and {list(tokens.shape)}: for global arrays pass the Routing"
        )
    return sizes.astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _grouped_matmul(
    placement: Placement, expert_axes: Axes, tokens: jax.Array, w: jax.Array, sizes: jax.Array
) -> jax.Array:
    inner = placement.width_axes(tokens)
    outer = tuple(a for a in Spec.of(w).axes[2] if a not in placement.shard_axes + inner)
    dtype = jnp.result_type(tokens, w)

    def on_rank(tokens: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        product = _bind(matmul_p, tokens.astype(dtype), w.astype(dtype), sizes, transposed=False)
        return lax.psum(product, inner) if inner else product

    return placement.run(
        on_rank,
        (tokens, w, sizes),
        in_specs=(placement.ranks((), inner), Spec((expert_axes, inner, outer)), placement.ranks()),
        out_specs=placement.ranks((), outer),
    )


def _bind(primitive: Primitive, *operands: jax.Array, **params: Any) -> jax.Array:
    return primitive.bind(*vary_together(operands), **params)[0]


def _matmul_types(rows: Any, w: Any, sizes: Any, *, transposed: bool) -> list[ShapedArray]:
    return [array_type(rows, (rows.shape[0], w.shape[2 - transposed]))]


def _outer_types(left: Any, right: Any, sizes: Any) -> list[ShapedArray]:
    return [array_type(left, (sizes.shape[0], left.shape[1], right.shape[1]))]


def _define(
    name: str,
    types: Callable[..., Any],
    function: Callable[..., jax.Array],
    fixed_loop: Callable[..., jax.Array],
) -> Primitive:
    def compute(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        return [function(*operands, **params)]

    def jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        (a, b, sizes), (da, db, _) = primals, nonzero(tangents)
        results = primitive.bind(*primals, **params)
        # The name is given here because JAX cannot transpose one, and a product is linear.
        if primitive is matmul_p:
            results = checkpoint_name(results, _PRODUCTS_NAME)
        pairs = [(p, q) for p, q in ((da, b), (a, db)) if p is not None and q is not None]
        terms = [_bind(primitive, p, q, sizes, **params) for p, q in pairs]
        return results, or_zeros([functools.reduce(jnp.add, terms) if terms else None], results)

    primitive = define(name, types, compute)
    primitive.def_impl(compute)
    gpu_matmul.register(primitive, function.__name__, fixed_loop, if_empty=function)
    ad.primitive_jvps[primitive] = jvp
    return primitive


matmul_p = _define(
    "grouped_matmul",
    _matmul_types,
    tiled_matmul.rows_times_weights,
    fixed_matmul.rows_times_weights,
)
mlir.register_lowering(matmul_p, cpu_matmul.lower_rows_times_weights, platform="cpu")
outer_p = _define(
    "grouped_outer", _outer_types, tiled_matmul.rows_times_rows, fixed_matmul.rows_times_rows
)
mlir.register_lowering(outer_p, cpu_matmul.lower_rows_times_rows, platform="cpu")


def _matmul_transpose(cotangents: Any, rows: Any, w: Any, sizes: Any, *, transposed: bool) -> Any:
    (g,) = nonzero(cotangents)
    if g is None:
        return None, None, None
    if ad.is_undefined_primal(rows):
        return _bind(matmul_p, g, w, sizes, transposed=not transposed), None, None
    return None, _bind(outer_p, *((g, rows) if transposed else (rows, g)), sizes), None


def _outer_transpose(cotangents: Any, left: Any, right: Any, sizes: Any) -> Any:
    (g,) = nonzero(cotangents)
    if g is None:
        return None, None, None
    if ad.is_undefined_primal(left):
        return _bind(matmul_p, right, g, sizes, transposed=True), None, None
    return None, _bind(matmul_p, left, g, sizes, transposed=False), None


ad.primitive_transposes[matmul_p] = _matmul_transpose
ad.primitive_transposes[outer_p] = _outer_transpose
