"""The GPU kernels under JAX, with as few devices as one: on the executor, or on real GPUs.

With TEST_PLATFORM=gpu, this file is what tools/gpu_report.py runs.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_array_equal
from properties import Case
from ragged_cases import RaggedCase
from support import (
    GPU_BACKEND,
    HOT_IDS,
    IDS,
    PLATFORM,
    SCALES,
    WEIGHTS,
    X,
    Y,
    assert_is_f,
    layer,
    run_f,
    run_script,
)

import jax_uccl_ep as ep

SCENARIOS = Path(__file__).parent / "scripts" / "gpu_scenarios.py"
pytestmark = pytest.mark.one_backend
MOST_RANKS = 4 if PLATFORM == "cpu" else max(n for n in (1, 2, 4, 8) if n <= jax.device_count())


@pytest.fixture(params=sorted({1, MOST_RANKS}))
def ranks(request):
    return request.param


@pytest.fixture
def open_gpus(open_group, ranks):
    return functools.partial(open_group, ranks, backend=GPU_BACKEND, timeout=20)


@pytest.mark.parametrize(
    ("warp_size", "transport", "peer_access"), [(32, "auto", 1), (64, "auto", 0), (64, "tcp", 1)]
)
def test_properties(open_gpus, ranks, monkeypatch, warp_size, transport, peer_access):
    monkeypatch.setenv("JAX_UCCL_EP_SIMT_WARP_SIZE", str(warp_size))
    monkeypatch.setenv("JAX_UCCL_EP_SHUFFLE_SEED", "1")
    monkeypatch.setenv("JAX_UCCL_EP_PEER_ACCESS", str(peer_access))
    group = open_gpus(transport=transport)
    Case.draw(warp_size + peer_access + len(transport), ranks).check(group, range(6))
    if ranks > 1:
        path = "tcp" if transport == "tcp" else ("pinned host memory", "peer access")[peer_access]
        assert path in group.describe().splitlines()[-1]


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_ragged_all_to_all(open_gpus, ranks, transport):
    group = open_gpus(transport=transport, buffer_bytes=1 << 18)
    function = RaggedCase(0, ranks, row=(1028,)).function(group)
    for seed in range(3):
        RaggedCase(seed, ranks, row=(1028,)).check(function)
    group.check()


@pytest.mark.parametrize(
    ("dtype", "hidden"), [("bfloat16", 1032), ("float16", 777), ("float32", 300), ("float64", 258)]
)
def test_the_bits_are_those_of_the_cpu_kernels(open_gpus, ranks, dtype, hidden):
    """Nothing but the kernels computes, so any difference is theirs."""
    random, tokens = np.random.default_rng(0), 12 * ranks
    x, cotangent = random.normal(size=(2, tokens, hidden)).astype(jnp.dtype(dtype))
    weights = random.random((tokens, 5)).astype("float64" if dtype == "float64" else "float32")
    ids = random.integers(-1, 8, (tokens, 5))

    def run(group):
        def forward(x, weights):
            return ep.combine(
                *ep.dispatch(x, ids, weights, group=group, num_experts=8, capacity=60 * ranks)
            )

        def both(x, weights, cotangent):
            y, pullback = jax.vjp(forward, x, weights)
            return y, *pullback(cotangent)

        with jax.enable_x64(dtype == "float64"), jax.set_mesh(group.mesh):
            return [np.asarray(a).view("uint8") for a in jax.jit(both)(x, weights, cotangent)]

    with ep.Group(Mesh(jax.devices("cpu")[:ranks], ("expert",)), "expert", name="cpus") as cpus:
        for ours, theirs in zip(run(open_gpus()), run(cpus), strict=True):
            assert_array_equal(ours, theirs)


def test_a_layer_with_experts_and_its_gradients(open_gpus, ranks):
    group = open_gpus(max_blocks=1)
    assert_is_f(run_f(group))
    group.check()
    assert group.stats()["calls"] == 4 * ranks


def test_scan_and_checkpoint(open_gpus):
    group = open_gpus()

    def model(x):
        block = jax.checkpoint(lambda x, n: (layer(group, x, (IDS + n) % 8, WEIGHTS, SCALES), None))
        return jax.lax.scan(block, x, jnp.arange(3))[0][:, 0]

    with jax.default_matmul_precision("highest"):
        y, dx = jax.jit(lambda x: (model(x), jax.grad(lambda x: model(x).sum())(x)))(X)
    assert (y[0], y[7], dx[7, 0]) == (18.046875, 259.875, 32.484375)


def test_a_routing_error_is_nan_and_is_raised_once(open_gpus):
    group = open_gpus()
    run = jax.jit(functools.partial(layer, group, capacity=8 if group.size > 1 else 16))
    assert np.isnan(run(X, np.where(IDS == 5, 9, IDS), WEIGHTS, SCALES)).all()
    with pytest.raises(ep.RoutingError, match="expert id 9"):
        group.check()
    assert np.isnan(layer(group, X, HOT_IDS, WEIGHTS, SCALES, capacity=7)).all()
    with pytest.raises(ep.RoutingError, match="but has 7"):
        group.check()
    assert_array_equal(run(X, IDS, WEIGHTS, SCALES)[:, 0], Y)
    group.check()


def test_calls_get_their_site_numbers(open_gpus):
    compiled = (
        jax.jit(functools.partial(layer, open_gpus())).lower(X, IDS, WEIGHTS, SCALES).compile()
    )
    sites = re.findall(r'site = "[^"]{41}(\d{7})', compiled.as_text())
    assert sorted(map(int, sites)) == [0, 1]


def test_captured_graphs_replay_and_outlive_their_group(ranks):
    flags = {"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"} if PLATFORM != "cpu" else {}
    run_script(SCENARIOS, "graphs", ranks, **flags)


@pytest.mark.parametrize("scenario", ["every_path", "disagreement", "absent_peer"])
def test_processes(scenario):
    # Processes that share out XLA's autotuning wait for each other to compile the same program.
    settings = {"XLA_FLAGS": "--xla_gpu_shard_autotuning=false", "JAX_UCCL_EP_SIMT_ORDER": "stream"}
    run_script(SCENARIOS, scenario, processes=2, **settings)
