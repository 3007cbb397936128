"""Connects XLA:CPU's collectives while a group is made, when all its processes are at one point.

Gloo connects each list of devices in the first collective over it, and fails for good if a process
is 30 s late for that. No setting changes this limit. Once connected, it waits for 30 minutes.
"""

import ipaddress
import itertools
import logging
import socket
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_uccl_ep._src.core import compat
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.runtime import barrier
from jax_uccl_ep._src.runtime.rendezvous import Rendezvous
from jax_uccl_ep._src.topology import hosts
from jax_uccl_ep._src.topology.ranks import Ranks

_GLOO_SECONDS = 1800.0  # Earlier programs get as long to finish as Gloo would give them.
_logger = logging.getLogger("jax_uccl_ep")
_connected: set[Ranks] = set()


def connect(ranks: Ranks, rendezvous: Rendezvous) -> None:
    """If the mesh uses Gloo, runs one sum over each set of its axes. This is collective."""
    if not (
        ranks.platform == "cpu"
        and ranks.mesh.is_multi_process
        and compat.key_value_store() is not None
        and jax.config.values["jax_cpu_collectives_implementation"] == "gloo"
    ):
        return

    def ask_about_gloo() -> dict[str, Any]:
        place = {"host": hosts.host_id(), "local": _is_on_loopback()}
        return {"done": ranks in _connected, "may race": rendezvous.may_race, **place}

    peers = rendezvous.run_phase(ask_about_gloo).values()
    if all(peer["done"] for peer in peers):
        return
    if any(peer["may race"] for peer in peers):
        return  # The sums of two set-ups could run in a different order in each process.
    if len({peer["host"] for peer in peers}) > 1 and any(peer["local"] for peer in peers):
        return  # Gloo cannot join these hosts, and a program of our calls alone does not need it.
    programs: list[jax.stages.Compiled] = []

    def prepare_gloo() -> None:
        """Does all that can take long, so that the processes reach the first sum together."""
        programs.append(_sums(ranks))
        if not barrier.is_ready_within(barrier.marker_program(ranks.mesh)(), _GLOO_SECONDS):
            raise TimeoutError("Group: a program that was launched earlier is still running")

    with jax.set_mesh(ranks.mesh):
        rendezvous.run_phase(prepare_gloo)
        # Gloo prints a line for each connection to C++'s std::cout, which Python does not use.
        native.mute_cout(True)
        try:
            programs[0]().block_until_ready()  # Gloo's own timeouts bound this wait.
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            _logger.warning("XLA's own collectives do not work on this mesh: %s", error)
        finally:
            native.mute_cout(False)
    _connected.add(ranks)


def _is_on_loopback() -> bool:
    """Returns whether Gloo listens on loopback. It takes the first address of the host's name."""
    try:
        address = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0][4][0]
    except OSError:
        return True
    return ipaddress.ip_address(address).is_loopback


def _sums(ranks: Ranks) -> jax.stages.Compiled:
    mesh = ranks.mesh
    names = [name for name in mesh.axis_names if mesh.shape[name] > 1]
    # The order of the axes is the order of the devices, and each order has its own connections.
    # XLA's partitioner keeps the mesh's order, and our own programs put the group's axes last.
    experts = [name for name in ranks.axes if name in names]
    orders = (names, [*(name for name in names if name not in experts), *experts])
    subsets = dict.fromkeys(
        axes
        for order in orders
        for count in range(1, len(order) + 1)
        for axes in itertools.combinations(order, count)
    )

    def run() -> jax.Array:
        total = jnp.zeros(1, "int32")
        for axes in subsets:  # Each needs the one before, so all processes keep to one order.
            total = lax.psum(total + lax.axis_index(axes), axes)
        return total

    spec = jax.P(mesh.axis_names)
    program = jax.shard_map(run, mesh=mesh, in_specs=(), out_specs=spec, check_vma=False)
    return jax.jit(program).lower().compile()
