"""Defines and checks the static options of a dispatch, its capacity among them."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, Literal, Self

from jax.sharding import PartitionSpec

from jax_uccl_ep._src.core import checks, fp8
from jax_uccl_ep._src.ops.routing import MODES
from jax_uccl_ep._src.runtime.group import require_experts
from jax_uccl_ep._src.runtime.shared import group_for


@dataclasses.dataclass(frozen=True)
class CapacityFactor:
    """A capacity of `ceil(factor * T * K)` rows per rank, or the worst case if that is less.

    T is the number of tokens on a rank and K is top-k, so a factor of 1 just fits an even load.
    """

    factor: float

    def __post_init__(self) -> None:
        checks.positive_number("CapacityFactor: factor", self.factor)


Capacity = int | Literal["worst_case"] | CapacityFactor


@dataclasses.dataclass(frozen=True, kw_only=True)
class DispatchOptions:
    """The keyword arguments of `dispatch`, which describes them, as one value."""

    group: Any = None  # It is a `Group` once checked.
    axis_name: Any = None
    num_experts: int
    capacity: Capacity
    on_overflow: str = "error"
    align: int = 1
    mode: str = "auto"
    wire_dtype: Any = None
    zero_padding: bool = True
    token_spec: PartitionSpec | None = None

    @classmethod
    def among(cls, values: Mapping[str, Any], **overrides: Any) -> Self:
        """Picks the options by name from `values`, such as a function's `locals()`."""
        names = values.keys() & {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: values[name] for name in names} | overrides)

    def checked(self, where: str) -> Self:
        """Returns the options in canonical form, or raises an error that starts with `where`."""
        group = group_for(where, self.group, self.axis_name)
        align = checks.integer(f"{where}: align", self.align)
        _check_capacity(f"{where}: capacity", self.capacity, align)
        checks.one_of(f"{where}: on_overflow", self.on_overflow, ["error", "drop"])
        checks.one_of(f"{where}: mode", self.mode, MODES)
        return dataclasses.replace(
            self,
            group=group,
            axis_name=None,
            num_experts=require_experts(where, self.num_experts, group),
            align=align,
            wire_dtype=fp8.checked_wire(f"{where}: wire_dtype", self.wire_dtype),
            zero_padding=checks.flag(f"{where}: zero_padding", self.zero_padding),
        )


def _check_capacity(where: str, capacity: Capacity, align: int) -> None:
    if isinstance(capacity, CapacityFactor):
        return
    if isinstance(capacity, str):
        checks.one_of(f"{where}, if a string,", capacity, ["worst_case"])
    elif not isinstance(capacity, numbers.Integral):
        hint = f": pass CapacityFactor({capacity})" if isinstance(capacity, float) else ""
        raise TypeError(
            f"{where} must be a static int, 'worst_case' or a CapacityFactor, got "
            f"{capacity!r}{hint}"
        )
    elif checks.integer(where, capacity) % align:
        raise ValueError(f"{where} must be a multiple of align={align}, got {capacity}")
