"""Holds the options of shared groups, from `configure_shared_groups` or else the environment."""

import inspect
from collections.abc import Mapping
from typing import Any

from jax.sharding import AbstractDevice, AbstractMesh

from jax_uccl_ep._src.core import environment
from jax_uccl_ep._src.runtime.group import Group

_NAMES = sorted(inspect.signature(Group).parameters.keys() - {"mesh", "axis", "name", "connect"})

configured: dict[str, Any] = {}


def current() -> dict[str, Any]:
    return environment.shared_options() | configured


def check(where: str, options: Mapping[str, Any]) -> None:
    """Raises if no group could have these options. It does not start JAX's backends."""
    if unknown := sorted(options.keys() - set(_NAMES)):
        raise TypeError(f"{where}: there is no option {unknown[0]!r}, but only {', '.join(_NAMES)}")
    device = AbstractDevice(device_kind="cpu", num_cores=None, platform="cpu")
    mesh = AbstractMesh((1,), ("expert",), abstract_device=device)
    try:
        Group(mesh, "expert", connect=False, **{k: v for k, v in options.items() if v is not None})
    except (TypeError, ValueError) as error:
        raise type(error)(f"{where}: {str(error).removeprefix('Group: ')}") from None
