"""Reads and checks the `JAX_UCCL_EP_*` environment variables."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Any

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.extension import native

PREFIX = "JAX_UCCL_EP_"
# Shared groups take these options of `Group` from variables.
_GROUP_OPTIONS = (
    *("BACKEND", "TRANSPORT", "TIMEOUT"),
    *("BUFFER_BYTES", "LANES", "MAX_BLOCKS", "PROXY_THREADS", "RANKS_PER_HOST"),
)
NAMES = (
    *("CPU_KERNELS", "FIRST_COUNT", "INTERFACE", "PEER_ACCESS", "SHUFFLE_SEED", "SILENCE"),
    *("NICS", "GID_INDEX", "MTU", "TRAFFIC_CLASS", "SERVICE_LEVEL", "PKEY_INDEX", "ACK_TIMEOUT"),
    *("QUEUE_PAIRS", "BYTES_IN_FLIGHT", "GPUDIRECT", "DMABUF", "ALWAYS_FLUSH"),
    *("SIMT_BLOCK_WARPS", "SIMT_ORDER", "SIMT_RESIDENT_BLOCKS", "SIMT_SEED", "SIMT_WARP_SIZE"),
    *("TUNED", "TUNE_API_KEY"),
    *(f"SHARED_{option}" for option in _GROUP_OPTIONS),
)
# Kubernetes sets such variables for every Service, and a Service may be named jax-uccl-ep.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_\d+_(TCP|UDP|SCTP).*)?)")


def validate() -> None:
    """Raises for an unknown variable, or for a bad value of the one that the C++ code reads."""
    refuse_unknown()
    native.cpu_kernels()


def refuse_unknown() -> None:
    """Raises for a variable that has our prefix but an unknown name, which is probably a typo."""
    known = {PREFIX + name for name in NAMES}
    in_kubernetes = "KUBERNETES_SERVICE_HOST" in os.environ
    problems = [
        _suggest(variable)
        for variable in sorted(os.environ.keys() - known)
        if variable.upper().startswith(PREFIX)
        and not (in_kubernetes and _SERVICE_LINK.fullmatch(variable))
    ]
    if problems:
        raise ValueError(" ".join(problems))


def _suggest(variable: str) -> str:
    unknown = f"{variable} is set, but jax_uccl_ep has no such variable."
    suffix = variable.upper().removeprefix(PREFIX)
    if suffix in _GROUP_OPTIONS:
        return (
            f"{unknown} It is an option of the group: Group(..., {suffix.lower()}=...). For shared "
            f"groups, set {shared_variable(suffix)}."
        )
    for name in difflib.get_close_matches(suffix, NAMES, 1, 0.7):
        return f"{unknown} Did you mean {PREFIX}{name}?"
    return f"{unknown} After {PREFIX} it knows {', '.join(sorted(NAMES))}."


def text(name: str) -> str:
    assert name in NAMES, name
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
    return default if value is None else checks.integer(PREFIX + name, value, low=low, high=high)


def _choice(name: str, *choices: str) -> str:
    return checks.one_of(PREFIX + name, text(name) or choices[0], list(choices))


def shared_variable(option: str) -> str:
    return f"{PREFIX}SHARED_{option.upper()}"


def shared_options(variables: Mapping[str, str] = os.environ) -> dict[str, Any]:
    """Returns the options of `Group` that variables set for shared groups."""
    options: dict[str, Any] = {}
    for option in map(str.lower, _GROUP_OPTIONS):
        if not (value := variables.get(variable := shared_variable(option))):
            continue
        if option in ("backend", "transport"):
            options[option] = value
        elif option == "timeout":
            options[option] = _parse_number(variable, value)
        else:
            options[option] = parse_integer(variable, value)
    return options


def _parse_number(where: str, value: str) -> float:
    try:
        return float(value)
    except ValueError:
        raise ValueError(f"{where} must be a number, got {value!r}") from None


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
