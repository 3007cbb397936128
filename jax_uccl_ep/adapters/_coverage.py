"""Refuses, by name, the versions and options of a framework that its adapter does not cover."""

import importlib.metadata
from collections.abc import Mapping, Sequence


def require_version(distribution: str, covered: Sequence[str]) -> None:
    """Raises unless one of the `covered` releases of `distribution` is installed.

    An adapter replaces private code, so it covers only the releases that it was compared with.
    """
    wanted = f"the adapter covers {distribution} {', '.join(covered)}"
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(
            f"jax_uccl_ep: {wanted}, which is not installed: "
            f"run `pip install {distribution}=={covered[-1]}`"
        ) from None
    if installed not in covered:
        raise ImportError(
            f"jax_uccl_ep: {wanted}, but {installed} is installed. "
            f"jax_uccl_ep.override_ragged_all_to_all() does not depend on the version"
        )


def refuse_options(framework: str, in_use: Mapping[str, object]) -> None:
    """Raises if any value of `in_use` is true. Each key names an option as its user wrote it."""
    if names := [name for name, used in in_use.items() if used]:
        raise NotImplementedError(
            f"jax_uccl_ep: the adapter for {framework} does not cover {', '.join(names)}. Change "
            f"that in the configuration. The library's guide to {framework} gives the reason and "
            f"the alternatives, under the adapter's refusals"
        )
