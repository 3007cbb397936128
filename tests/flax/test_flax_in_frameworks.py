"""The Flax layers as frameworks use them: unrolled, rematerialised, accumulated and exported."""

import importlib.util
import re

import jax
import numpy as np
import pytest
import support
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from support import count_equations, make_mesh

import jax_uccl_ep as ep
from jax_uccl_ep.flax import MoE, linen

X = np.random.default_rng(0).normal(size=(16, 12)).astype("float32")


def functional(group, **options):
    """Returns the NNX layer as a function of its parameters and tokens, and those parameters."""
    graph, state = nnx.split(MoE(12, 20, 8, 2, group=group, rngs=nnx.Rngs(0), **options))
    return lambda state, x: nnx.merge(graph, state)(x), state


def in_linen(group, **options):
    layer = linen.MoE(12, 20, 8, 2, group=group, **options)
    return layer.apply, jax.jit(layer.init)(jax.random.key(0), X)


@pytest.mark.one_backend
def test_a_layer_adds_few_instructions_to_a_training_step():
    """Compilation time follows this count. With a loop for each product, a layer added 10,000."""
    group = ep.Group(make_mesh(expert=4), "expert", connect=False)
    layer, state = functional(group)

    def loss(state, x):
        for _ in range(2):
            x += layer(state, x)[0]
        return (x**2).mean()

    x = jax.ShapeDtypeStruct((1024, 12), "float32")
    text = jax.jit(jax.grad(loss, (0, 1))).lower(state, x).compile().as_text()
    assert len(re.findall(r"^ +(?:ROOT )?%\S+ = ", text, re.MULTILINE)) < 2 * 800


@pytest.mark.parametrize(
    ("make", "capacity", "inside", "axes"),
    [
        (functional, None, False, {"data", "expert"}),
        (functional, 3, True, {"data"}),
        (in_linen, 3, False, {"data", "expert"}),
    ],
)
def test_reduced_parameters_keep_their_gradients_unreduced(
    open_group, make, capacity, inside, axes
):
    group = open_group(make_mesh(AxisType.Explicit, data=2, expert=2))
    tokens = jax.P(("data", "expert"))
    with jax.set_mesh(group.mesh):
        layer, state = make(group, capacity=capacity, shared_intermediate=6)
        x = jax.reshard(X, tokens)

        def loss(state, x):
            def outputs(state, x):
                return layer(state, x)[0]

            y = (jax.shard_map(outputs, out_specs=tokens) if inside else outputs)(state, x)
            return (y**2).sum()

        def reduced(a):
            spec = jax.typeof(a).sharding.spec
            return jax.reshard(a, jax.P(*spec, reduced=axes.difference(spec)))

        expected = jax.jit(jax.grad(loss))(state, x)
        state = jax.tree.map(reduced, state)
        step = jax.jit(jax.grad(loss)).lower(state, x).compile()
        # Every rank has the router and the shared expert, so the expert axis also sums theirs.
        assert ("all-reduce" in step.as_text()) == ("expert" not in axes)
        for actual, wanted in zip(*map(jax.tree.leaves, (step(state, x), expected)), strict=True):
            assert "data" in jax.typeof(actual).sharding.spec.unreduced
            assert_allclose(jax.reshard(actual, jax.P()), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("matmul", [ep.grouped_matmul, lax.ragged_dot])
def test_a_policy_can_save_the_products(matmul):
    group = ep.Group(make_mesh(expert=2), "expert", connect=False)
    layer, state = functional(group, grouped_matmul=matmul, shared_intermediate=6)

    def products(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        saving = jax.checkpoint(lambda state: (layer(state, X)[0] ** 2).sum(), policy=policy)
        step = jax.make_jaxpr(jax.grad(saving))(state).jaxpr
        return count_equations(step, "ep_grouped_matmul", "ragged_dot_general", "dot_general")

    assert products() - products("ep_products") == 6


@pytest.mark.parametrize("make", [functional, in_linen])
def test_export(open_group, make):
    support.require(importlib.util.find_spec("flatbuffers"), "JAX serialises with flatbuffers")
    group = open_group(2)
    with jax.set_mesh(group.mesh):
        layer, state = make(group)
        leaves, tree = jax.tree.flatten(state)
        function = jax.jit(lambda leaves, x: layer(tree.unflatten(leaves), x))
        stored = jax.export.export(function)(leaves, X).serialize()
        actual, expected = jax.export.deserialize(stored).call(leaves, X), function(leaves, X)
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), actual, expected)
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 12"), "float32")
        with pytest.raises(ValueError, match=r"MoE: x must have static sizes, got .* \[t, 12\]"):
            jax.export.export(function)(leaves, symbolic)
