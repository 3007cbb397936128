"""`jax.export`: static shapes make the round trip, and a symbolic size is refused by name."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from numpy.testing import assert_array_equal
from support import IDS, SCALES, WEIGHTS, X, assert_is_f, make_mesh, per_rank, with_gradients

import jax_uccl_ep as ep
from jax_uccl_ep import routers
from jax_uccl_ep._src.hlo import sites

(N,) = jax.export.symbolic_shape("n")


def round_trip(function, *arguments, vjp_order=0):
    support.require(importlib.util.find_spec("flatbuffers"), "JAX serialises with flatbuffers")
    exported = jax.export.export(jax.jit(function))(*arguments)
    return jax.export.deserialize(exported.serialize(vjp_order=vjp_order)).call


def in_rounds(group, x, ids, weights, scales):
    def scale(scales, rows, routing):
        return rows * scales[routing.expert_index, None]

    return ep.moe(x, ids, weights, scale, scales, group=group, num_experts=8, capacity=3)


def test_a_layer_and_its_gradients(group):
    with jax.set_mesh(group.mesh):
        call = round_trip(functools.partial(in_rounds, group), X, IDS, WEIGHTS, SCALES, vjp_order=1)
        assert_is_f(jax.jit(with_gradients(call))())


def test_a_shared_group_is_connected_for_an_exported_program():
    support.configure_shared_groups()
    with jax.set_mesh(mesh := make_mesh(expert=4)), ep.shared_group(mesh, "expert") as group:
        step = with_gradients(functools.partial(support.layer, "expert"))
        call = round_trip(step, X, IDS, WEIGHTS, SCALES)
        assert group.stats()["calls"] == 0
        assert_is_f(call(X, IDS, WEIGHTS, SCALES))


def swap(group, x):
    """Each of two ranks sends the other its first row."""
    sizes = jnp.arange(2) ^ jax.lax.axis_index("expert")
    slices = 0 * sizes, sizes, 0 * sizes, sizes
    return ep.ragged_all_to_all(x, 0 * x, *slices, axis_name="expert", group=group)


def test_ragged_all_to_all(open_group):
    group, x = open_group(2), np.array([1, 2, 3, 4], np.float32)
    with jax.set_mesh(group.mesh):
        call = round_trip(per_rank(group, functools.partial(swap, group)), x)
        assert_array_equal(call(x), [3, 0, 1, 0])


@pytest.mark.one_backend
def test_an_export_from_another_version_is_refused(open_group, monkeypatch):
    group = open_group()
    older = "jax_uccl_ep.site.7".ljust(len(sites.PLACEHOLDER), "?")
    with jax.set_mesh(group.mesh):
        with monkeypatch.context() as patch:
            patch.setattr(sites, "PLACEHOLDER", older)
            call = round_trip(functools.partial(in_rounds, group), X, IDS, WEIGHTS, SCALES)
        with pytest.raises(Exception, match=r"exported for interface version 7.*export it again"):
            call(X, IDS, WEIGHTS, SCALES)


def test_routers_take_any_number_of_tokens():
    def route(logits):
        choice, mask = routers.Softmax()(logits, 1), logits[:, 0] < 9
        biased = routers.Sigmoid(num_groups=2)(logits, 1, bias=jnp.array([0.0, 0, 0, 9]))
        return choice, biased, routers.balance_loss(choice, mask=mask), routers.z_loss(logits)

    logits = np.arange(12, dtype=np.float32).reshape(3, 4) % 5
    call = round_trip(route, jax.ShapeDtypeStruct((N, 4), "float32"))
    jax.tree.map(np.testing.assert_allclose, call(logits), jax.jit(route)(logits))


def ones(*shape, dtype="float32"):
    return jnp.ones(shape, dtype)


def send(function, group, x, *others):
    return function(x, ones(x.shape[0], 1, dtype=int), None, *others, **options(group))


def options(group):
    return {"group": group, "num_experts": 2, "capacity": 4}


def routing(group):
    return send(ep.dispatch, group, ones(2, 3))[1]


SIZES = np.ones(1, np.int32)
SYMBOLIC = {
    "dispatch: expert_ids": lambda g: send(ep.dispatch, g, ones(2 * N, 3)),
    "dispatch: x": lambda g: send(ep.dispatch_start, g, ones(2, N)),
    "dispatch_like: other": lambda g: ep.dispatch_like(ones(2, N), routing(g)),
    "combine: expert_out": lambda g: ep.combine(ones(2, 4, N), routing(g)),
    "moe: expert_ids": lambda g: send(ep.moe, g, ones(2 * N, 3), lambda p, x, r: x, ()),
    "moe: params": lambda g: send(ep.moe, g, ones(2, 3), lambda p, x, r: x, ones(2, N)),
    "grouped_matmul: tokens": lambda _: ep.grouped_matmul(ones(N, 3), ones(1, 3, 2), SIZES),
    "grouped_matmul: w": lambda _: ep.grouped_matmul(ones(4, 3), ones(1, 3, N), SIZES),
    "grouped_swiglu: rows": lambda _: ep.extend.grouped_swiglu(
        ones(N, 3), *[ones(1, 3, 3)] * 3, SIZES
    ),
    "ragged_all_to_all: operand": lambda g: per_rank(g, functools.partial(swap, g))(ones(2 * N)),
    "Softmax: logits": lambda _: routers.Softmax()(ones(2, N), 1),
    "Sigmoid: logits": lambda _: routers.Sigmoid()(ones(2, N), 1),
    "count_slots: expert_ids": lambda _: routers.count_slots(ones(2, N, dtype=int), 4),
    "update_bias: bias": lambda _: routers.update_bias(ones(N), ones(N)),
}


@pytest.mark.parametrize("where", SYMBOLIC)
def test_a_symbolic_size_is_refused(where):
    group = ep.Group(make_mesh(expert=2), "expert", connect=False)
    function = jax.jit(lambda _: SYMBOLIC[where](group))
    with pytest.raises(ValueError, match=f"{where} must have static sizes, got the symbolic shape"):
        jax.export.export(function)(jax.ShapeDtypeStruct((N,), "float32"))
