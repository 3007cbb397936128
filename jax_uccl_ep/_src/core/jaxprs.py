"""Helpers for primitives that hold a traced function (a jaxpr), as `lax.scan` does.

The traced functions take and return flat lists of arrays.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jax_uccl_ep._src.core.varying import vary, varying_axes

Flat = Callable[..., Sequence[jax.Array]]

# These primitives name a mesh axis, but send nothing along it.
_LOCAL = {"axis_index", "pvary", "reduced_vary_cast", "reduced_vary_cast_p", "vary_unreduced_cast"}


def trace(function: Flat, *arguments: Any) -> core.ClosedJaxpr:
    """Traces a function that closes over no tracer, and removes its dead code."""
    traced = jax.make_jaxpr(function)(*arguments)
    jaxpr, _ = pe.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return core.ClosedJaxpr(jaxpr, traced.consts)


def prune(jaxpr: core.ClosedJaxpr, arguments: Sequence[Any]) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Removes the arguments that a jaxpr does not use."""
    pruned, used = pe.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    return core.ClosedJaxpr(pruned, jaxpr.consts), list(itertools.compress(arguments, used))


def trace_closure(function: Flat, *arguments: Any) -> tuple[core.ClosedJaxpr, list[Any]]:
    """Traces any function. The arrays that it closes over become its last arguments."""
    traced = jax.make_jaxpr(function)(*arguments)

    def closed(*operands: jax.Array) -> Sequence[jax.Array]:
        own, closure = operands[: len(arguments)], operands[len(arguments) :]
        return jax.core.eval_jaxpr(traced.jaxpr, closure, *own)

    if not traced.consts:
        return traced, []
    return trace(closed, *arguments, *traced.consts), list(traced.consts)


def call(jaxpr: core.ClosedJaxpr, *arguments: Any) -> list[jax.Array]:
    return core.jaxpr_as_fun(jaxpr)(*arguments)


def replaced(values: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Returns `values` with `others` at the indices `places`."""
    changes = dict(zip(places, others, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


def nonzero_indices(tangents: Sequence[Any]) -> tuple[int, ...]:
    """Returns the indices of the tangents that are not known to be zero."""
    return tuple(
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.inexact)
    )


def under_vmap(function: Callable[..., Any], axis: Any, mesh: Any) -> Callable[..., Any]:
    """Runs `function` under the `vmap` that `axis` describes, with no argument or result batched.

    An exchange leaves the Explicit mesh axis of a `vmap` for its batching rule to make manual. That
    rule must therefore run even if no operand is batched.
    """
    explicit = axis.explicit_mesh_axis

    def run(*arguments: Any) -> Any:
        batch = jax.sharding.reshard(jnp.zeros(axis.size), jax.NamedSharding(mesh, jax.P(explicit)))
        return jax.vmap(lambda _: function(*arguments), out_axes=None)(batch)

    return run if explicit else function


def batch_in_front(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], forced: Sequence[bool]
) -> tuple[list[jax.Array], list[int | None]]:
    """Moves each operand's batch axis to the front, and adds one to the `forced` operands.

    Under `spmd_axis_name` every operand gets a batch axis, which is free when a device holds one
    element. An operand's gradient is then summed over that mesh axis once, not inside a loop.
    """
    spread = set(axis.spmd_name or ()) & set().union(*map(varying_axes, operands))
    batched = [d is not None or f or bool(spread) for d, f in zip(dims, forced, strict=True)]

    def in_front(operand: jax.Array, dim: int | None) -> jax.Array:
        moved = batching.bdim_at_front(operand, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        return vary(moved, spread)

    moved = [in_front(o, d) if b else o for o, d, b in zip(operands, dims, batched, strict=True)]
    return moved, [0 if b else None for b in batched]


def vmap(function: Callable[..., Any], axis: Any, dims: Sequence[Any]) -> Callable[..., Any]:
    """Applies the `vmap` that `axis`, the first argument of a batching rule, describes."""
    names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
    return jax.vmap(function, in_axes=tuple(dims), axis_size=axis.size, **names)


def define(name: str, function: Flat, types: Any, jvp: Any, batch: Any) -> core.Primitive:
    """Makes a primitive that computes `function`, and whose parameter `body` is a jaxpr."""

    def batch_if_needed(axis: Any, operands: Any, dims: Any, *, body: Any, **params: Any) -> Any:
        named = [getattr(effect, "name", None) for effect in body.effects]
        if any(dim is not None for dim in dims) or axis.name in named:
            return batch(axis, operands, dims, body=body, **params)
        if axis.explicit_mesh_axis:
            mesh = jax.sharding.get_abstract_mesh()
            body = trace(under_vmap(core.jaxpr_as_fun(body), axis, mesh), *body.in_avals)
        results = primitive.bind(*operands, body=body, **params)
        return results, [None] * len(results)

    def abstract_eval(*operands: Any, **params: Any) -> Any:
        """Drops the effects that only name a mesh axis. Inside `shard_map`, JAX never frees a
        tangent equation that has an effect, which would keep the group and its tracers alive.
        """
        results, effects = types(*operands, **params)
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return results, {e for e in effects if getattr(e, "name", None) not in manual}

    primitive = core.Primitive(f"ep_{name}")
    primitive.multiple_results = True
    primitive.def_impl(function)
    primitive.def_effectful_abstract_eval(abstract_eval)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batch_if_needed
    return primitive


def _equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def communication_axes(jaxpr: core.ClosedJaxpr) -> set[str]:
    """Returns the manual mesh axes along which `jaxpr` communicates, so all devices must run it."""
    manual, axes = set(jax.sharding.get_abstract_mesh().manual_axes), set()
    for equation in _equations(jaxpr.jaxpr):
        name, params = equation.primitive.name, equation.params
        if name == "ppermute":  # XLA runs a ppermute as one collective over all the devices.
            return manual
        if "scheme" in params:  # The equation is a dispatch, a combine or one of their derivatives.
            axes.update(params["scheme"].group.axes)
        elif name not in _LOCAL:
            axes.update(jax.tree.leaves(params.get("axis_name", params.get("axes"))))
    return manual & axes
