"""Seeded arguments for `ragged_all_to_all`, with their results and gradients from NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

import jax_uccl_ep as ep

LONGEST = 5  # No slice has more rows.


class RaggedCase:
    """Each rank's arguments, stacked. Slices lie in any order, with gaps, and some are empty."""

    def __init__(self, seed, ranks=4, slices=2, row=(3,), dtype="float32", index_groups=None):
        random = np.random.default_rng(seed)
        self.members = index_groups or [list(range(ranks))]
        self.index_groups, self.slices = index_groups, slices
        count = len(self.members[0]) * slices
        self.sizes = random.integers(LONGEST + 1, size=(ranks, count)) * (
            random.random((ranks, count)) < 0.8
        )

        def offsets():
            places = np.stack([random.permutation(count) for _ in range(ranks)])
            return places * (LONGEST + 1) + random.integers(2, size=places.shape)

        def rows(spare):
            values = random.integers(-3, 4, (ranks, count * (LONGEST + 1) + spare, *row))
            return values.astype(np.float32).astype(jnp.dtype(dtype))

        self.operand, self.output = rows(0), rows(3)
        self.sources, self.targets = offsets(), self.swapped(offsets())
        self.expected_sizes = self.swapped(self.sizes)

    def swapped(self, table):
        result = np.empty_like(table)
        for members in self.members:
            blocks = table[members].reshape(len(members), len(members), -1)
            result[members] = blocks.swapaxes(0, 1).reshape(len(members), -1)
        return result

    def indices(self):
        return [
            a.astype(np.int32)
            for a in (self.sources, self.sizes, self.targets, self.expected_sizes)
        ]

    def transfers(self):
        for members in self.members:
            for sender in members:
                for i, (source, size, target) in enumerate(
                    zip(*(a[sender] for a in self.indices()[:3]), strict=True)
                ):
                    receiver = members[i // self.slices]
                    yield (
                        np.s_[sender, source : source + size],
                        np.s_[receiver, target : target + size],
                    )

    def forward(self, operand, output):
        result = np.array(output)
        for source, target in self.transfers():
            result[target] = operand[source]
        return result

    def backward(self, cotangent):
        d_operand, d_output = np.zeros_like(self.operand), np.array(cotangent)
        for source, target in self.transfers():
            d_operand[source], d_output[target] = cotangent[target], 0
        return d_operand, d_output

    def call(self, group, *arrays):
        options = {"axis_name": group.axes, "axis_index_groups": self.index_groups, "group": group}
        return ep.ragged_all_to_all(*arrays, **options)

    def function(self, group, wrap=lambda call: call, **options):
        """Returns a jitted function of the stacked operands and outputs."""

        @jax.shard_map(
            mesh=group.mesh, in_specs=jax.P(group.axes), out_specs=jax.P(group.axes), **options
        )
        def on_rank(*arrays):
            return wrap(functools.partial(self.call, group))(*(a[0] for a in arrays))[None]

        jitted = jax.jit(on_rank)
        return lambda operand, output, indices=None: jitted(
            operand, output, *(indices or self.indices())
        )

    def check(self, function):
        result = function(self.operand, self.output, self.indices())
        assert result.dtype == self.output.dtype
        assert np.asarray(result).tobytes() == self.forward(self.operand, self.output).tobytes()

    def check_gradients(self, function):
        cotangent = np.random.default_rng(0).integers(1, 9, self.output.shape).astype(np.float32)
        gradients = jax.vjp(function, self.operand, self.output)[1](cotangent)
        for gradient, expected in zip(gradients, self.backward(cotangent), strict=True):
            assert_array_equal(gradient, expected)
