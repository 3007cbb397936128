"""Trains MaxText on its dense path, with the override and with the adapter, and compares them.

The arguments are the transport, and then options for MaxText as NAME=VALUE.
"""

import sys

import jax
import numpy as np
from support import ROOT

import jax_uccl_ep as ep
from jax_uccl_ep.adapters import maxtext as adapter

sys.path.append(str(ROOT / "examples"))
import maxtext_train

transport, *given = sys.argv[1:]
options = {"steps": 3, **dict(map(maxtext_train.option, given))}
path = "bytes_network" if transport == "tcp" else "bytes_direct"
ep.configure_shared_groups(transport=transport)


def train(**more):
    """Adam hides a gradient's scale from the losses, so its norm is returned with them."""
    config, steps = maxtext_train.train(options | more)
    names = ("learning/loss", "learning/raw_grad_norm")
    return maxtext_train.expert_group(config), *np.array([[s[n] for s in steps] for n in names])


group, dense_losses, dense_norms = train(sparse_matmul=False)
assert group.size > 1
assert group.stats()["calls"] == 0
assert dense_losses[-1] < dense_losses[0] - 0.01

sent = {}
for name, install in (("override", ep.override_ragged_all_to_all), ("adapter", adapter.install)):
    install()
    before = group.stats()
    _, losses, norms = train()
    group.check()
    calls, sent[name] = (group.stats()[key] - before[key] for key in ("calls", path))
    print(
        f"{name}: losses differ by {abs(losses - dense_losses).max():.1e} and gradient norms by "
        f"{abs(norms / dense_norms - 1).max():.1e}, with {calls} calls and {sent[name]} {path}"
    )
    np.testing.assert_allclose(losses, dense_losses, rtol=0, atol=1e-5)
    np.testing.assert_allclose(norms, dense_norms, rtol=1e-4)
    # Each rank sends its tokens out and back, and then their gradients, in each step.
    assert calls >= 4 * len(losses) * jax.local_device_count()
    assert sent[name] > 0
assert sent["adapter"] != sent["override"]  # So the adapter did replace MaxText's exchange.
print("done")
