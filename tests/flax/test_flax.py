"""The Flax layer against a dense one that runs every expert on every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal
from support import GPU_BACKEND, make_mesh

import jax_uccl_ep as ep
from jax_uccl_ep.flax import BalancingBias, MoE, linen

X = np.random.default_rng(0).normal(size=(8, 5, 12)).astype("float32")
MASK = np.random.default_rng(1).random((8, 5)) < 0.7
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
SHARDED = {"tensor_axis": "tensor", "fsdp_axis": "data", "shared_intermediate": 6}

assert_close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-4)


def make(group, **options):
    """Makes a layer, by default with `ragged_dot`, which compiles much faster than ours."""
    options.setdefault("grouped_matmul", lax.ragged_dot)
    return MoE(12, 20, 8, 2, group=group, rngs=nnx.Rngs(0), **options)


def arrays(layer):
    return jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))


def mix(params, x, gates):
    gate, up = (jnp.einsum("th,ehi->tei", x, params[name]) for name in ("w_gate", "w_up"))
    y = jnp.einsum("te,tei,eih->th", gates, jax.nn.silu(gate) * up, params["w_down"])
    if "shared_up" in params:
        inner = jax.nn.silu(x @ params["shared_gate"]) * (x @ params["shared_up"])
        y += inner @ params["shared_down"]
    return y


def dense(params, x):
    """Returns the outputs, the losses and the counts of `[T, H]` tokens."""
    logits = x @ params["w_router"]
    probabilities = jax.nn.softmax(logits)
    chosen = (probabilities >= jnp.sort(probabilities)[:, -2:-1]).astype("float32")
    balance = 8 * (chosen.mean(0) / 2 * probabilities.mean(0)).sum()
    z = (jax.nn.logsumexp(logits, -1) ** 2).mean()
    return mix(params, x, chosen * probabilities), 10 * balance + z, chosen.sum(0)


def check_against_dense(layer, call, x, mask):
    def loss(layer, x):
        y, aux = call(layer, x, mask)
        return (y**2).sum() + 10 * aux.balance_loss + aux.z_loss, aux.counts

    def dense_loss(params, x):
        y, losses, counts = dense(params, x[mask])
        return (y**2).sum() + losses, counts

    clean = np.nan_to_num(np.asarray(x))
    expected = jax.jit(jax.value_and_grad(dense_loss, (0, 1), has_aux=True))(arrays(layer), clean)
    with jax.set_mesh(layer.group.mesh):
        values, (grads, dx) = nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1), has_aux=True))(
            layer, x
        )
    jax.tree.map(assert_close, (values, (nnx.to_pure_dict(grads), dx)), expected)
    return grads


def test_values_and_gradients_over_several_rounds(open_group):
    group = open_group(make_mesh(data=2, expert=4))
    layer = make(group, capacity=4, grouped_matmul=ep.grouped_matmul)
    check_against_dense(layer, lambda layer, x, _: layer(x), X, np.ones_like(MASK))


@pytest.mark.one_backend
def test_the_gpu_kernels_get_one_round_unless_it_is_differentiated(open_group):
    group = open_group(make_mesh(expert=2, tensor=2), backend=GPU_BACKEND)
    layer = make(group, grouped_matmul=ep.grouped_matmul, tensor_axis="tensor", align=2)
    x = np.random.default_rng(0).normal(size=(600, 12)).astype("float32")
    ids = np.zeros((600, 2), "int32")  # No routing needs more rows: every slot is for one expert.

    def call(x):
        return layer(x, expert_ids=ids, weights=np.ones(ids.shape, "float32"))[0]

    def expected(x):
        return mix(arrays(layer), x, np.tile(np.float32([2, 0, 0, 0, 0, 0, 0, 0]), (600, 1)))

    forward, backward = jax.jit(call).lower(x), jax.jit(jax.grad(lambda x: call(x).sum())).lower(x)
    worst_case, usual = "<1204x12xf32>", "<754x12xf32>"  # Each has 4 rows to align the experts.
    assert (worst_case in forward.as_text(), usual in forward.as_text()) == (True, False)
    assert (worst_case in backward.as_text(), usual in backward.as_text()) == (False, True)
    assert_close(forward.compile()(x), jax.jit(expected)(x))
    assert_close(backward.compile()(x), jax.jit(jax.grad(lambda x: expected(x).sum()))(x))


@KINDS
def test_tensor_and_fsdp_sharding_with_shared_experts_and_a_mask(open_group, kind):
    group = open_group(make_mesh(kind, data=2, expert=2, tensor=2))
    layer = make(group, **SHARDED)
    assert layer.w_up[...].addressable_shards[0].data.shape == (4, 6, 10)
    assert layer.shared_down[...].addressable_shards[0].data.shape == (3, 6)
    x = np.where(MASK[..., None], X, np.nan)
    x = jax.device_put(x, jax.NamedSharding(group.mesh, jax.P(("expert", "tensor"))))
    grads = check_against_dense(layer, lambda layer, x, mask: layer(x, mask=mask), x, MASK)
    for name, grad in grads.items():
        assert grad[...].sharding.is_equivalent_to(getattr(layer, name)[...].sharding, grad.ndim)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(open_group, check_vma):
    layer = make(open_group(make_mesh(data=2, expert=2, tensor=2)), **SHARDED)

    def call(layer, x, mask):
        (graph, state), tokens = nnx.split(layer), jax.P(("data", "expert"))
        return jax.shard_map(
            lambda state, x, mask: nnx.merge(graph, state)(x, mask=mask),
            in_specs=(nnx.get_partition_spec(state), tokens, tokens),
            out_specs=(tokens, ep.flax.Aux(jax.P(), jax.P(), jax.P(), tokens)),
            check_vma=check_vma,
        )(state, x, mask)

    check_against_dense(layer, call, X, MASK)


@KINDS
@pytest.mark.parametrize(
    ("shape", "spec"), [((1, 1), ()), ((2, 5), ("data",)), ((8, 1), ("data",))]
)
def test_any_batch_comes_back_as_it_came(open_group, kind, shape, spec):
    group = open_group(make_mesh(kind, data=2, expert=4))
    layer, x = make(group), X[: shape[0], : shape[1]]
    expected, _, counts = dense(arrays(layer), x.reshape(-1, 12))
    x = jax.device_put(x, jax.NamedSharding(group.mesh, jax.P(*spec)))
    y, aux = layer(x)  # Eagerly, with no mesh set.
    assert jax.typeof(y) == jax.typeof(x)
    assert_close(y, expected.reshape(x.shape))
    assert_array_equal(aux.counts, counts)
    assert_array_equal(np.bincount(np.ravel(aux.expert_ids), minlength=8), counts)
    assert_close(aux.load, counts / counts.sum())


def test_routing_from_the_caller(open_group):
    layer, x = make(open_group()), X[:, 0]
    params, ids = arrays(layer), np.tile([5, -1, 0], (8, 1))
    y, aux = layer(x, expert_ids=ids, weights=np.tile(np.float32([2, 7, 3]), (8, 1)))
    assert_close(y, mix(params, x, np.tile(np.float32([3, 0, 0, 0, 0, 2, 0, 0]), (8, 1))))
    assert aux.counts.tolist() == [8, 0, 0, 0, 0, 8, 0, 0]
    gates = jax.nn.softmax(x @ params["w_router"]) * np.float32([[1, 0, 0, 0, 0, 1, 0, 0]])
    assert_close(layer(x, expert_ids=ids)[0], mix(params, x, gates))


def test_bfloat16_fp8_and_aligned_rows(open_group):
    seen = []

    def matmul(rows, w, group_sizes):
        seen.append(len(rows) % 8)
        return lax.ragged_dot(rows, w, group_sizes)

    options = {"dtype": jnp.bfloat16, "align": 8, "grouped_matmul": matmul}
    group = open_group()
    layer = nnx.clone(make(group, wire_dtype=jnp.float8_e4m3fn, **options))
    y, exact = layer(X)[0], dense(arrays(layer), X.reshape(-1, 12))[0].reshape(X.shape)
    assert (y.dtype, layer.w_up[...].dtype, set(seen)) == (jnp.bfloat16, jnp.float32, {0})
    assert 0.02 < np.linalg.norm(np.float32(y) - exact) / np.linalg.norm(exact) < 0.08


def test_the_balancing_bias_in_a_bfloat16_model_under_adamw(open_group):
    group = open_group(make_mesh(data=2, expert=2))
    options = {"router": ep.routers.Sigmoid(), "param_dtype": jnp.bfloat16}
    layer = MoE(
        12, 4, 4, 2, group=group, rngs=nnx.Rngs(0), grouped_matmul=lax.ragged_dot, **options
    )
    layer.bias[...] += 1
    optimizer = nnx.Optimizer(layer, optax.adamw(0.1, weight_decay=0.5), wrt=nnx.Param)
    ids = np.repeat(np.arange(4), [6, 2, 4, 4]).reshape(8, 2)  # No shard's counts are like these.

    @nnx.jit
    def step(layer, optimizer, x):
        def loss(layer):
            y, aux = layer(x, expert_ids=ids)
            return y.sum(), aux.counts

        grads, counts = nnx.grad(loss, has_aux=True)(layer)
        optimizer.update(layer, grads)
        layer.update_bias(counts)

    with jax.numpy_dtype_promotion("standard"):  # For optax.
        step(layer, optimizer, X[:, 0].astype(jnp.bfloat16))
    assert list(nnx.state(layer, BalancingBias)) == ["bias"]
    shards = layer.bias[...].addressable_shards
    assert len(shards) == 4
    for shard in shards:
        assert_allclose(shard.data, np.float32([0.999, 1.001, 1, 1]), rtol=1e-7, strict=True)


@KINDS
@pytest.mark.one_backend
def test_an_abstract_layer_has_the_sharding_and_any_mesh_the_values(open_group, kind):
    group = open_group(make_mesh(kind, data=2, expert=2, tensor=2))
    options = SHARDED | {"router": ep.routers.Sigmoid()}
    real, abstract = make(group, **options), nnx.eval_shape(lambda: make(group, **options))
    for a, b in zip(*map(jax.tree.leaves, (real, abstract)), strict=True):
        assert a.sharding.is_equivalent_to(jax.NamedSharding(group.mesh, b.sharding.spec), a.ndim)
    assert real.w_down.out_sharding == ("expert", "tensor", "data")
    alone = make(open_group(1), shared_intermediate=6, router=options["router"])
    jax.tree.map(assert_array_equal, arrays(real), arrays(alone))
    assert 0.9 < arrays(real)["w_up"].std() * 12**0.5 < 1.1


RULES = [("exp", "ranks"), ("embed", "ranks"), ("embed", "data"), ("mlp", None), ("batch", "data")]
LOGICAL = {"axis_name": "exp", "fsdp_axis": "embed", "tensor_axis": "mlp"}


@pytest.mark.kernels
@pytest.mark.usefixtures("shared_groups")
@pytest.mark.parametrize(("kind", "api"), [(AxisType.Auto, "linen"), (AxisType.Explicit, "nnx")])
def test_a_layer_made_while_tracing_takes_logical_names(kind, api):
    mesh = make_mesh(kind, data=2, ranks=2)
    options = LOGICAL | {"grouped_matmul": lax.ragged_dot, "token_spec": jax.P(("batch", "exp"))}
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        if api == "nnx":
            layer = nnx.jit(lambda: MoE(12, 20, 8, 2, rngs=nnx.Rngs(0), **options))()
            (y, _), params, w_up = layer(X), arrays(layer), layer.w_up[...]
        else:
            module = linen.MoE(12, 20, 8, 2, **options)
            (y, _), variables = jax.jit(module.init_with_output)(jax.random.key(0), X)
            specs = nn.logical_to_mesh(nn.get_partition_spec(variables))
            assert specs["params"]["w_up"] == jax.P("ranks", "data", None)
            params = {name: np.asarray(box.value) for name, box in variables["params"].items()}
            w_up = variables["params"]["w_up"].value
        with pytest.raises(ValueError, match=r"got 'mlp', which Flax's rules map to \(\)"):
            ep.shared_group(mesh, "mlp")
    assert w_up.addressable_shards[0].data.shape == (4, 6, 20)
    assert_close(np.reshape(np.asarray(y), (-1, 12)), jax.jit(dense)(params, X.reshape(-1, 12))[0])
    ep.shared_group(mesh, "ranks").check()


@KINDS
def test_a_layer_with_no_group_is_the_same_made_eagerly_or_while_tracing(kind):
    def made():
        return MoE(12, 20, 8, 2, rngs=nnx.Rngs(0), router=ep.routers.Sigmoid())

    mesh = make_mesh(kind, shuffle=1, expert=2)
    with jax.set_mesh(mesh):
        eager, traced = made(), nnx.jit(made)()
    assert jax.tree.structure(eager) == jax.tree.structure(traced)
    for layer in (eager, traced):
        assert layer.w_up[...].sharding.is_equivalent_to(
            jax.NamedSharding(mesh, jax.P("expert")), 3
        )
        assert layer.w_up[...].sharding.mesh == layer.bias[...].sharding.mesh == mesh


@KINDS
def test_linen_is_the_same_layer(open_group, kind):
    group = open_group(make_mesh(kind, data=2, expert=2, tensor=2))
    options = SHARDED | {"router": ep.routers.Sigmoid(), "grouped_matmul": lax.ragged_dot}
    module, twin = linen.MoE(12, 20, 8, 2, group=group, **options), make(group, **options)
    with jax.set_mesh(group.mesh):
        variables = jax.jit(module.init)(jax.random.key(0), X)
        assert nn.get_partition_spec(variables)["params"]["w_up"] == jax.P(
            "expert", "data", "tensor"
        )
        assert variables["params"]["w_up"].value.addressable_shards[0].data.shape == (4, 6, 10)
        counts = np.arange(8)
        variables |= module.apply(
            variables, counts, 0.3, method="update_bias", mutable="balancing"
        )[1]
        twin.update_bias(counts, 0.3)
        nnx.update(twin, {name: box.value for name, box in variables["params"].items()})
        actual, expected = module.apply(variables, X, mask=MASK), twin(X, mask=MASK)
    jax.tree.map(assert_array_equal, actual, expected)
    assert actual[1].counts[:4].sum() > 3 * actual[1].counts[4:].sum()


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 9}, ValueError, "top_k must be between 1 and 8, got 9"),
        ({"num_experts": 7}, ValueError, "multiple of the group's 2 ranks"),
        ({"router": "softmax"}, TypeError, r"such as ep.routers.Softmax\(\), got 'softmax'"),
        ({"router": ep.routers.Softmax}, TypeError, "such as"),
        ({"tensor_axis": "expert"}, ValueError, r"distinct mesh axes among \['tensor'\]"),
        ({"tensor_axis": "tensor"}, ValueError, "intermediate must divide into 3 shards"),
        ({"dtype": "int8"}, TypeError, "dtype must be bfloat16"),
    ],
)
def test_bad_options(open_group, options, error, message):
    sizes = {"hidden": 12, "intermediate": 20, "num_experts": 8, "top_k": 2}
    with pytest.raises(error, match=message):
        MoE(**sizes | options, group=open_group(make_mesh(expert=2, tensor=3)), rngs=nnx.Rngs(0))


@pytest.mark.one_backend
def test_bad_calls(open_group):
    layer = make(open_group())
    with pytest.raises(ValueError, match=r"\[T, ..., 12\], got \[8, 5, 6\]"):
        layer(X[..., :6])
    with pytest.raises(ValueError, match=r"mask must have the tokens' leading shape \[8, 5\]"):
        layer(X, mask=MASK[0])
    with pytest.raises(ValueError, match="without the expert_ids"):
        layer(X, weights=X)
    with pytest.raises(ValueError, match="to match expert_ids"):
        layer(X, expert_ids=np.zeros((8, 2), int))
    with pytest.raises(ValueError, match="only a Sigmoid router has a bias"):
        layer.update_bias(np.zeros(8))
