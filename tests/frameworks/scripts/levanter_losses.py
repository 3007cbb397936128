"""Trains the example with Levanter's own block, the override and the adapter, and compares them.

Usage: levanter_losses.py FSDP TENSOR LAYERS TRANSPORT
"""

import importlib
import socket
import sys

import jax
from numpy.testing import assert_allclose
from support import ROOT

import jax_uccl_ep as ep


def stay_offline(event, arguments):
    """Fails if Levanter looks up another host, as its default tracker would."""
    if event == "socket.getaddrinfo":
        assert arguments[0] in ("127.0.0.1", "::1", "localhost", socket.gethostname()), arguments


def train(block):
    example.adopt(block)
    losses, mesh = example.train(block, fsdp=fsdp, tensor=tensor, layers=layers)
    assert mesh.shape["expert"] == jax.device_count() // (fsdp * tensor) > 1
    with ep.shared_group(mesh, "expert") as group:  # The next run's counters start from zero.
        group.check()
        stats = group.stats()
    print(block, losses, {key: stats[key] for key in ("calls", "bytes_direct", "bytes_network")})
    return losses, stats


fsdp, tensor, layers = map(int, sys.argv[1:4])
transport = sys.argv[4]
ep.configure_shared_groups(transport=transport)

sys.addaudithook(stay_offline)
sys.path.insert(0, str(ROOT / "examples"))
example = importlib.import_module("levanter_train")

expected, stats = train("reference")
assert stats["calls"] == 0
assert expected[-1] < expected[0] - 0.5

for block in ("override", "adapter"):
    losses, stats = train(block)
    assert_allclose(losses, expected, rtol=0, atol=1e-5)
    # Every layer dispatches and combines, forward and backward, on each of this process's ranks.
    assert stats["calls"] >= 4 * layers * example.STEPS * jax.local_device_count()
    assert stats["bytes_network" if transport == "tcp" else "bytes_direct"] > 0
print("done")
