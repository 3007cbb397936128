"""Runs every check of two JAX processes over real verbs, since JAX starts slowly in the guest."""

import ctypes
import os
import re
import resource
import subprocess
import warnings

import jax
import pytest
from properties import Case
from support import barrier, make_mesh

import jax_uccl_ep as ep
from jax_uccl_ep._cli.diagnosis import trials
from jax_uccl_ep._cli.diagnosis.report import Report
from jax_uccl_ep._src.topology import hosts
from jax_uccl_ep._src.topology.fabric.inventory import Inventory

warnings.filterwarnings("error", "jax_uccl_ep")
me, mesh = jax.process_index(), make_mesh(expert=2)
case = Case(2, tokens=60, hidden=130, top_k=3, local_experts=2, capacity=256)


def make(transport="verbs", nics=f"rxe{me + 1}", ack_timeout=None, **options):
    rdma = ep.RdmaOptions(nics=nics, ack_timeout=ack_timeout)
    options |= {"lanes": 2, "proxy_threads": 2, "buffer_bytes": 60_000, "interface": "lo"}
    return ep.Group(mesh, "expert", transport=transport, timeout=120, rdma=rdma, **options)


def set_cable(state):
    barrier(f"before {state}")
    if me == 1:
        subprocess.run(["ip", "link", "set", "right", state], check=True, timeout=30)
    barrier(state)


def give_up_locking_memory():
    """Drops the right to lock memory from this thread, which is the one that registers memory."""
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, sets) == 0
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))


with make() as group:
    program = case.program(group)
    case.check(group, range(3), program=program)
    assert f"rank {me}: verbs to {1 - me}\n  rxe{me + 1}:1 (GID 1)" in group.describe()
    pairs = subprocess.check_output(["rdma", "resource", "show", "qp"], timeout=60)
    own = re.findall(rf"link rxe{me + 1}/.* type RC ", pairs.decode())
    assert len(own) == 2 * 2, pairs  # Each of two proxy threads has two queue pairs.
    plan = ep.Group(group.mesh, group.axes, transport="verbs", proxy_threads=2, connect=False)
    assert f"queue pairs: {len(own)} with verbs," in plan.describe()
    assert group.stats()["bytes_direct"] == 0 < group.stats()["bytes_network"]

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(hosts, "host_id", lambda: f"host {me}")
    patch.setenv("JAX_UCCL_EP_SHUFFLE_SEED", "3")
    with make("auto", nics=None) as group:
        case.check(group, range(3, 6), program=program)
        assert "network: verbs" in group.describe()
    if me == 1:
        patch.setenv("SYSFS_PATH", "/nowhere")
    message = "rank 0 has 'verbs' on rxe1:1, but rank 1 has no RDMA.*transport='tcp'"
    with pytest.raises(ep.CommunicationError, match=message):
        make("auto", nics=None)

with pytest.raises(
    (ep.CommunicationError, ValueError)[me], match=r"rank 1 has no NIC that matches mlx5.*rxe2:1"
):
    make(nics=("rxe1", "mlx5")[me])

with make(ack_timeout=14) as group:
    set_cable("down")
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError)):
        case.check(group, program=program)
    with pytest.raises(ep.CommunicationError, match=r"rxe\d:1 of rank \d failed to .*port is down"):
        group.check()
with pytest.raises(ep.CommunicationError, match=r"rank \d cannot use rxe\d:1: its port is down"):
    make()

if me == 0:
    trials.writes(report := Report(), Inventory.take(ep.RdmaOptions()))
    assert report.problems == 0
barrier("doctor")

last = make(nics="rxe0")
if me == 1:
    give_up_locking_memory()
message = "rxe0:1 of rank 1 cannot register .* memlock limit is 64 KiB: raise it with `ulimit -l"
with pytest.raises(ep.CommunicationError, match=message):
    make(nics="rxe0", name="unlocked")

barrier("the end")
if me == 1:
    print("done", flush=True)
    os._exit(0)  # With no shutdown message.
with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="lost rank 1"), last:
    case.check(last, program=program)
print("done")
