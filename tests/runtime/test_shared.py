"""Shared groups: how calls find them, when they connect, and the override that relies on them."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import support
from jax import P
from jax.sharding import AxisType, Mesh
from numpy.testing import assert_array_equal
from support import IDS, SCALES, WEIGHTS, X, assert_is_f, make_mesh, run_script, with_gradients

import jax_uccl_ep as ep
from jax_uccl_ep._src.ops.backends import xla

SCENARIOS = Path(__file__).parent / "scripts" / "shared_scenarios.py"
pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("shared_groups")]


def swap(x, **options):
    """Sends token t to expert `7 - t`, and returns each rank's rows."""
    ids = 7 - x[:, :1].astype("int32")
    return ep.dispatch(x, ids, num_experts=8, capacity=4, **options)[0]


TOKENS = X - 1


def assert_swapped(rows, ranks=4):
    assert_array_equal(np.reshape(rows, (ranks, 4, 4))[:, : 8 // ranks].reshape(8, 4), TOKENS[::-1])


def mapped(mesh, axis="expert"):
    function = functools.partial(swap, axis_name=axis)
    return jax.shard_map(function, mesh=mesh, in_specs=P(axis), out_specs=P(axis))


def test_a_trace_that_sees_only_an_abstract_mesh_connects_at_its_first_launch():
    mesh, spec = make_mesh(expert=4, shuffle=3), P("expert")
    layer = functools.partial(support.layer, "expert")
    program = with_gradients(jax.shard_map(layer, mesh=mesh, in_specs=spec, out_specs=spec))
    compiled = jax.jit(program).lower().compile()
    group = ep.shared_group(mesh, "expert")
    assert "not connected" in group.describe()
    nothing = group.stats()
    assert set(nothing.values()) == {0}
    assert_is_f(compiled())
    group.check()
    assert "not connected" not in group.describe()
    assert group.stats().keys() == nothing.keys()
    assert group.stats()["calls"] == ep.shared_group(mesh.abstract_mesh).stats()["calls"] > 0


@pytest.mark.parametrize(
    ("context", "kind", "options"),
    [
        (jax.set_mesh, AxisType.Explicit, {}),
        (lambda mesh: mesh, AxisType.Auto, {"group": ("expert",)}),
    ],
    ids=["set_mesh", "with mesh"],
)
@pytest.mark.filterwarnings("ignore:.*with mesh.*:DeprecationWarning")
def test_global_arrays_use_the_mesh_of_the_context(context, kind, options):
    mesh = make_mesh(kind, data=1, expert=4)
    with context(mesh):
        assert_swapped(jax.jit(functools.partial(swap, **options))(TOKENS))
        assert ep.shared_group() is ep.shared_group(mesh, "expert")
    ep.shared_group(mesh).check()


def test_an_eager_shard_map_connects_under_its_transforms():
    assert_swapped(jax.vmap(mapped(make_mesh(ranks=2), "ranks"), axis_name="i")(TOKENS[None]), 2)


def test_meshes_of_one_shape_share_a_trace_but_not_a_group():
    devices = np.array(jax.devices()[:8])
    if len(devices) < 8:
        pytest.skip("needs 8 devices")
    meshes = [
        Mesh(devices[order], ("expert",)) for order in ([0, 1, 2, 3], [0, 1, 3, 2], [4, 5, 6, 7])
    ]
    program = jax.jit(mapped(meshes[0].abstract_mesh))
    for launches, mesh in enumerate(meshes, 1):
        for _ in range(launches):
            assert_swapped(program(jax.device_put(TOKENS, jax.NamedSharding(mesh, P("expert")))))
    ep.shared_group(meshes[0].abstract_mesh).check()
    assert [ep.shared_group(mesh).stats()["calls"] for mesh in meshes] == [4, 8, 12]


def test_close_raises_an_unchecked_error_and_the_next_launch_connects_again():
    mesh = make_mesh(expert=4)
    program, group = jax.jit(mapped(mesh)), ep.shared_group(mesh)
    assert_swapped(program(TOKENS))
    program(TOKENS - 1)
    with pytest.raises(ep.RoutingError, match="expert id 8"):
        group.close()
    assert group.stats()["bytes_held"] == 0
    assert_swapped(program(TOKENS))
    with pytest.raises(ValueError, match="is already connected with other options"):
        ep.configure_shared_groups(lanes=2)


def test_a_program_that_knew_no_hosts_uses_their_forwarders():
    ep.configure_shared_groups(transport="tcp", ranks_per_host=2)
    mesh, sent = make_mesh(expert=4), []
    x, ids = np.ones((4, 512), np.float32), np.tile(np.arange(4), (4, 1))
    with jax.set_mesh(mesh):
        for mode in ("low_latency", "high_throughput"):
            rows, _ = ep.dispatch(x, ids, num_experts=4, capacity=4, mode=mode)
            assert_array_equal(rows, 1)
            with ep.shared_group() as group:
                group.check()
                sent.append(group.stats()["bytes_network"] // x.nbytes)
    assert sent == [2, 1]


def test_a_fault_that_a_callback_reports_reaches_the_group(monkeypatch):
    """XLA's backend reports so on every platform but the CPU."""
    monkeypatch.setattr(xla, "_report", xla.report_by_callback)
    ep.configure_shared_groups(backend="xla", transport=None)
    mesh = make_mesh(callers=2)
    jax.jit(mapped(mesh, "callers"))(TOKENS - 1)
    with pytest.raises(ep.RoutingError, match="expert id 8"):
        ep.shared_group(mesh).check()


def test_moe_and_a_split_dispatch_take_an_axis_name():
    def scale(factors, rows, routing):
        return rows * factors[routing.expert_index, None]

    def both():
        options = {"axis_name": "ranks", "num_experts": 8, "capacity": 8}
        rows, routing = ep.dispatch_start(X, IDS, WEIGHTS, **options).finish()
        return ep.combine(rows, routing), ep.moe(X, IDS, WEIGHTS, scale, SCALES, **options)

    with jax.set_mesh(make_mesh(data=1, ranks=2)):
        same, y = jax.jit(both)()
    assert_array_equal(same, X)
    assert_array_equal(y, np.outer(support.Y, np.ones(4)))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((), ValueError, "there is no mesh"),
        (("expert",), TypeError, "mesh must be a Mesh or an AbstractMesh, got str"),
        ((make_mesh(a=1, b=1),), ValueError, "('a', 'b') has no axis 'expert'"),
        ((make_mesh(a=1), "b"), ValueError, "distinct axes of the mesh ('a',)"),
        ((make_mesh(a=1), ("a", "a")), ValueError, "distinct axes of the mesh ('a',)"),
        ((make_mesh(a=1), 0), TypeError, "must be a name or a tuple of them, got 0"),
    ],
)
def test_bad_mesh_or_axis(arguments, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        ep.shared_group(*arguments)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"name": "a"}, TypeError, "there is no option 'name'"),
        ({"timeout": -1}, ValueError, "timeout must be positive"),
        ({"backend": "xla", "transport": "tcp"}, ValueError, "backend='xla' moves data by"),
    ],
)
def test_bad_options_are_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=f"configure_shared_groups: {message}"):
        ep.configure_shared_groups(**options)


