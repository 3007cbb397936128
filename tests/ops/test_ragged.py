"""`ragged_all_to_all` against NumPy, on seeded slices and on bad ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_array_equal
from ragged_cases import LONGEST, RaggedCase
from support import make_mesh

import jax_uccl_ep as ep


@pytest.mark.parametrize(
    "shape",
    [
        {"slices": 1, "row": (), "dtype": "int8"},
        {"slices": 3, "row": (2, 3), "dtype": "bfloat16"},
        {"slices": 2, "row": (300,), "index_groups": [[3, 0], [1, 2]]},
    ],
    ids=["bytes", "matrices", "index groups"],
)
def test_seeded_slices(open_group, backend, shape):
    group = open_group(backend=backend, buffer_bytes=40_000, lanes=shape["slices"])
    function = RaggedCase(0, **shape).function(group)
    for seed in range(12):
        RaggedCase(seed, **shape).check(function)
    group.check()


@pytest.mark.parametrize("dtype", ["bool", "int4", "float4_e2m1fn", "float8_e5m2", "complex64"])
def test_any_type(open_group, dtype):
    case = RaggedCase(1, ranks=2, dtype=dtype)
    case.check(case.function(open_group(2)))


def test_one_rank_and_empty_rows(open_group):
    for case in (RaggedCase(2, ranks=1), RaggedCase(2, ranks=2, row=(0,))):
        case.check(case.function(open_group(len(case.operand))))


def test_a_tuple_of_axes_beside_an_automatic_one(open_group):
    group, case = open_group(make_mesh(a=2, data=2, b=2), ("b", "a")), RaggedCase(3)
    function = case.function(group, axis_names={"a", "b"})
    case.check(function)
    case.check_gradients(function)


def test_an_explicit_axis_shards_the_rows(open_group):
    group, case = (
        open_group(make_mesh(AxisType.Explicit, expert=2, model=2)),
        RaggedCase(3, 2, row=(4,)),
    )
    with jax.set_mesh(group.mesh):
        arrays = jax.device_put((case.operand, case.output), jax.P("expert", None, "model"))
        result = case.function(group, axis_names={"expert"})(
            *arrays, jax.device_put(case.indices(), jax.P("expert"))
        )
    assert result.sharding.spec == jax.P("expert", None, "model")
    assert_array_equal(result, case.forward(case.operand, case.output))


@pytest.mark.parametrize("check_vma", [True, False])
def test_derivatives(group, check_vma):
    case = RaggedCase(4, index_groups=[[2, 1], [0, 3]] if check_vma else None)
    function = case.function(group, jax.checkpoint, check_vma=check_vma)
    case.check_gradients(function)
    _, tangent = jax.jvp(lambda x: function(x, case.output), [case.operand], [2 * case.operand])
    assert_array_equal(tangent, case.forward(2 * case.operand, np.zeros_like(case.output)) + 0)


def test_a_second_derivative(open_group):
    case = RaggedCase(5, ranks=2)
    function = case.function(open_group(2))
    first = jax.grad(lambda x: (function(x, case.output) ** 2).sum())
    second = jax.jit(jax.grad(lambda x: first(x).sum()))(case.operand)
    assert_array_equal(second, case.backward(np.full_like(case.output, 2))[0])


def test_vmap_gives_each_element_its_own_slices(open_group):
    cases = [RaggedCase(seed, ranks=2) for seed in range(3)]
    stacked = [
        np.stack(a, 1)
        for a in zip(*((c.operand, c.output, *c.indices()) for c in cases), strict=True)
    ]
    result = cases[0].function(open_group(2), jax.vmap)(*stacked[:2], stacked[2:])
    assert_array_equal(result, np.stack([c.forward(c.operand, c.output) for c in cases], 1))


def test_a_row_may_be_sent_many_times_but_then_has_no_gradient(group):
    case = RaggedCase(6)
    case.operand, case.sources = case.operand[:, :LONGEST], 0 * case.sources
    function = case.function(group)
    case.check(function)
    group.check()
    gradient = jax.grad(lambda x: function(x, case.output).sum())(case.operand)
    assert np.isnan(gradient).all()
    with pytest.raises(ep.RoutingError, match=r"sends some of its rows 0:\d more than once"):
        group.check()


def test_a_bad_slice_is_a_named_error_at_its_ranks_and_the_group_goes_on(group):
    case = RaggedCase(7)
    case.sizes[1, 4:6] = case.expected_sizes[2, 2:4] = 2  # Rank 1 sends these two to rank 2.
    function, expected = case.function(group), case.forward(case.operand, case.output)
    for argument, place, value, ranks, message in [
        (
            0,
            (1, 5),
            47,
            [1, 2],
            "slice 5 of rank 1 takes rows 47:49, which are not all in its operand",
        ),
        (0, (1, 5), -1, [1, 2], "slice 5 of rank 1 takes rows -1:1"),
        (
            2,
            (1, 4),
            50,
            [1, 2],
            "slice 4 of rank 1 goes to rows 50:52, which are not all in its receiver's",
        ),
        (2, (1, 4), 2**31 - 1, [1, 2], "slice 4 of rank 1 goes to rows 2147483647:"),
        (
            1,
            (1, 4),
            -2,
            [1, 2],
            "slice 4 of rank 1 has a send size of -2, but its receiver expects 2",
        ),
        (
            3,
            (2, 3),
            3,
            [1, 2],
            "slice 5 of rank 1 has a send size of 2, but its receiver expects 3",
        ),
        (2, (1, 4), case.targets[1, 5], [2], "a slice to or from rank 2 goes to rows .* overlaps"),
    ]:
        indices = case.indices()
        indices[argument][place] = value
        wanted = expected.copy()
        wanted[ranks] = np.nan
        assert_array_equal(function(case.operand, case.output, indices), wanted)
        with pytest.raises(ep.RoutingError, match=f"ragged_all_to_all: {message}"):
            group.check()
    case.sources[case.sizes == 0] = case.targets[case.sizes == 0] = -99
    case.check(function)
    group.check()


def test_bad_arguments(open_group):
    group, case = open_group(), RaggedCase(8)
    x, y, index = jnp.ones((4, 2)), jnp.ones((6, 2)), jnp.zeros(4, int)

    def trace(*arrays, **options):
        def call():
            return ep.ragged_all_to_all(
                *arrays, **{"axis_name": "expert", "group": group} | options
            )

        jax.eval_shape(jax.shard_map(call, mesh=group.mesh, in_specs=(), out_specs=jax.P("expert")))

    for error, message, arrays, options in [
        (TypeError, "one dtype, got float32 and int32", (x, y.astype(int), *[index] * 4), {}),
        (ValueError, r"equal rows, got \[4, 2\] and \[6\]", (x, y[:, 0], *[index] * 4), {}),
        (TypeError, "send_sizes must be integers", (x, y, index, x[:, 0], index, index), {}),
        (
            ValueError,
            r"recv_sizes must have shape .* got \[1, 4\]",
            (x, y, *[index] * 3, index[None]),
            {},
        ),
        (ValueError, "a multiple of the 4 ranks", (x, y, *[index[:3]] * 4), {}),
        (
            ValueError,
            "each of the 4 indices once",
            (x, y, *[index] * 4),
            {"axis_index_groups": [[0, 1], [1, 2]]},
        ),
        (NameError, "has made manual, got .'data',.", (x, y, *[index] * 4), {"axis_name": "data"}),
        (ValueError, "expected a group on", (x, y, *[index] * 4), {"group": open_group(2)}),
    ]:
        with pytest.raises(error, match=message):
            trace(*arrays, **options)
    with pytest.raises(NameError, match="call it inside shard_map"):
        case.call(group, x, y, *[index] * 4)


def test_only_the_rows_in_use_cross_the_network(open_group):
    group, case = (
        open_group(transport="tcp"),
        RaggedCase(9, slices=8, row=(1024,), dtype="bfloat16"),
    )
    case.check(case.function(group))
    group.check()
    rows = sum(
        len(case.operand[source]) for source, target in case.transfers() if source[0] != target[0]
    )
    assert 2048 * rows < group.stats()["bytes_network"] < 1.03 * 2048 * rows
