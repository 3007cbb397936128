"""Runs one rank's tokens through the routed experts, and chooses the capacity for that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_uccl_ep import CapacityFactor, Routing, extend, grouped_matmul, moe
from jax_uccl_ep.extend import Capacity
from jax_uccl_ep.flax._config import Config

_DEFAULT_CAPACITY = CapacityFactor(1.25)
_SPARE_ROWS = 512  # Small batches are the most skewed, so they get spare capacity up to this.
# A worst-case capacity costs no time, because no kernel touches an unused row, but it costs memory
# while the layer runs. This much holds DeepSeek-V3's decode step of 128 tokens on each of 64 ranks.
_WORST_CASE_BYTES = 2 << 30


def swiglu(matmul: Callable[..., jax.Array], x: Any, gate: Any, up: Any, down: Any) -> jax.Array:
    def product(rows: Any, w: Any) -> jax.Array:
        # Shared experts and a user's grouped matmul get the name that ours gives its results.
        return checkpoint_name(matmul(rows, w), "ep_products")

    return product(jax.nn.silu(product(x, gate)) * product(x, up), down)


def routed(
    config: Config, x: jax.Array, ids: jax.Array, weights: jax.Array, matrices: Sequence[jax.Array]
) -> jax.Array:
    """Returns the weighted sum of each token's experts, given their gate, up and down matrices."""
    local_experts, hidden, inner = matrices[0].shape
    # The rows are held as they arrive, inside the experts, and as they leave.
    worst_case_bytes = _most_rows(config, ids.size) * (2 * hidden + inner) * x.dtype.itemsize
    has_room = (
        config.capacity is None
        and config.grouped_matmul is grouped_matmul
        and extend.unused_rows_are_free(config.group, x.dtype, local_experts)
        and 0 < worst_case_bytes <= _WORST_CASE_BYTES
    )
    if not has_room:
        return _in_rounds(config, x, ids, weights, *matrices)
    # A backward pass would hold the worst case's rows for every layer at once.
    inference, training = (functools.partial(way, config) for way in (_in_one_round, _in_rounds))
    return extend.unless_differentiated(inference, training, x, ids, weights, *matrices)


def _in_rounds(
    config: Config, x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: jax.Array
) -> jax.Array:
    def experts(local: Sequence[jax.Array], rows: Any, routing: Routing) -> jax.Array:
        return swiglu(lambda a, w: config.grouped_matmul(a, w, routing.group_sizes), rows, *local)

    return _moe(config, _capacity(config, ids.size), x, ids, weights, experts, matrices)


def _in_one_round(
    config: Config, x: jax.Array, ids: jax.Array, weights: jax.Array, *matrices: jax.Array
) -> jax.Array:
    """Has room for every row, so `moe` has no loop, whose length the host would wait to read."""

    def experts(local: Sequence[jax.Array], rows: Any, routing: Routing) -> jax.Array:
        gate, up, down = local
        return extend.grouped_swiglu(rows, gate, up, down, routing.group_sizes)

    return _moe(config, _most_rows(config, ids.size), x, ids, weights, experts, matrices)


def _moe(config: Config, capacity: Capacity, x: jax.Array, *arguments: Any) -> jax.Array:
    return moe(
        x,
        *arguments,
        group=config.group,
        num_experts=config.num_experts,
        capacity=capacity,
        align=config.align,
        mode=config.mode,
        wire_dtype=config.wire_dtype,
        zero_padding=config.grouped_matmul is not grouped_matmul,  # Ours never reads unused rows.
    ).astype(x.dtype)


def _capacity(config: Config, slots: int) -> Capacity:
    if config.capacity is not None:
        return config.capacity
    if not 0 < slots * _DEFAULT_CAPACITY.factor < _SPARE_ROWS:
        return _DEFAULT_CAPACITY
    # A second round is costly on a GPU, where the host must read the loop count. On a CPU, spare
    # rows are the greater cost.
    ranks = config.group.size
    times = min(ranks, 2) if config.group.platform == "cpu" else ranks
    return _aligned(config, min(times * slots, _SPARE_ROWS))


def _most_rows(config: Config, slots: int) -> int:
    """Returns the rows that a rank needs if every slot of every rank chooses it."""
    return _aligned(config, config.group.size * slots) if slots else 0


def _aligned(config: Config, rows: int) -> int:
    """Adds room to start each of the rank's experts at a multiple of `align`."""
    rows += config.num_experts // config.group.size * (config.align - 1)
    return -(-rows // config.align) * config.align
