"""Checks of arguments, whose errors name the operation, the argument and the value received.

`where` starts the message, as in "dispatch: align". Each check returns the value in canonical
form, and raises `TypeError` for a wrong type and `ValueError` for a wrong value or shape.
"""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_INT32 = np.iinfo(np.int32)


def wide_type(*dtypes: Any) -> Any:
    """Returns the type of sums and routing weights: float64 if any dtype is, else float32."""
    return jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32


def integer(where: str, value: Any, *, low: int = 1, high: int = 2**31 - 1) -> int:
    """Requires a static integer between `low` and `high`, inclusive."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{where} must be a static int, got {value!r}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{where} must be between {low} and {high}, got {value}")
    return operator.index(value)


def positive_number(where: str, value: Any) -> float:
    """Requires a static number that is positive and finite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{where} must be a number, got {value!r}")
    if not 0 < float(value) < float("inf"):
        raise ValueError(f"{where} must be positive and finite, got {value}")
    return float(value)


def flag(where: str, value: Any) -> bool:
    """Requires a static bool."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{where} must be a static bool, got {value!r}")
    return bool(value)


def one_of(where: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{where} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def axis_names(value: Any) -> tuple[str, ...]:
    """Returns None, one mesh axis's name, or several names, as a tuple of names."""
    return () if value is None else tuple(value) if isinstance(value, tuple | list) else (value,)


def is_dtype(value: Any, dtype: Any) -> bool:
    try:
        return jnp.dtype(value) == dtype
    except TypeError:
        return False


def array(where: str, value: Any, *, static_from: int = 0) -> jax.Array:
    """Requires an array. Only its axes before `static_from` may have symbolic sizes."""
    if not isinstance(value, jax.Array | np.ndarray):
        raise TypeError(f"{where} must be an array, got {type(value).__name__}")
    if any(map(jax.export.is_symbolic_dim, value.shape[static_from:])):
        raise ValueError(
            f"{where} must have static sizes, got the symbolic shape {list(value.shape)}: export "
            f"one program for each size"
        )
    return jnp.asarray(value)


def float_array(where: str, value: Any, *, static_from: int = 0) -> jax.Array:
    result = array(where, value, static_from=static_from)
    if result.dtype not in FLOATS:
        raise TypeError(
            f"{where} must be bfloat16, float16, float32 or float64, got {result.dtype}"
        )
    return result


def float_type(where: str, value: Any) -> Any:
    if value is None or not any(is_dtype(value, dtype) for dtype in FLOATS):
        raise TypeError(f"{where} must be bfloat16, float16, float32 or float64, got {value!r}")
    return jnp.dtype(value)


def mask(where: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """Requires bools or integers of the given shape, and returns them as bools."""
    result = array(where, value, static_from=len(shape))
    if result.shape != shape:
        raise ValueError(
            f"{where} must have the tokens' leading shape {list(shape)}, got {list(result.shape)}"
        )
    if jnp.issubdtype(result.dtype, jnp.inexact):  # A float mask may use zero to mean "keep".
        raise TypeError(f"{where} must be bools or integers, got {result.dtype}")
    return result.astype(bool)


def token_leaves(where: str, tree: Any, leading: tuple[int, ...]) -> tuple[list[jax.Array], Any]:
    """Requires a pytree of `[*leading, H]` arrays, and returns its leaves and its structure."""
    named, structure = jax.tree.flatten_with_path(tree)
    if not named:
        raise ValueError(f"{where} must hold at least one array, got {tree!r}")
    leaves = []
    for path, value in named:
        name = where + jax.tree_util.keystr(path)
        leaf = array(name, value)
        if leaf.ndim == 0 or leaf.shape[:-1] != leading:
            expected = ", ".join([*map(str, leading), "H"])
            raise ValueError(
                f"{name} must have shape [{expected}] to match expert_ids, got {list(leaf.shape)}"
            )
        if not _can_be_sent(leaf.dtype):
            raise TypeError(
                f"{name} must hold floats or integers of 8 bits or more, or bools, got {leaf.dtype}"
            )
        leaves.append(leaf)
    return leaves, structure


def _can_be_sent(dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.finfo(dtype).bits >= 8
    return jnp.iinfo(dtype).bits >= 8 if jnp.issubdtype(dtype, jnp.integer) else dtype == np.bool_


def saturate(ids: Any) -> Any:
    """Converts indices to int32, clipping them so that one out of range stays invalid."""
    if ids.dtype.itemsize >= 4 and ids.dtype != np.int32:
        low, high = np.array([max(np.iinfo(ids.dtype).min, _INT32.min), _INT32.max], ids.dtype)
        ids = ids.clip(low, high)
    return ids.astype(np.int32)


def integer_array(where: str, value: Any) -> jax.Array:
    if isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.integer):
        value = saturate(value)  # JAX would wrap 64-bit values, perhaps into valid ones.
    result = array(where, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise TypeError(f"{where} must be integers, got {result.dtype}")
    return result


def expert_ids(where: str, value: Any) -> jax.Array:
    """Requires `[..., K]` integers, with K >= 1 expert ids for each token."""
    ids = integer_array(where, value)
    if ids.ndim == 0 or ids.shape[-1] == 0:
        raise ValueError(f"{where} must have shape [..., K] with K >= 1, got {list(ids.shape)}")
    return ids


def weights(where: str, value: Any, ids: jax.Array) -> jax.Array | None:
    """Requires None, or floats in the shape of the expert ids."""
    if value is None:
        return None
    result = array(where, value)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(f"{where} must be floats, got {result.dtype}")
    if result.shape != ids.shape:
        expected, got = list(ids.shape), list(result.shape)
        raise ValueError(f"{where} must have the shape of expert_ids, {expected}, got {got}")
    return result
