"""`grouped_matmul` on one rank's arrays, against a loop in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_uccl_ep as ep
from jax_uccl_ep import _native


@jax.jit
def with_gradients(rows, w, sizes, cotangent):
    out, pullback = jax.vjp(lambda rows, w: ep.grouped_matmul(rows, w, sizes), rows, w)
    return out, *pullback(cotangent)


@functools.cache
def exported(function, *types):
    return jax.jit(jax.export.export(jax.jit(function))(*types).call)


def as_a_loop(function, *arguments):
    """An exported program has the tiled loop in place of our kernels, on every processor."""
    return exported(function, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arguments))


LARGE, SMALL = (160, 128), (5, 3)  # Small matrices get fewer sizes of tile.
both_ways = pytest.mark.parametrize("loop", [False, True], ids=["kernel", "loop"])


def check(capacity, sizes, dtype, random, shape=SMALL, loop=False):
    rows, cotangent = (random.integers(-2, 3, (capacity, n)).astype(float) for n in shape)
    w = random.integers(-2, 3, (len(sizes), *shape)).astype(float)
    expected = [np.zeros_like(a) for a in (cotangent, rows, w)]
    for e, end in enumerate(np.cumsum(sizes)):
        mine = slice(end - sizes[e], end)
        expected[0][mine], expected[1][mine] = rows[mine] @ w[e], cotangent[mine] @ w[e].T
        expected[2][e] = rows[mine].T @ cotangent[mine]
    rows[sum(sizes) :] = cotangent[sum(sizes) :] = np.nan
    rows, w, cotangent = (jnp.asarray(a, dtype) for a in (rows, w, cotangent))
    arguments = rows, w, np.array(sizes, np.int32), cotangent
    function = as_a_loop(with_gradients, *arguments) if loop else with_gradients
    for actual, exact in zip(function(*arguments), expected, strict=True):
        assert actual.dtype == dtype
        assert_array_equal(actual.astype("float32"), exact.astype(actual.dtype).astype("float32"))


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", SMALL), ("bfloat16", LARGE), ("float16", SMALL)]
)
def test_every_size_of_tile(dtype, shape):
    random = np.random.default_rng(0)
    edges = [
        511,
        *(size + i for size in (0, 16, 64, 128, 192, 256, 384, 512, 1024) for i in (0, 1)),
    ]
    for edge in edges:
        sizes = [int(random.choice(edges)), edge, 0, int(random.choice(edges))]
        check(3100, sizes, dtype, random, shape, loop=True)
        to_the_last_row = [3100 - sum(sizes[1:]), *sizes[1:]]
        check(3100, to_the_last_row, dtype, random, shape, loop=True)


@both_ways
@pytest.mark.parametrize(
    ("capacity", "shape"), [(1, SMALL), (16, SMALL), (17, LARGE), (100, SMALL)]
)
def test_small_capacities(capacity, shape, loop):
    random = np.random.default_rng(capacity)
    for _ in range(20):
        sizes = random.multinomial(random.integers(capacity + 1), random.dirichlet([0.5] * 3))
        check(capacity, list(sizes), "float32", random, shape, loop)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_few_rows_shared_among_threads(dtype):
    check(190, [0, 97, 1, 49], dtype, np.random.default_rng(0), (1030, 1100))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_many_rows_shared_among_threads(dtype):
    with jax.enable_x64(dtype == "float64"):
        check(1150, [1, 0, 1031, 97], dtype, np.random.default_rng(0), (601, 300))


@both_ways
def test_group_sizes_are_clipped(loop):
    rows, sizes = np.ones((200, 2), "float32"), np.array([-5, 150, 2**31 - 1, 7], np.int32)
    w = np.arange(4, dtype="float32").reshape(4, 1, 1) * np.eye(2, dtype="float32")
    arguments = rows, w, sizes, rows
    out, dx, dw = (as_a_loop(with_gradients, *arguments) if loop else with_gradients)(*arguments)
    assert out[:, 0].tolist() == dx[:, 0].tolist() == [1] * 150 + [2] * 50
    assert dw[:, 0, 0].tolist() == [0, 150, 50, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_real_models_products_leave_nothing_to_compile(dtype):
    if not _native.block_product_is_tuned(dtype == "bfloat16"):
        pytest.skip("on this processor XLA's dot multiplies large matrices of this type")
    shapes = (8192, 1024), (32, 1024, 512), (8192, 512)
    rows, w, cotangent = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    text = with_gradients.lower(rows, w, np.zeros(32, np.int32), cotangent).compile().as_text()
    assert (text.count(" custom-call("), text.count(" fusion(")) == (3, 0)


def test_an_export_needs_no_kernel_of_ours():
    arguments = np.ones((2, 3), "float32"), np.ones((1, 3, 1), "float32"), np.array([1])
    exported = jax.export.export(jax.jit(ep.grouped_matmul))(*arguments)
    assert_array_equal(exported.call(*arguments), [[3], [0]])


@pytest.mark.parametrize(("capacity", "loop"), [(8, False), (4000, False), (4000, True)])
def test_bfloat16_weights_are_not_copied(capacity, loop):
    rows, w = jnp.ones((capacity, 256), "bfloat16"), jnp.ones((64, 256, 256), "bfloat16")
    arguments = rows, w, jnp.zeros(64, int)
    function = as_a_loop(ep.grouped_matmul, *arguments) if loop else jax.jit(ep.grouped_matmul)
    compiled = function.lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 8 + 2 * rows.nbytes


@both_ways
def test_one_experts_nan_stays_with_it(loop):
    rows = np.ones((8, 2), "float32")
    rows[3:5] = np.nan
    arguments = rows, np.ones((3, 2, 2), "float32"), np.array([3, 2, 3], np.int32), rows
    out, _, dw = (as_a_loop(with_gradients, *arguments) if loop else with_gradients)(*arguments)
    assert_array_equal(out, 2 * rows)
    assert_array_equal(dw[:, 0, 0], [3, np.nan, 3])


def test_types_promote():
    with jax.numpy_dtype_promotion("standard"):
        out = ep.grouped_matmul(jnp.ones((2, 3), "bfloat16"), jnp.ones((1, 3, 1)), jnp.array([1]))
    assert_array_equal(out, np.array([[3], [0]], "float32"), strict=True)


def test_plain_group_sizes_inside_shard_map(open_group):
    group = open_group(2)
    sizes, w = np.array([1, 0, 1, 1]), np.arange(1, 5, dtype="float32").reshape(4, 1, 1)
    spec = jax.P("expert")
    f = jax.shard_map(ep.grouped_matmul, mesh=group.mesh, in_specs=spec, out_specs=spec)
    assert_array_equal(jax.jit(f)(np.ones((4, 1), "float32"), w, sizes)[:, 0], [1, 0, 3, 4])


def test_no_loop_copies_the_whole_result():
    """That would make the work proportional to the capacity times the number of experts."""
    for dtype in ("float32", "bfloat16"):
        arguments = jnp.ones((3000, 8), dtype), jnp.ones((4, 8, 24), dtype), jnp.ones(4, int)
        text = as_a_loop(ep.grouped_matmul, *arguments).lower(*arguments).compile().as_text()
        loops = text[: text.index("\nENTRY")]
        assert "[3000,24]" in loops
        assert "[3000,24]{1,0} copy(" not in loops
