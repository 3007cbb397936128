"""What `connect=False` plans, against what a connected group has."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh
from support import GPU_BACKEND, make_mesh

import jax_uccl_ep as ep


def sockets():
    files = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return {os.readlink(f) for f in files if os.path.lexists(f) and "socket" in os.readlink(f)}


def total(plan, what):
    """Sums the numbers that come before any semicolon in the line `what`, over all ranks."""
    found = re.findall(rf"ranks (\d+)(?:-(\d+))?:\n(?:  .*\n)*?  {what}: ([^;\n]*)", plan)
    return sum(
        (int(last or first) - int(first) + 1) * sum(map(int, re.findall(r"\d+", text)))
        for first, last, text in found
    )


@pytest.mark.parametrize("backend", ["auto", GPU_BACKEND])
@pytest.mark.parametrize(
    "hosts", [{}, {"transport": "tcp", "ranks_per_host": 2, "proxy_threads": 2, "lanes": 2}]
)
def test_a_plan_has_the_memory_and_sockets_of_the_connected_group(backend, hosts):
    mesh, options = make_mesh(expert=5), {"backend": backend, "buffer_bytes": 1 << 20, **hosts}
    plan = ep.Group(mesh.abstract_mesh, "expert", connect=False, **options).describe()
    before = sockets()
    with ep.Group(mesh, "expert", **options) as group:
        assert total(plan, "memory") == group.stats()["bytes_held"]
        assert total(plan, "sockets") == len(sockets() - before) == (32 if hosts else 0)


def test_256_ranks_are_planned_and_lowered_with_no_devices():
    h100 = AbstractDevice(device_kind="NVIDIA H100 80GB HBM3", num_cores=132, platform="gpu")
    mesh = AbstractMesh((256,), ("expert",), abstract_device=h100)
    group = ep.Group(mesh, "expert", connect=False, ranks_per_host=8, proxy_threads=2)
    plan = group.describe()
    assert "GPU kernels (cuda)" in plan
    assert "each of ranks 0-255:" in plan
    assert f"sockets: {2 * 248} " in plan
    assert f"queue pairs: {2 * 2 * 248} with verbs or 2 with efa" in plan

    def layer(x, ids):
        return ep.combine(*ep.dispatch(x, ids, group=group, num_experts=256, capacity=64))

    x, ids = (jax.ShapeDtypeStruct((512, 8), dtype) for dtype in (jnp.float32, jnp.int32))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(layer).trace(x, ids).lower(lowering_platforms=("cuda",)).as_text()
    assert "jax_uccl_ep.dispatch" in text
    with pytest.raises(TypeError, match="an AbstractMesh has no devices to connect"):
        ep.Group(mesh, "expert")


def host_sizes(ranks, most):
    """Yields every way to put the ranks on hosts of at most `most`."""
    if not ranks:
        yield ()
    for first in range(1, min(ranks, most) + 1):
        yield from ((first, *rest) for rest in host_sizes(ranks - first, first))


def test_a_shared_groups_scratch_memory_serves_the_hosts_that_it_may_find():
    @functools.cache
    def planned(ranks):
        mesh = AbstractMesh((ranks,), ("expert",))
        return ep.Group(mesh, "expert", backend=GPU_BACKEND, connect=False)

    def suffices(sizes):
        group = planned(sum(sizes))
        nodes = [[host for host, size in enumerate(sizes) for _ in range(size)]]
        layout = group._settings.layout(True, nodes=nodes, on_gpus=True)
        return group._backend.scratch_suffices(layout)

    assert all(suffices(sizes) for ranks in (2, 3, 4, 8, 17) for sizes in host_sizes(ranks, 8))
    assert all(map(suffices, [(8,) * 32, (72,) * 4, (128, 128), (72, 72, 16)]))
    assert not suffices((62, 2))
