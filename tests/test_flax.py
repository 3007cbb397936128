"""The Flax layer against a dense one that runs every expert on every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from support import make_mesh

from jax_uccl_ep.flax import MoE

X = np.random.default_rng(0).normal(size=(8, 5, 12)).astype("float32")


def dense_loss(params, x):
    probabilities = jax.nn.softmax(x @ params["router"])
    chosen = (probabilities >= jnp.sort(probabilities)[..., -2:-1]).astype("float32")
    gate, up = (jnp.einsum("bth,ehi->btei", x, params[name]) for name in ("w_gate", "w_up"))
    y = jnp.einsum(
        "bte,btei,eih->bth", chosen * probabilities, jax.nn.silu(gate) * up, params["w_down"]
    )
    balance = 8 * (chosen.mean((0, 1)) / 2 * probabilities.mean((0, 1))).sum()
    return (y**2).sum() + 10 * balance


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_values_and_gradients(open_group, kind):
    group = open_group(make_mesh(kind, data=2, expert=4))

    def loss(layer, x):
        y, aux = layer(x)
        return (y**2).sum() + 10 * aux.balance_loss

    with jax.set_mesh(group.mesh):
        layer = MoE(12, 20, 8, 2, group=group, rngs=nnx.Rngs(0))
        x = jax.device_put(X, jax.P(("data", "expert")))
        value, (grads, dx) = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))(layer, x)
    assert layer.w_up[...].addressable_shards[0].data.shape == (2, 12, 20)

    params = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))
    expected = jax.jit(jax.value_and_grad(dense_loss, (0, 1)))(params, X)
    actual = (value, (nnx.to_pure_dict(grads), dx))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4), actual, expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_bfloat16_eagerly_with_no_mesh_set(open_group, kind):
    group = open_group(make_mesh(kind, expert=4))
    layer = MoE(12, 20, 8, 2, group=group, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    y, aux = nnx.clone(layer)(X)
    assert (y.shape, y.dtype, layer.w_up[...].dtype) == (X.shape, jnp.bfloat16, jnp.float32)
    assert_allclose(np.asarray(aux.load).sum(), 1, rtol=1e-6)


@pytest.mark.parametrize("spec", [jax.P(), jax.P("data")], ids=str)
def test_the_output_is_sharded_like_the_input(open_group, spec):
    group = open_group(make_mesh(AxisType.Explicit, data=2, expert=2))
    with jax.set_mesh(group.mesh):
        layer, x = MoE(12, 20, 8, 2, group=group, rngs=nnx.Rngs(0)), jax.device_put(X, spec)
        assert jax.typeof(jax.eval_shape(lambda x: x + layer(x)[0], x)) == jax.typeof(x)


def test_bad_input(open_group):
    options = {"group": open_group(), "rngs": nnx.Rngs(0)}
    with pytest.raises(ValueError, match="top_k must be between 1 and 8, got 9"):
        MoE(12, 20, 8, 9, **options)
    with pytest.raises(ValueError, match="multiple of the group's 4 ranks"):
        MoE(12, 20, 6, 2, **options)
    with pytest.raises(ValueError, match=r"\[T, ..., 16\], got \[8, 5, 12\]"):
        MoE(16, 20, 8, 2, **options)(X)
