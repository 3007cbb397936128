"""Routers, and the losses and the bias that keep the experts' load even. None of it needs Flax.

A router is a function `router(logits, top_k) -> Choice`. In the shapes, E is the number of experts
and K is `top_k`. Everything computes in float32 or wider, on global arrays or on one rank's.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.varying import vary, varying_axes
from jax_uccl_ep._src.moe.sigmoid_choice import choose_by_sigmoid, one_hot, pick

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

# Each public function checks its arguments and then calls a jitted one. Outside `jit`, every
# constant in the arithmetic would be copied to the device, which trips `jax.transfer_guard`.


class Choice(NamedTuple):
    """What a router decided for each token, among E experts.

    Attributes:
      expert_ids: `[..., K]` int32, the K chosen experts.
      weights: `[..., K]`, the weights of their outputs.
      probabilities: `[..., E]` scores that sum to one, for `balance_loss`.
    """

    expert_ids: jax.Array
    weights: jax.Array
    probabilities: jax.Array


jax.export.register_namedtuple_serialization(Choice, serialized_name="jax_uccl_ep.routers.Choice")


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
        checks.flag("Softmax: renormalise", self.renormalise)

    def __call__(self, logits: jax.Array, top_k: int, *, expert_ids: Any = None) -> Choice:
        """Chooses `top_k` experts from `[..., E]` logits, one for each of the E experts.

        If `expert_ids` is given, as to replay a choice, it returns those ids with their weights.
        """
        logits = _checked_logits(type(self).__name__, logits, top_k)
        ids = None if expert_ids is None else jnp.asarray(expert_ids)
        return _softmax_choice(logits, ids, int(top_k), bool(self.renormalise))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopKSoftmax(Softmax):
    """The top k, and then a softmax over those, as in Granite. It is a renormalised `Softmax`."""

    renormalise: bool = dataclasses.field(default=True, init=False, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sigmoid:
    """DeepSeek-V3's router: each expert's score is the sigmoid of its logit.

    Attributes:
      num_groups: The number of equal groups of consecutive experts.
      top_groups: A token chooses only within this many groups, those whose two best scores have the
        highest sum. By default it chooses within all.
      renormalise: Whether the chosen scores are scaled to sum to one.
      scale: A factor that is applied to the weights last.
    """

    num_groups: int = 1
    top_groups: int | None = None
    renormalise: bool = True
    scale: float = 1.0

    def __post_init__(self) -> None:
        groups = checks.integer("Sigmoid: num_groups", self.num_groups)
        top = groups if self.top_groups is None else self.top_groups
        top = checks.integer("Sigmoid: top_groups", top, high=groups)
        object.__setattr__(self, "top_groups", top)
        checks.flag("Sigmoid: renormalise", self.renormalise)
        checks.positive_number("Sigmoid: scale", self.scale)

    def __call__(
        self, logits: jax.Array, top_k: int, *, bias: Any = None, expert_ids: Any = None
    ) -> Choice:
        """Chooses `top_k` experts from `[..., E]` logits, or takes `expert_ids` as `Softmax` does.

        `bias`, of shape `[E]`, is added to the scores for the choice, but not for the weights.
        Scores are ordered correctly even where float32 rounds them alike, as for logits over 17.
        """
        logits = _checked_logits("Sigmoid", logits, top_k)
        if expert_ids is None:
            ids = self._choose(logits, _checked_bias(bias, logits), int(top_k))
        else:
            ids = jnp.asarray(expert_ids)
        return _sigmoid_choice(logits, ids, bool(self.renormalise), float(self.scale))

    def _choose(self, logits: jax.Array, bias: jax.Array | None, top_k: int) -> jax.Array:
        size, left_over = divmod(logits.shape[-1], self.num_groups)
        top = self.top_groups or self.num_groups
        if left_over or top * size < top_k:
            raise ValueError(
                f"Sigmoid: the {logits.shape[-1]} experts must make num_groups={self.num_groups} "
                f"equal groups, of which top_groups={top} hold top_k={top_k} or more"
            )
        return choose_by_sigmoid(logits, bias, top_k, self.num_groups, top)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _softmax_choice(
    logits: jax.Array, ids: jax.Array | None, top_k: int, renormalise: bool
) -> Choice:
    if ids is None:
        ids = lax.top_k(lax.stop_gradient(logits), top_k)[1]
    probabilities = _softmax(logits)
    weights = _shares(logits, ids) if renormalise else pick(probabilities, ids)
    return Choice(ids, weights, probabilities)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _sigmoid_choice(logits: jax.Array, ids: jax.Array, renormalise: bool, scale: float) -> Choice:
    log_scores = _log_sigmoid(logits)
    weights = _shares(log_scores, ids) if renormalise else pick(jax.nn.sigmoid(logits), ids)
    return Choice(ids, weights * scale, _softmax(log_scores))


def count_slots(
    expert_ids: jax.Array, num_experts: int, *, mask: Any = None, axis_name: _AxisName = None
) -> jax.Array:
    """Returns `[E]` int32 counts of how often each of the E experts was chosen.

    Args:
      expert_ids: `[..., K]`, each token's K experts.
      num_experts: E.
      mask: `[...]` bools, false for the tokens to leave out.
      axis_name: Inside `shard_map`, the mesh axes that shard the tokens, which are summed over.
    """
    experts = checks.integer("count_slots: num_experts", num_experts)
    ids = checks.array("count_slots: expert_ids", expert_ids, static_from=-1)
    return _count_slots(
        ids, _checked_mask("count_slots", mask, ids), checks.axis_names(axis_name), experts
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _count_slots(ids: jax.Array, mask: Any, axes: tuple[str, ...], experts: int) -> jax.Array:
    return _total(one_hot(ids, experts).sum(-2, dtype=jnp.int32), mask, axes)


def balance_loss(choice: Choice, *, mask: Any = None, axis_name: _AxisName = None) -> jax.Array:
    """Returns `E * sum(share of the choices * mean probability)` over the E experts.

    It is 1 for an even load, and 0 with no tokens. `mask` and `axis_name` are as for `count_slots`.
    """
    checks.array("balance_loss: choice.probabilities", choice.probabilities, static_from=-1)
    mask = _checked_mask("balance_loss", mask, choice.probabilities)
    counts = count_slots(
        choice.expert_ids, choice.probabilities.shape[-1], mask=mask, axis_name=axis_name
    )
    return _balance_loss(choice.probabilities, counts, mask, checks.axis_names(axis_name))


@functools.partial(jax.jit, static_argnums=3)
def _balance_loss(
    probabilities: jax.Array, counts: jax.Array, mask: Any, axes: tuple[str, ...]
) -> jax.Array:
    wide = checks.wide_type(probabilities.dtype)
    importance, counts = _mean(probabilities.astype(wide), mask, axes), counts.astype(wide)
    return len(counts) * (counts * importance).sum() / jnp.maximum(counts.sum(), 1)


def z_loss(logits: jax.Array, *, mask: Any = None, axis_name: _AxisName = None) -> jax.Array:
    """Returns the mean of `logsumexp(logits) ** 2` over the tokens, which keeps the logits small.

    `logits` is `[..., E]` for E experts. `mask` and `axis_name` are as for `count_slots`.
    """
    logits = _checked_logits("z_loss", logits, 1)
    return _z_loss(logits, _checked_mask("z_loss", mask, logits), checks.axis_names(axis_name))


@functools.partial(jax.jit, static_argnums=2)
def _z_loss(logits: jax.Array, mask: Any, axes: tuple[str, ...]) -> jax.Array:
    return _mean(_logsumexp(_masked(logits, mask)) ** 2, mask, axes)[0]


def update_bias(bias: jax.Array, counts: jax.Array, rate: Any = 1e-3) -> jax.Array:
    """Returns a `Sigmoid` router's bias, moved one step towards an even load.

    The result is float32, because bfloat16 would round the usual step away from a bias of 1.

    Args:
      bias: `[..., E]`, for E experts.
      counts: `[..., E]`, from `count_slots` over the whole batch.
      rate: The step: up for an expert whose count is under the mean, and down for one over it.
    """
    bias = checks.float_array("update_bias: bias", bias, static_from=-1)
    counts = checks.array("update_bias: counts", counts, static_from=-1)
    if counts.shape != bias.shape or not bias.ndim:
        raise ValueError(
            f"update_bias: bias and counts must have one shape, [..., E], got {list(bias.shape)} "
            f"and {list(counts.shape)}"
        )
    with jax.transfer_guard("allow"):  # The rate is usually a Python number.
        return _update_bias(bias, counts, rate)


@jax.jit
def _update_bias(bias: jax.Array, counts: jax.Array, rate: jax.Array) -> jax.Array:
    # In a narrow type, the sum and the differences would round, wrap or overflow.
    is_float = jnp.issubdtype(counts.dtype, jnp.floating)
    counts = counts.astype(checks.wide_type(counts.dtype) if is_float else int)
    # `divmod` is exact for integer counts, which a float32 mean is not.
    mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
    direction = jnp.sign(jnp.clip(mean - counts, -(2**15), 2**15) * counts.shape[-1] + remainder)
    return bias.astype(jnp.float32) + jnp.float32(rate) * direction.astype(jnp.float32)


def _checked_logits(where: str, logits: Any, top_k: Any) -> jax.Array:
    checked = checks.float_array(f"{where}: logits", logits, static_from=-1)
    if not checked.ndim:
        raise ValueError(f"{where}: logits must have shape [..., E], got a scalar")
    checks.integer(f"{where}: top_k", top_k, high=checked.shape[-1])
    return checked.astype(checks.wide_type(checked.dtype))


def _checked_bias(bias: Any, logits: jax.Array) -> jax.Array | None:
    if bias is None:
        return None
    bias = checks.float_array("Sigmoid: bias", bias)
    if bias.shape != logits.shape[-1:]:
        raise ValueError(
            f"Sigmoid: bias must have shape [{logits.shape[-1]}], got {list(bias.shape)}"
        )
    return bias


def _checked_mask(where: str, mask: Any, values: jax.Array) -> jax.Array | None:
    return None if mask is None else checks.mask(f"{where}: mask", mask, values.shape[:-1])


def _shares(log_scores: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the chosen scores divided by their sum, even if the scores would underflow."""
    chosen = jnp.where(ids >= 0, pick(log_scores, ids), jnp.finfo(log_scores.dtype).min)
    return jnp.where(ids >= 0, _softmax(chosen), 0)


