"""Jits functions so that their caches keep neither a closed group nor a user's function alive.

`jax.jit` keeps its static arguments for as long as the jitted function lives, which for one made
at import is for ever.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jax_uccl_ep._src.runtime.group import Group


def _reference(function: Any, on_death: Any = None) -> Any:
    return (weakref.WeakMethod if inspect.ismethod(function) else weakref.ref)(function, on_death)


class WeakFunction:
    """Calls a function without keeping it alive. It is hashed and compared as that function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.reference = _reference(function)
        self._hash = hash(self.reference)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.reference()(*args, **kwargs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakFunction) and self.reference == other.reference


def cached_jit(
    group: Group, function: Callable[..., Any], *static: Any, uses: tuple[Any, ...] = ()
) -> Callable[..., Any]:
    """Returns `function`, jitted, with `static` as its first arguments.

    Its traces and compiled programs are freed when the target of any `WeakFunction` among `uses`
    is collected, or when `group` closes, unless it is a shared group, which may connect again.
    """
    weak = tuple(use for use in uses if isinstance(use, WeakFunction))
    programs, key = group._jit_cache, (function, weak)
    if (entry := programs.get(key)) is None:
        # JAX keys its caches weakly on the function object, so they die with this wrapper.
        own = functools.wraps(function)(lambda *args: function(*args))
        watches = [_reference(w.reference(), lambda _: programs.pop(key, None)) for w in weak]
        entry = programs[key] = jax.jit(own, static_argnums=range(len(static))), watches
    return functools.partial(entry[0], *static)
