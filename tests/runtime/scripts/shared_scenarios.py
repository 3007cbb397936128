"""Holds what the processes of test_shared.py do. The first argument names the scenario."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from jax import P
from jax.experimental import serialize_executable
from jax.lax import ragged_all_to_all as imported_earlier
from numpy.testing import assert_array_equal
from support import barrier, make_mesh, wait_until

import jax_uccl_ep as ep
from jax_uccl_ep._src.runtime import late_binding

X = np.arange(1, 7, dtype=np.float32)
EXCHANGED = [1, 4, 5, 0, 2, 3, 6, 0]


def exchange(mesh, function=imported_earlier, room=4):
    """Each of two ranks keeps some of its three rows, and sends the others."""
    sizes = np.array([[1, 2], [2, 1]], np.int32)
    tables = sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T
    (axis,) = mesh.axis_names

    @jax.shard_map(mesh=mesh, in_specs=P(axis), out_specs=P(axis))
    def run(x):
        ours = (jnp.asarray(table, "int32")[jax.lax.axis_index(axis)] for table in tables)
        return function(x, jnp.zeros_like(x, shape=room), *ours, axis_name=axis)

    return run


def assert_local(array, expected):
    for shard in array.addressable_shards:
        assert_array_equal(shard.data, np.array(expected)[shard.index])


def check_both_ways(mesh):
    weights = np.arange(10, 90, 10, dtype=np.float32)

    def both_ways():
        y, transpose = jax.vjp(exchange(mesh), X)
        return y, *transpose(weights)

    y, dx = jax.jit(both_ways)()
    assert_local(y, EXCHANGED)
    assert_local(dx, [10, 50, 60, 20, 30, 70])


def override():
    mesh = make_mesh(expert=2)
    warm = jax.jit(exchange(mesh, lambda *a, **k: jax.lax.ragged_all_to_all(*a, **k)))
    assert "jax_uccl_ep" not in warm.lower(X).as_text(), "importing must override nothing"
    ep.override_ragged_all_to_all()
    support.configure_shared_groups()
    assert_local(warm(X), EXCHANGED)
    check_both_ways(mesh)

    # Other options apply to a function that has run before, and to the group that its user holds.
    group = ep.shared_group(mesh)
    group.close()
    ep.configure_shared_groups(backend="xla", transport=None)
    assert_local(warm(X), EXCHANGED)
    assert "XLA's collectives" in group.describe()


def apart():
    """The launcher has made the override, and set the options."""
    me = jax.process_index()
    ep.configure_shared_groups(backend=support.BACKEND)
    meshes = [jax.sharding.Mesh(jax.devices()[::step], ("expert",)) for step in (1, -1)]

    def compiled(mesh):
        return jax.jit(lambda: exchange(mesh)(X)).lower().compile()

    # Process 1 begins only once process 0 has compiled everything, and more than it will run.
    if me == 0:
        alone = compiled(make_mesh(unused=2))
        programs = [compiled(mesh) for mesh in meshes]
    barrier("compiled")
    if me == 1:
        programs = [compiled(mesh) for mesh in meshes[::-1]][::-1]

    # An error of the set-up is raised by the launch in every process, and the next one tries again.
    os.environ["JAX_UCCL_EP_SHARED_LANES"] = str(1 + me)
    with pytest.raises(ep.CommunicationError, match="processes disagree on the group's lanes"):
        programs[0]()
    del os.environ["JAX_UCCL_EP_SHARED_LANES"]

    # Each process begins to connect one group, and only then launches the other one's program.
    locks = late_binding._connecting
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(programs[me])
        wait_until(lambda: first.done() or any(lock.locked() for lock in [*locks.values()]))
        assert_local(programs[1 - me](), EXCHANGED)
        assert_local(first.result(), EXCHANGED)
    check_both_ways(meshes[1])
    for mesh in meshes:
        ep.shared_group(mesh).check()
        assert ep.shared_group(mesh).stats()["bytes_network"] > 0

    barrier("checked")
    if me == 0:
        for mesh in meshes:
            ep.shared_group(mesh).close()
        ep.configure_shared_groups(timeout=0.1)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("jax_uccl_ep._src.runtime.rendezvous._LEAST_TIMEOUT", 0)
            with pytest.raises(ep.CommunicationError, match="process 1 to launch a program that"):
                alone()


def cached_program():
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return jax.jit(exchange(make_mesh(expert=2), ep.ragged_all_to_all, room=2)).lower(X).compile()


def save(folder):
    program = jax.jit(exchange(make_mesh(other=2), ep.ragged_all_to_all)).lower(X).compile()
    Path(folder, "program").write_bytes(pickle.dumps(serialize_executable.serialize(program)))
    cached_program()


def restore(folder):
    """The cached program has too little room, and nothing checks the error."""
    saved, devices = pickle.loads(Path(folder, "program").read_bytes()), jax.devices()[:2]
    program = serialize_executable.deserialize_and_load(*saved, execution_devices=devices)
    assert_local(program(X), EXCHANGED)

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    program = cached_program()
    assert "/jax/compilation_cache/cache_hits" in events
    assert np.isnan(program(X)).any()


globals()[sys.argv[1]](*sys.argv[2:])
print("done")
