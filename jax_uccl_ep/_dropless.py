"""Sums a step over as many rounds as the routing needs, with a reverse pass in the same memory.

JAX cannot reverse a loop of unknown length. But the rounds are independent terms of a sum, so its
gradient is a sum over the same rounds, in the same order, each of which recomputes what it needs.
Only the first round keeps residuals, so the usual call of one round recomputes nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_uccl_ep._checks import wide_type


class Values(NamedTuple):
    """Two pytrees: what a step takes or gives."""

    of_tokens: Any  # Summed over the rounds in float32 or wider.
    of_experts: Any = ()  # Summed in their own type, since a wider copy may not fit.


class Rest(NamedTuple):
    """What a round leaves to do."""

    ids: jax.Array  # -1 for the slots that are done.
    rounds: jax.Array


Step = Callable[[jax.Array, Values], tuple[Values, Rest]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_rounds(step: Step, ids: jax.Array, arguments: Values) -> Values:
    """`step` must close over no tracer."""
    first, rest = step(ids, arguments)
    return _add_rounds(step, first, rest, arguments)


def _sum_rounds_forward(step: Step, ids: Any, primals: Any) -> tuple[Values, Any]:
    arguments = _Arguments.of(primals)
    first, pull_back, rest = arguments.vjp(step, ids.value)
    return _add_rounds(step, first, rest, arguments.whole()), (pull_back, rest, arguments)


def _sum_rounds_backward(step: Step, saved: Any, cotangents: Values) -> tuple[None, Values]:
    pull_back, rest, arguments = saved
    (first,) = pull_back(cotangents := _instantiate(cotangents))
    return None, _add_gradients(step, first, rest, arguments, cotangents)


sum_rounds.defvjp(_sum_rounds_forward, _sum_rounds_backward, symbolic_zeros=True)


# Its own rule serves only the gradient of a gradient.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_rounds(step: Step, first: Values, rest: Rest, arguments: Values) -> Values:
    def add(total: jax.Array, term: jax.Array) -> jax.Array:
        return total + term.astype(total.dtype)

    def one_round(_: Any, carry: tuple[Values, jax.Array]) -> tuple[Values, jax.Array]:
        totals, ids = carry
        terms, left = step(ids, arguments)
        return jax.tree.map(add, totals, terms), left.ids

    wide = jax.tree.map(lambda a: a.astype(wide_type(a.dtype)), first.of_tokens)
    start = (first._replace(of_tokens=wide), rest.ids)
    totals, _ = lax.fori_loop(rest.rounds * 0, rest.rounds, one_round, start)
    return jax.tree.map(lambda total, like: total.astype(like.dtype), totals, first)


def _add_rounds_forward(step: Step, first: Any, rest: Any, primals: Any) -> tuple[Values, Any]:
    first, rest = jax.tree.map(lambda primal: primal.value, (first, rest))
    arguments = _Arguments.of(primals)
    return _add_rounds(step, first, rest, arguments.whole()), (rest, arguments)


def _add_rounds_backward(step: Step, saved: Any, cotangents: Values) -> tuple[Values, None, Values]:
    rest, arguments = saved
    cotangents, zeros = _instantiate(cotangents), jax.tree.map(jnp.zeros_like, arguments.moving)
    return cotangents, None, _add_gradients(step, zeros, rest, arguments, cotangents)


_add_rounds.defvjp(_add_rounds_forward, _add_rounds_backward, symbolic_zeros=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Arguments:
    """Those that are being differentiated, and the others. Each has None in the other's places."""

    moving: Values
    fixed: Values

    @classmethod
    def of(cls, primals: Values) -> "_Arguments":
        def moves(primal: Any) -> bool:
            return primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.inexact)

        return cls(
            jax.tree.map(lambda primal: primal.value if moves(primal) else None, primals),
            jax.tree.map(lambda primal: None if moves(primal) else primal.value, primals),
        )

    def whole(self) -> Values:
        return jax.tree.map(
            lambda a, b: b if a is None else a, self.moving, self.fixed, is_leaf=lambda a: a is None
        )

    def vjp(self, step: Step, ids: jax.Array) -> tuple[Values, Callable[..., Any], Rest]:
        return jax.vjp(
            lambda moving: step(ids, _Arguments(moving, self.fixed).whole()),
            self.moving,
            has_aux=True,
        )


def _add_gradients(
    step: Step, first: Values, rest: Rest, arguments: _Arguments, cotangents: Values
) -> Values:
    def reversed_step(ids: jax.Array, packed: Values) -> tuple[Values, Rest]:
        moving, fixed, cotangents = map(Values, *packed)
        _, pull_back, left = _Arguments(moving, fixed).vjp(step, ids)
        return pull_back(cotangents)[0], left

    packed = Values(*zip(arguments.moving, arguments.fixed, cotangents, strict=True))
    return _add_rounds(reversed_step, first, rest, packed)


def _instantiate(cotangents: Values) -> Values:
    return jax.tree.map(
        lambda c: ad.instantiate_zeros(ad.Zero(c.aval)) if isinstance(c, SymbolicZero) else c,
        cotangents,
    )
