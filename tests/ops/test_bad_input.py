"""Wrong arguments are refused at trace time, with what was expected and what came."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import IDS, WEIGHTS, X, make_mesh, per_rank

import jax_uccl_ep as ep


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def dispatch(default_group, /, **changes):
    arguments = {"x": X, "expert_ids": IDS, "weights": WEIGHTS, "group": default_group}
    return ep.dispatch(**{**arguments, "num_experts": 8, "capacity": 16, **changes})


@pytest.fixture(scope="module")
def planned():
    return ep.Group(make_mesh(data=2, expert=4), "expert", connect=False)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"group": 4}, TypeError, "group must be a Group or the name of an axis, got int"),
        ({"group": None}, ValueError, "there is no mesh in which to look for the expert axis"),
        ({"group": "expert", "axis_name": "expert"}, TypeError, "but not in both"),
        ({"axis_name": "data"}, ValueError, "axis_name is 'data', but the group is Group(axes="),
        ({"x": X[:4]}, ValueError, "x must have shape [8, H] to match expert_ids, got [4, 4]"),
        ({"x": {"scale": X[:, 0]}}, ValueError, "x['scale'] must have shape [8, H]"),
        ({"x": {}}, ValueError, "at least one array"),
        ({"x": [1.0]}, TypeError, "x[0] must be an array, got float"),
        ({"x": X.astype("complex64")}, TypeError, "got complex64"),
        ({"x": IDS.astype(jnp.int4)}, TypeError, "8 bits or more, or bools, got int4"),
        ({"expert_ids": WEIGHTS}, TypeError, "expert_ids must be integers, got float32"),
        ({"expert_ids": IDS[:, :0]}, ValueError, "K >= 1, got [8, 0]"),
        ({"expert_ids": IDS[:, 0]}, ValueError, "for top-1, pass expert_ids[..., None]"),
        ({"weights": IDS}, TypeError, "weights must be floats, got int32"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, "shape of expert_ids, [8, 2], got [8, 1]"),
        ({"num_experts": 6}, ValueError, "multiple of the group's 4 ranks, got 6"),
        ({"num_experts": 8.0}, TypeError, "num_experts must be a static int, got 8.0"),
        ({"capacity": 0}, ValueError, "capacity must be between 1 and"),
        ({"capacity": 1.25}, TypeError, "pass CapacityFactor(1.25)"),
        ({"capacity": "worst"}, ValueError, "'worst_case', got 'worst'"),
        ({"capacity": None}, TypeError, "'worst_case' or a CapacityFactor, got None"),
        ({"capacity": 10, "align": 4}, ValueError, "multiple of align=4, got 10"),
        ({"align": True}, TypeError, "align must be a static int, got True"),
        ({"align": 2**30, "capacity": "worst_case"}, ValueError, "rows are counted in int32"),
        ({"on_overflow": "clip"}, ValueError, "one of 'error', 'drop', got 'clip'"),
        ({"zero_padding": "no"}, TypeError, "zero_padding must be a static bool"),
        ({"token_spec": "expert"}, TypeError, "must be a PartitionSpec, got 'expert'"),
        ({"token_spec": P("data")}, ValueError, "must include the expert axes ('expert',)"),
        ({"token_spec": P(("expert", "model"))}, ValueError, "distinct axes among"),
        ({"token_spec": P("expert", "data")}, ValueError, "only the 1 leading axes"),
        ({"x": X[:6], "expert_ids": IDS[:6], "weights": None}, ValueError, "expert id is -1"),
        ({"x": X[0], "expert_ids": IDS[0], "weights": None}, ValueError, "[T, ..., H], got [4]"),
    ],
)
def test_dispatch(planned, changes, kind, message):
    with raises(kind, message):
        jax.eval_shape(lambda: dispatch(planned, **changes))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda rows, r: ep.combine(rows, None), TypeError, "Routing that dispatch returned"),
        (lambda rows, r: ep.combine(rows[0], r), ValueError, "shape [8, 16, H], like the rows"),
        (lambda rows, r: ep.combine(rows.astype(int), r), TypeError, "float64, got int32"),
        (lambda rows, r: ep.combine(rows.astype(jnp.float8_e5m2), r), TypeError, "float8_e5m2"),
        (lambda rows, r: ep.combine(rows, r, weighted=rows), TypeError, "static bool"),
        (lambda rows, r: ep.dispatch_like(rows, r), ValueError, "other must have shape [8, H]"),
        (
            lambda rows, r: ep.grouped_matmul(rows, X[None], r),
            ValueError,
            "[8, 4, N], got [1, 8, 4]",
        ),
        (lambda rows, r: ep.grouped_matmul(rows, X, r.group_sizes), ValueError, "pass the Routing"),
        (lambda rows, r: ep.grouped_matmul(X, X, X[0]), TypeError, "sizes must be integers"),
        (
            lambda rows, r: ep.combine(rows, jax.tree.map(lambda a: a[None], r)),
            ValueError,
            "status has shape [8] here, got [1, 8]",
        ),
    ],
)
def test_calls_on_a_routing(planned, call, kind, message):
    with raises(kind, message):
        jax.eval_shape(lambda: call(*dispatch(planned)))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"mesh": jax.devices()}, TypeError, "mesh must be a jax.sharding.Mesh, got list"),
        ({"axis": "model"}, ValueError, "axes of the mesh ('expert',), got 'model'"),
        ({"axis": ("expert", "expert")}, ValueError, "distinct axes"),
        ({"axis": 0}, TypeError, "a name or a tuple of names, got 0"),
        ({"backend": "nccl"}, ValueError, "one of 'auto', 'simt', 'xla', got 'nccl'"),
        ({"transport": "udp"}, ValueError, "got 'udp'"),
        ({"rdma": {"nics": "mlx5"}}, TypeError, "rdma must be an RdmaOptions"),
        ({"transport": "tcp", "backend": "xla"}, ValueError, "transport must be 'auto'"),
        ({"buffer_bytes": 100}, ValueError, "4 ranks need at least buffer_bytes="),
        ({"buffer_bytes": 1e6}, TypeError, "buffer_bytes must be a static int"),
        ({"timeout": 0}, ValueError, "timeout must be positive and finite, got 0"),
        ({"timeout": None}, TypeError, "timeout must be a number"),
        ({"lanes": 65}, ValueError, "lanes must be between 1 and 64, got 65"),
        ({"proxy_threads": 0}, ValueError, "proxy_threads must be between 1 and 64"),
        ({"max_blocks": 0}, ValueError, "max_blocks must be between 1 and"),
        ({"graph_capture": "yes"}, TypeError, "graph_capture must be a static bool"),
        ({"name": 1}, TypeError, "name must be a str"),
        ({"interface": "no-such-nic"}, ValueError, "got 'no-such-nic'"),
        ({"interface": "0.0.0.0"}, ValueError, "got the wildcard"),
        ({"allgather": lambda message: []}, ValueError, "no message from process 0"),
    ],
)
def test_group(changes, kind, message):
    with raises(kind, message):
        ep.Group(**{"mesh": make_mesh(expert=4), "axis": "expert", **changes})


@pytest.mark.parametrize("factor", [0, -1.0, float("nan"), float("inf")])
def test_capacity_factor(factor):
    with raises(ValueError, "factor must be positive and finite"):
        ep.CapacityFactor(factor)


def test_a_group_is_made_and_checked_outside_jit(planned):
    with raises(ValueError, "outside jit"):
        jax.jit(lambda: ep.Group(planned.mesh, "expert"))()
    with raises(ValueError, "outside jit"):
        jax.jit(planned.check)()


def test_a_group_is_not_pickled(planned):
    with raises(TypeError, "cannot be pickled"):
        pickle.dumps(planned)


def test_another_mesh(planned):
    with jax.set_mesh(make_mesh(expert=2)), raises(ValueError, "under the mesh {'expert': 2}"):
        dispatch(planned)


def test_half_of_the_expert_axes_manual(planned):
    group = ep.Group(planned.mesh, ("data", "expert"), connect=False)
    f = jax.shard_map(
        lambda: dispatch(group), mesh=group.mesh, in_specs=(), out_specs=P(), axis_names={"data"}
    )
    with raises(ValueError, "manual or none, got only ('data',)"):
        jax.eval_shape(f)


def test_token_spec_inside_shard_map(planned):
    with raises(ValueError, "inside shard_map it must be None"):
        jax.eval_shape(per_rank(planned, lambda: dispatch(planned, token_spec=P("expert"))))


def test_a_routing_that_left_its_shard_map(planned):
    stacked = per_rank(planned, lambda: jax.tree.map(lambda a: a[None], dispatch(planned)))
    with raises(ValueError, "made inside shard_map"):
        jax.eval_shape(lambda: ep.combine(*stacked()))


@pytest.mark.parametrize("operation", ["dispatch", "dispatch_like", "combine"])
def test_a_row_wider_than_a_lane_names_the_least_buffer_that_fits(operation):
    def trace(buffer_bytes):
        group = ep.Group(make_mesh(expert=4), "expert", buffer_bytes=buffer_bytes, connect=False)
        wide = np.ones((8, 5000), "float32")
        calls = {
            "dispatch": lambda: dispatch(group, x=wide),
            "dispatch_like": lambda: ep.dispatch_like(wide, dispatch(group)[1]),
            "combine": lambda: ep.combine(jnp.ones((4, 16, 5000)), dispatch(group)[1]),
        }
        jax.eval_shape(calls[operation])

    with raises(ValueError, f"{operation}: one token takes 20096 bytes") as caught:
        trace(20_000)
    needed = int(str(caught.value).rpartition("buffer_bytes=")[2])
    trace(needed)
    with raises(ValueError, f"buffer_bytes={needed}"):
        trace(needed - 1)
