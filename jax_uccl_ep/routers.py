"""Routers, and the losses and the bias that keep their load even. None of it needs Flax.

A router is a function `router(logits, top_k) -> Choice`. Everything here computes in float32 or
wider, and works on global arrays and on one rank's. Inside `shard_map`, give the statistics the
mesh axes that cut the tokens as `axis_name`, so that they cover the whole batch.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep import _checks

__all__ = [
    "Choice",
    "Sigmoid",
    "Softmax",
    "TopKSoftmax",
    "balance_loss",
    "count_slots",
    "update_bias",
    "z_loss",
]

_AxisName = str | tuple[str, ...] | None


class Choice(NamedTuple):
    """What a router decided."""

    expert_ids: jax.Array  # [..., K] int32
    weights: jax.Array  # [..., K]
    probabilities: jax.Array  # [..., E]: they sum to one, for `balance_loss`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Softmax:
    """A softmax over all experts, and then the top k, as in Mixtral, Qwen3-MoE and OLMoE.

    Attributes:
      renormalise: Whether the chosen probabilities are scaled to sum to one.

    Example:
      >>> routers.Softmax(renormalise=True)(jnp.array([2.0, 0.0, 2.0]), 2).weights.tolist()
      [0.5, 0.5]
    """

    renormalise: bool = False

    def __post_init__(self) -> None:
        _checks.flag("Softmax: renormalise", self.renormalise)

    def __call__(self, logits: jax.Array, top_k: int, *, expert_ids: Any = None) -> Choice:
        """`expert_ids` replaces the choice, for example to replay one. The weights follow it."""
        logits = _checked_logits(type(self).__name__, logits, top_k)
        ids = _top(logits, top_k) if expert_ids is None else jnp.asarray(expert_ids)
        probabilities = jax.nn.softmax(logits)
        weights = _shares(logits, ids) if self.renormalise else _pick(probabilities, ids)
        return Choice(ids, weights, probabilities)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKSoftmax(Softmax):
    """The top k, and then a softmax over those, as in Granite. That is a renormalised `Softmax`."""

    renormalise: bool = dataclasses.field(default=True, init=False, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sigmoid:
    """DeepSeek-V3's router: each expert's score is the sigmoid of its logit.

    Attributes:
      num_groups: Consecutive experts make up so many equal groups.
      top_groups: A token chooses only within this many: those whose two best scores sum highest.
        By default all.
      renormalise: Whether the chosen scores are scaled to sum to one.
      scale: Multiplies the weights last.
    """

    num_groups: int = 1
    top_groups: int | None = None
    renormalise: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        groups = _checks.integer("Sigmoid: num_groups", self.num_groups)
        top = groups if self.top_groups is None else self.top_groups
        top = _checks.integer("Sigmoid: top_groups", top, high=groups)
        object.__setattr__(self, "top_groups", top)
        _checks.flag("Sigmoid: renormalise", self.renormalise)
        _checks.positive_number("Sigmoid: scale", self.scale)

    def __call__(
        self, logits: jax.Array, top_k: int, *, bias: Any = None, expert_ids: Any = None
    ) -> Choice:
        """`bias`, `[E]`, is added to the scores for the choice, but not for the weights."""
        logits = _checked_logits("Sigmoid", logits, top_k)
        scores, log_scores = jax.nn.sigmoid(logits), jax.nn.log_sigmoid(logits)
        if expert_ids is None:
            ids = _top(self._within_groups(_biased(scores, bias), top_k), top_k)
        else:
            ids = jnp.asarray(expert_ids)
        weights = _shares(log_scores, ids) if self.renormalise else _pick(scores, ids)
        return Choice(ids, weights * self.scale, jax.nn.softmax(log_scores))

    def _within_groups(self, scores: jax.Array, top_k: int) -> jax.Array:
        size, left_over = divmod(scores.shape[-1], self.num_groups)
        top = self.top_groups or self.num_groups
        if left_over or top * size < top_k:
            raise ValueError(
                f"Sigmoid: the {scores.shape[-1]} experts must make num_groups={self.num_groups} "
                f"equal groups, of which top_groups={top} hold top_k={top_k} or more"
            )
        if top == self.num_groups:
            return scores
        groups = scores.reshape(*scores.shape[:-1], self.num_groups, size)
        best = _top(lax.top_k(lax.stop_gradient(groups), min(size, 2))[0].sum(-1), top)
        allowed = _one_hot(best, self.num_groups).any(-2)
        # Not zero, which a negative bias would make the best score.
        return jnp.where(allowed[..., None], groups, -jnp.inf).reshape(scores.shape)


def count_slots(
    expert_ids: jax.Array, num_experts: int, *, mask: Any = None, axis_name: _AxisName = None
) -> jax.Array:
    """`[E]` int32: the slots of `[..., K]` ids that name each expert, where `mask` is true."""
    experts = _checks.integer("count_slots: num_experts", num_experts)
    slots = _one_hot(_checks.array("count_slots: expert_ids", expert_ids), experts)
    return _total("count_slots", slots.sum(-2, dtype=jnp.int32), mask, axis_name)


def balance_loss(choice: Choice, *, mask: Any = None, axis_name: _AxisName = None) -> jax.Array:
    """`E * sum(share of the slots * mean probability)`, which is 1 for an even load.

    Both factors are taken over all the tokens where `mask` is true. With no such token it is zero.
    """
    experts = choice.probabilities.shape[-1]
    importance = _mean("balance_loss", choice.probabilities, mask, axis_name)
    counts = count_slots(choice.expert_ids, experts, mask=mask, axis_name=axis_name)
    counts = counts.astype(importance.dtype)
    return experts * (counts * importance).sum() / jnp.maximum(counts.sum(), 1)


def z_loss(logits: jax.Array, *, mask: Any = None, axis_name: _AxisName = None) -> jax.Array:
    """The mean of `logsumexp(logits) ** 2` where `mask` is true, which keeps the logits small."""
    logits = _masked("z_loss", _checked_logits("z_loss", logits, 1), mask)
    return _mean("z_loss", jax.nn.logsumexp(logits, -1, keepdims=True) ** 2, mask, axis_name)[0]


def update_bias(bias: jax.Array, counts: jax.Array, rate: Any = 1e-3) -> jax.Array:
    """Raises by `rate` the bias of each expert that had fewer slots than the mean, and lowers it
    for each that had more. `bias` and the global `counts` are `[..., E]`.

    The result is float32: beside a bias of 1, bfloat16 would round the usual step away.
    """
    bias = _checks.float_array("update_bias: bias", bias)
    counts = _checks.array("update_bias: counts", counts)
    if counts.shape != bias.shape or not bias.ndim:
        raise ValueError(
            f"update_bias: bias and counts must have one shape, [..., E], got {list(bias.shape)} "
            f"and {list(counts.shape)}"
        )
    if not jnp.issubdtype(counts.dtype, jnp.floating):
        counts = counts.astype(int)  # Differences must neither wrap nor overflow.
    # Exact for integers, which float32 is not.
    mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
    direction = jnp.sign(jnp.clip(mean - counts, -(2**15), 2**15) * counts.shape[-1] + remainder)
    return bias.astype(jnp.float32) + rate * direction.astype(jnp.float32)


def _checked_logits(where: str, logits: Any, top_k: Any) -> jax.Array:
    checked = _checks.float_array(f"{where}: logits", logits)
    if not checked.ndim:
        raise ValueError(f"{where}: logits must have shape [..., E], got a scalar")
    _checks.integer(f"{where}: top_k", top_k, high=checked.shape[-1])
    return checked.astype(_checks.wide_type(checked.dtype))


def _biased(scores: jax.Array, bias: Any) -> jax.Array:
    if bias is None:
        return scores
    bias = _checks.float_array("Sigmoid: bias", bias)
    if bias.shape != scores.shape[-1:]:
        raise ValueError(
            f"Sigmoid: bias must have shape [{scores.shape[-1]}], got {list(bias.shape)}"
        )
    return scores + jnp.expand_dims(bias.astype(scores.dtype), tuple(range(scores.ndim - 1)))


def _top(scores: jax.Array, count: int) -> jax.Array:
    return lax.top_k(lax.stop_gradient(scores), count)[1]


def _one_hot(ids: jax.Array, count: int) -> jax.Array:
    return jax.nn.one_hot(ids.astype(jnp.int32), count, dtype=bool)


def _pick(scores: jax.Array, ids: jax.Array) -> jax.Array:
    """Zero for an id of -1. Unlike a gather it needs no sharding, and no scatter for a gradient."""
    return jnp.where(_one_hot(ids, scores.shape[-1]), scores[..., None, :], 0).sum(-1)


def _shares(log_scores: jax.Array, ids: jax.Array) -> jax.Array:
    """The chosen scores over their sum, even if they would underflow."""
    chosen = jnp.where(ids >= 0, _pick(log_scores, ids), jnp.finfo(log_scores.dtype).min)
    return jnp.where(ids >= 0, jax.nn.softmax(chosen), 0)


def _masked(where: str, values: jax.Array, mask: Any) -> jax.Array:
    if mask is None:
        return values
    return jnp.where(_checks.mask(f"{where}: mask", mask, values.shape[:-1])[..., None], values, 0)


def _total(where: str, values: jax.Array, mask: Any, axis_name: _AxisName) -> jax.Array:
    """Sums `[..., N]` over the tokens."""
    total = _masked(where, values, mask).sum(tuple(range(values.ndim - 1)), dtype=values.dtype)
    return lax.psum(total, axis_name) if axis_name else total


def _mean(where: str, values: jax.Array, mask: Any, axis_name: _AxisName) -> jax.Array:
    total = _total(where, values, mask, axis_name)
    tokens = math.prod(values.shape[:-1]) if mask is None else jnp.count_nonzero(mask)
    tokens = lax.psum(tokens, axis_name) if axis_name else tokens
    return total / jnp.maximum(tokens, 1).astype(total.dtype)
