"""Puts `moe` in place of Levanter's expert-parallel MoE block.

All of Levanter's expert-parallel layers end in `levanter.grug.grug_moe.moe_mlp`. That function
checks and shards its arguments, and runs one of several per-rank functions in a `shard_map`. It
finds them among its module's globals on each call, so replacing those reaches every caller, even
one that has imported `moe_mlp` by name.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jax_uccl_ep import CapacityFactor, Routing, grouped_matmul, moe, shared_group
from jax_uccl_ep.adapters._coverage import require_version
from jax_uccl_ep.extend import Capacity

__all__ = ["install"]

_VERSIONS = ("0.2.227.dev40316220070",)
_DEFAULT_CAPACITY = CapacityFactor(1.25)

# The first runs "ragged_all_to_all", and the second the defaults, "ring" and "ring_gather_combine".
_REPLACED = ("_moe_mlp_ep_ragged_a2a_local", "_moe_mlp_ep_ring_local")
# A user who names one of these has asked for its buffers or its kernels, which `moe` would not use.
_REFUSED = {
    "_moe_mlp_ep_ring_filtered_local": "ring_filtered",
    "_moe_mlp_ep_fixed_a2a_local": "fixed_all_to_all",
    "_moe_mlp_ep_fixed_pooled_wave_a2a_local": "fixed_pooled_wave_all_to_all",
    "_moe_mlp_ep_deepep_local": "deepep",
}

_Activation = Callable[[jax.Array], jax.Array]


def install(
    *,
    capacity: Capacity = _DEFAULT_CAPACITY,
    mode: Literal["auto", "low_latency", "high_throughput"] = "auto",
    wire_dtype: Any = None,
) -> None:
    """Makes Levanter run its experts through `jax_uccl_ep.moe`, for the rest of the process.

    That applies on a mesh whose "expert" axis has two or more ranks, and uses the shared group for
    that axis. Parameters, routing, activations and shardings stay Levanter's. No token is dropped,
    so Levanter's `capacity_factor` has no effect and its counts of dropped assignments are zero.
    Functions that were compiled before are traced again.

    Args:
      capacity: The rows of a round, as for `moe`. It sets memory and speed, and drops nothing.
      mode: As for `moe`.
      wire_dtype: As for `moe`.

    Raises:
      ImportError: If `marin-levanter` is missing, or is a release that the adapter does not cover.
    """
    require_version("marin-levanter", _VERSIONS)
    from levanter.grug import grug_moe

    options = {"capacity": capacity, "mode": mode, "wire_dtype": wire_dtype}
    for name in _REPLACED:
        setattr(grug_moe, name, functools.partial(_on_rank, options))
    for name, implementation in _REFUSED.items():
        setattr(grug_moe, name, functools.partial(_refuse, implementation))
    jax.clear_caches()
    logging.getLogger("jax_uccl_ep").warning(
        "jax_uccl_ep: Levanter's expert-parallel layers now drop no token, whatever their "
        "capacity_factor. Results differ from Levanter's own wherever it would have dropped one."
    )


def _refuse(implementation: str, *_: Any, **__: Any) -> None:
    raise NotImplementedError(
        f"jax_uccl_ep: the adapter for Levanter does not cover implementation={implementation!r}. "
        f"Leave it out, or choose 'ragged_all_to_all', 'ring' or 'ring_gather_combine'"
    )


def _on_rank(
    options: dict[str, Any],
    x: jax.Array,
    expert_ids: jax.Array,
    weights: jax.Array,
    token_valid: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    *,
    activation_fn: _Activation,
    num_experts: int,
    capacity_factor: float,
    token_sharding_axes: tuple[str, ...],
    make_dispatch_combine: Any = None,
) -> tuple[jax.Array, Any]:
    """Returns this rank's `[T, H]` results, and the numbers of assignments that were dropped."""
    from levanter.grug.grug_moe import CapacityDrops

    # These say when to drop an assignment, where to count the drops, and how a ring moves rows.
    del capacity_factor, token_sharding_axes, make_dispatch_combine
    # Layers that pass the same function share one trace of it.
    usual = activation_fn is jax.nn.silu
    y = moe(
        x,
        jnp.where(token_valid[:, None], expert_ids.astype(jnp.int32), -1),
        weights,
        _experts if usual else functools.partial(_experts, activation=activation_fn),
        (gate_up, down),
        group=shared_group(None, "expert"),
        num_experts=num_experts,
        zero_padding=False,  # `grouped_matmul` never reads unused rows.
        **options,
    )
    none = jnp.zeros((), jnp.int32)
    return y.astype(x.dtype), CapacityDrops(sender_dropped=none, receiver_dropped=none)


def _experts(
    matrices: tuple[jax.Array, jax.Array],
    rows: Any,
    routing: Routing,
    activation: _Activation = jax.nn.silu,
) -> jax.Array:
    """Runs the gated feed-forward, and names its values as Levanter's remat policies expect."""
    gate_up, down = matrices
    rows = checkpoint_name(rows, "grug_moe_dispatch_input")
    hidden = checkpoint_name(grouped_matmul(rows, gate_up, routing), "grug_moe_expert_hidden")
    gate, up = jnp.split(hidden, [down.shape[1]], axis=-1)
    out = grouped_matmul(activation(gate) * up, down, routing)
    return checkpoint_name(out, "grug_moe_dispatch_output")
