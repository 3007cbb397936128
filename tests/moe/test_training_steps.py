"""What a framework's training step needs: deferred all-reduces, and products that are saved."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_array_equal
from support import DS, IDS, SCALES, WEIGHTS, X, count_equations, make_mesh

import jax_uccl_ep as ep

MATRICES = SCALES[:, None, None] * np.eye(4, dtype=np.float32)


def by_hand(group, x, ids, weights, w):
    rows, routing = ep.dispatch(x, ids, weights, group=group, num_experts=8, capacity=8)
    return ep.combine(ep.grouped_matmul(rows, w, routing), routing)


def with_moe(capacity, group, x, ids, weights, w):
    def experts(w, rows, routing):
        return ep.grouped_matmul(rows, w, routing)

    return ep.moe(x, ids, weights, experts, w, group=group, num_experts=8, capacity=capacity)


LAYERS = {
    "by hand": by_hand,
    "one round": functools.partial(with_moe, 8),
    "many rounds": functools.partial(with_moe, 1),
}


@pytest.mark.parametrize("inside", [False, True], ids=["global", "shard_map"])
@pytest.mark.parametrize("name", LAYERS)
def test_reduced_parameters_keep_their_gradients_unreduced(open_group, name, inside):
    group = open_group(make_mesh(AxisType.Explicit, data=2, expert=2))
    layer, tokens = functools.partial(LAYERS[name], group), jax.P(("data", "expert"))
    if inside:
        layer = jax.shard_map(layer, out_specs=tokens)
    with jax.set_mesh(group.mesh):
        w = jax.reshard(MATRICES, jax.P("expert", reduced={"data"}))
        batch = jax.reshard((X, IDS, WEIGHTS), tokens)
        step = (
            jax.jit(jax.grad(lambda w, *batch: layer(*batch, w).sum())).lower(w, *batch).compile()
        )
        gradient = step(w, *batch)
        assert jax.typeof(gradient).sharding.spec.unreduced == {"data"}
        assert "all-reduce" not in step.as_text()
        assert_array_equal(
            jax.reshard(gradient, jax.P()), np.outer(DS, np.ones(16)).reshape(8, 4, 4)
        )


@pytest.mark.parametrize("name", LAYERS)
def test_a_policy_can_save_the_products(open_group, name):
    group = open_group()

    def products_and_gradients(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        layer = jax.checkpoint(functools.partial(LAYERS[name], group, X, IDS), policy=policy)
        step = jax.jit(jax.value_and_grad(lambda *a: layer(*a).sum(), (0, 1)))
        jaxpr = step.trace(WEIGHTS, MATRICES).jaxpr.jaxpr
        return count_equations(jaxpr, "ep_grouped_matmul"), step(WEIGHTS, MATRICES)

    recomputing, expected = products_and_gradients()
    saving, actual = products_and_gradients("ep_products")
    assert saving == recomputing - 1
    jax.tree.map(assert_array_equal, actual, expected)


def test_the_name_leaves_a_product_linear():
    product = functools.partial(ep.grouped_matmul, w=MATRICES, routing=jnp.ones(8, int))
    assert_array_equal(jax.linear_transpose(product, X)(X)[0], X * SCALES[:, None])
