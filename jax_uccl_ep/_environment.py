"""The environment variables that a group reads as it is made. docs/running.md describes them."""

import os

from jax_uccl_ep import _checks
from jax_uccl_ep._extension import native

PREFIX = "JAX_UCCL_EP_"


def text(name: str) -> str:
    return os.environ.get(PREFIX + name, "")


def parse_integer(where: str, value: str) -> int:
    try:
        return int(value, 0)
    except ValueError:
        raise ValueError(f"{where} must be an integer, got {value!r}") from None


def integer(name: str) -> int | None:
    return parse_integer(PREFIX + name, text(name)) if text(name) else None


def flag(name: str) -> bool | None:
    return _choice(name, "1", "0") == "1" if text(name) else None


def _bounded(name: str, default: int, low: int, high: int) -> int:
    value = integer(name)
    return default if value is None else _checks.integer(PREFIX + name, value, low=low, high=high)


def _choice(name: str, *choices: str) -> str:
    return _checks.one_of(PREFIX + name, text(name) or choices[0], list(choices))


def first_count() -> int:
    return (integer("FIRST_COUNT") or 0) % 2**64


def silence() -> int:
    return _bounded("SILENCE", native.DEFAULT_SILENCE, 2, 86400)


def shuffle_seed() -> int | None:
    seed = integer("SHUFFLE_SEED")
    return None if seed is None else seed % 2**64


def peer_access() -> bool:
    return flag("PEER_ACCESS") is not False


def executor_order() -> str:
    return _choice("SIMT_ORDER", "sequencer", "stream")


def executor() -> dict[str, int]:
    warp_size = int(_choice("SIMT_WARP_SIZE", "32", "64"))
    return {
        "warp_size": warp_size,
        "block_warps": _bounded("SIMT_BLOCK_WARPS", 2, 2, native.MAX_BLOCK_THREADS // warp_size),
        "resident_blocks": _bounded("SIMT_RESIDENT_BLOCKS", 2, 1, 64),
        "seed": (integer("SIMT_SEED") or 0) % 2**64,
    }
