"""Defines `override_ragged_all_to_all`, which puts this library under JAX's own function."""

import atexit
import logging
from typing import Any

import jax
from jax import lax

from jax_uccl_ep._src.ops.ragged import ragged_all_to_all

_logger = logging.getLogger("jax_uccl_ep")


def override_ragged_all_to_all() -> None:
    """Makes `jax.lax.ragged_all_to_all` call `ragged_all_to_all`, for the rest of the process.

    That includes its derivatives, and modules that have imported it already. Each call uses the
    shared group for its mesh and axis. Functions that were compiled before are traced again. If
    nothing has called the function by the time the process exits, a warning says so.
    """
    # Every use of JAX's function ends in this method, whatever name it was imported under.
    if vars(lax.ragged_all_to_all_p).get("bind") is not _bind:
        vars(lax.ragged_all_to_all_p)["bind"] = _bind
        jax.clear_caches()
        atexit.register(_warn_of_no_call)


def _bind(*operands: Any, **params: Any) -> jax.Array:
    """Refuses what JAX would refuse, so that a program does not come to need the override."""
    atexit.unregister(_warn_of_no_call)
    lax.ragged_all_to_all_p.abstract_eval(*map(jax.typeof, operands), **params)
    return ragged_all_to_all(*operands, **params)


def _warn_of_no_call() -> None:
    _logger.warning(
        "jax_uccl_ep: the override had no effect, because nothing called jax.lax.ragged_all_to_all"
    )
