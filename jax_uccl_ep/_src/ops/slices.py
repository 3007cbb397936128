"""Checks the slices of a ragged all-to-all on the device, where nothing can raise.

A check gives a fault: the five words `(status, rank, offset, size, index)` that `runtime/faults.py`
turns into an error. Its status is zero if all is well. If sizes differ, the third word is the size
that was expected. In the shapes below, R is the number of ranks and S the slices for each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_uccl_ep._src.runtime import faults


class Slices(NamedTuple):
    """The rows of one array that go to each rank, or come from it. Both fields are `[R, S]`."""

    offsets: jax.Array
    sizes: jax.Array

    def ends(self) -> jax.Array:
        """Returns where each slice ends once a rank's slices are laid end to end."""
        return jnp.cumsum(self.sizes, 1, dtype=jnp.int32)

    def covers(self, rows: int) -> jax.Array:
        """Returns whether each of the array's rows is in a slice."""
        used = (self.sizes > 0).astype(jnp.int32).ravel()
        edges = jnp.stack([self.offsets.ravel(), (self.offsets + self.sizes).ravel()])
        steps = jnp.zeros(rows, jnp.int32).at[edges].add(jnp.stack([used, -used]), mode="drop")
        return jnp.cumsum(steps, dtype=jnp.int32) > 0


class Transfers(NamedTuple):
    """What both ends say of each slice. Each field is `[2, R, S]`: sent, and then received."""

    sender: jax.Array
    number: jax.Array  # This is the slice's place in its sender's arguments.
    input_offsets: jax.Array
    send_sizes: jax.Array
    output_offsets: jax.Array
    recv_sizes: jax.Array


def checked(
    transfers: Transfers, operand_rows: int, output_rows: int
) -> tuple[Slices, Slices, jax.Array]:
    """Returns the slices to send, those to receive, and a fault.

    Both ends of a pair of ranks come to the same verdict. If one of the pair's slices is bad, all
    of them become empty.
    """
    sender, number, source, sizes, target, expected = transfers

    def is_outside(offsets: jax.Array, rows: int) -> jax.Array:
        return (sizes != 0) & ((sizes < 0) | (offsets < 0) | (sizes > rows - offsets))

    # The first sum that exceeds the output cannot have wrapped, unless a size is itself too large.
    too_many = jnp.cumsum(sizes.astype(jnp.uint32), 2, dtype=jnp.uint32) > np.uint32(output_rows)
    status = jnp.zeros_like(sizes)
    for wrong, reason in (  # The last that applies is reported.
        (too_many, faults.OUTPUTS_OVERLAP),
        (is_outside(target, output_rows), faults.OUTSIDE_OUTPUT),
        (is_outside(source, operand_rows), faults.OUTSIDE_OPERAND),
        (sizes != expected, faults.UNEQUAL_SIZES),
    ):
        status = jnp.where(wrong, reason, status)
    offset = jnp.where(status == faults.OUTSIDE_OPERAND, source, target)
    offset = jnp.where(status == faults.UNEQUAL_SIZES, expected, offset)
    fault = _first_fault(status, sender, offset, sizes, number)
    sizes = jnp.where((status != 0).any(2, keepdims=True), 0, sizes)
    return Slices(source[0], sizes[0]), Slices(target[1], sizes[1]), fault


def with_overlap(fault: jax.Array, slices: Slices, status: int, rank: jax.Array) -> jax.Array:
    """Returns `fault` if it is one, and otherwise one with `status` if any slices share a row."""
    sizes = slices.sizes.ravel()
    last = np.iinfo(np.int32).max  # Empty slices go to the end, where they meet no other.
    offsets, sizes = lax.sort(
        (jnp.where(sizes > 0, slices.offsets.ravel(), last), sizes), num_keys=1
    )
    overlaps = offsets < jnp.concatenate([offsets[:1], (offsets + sizes)[:-1]])
    found = _first_fault(jnp.where(overlaps, status, 0), rank, offsets, sizes, 0)
    return jnp.where(fault[0] != 0, fault, found)


def _first_fault(status: jax.Array, *fields: jax.Array | int) -> jax.Array:
    words = [jnp.broadcast_to(jnp.int32(word), status.shape).ravel() for word in (status, *fields)]
    return jnp.stack(words)[:, jnp.argmax(words[0] != 0)]