def _masked(values: jax.Array, mask: Any) -> jax.Array:
    return values if mask is None else jnp.where(mask[..., None], values, 0)


def _total(values: jax.Array, mask: Any, axes: tuple[str, ...]) -> jax.Array:
    """Sums `[..., N]` values over the tokens."""
    total = _masked(values, mask).sum(tuple(range(values.ndim - 1)), dtype=values.dtype)
    return _psum(total, axes)


def _psum(value: Any, axes: tuple[str, ...]) -> Any:
    """Sums over `axes`, even a value that devices share along only some of them, such as a mask."""
    if varying_axes(value):
        value = vary(value, set(axes).intersection(jax.sharding.get_abstract_mesh().manual_axes))
    return lax.psum(value, axes) if axes else value


def _mean(values: jax.Array, mask: Any, axes: tuple[str, ...]) -> jax.Array:
    tokens = math.prod(values.shape[:-1]) if mask is None else jnp.count_nonzero(mask)
    tokens = _psum(tokens, axes)
    return _total(values, mask, axes) / jnp.maximum(tokens, 1).astype(values.dtype)


# JAX's versions of the next three functions have a `custom_jvp`, which it cannot differentiate
# inside `shard_map` after an enclosing `vmap` with `spmd_axis_name` has ended, as under `scan`.
def _softmax(logits: jax.Array) -> jax.Array:
    powers = jnp.exp(logits - lax.stop_gradient(logits.max(-1, keepdims=True)))
    return powers / powers.sum(-1, keepdims=True)


def _logsumexp(logits: jax.Array) -> jax.Array:
    most = lax.stop_gradient(logits.max(-1, keepdims=True))
    most = jnp.where(jnp.isfinite(most), most, 0)
    return most + jnp.log(jnp.exp(logits - most).sum(-1, keepdims=True))


def _log_sigmoid(logits: jax.Array) -> jax.Array:
    positive = logits > 0
    return jnp.where(positive, 0, logits) - jnp.log1p(jnp.exp(jnp.where(positive, -logits, logits)))
