"""Defines `Routing`, which records where a dispatch put each token, and its internal parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_uccl_ep._src.core import fp8
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.runtime.group import Group

# Users pass these names to `jax.checkpoint_policies.save_only_these_names`.
TOKENS_NAME = "ep_tokens"
ROUTING_NAME = "ep_routing"

MODES = ("auto", "low_latency", "high_throughput")


class Plan(NamedTuple):
    """The int32 arrays with which one rank's kernels repeat or reverse a dispatch.

    There are R ranks, each with T tokens and C rows. A slot is one of a token's K choices.
    """

    ids: jax.Array  # [T, K]: each slot's expert, or -1 if it got no row.
    arrivals: jax.Array  # [C, 2]: (token * K + k, row) for the rows in use, by source, then slot.
    # [R + 1]: where each source begins in `arrivals`. The GPU kernels keep their layout before it.
    source_starts: jax.Array
    expert_index: jax.Array  # [C]
    status: jax.Array  # []


PLAN_LEAVES = len(Plan._fields)


def split_plan(operands: Sequence[Any]) -> tuple[Plan, list[Any]]:
    return Plan(*operands[:PLAN_LEAVES]), list(operands[PLAN_LEAVES:])


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The static options that all the calls on one routing share."""

    group: Group
    num_experts: int
    align: int
    zero_padding: bool
    mode: str

    @property
    def local_experts(self) -> int:
        return self.num_experts // self.group.size

    def layout_words(self, tokens: int) -> int:
        """Returns the size of the layout that a dispatch leaves for later calls."""
        layout, on_device = self.group._scratch_layout, self.group._backend.on_device
        return layout.layout_words(tokens, self.num_experts) if on_device else 0

    def require_fit(
        self,
        where: str,
        top_k: int,
        vectors: Sequence[jax.Array],
        scalars: jax.Array | None = None,
        wire: fp8.Fp8 | None = None,
    ) -> None:
        """Raises if one token's record is too large to send. Only a dispatch has `scalars`."""
        if wire and len(vectors) > native.MAX_DEVICE_ARRAYS:
            raise ValueError(
                f"{where}: with a wire_dtype, x may have at most {native.MAX_DEVICE_ARRAYS} "
                f"arrays, got {len(vectors)}: send the others with dispatch_like"
            )
        arrays = len(vectors) + sum(fp8.is_kept(wire, v) for v in vectors)
        needed = native.record_bytes(
            top_k,
            scalars is not None,
            0 if scalars is None else scalars.dtype.itemsize,
            [_row_bytes(vector, wire) for vector in vectors],
        )
        self.group._backend.require_fit(where, self.group._layout, arrays, needed)


def _row_bytes(rows: jax.Array, wire: fp8.Fp8 | None) -> int:
    if fp8.is_quantised(wire, rows):
        return native.fp8_bytes(rows.shape[-1])
    return rows.shape[-1] * rows.dtype.itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Routing:
    """Where `dispatch` put each token. It is a pytree of arrays, with no state in the runtime.

    Shapes are one rank's, with El local experts and a capacity of C rows. On global arrays, each
    field but `kept` has a leading axis of shards.

    Attributes:
      group_sizes: `[El]` int32, the rows of each local expert, including alignment.
      expert_index: `[C]` int32, each row's local expert, or -1 in padding.
      weights: `[C]`, each row's routing weight, or zero in padding. They are differentiable, and
        float32 unless the tokens are float64.
      demand: `[El]` int32, the rows asked of each local expert, before drops and alignment.
      capacity_needed: `[]` int32, the least capacity at which none of the ranks would overflow.
      kept: Bools in the shape of `expert_ids`, true for the choices that got a row.
      status: `[]` int32. It is 0 normally, 1 for an overflow, 2 for an invalid expert id, and, on a
        GPU, 3 if the group has ended.
    """

    group_sizes: jax.Array
    expert_index: jax.Array
    weights: jax.Array
    demand: jax.Array
    capacity_needed: jax.Array
    kept: jax.Array
    status: jax.Array

    _ids: jax.Array = dataclasses.field(repr=False)
    _arrivals: jax.Array = dataclasses.field(repr=False)
    _source_starts: jax.Array = dataclasses.field(repr=False)
    _scheme: Scheme = dataclasses.field(repr=False, metadata={"static": True})
    # This is the `Placement.token_axes` of the dispatch.
    _token_axes: tuple[tuple[str, ...], ...] | None = dataclasses.field(
        repr=False, metadata={"static": True}
    )

    @property
    def _plan(self) -> Plan:
        return Plan(self._ids, self._arrivals, self._source_starts, self.expert_index, self.status)