def test_the_override_in_one_process():
    assert "had no effect" not in run_script(SCENARIOS, "override", JAX_NUM_CPU_DEVICES="2")


@pytest.mark.one_backend
def test_an_override_that_nothing_uses_says_so():
    program = "import jax_uccl_ep as ep; ep.override_ragged_all_to_all()"
    assert "the override had no effect" in support.python("-c", program)


def test_two_processes_that_compile_apart_under_the_override():
    flags = ("--override-ragged-all-to-all", "--transport", "tcp", "--timeout", "100")
    run_script(*flags, SCENARIOS, "apart", processes=2)


def test_a_program_from_another_process_finds_its_group(tmp_path):
    variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_NUM_CPU_DEVICES": "2"}
    run_script(SCENARIOS, "save", tmp_path, **variables)
    output = run_script(SCENARIOS, "restore", tmp_path, status=1, **variables)
    assert "this error was never checked: jax_uccl_ep.RoutingError" in output


def test_eager_and_traced_calls_give_routings_of_one_structure():
    def route():
        return ep.dispatch(X, IDS, num_experts=8, capacity=16)[1]

    with jax.set_mesh(make_mesh(expert=2)):
        assert jax.tree.structure(route()) == jax.tree.structure(jax.eval_shape(route))


def test_options_that_a_group_refuses_are_not_kept():
    group = ep.shared_group(mesh := make_mesh(expert=4))
    for _ in range(2):
        with pytest.raises(ValueError, match="ranks need at least"):
            ep.configure_shared_groups(buffer_bytes=4096)
    assert_swapped(jax.jit(mapped(mesh))(TOKENS))
    group.check()


def test_an_error_outlasts_the_exception_that_closed_its_group():
    group = ep.shared_group(make_mesh(expert=2))

    def overflow_and_leave():
        with group:
            jax.block_until_ready(ep.dispatch(X, IDS, group=group, num_experts=8, capacity=1))
            raise KeyError

    with pytest.raises(KeyError):
        overflow_and_leave()
    with pytest.raises(ep.RoutingError, match="needs a capacity of 8"):
        group.check()
    group.check()
