"""What only the executor can show of the GPU path, and how it is chosen and set up."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from support import (
    IDS,
    SCALES,
    WEIGHTS,
    X,
    assert_is_f,
    environment,
    layer,
    make_mesh,
    python_command,
    require,
    run_f,
    run_script,
    with_gradients,
)

import jax_uccl_ep as ep
from jax_uccl_ep._src.kernels import devices

pytestmark = pytest.mark.one_backend
SCENARIOS = Path(__file__).parent / "scripts" / "gpu_scenarios.py"


def test_cpu_kernels_and_gpu_kernels_share_a_group():
    run_script(SCENARIOS, "mixed_kernels", processes=3)


def test_gpus_that_cannot_reach_each_other_go_through_the_host():
    run_script(SCENARIOS, "out_of_reach", processes=2)


def test_a_failed_self_test_is_raised_in_every_process():
    run_script(SCENARIOS, "failed_self_test", processes=2)


@contextlib.contextmanager
def stopped(threads):
    """Stops threads of a child process, as a debugger would."""
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    seize, interrupt, detach, any_thread = 0x4206, 0x4207, 17, 0x40000000
    with contextlib.ExitStack() as stack:
        for thread in threads:
            require(ptrace(seize, thread, 0, 0) == 0, "needs the right to trace a child process")
            ptrace(interrupt, thread, 0, 0)
            os.waitpid(thread, any_thread)
            stack.callback(ptrace, detach, thread, 0, 0)
        yield


def test_a_dead_proxy_ends_the_kernel_by_its_deadline():
    with subprocess.Popen(
        python_command(SCENARIOS, "stopped_proxies"),
        env=environment(JAX_UCCL_EP_SIMT_ORDER="stream"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            names = Path(f"/proc/{child.pid}/task").glob("*/comm")
            proxies = [int(name.parent.name) for name in names if name.read_text() == "ep-proxy\n"]
            assert len(proxies) == 2
            with stopped(proxies):
                print(file=child.stdin, flush=True)
                assert child.stdout.readline() == "failed\n"
            assert child.communicate("\n", timeout=60)[0] == "done\n"
        finally:
            child.kill()


def test_the_widest_blocks_and_one_of_them_resident(open_group, monkeypatch):
    for name, value in {
        "WARP_SIZE": 64,
        "BLOCK_WARPS": 6,
        "RESIDENT_BLOCKS": 1,
        "SEED": -1,
    }.items():
        monkeypatch.setenv(f"JAX_UCCL_EP_SIMT_{name}", str(value))
    group = open_group(2, backend="simt")
    assert "SIMT executor, warps of 64" in group.describe()
    assert_is_f(run_f(group))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SIMT_WARP_SIZE", "16", "must be one of '32', '64', got '16'"),
        ("SIMT_BLOCK_WARPS", "1", "must be between 2 and 12, got 1"),
        ("SIMT_RESIDENT_BLOCKS", "0", "must be between 1 and 64, got 0"),
        ("SIMT_SEED", "any", "must be an integer, got 'any'"),
        ("SIMT_ORDER", "fifo", "must be one of 'sequencer', 'stream'"),
        ("PEER_ACCESS", "no", "must be one of '1', '0'"),
    ],
)
def test_bad_settings(open_group, monkeypatch, name, value, message):
    monkeypatch.setenv(f"JAX_UCCL_EP_{name}", value)
    with pytest.raises(ValueError, match=re.escape(f"JAX_UCCL_EP_{name} {message}")):
        open_group(2, backend="simt")


def test_as_many_arrays_as_a_call_takes_and_one_more(open_group):
    group = open_group(2, backend="simt")
    dispatch = functools.partial(ep.dispatch, group=group, num_experts=8, capacity=8)
    rows, _ = dispatch([X[:, : 1 + i % 4] * i for i in range(16)], IDS)
    assert [float(np.sum(leaf)) for leaf in rows] == [72 * (1 + i % 4) * i for i in range(16)]
    with pytest.raises(ValueError, match="at most 16 arrays in a call, got 17"):
        dispatch([X] * 17, IDS)


def test_a_token_of_over_a_gibibyte_is_refused():
    group = ep.Group(make_mesh(expert=1), "expert", backend="simt", connect=False)
    dispatch = functools.partial(ep.dispatch, group=group, num_experts=8, capacity=8)
    with pytest.raises(ValueError, match="the GPU kernels take at most 1073741824"):
        jax.eval_shape(dispatch, jax.ShapeDtypeStruct((8, 2**28), "float32"), IDS)


@pytest.mark.parametrize("graph_capture", [False, True])
@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_program_lowers_for_gpus(platform, graph_capture):
    make = functools.partial(ep.Group, make_mesh(expert=4), "expert", connect=False, backend="simt")
    group, executor = make(graph_capture=graph_capture), make()

    def calls(group, platform):
        program = jax.jit(with_gradients(functools.partial(layer, group)))
        lowered = program.trace(X, IDS, WEIGHTS, SCALES).lower(lowering_platforms=(platform,))
        found = re.findall(r"custom_call @jax_uccl_ep\.([\w.]+)\(.*( : .*)", lowered.as_text())
        return [call for call in found if not call[0].startswith("grouped_")]  # The CPU's own.

    # The same operands and results, scratch included, as the executor has run on.
    prefix = "graph." if graph_capture else ""
    expected = [(prefix + name, types) for name, types in calls(executor, "cpu")]
    assert calls(group, platform) == expected
    assert {name for name, _ in calls(executor, "cpu")} == {
        "dispatch",
        "combine",
        "spread",
        "gather",
    }


def fake_device(platform, version):
    client = types.SimpleNamespace(platform_version=version)
    return types.SimpleNamespace(
        platform=platform, client=client, device_kind="", local_hardware_id=4095
    )


@pytest.mark.parametrize(
    ("version", "vendor"), [("PJRT C API\ncuda 13000", "cuda"), ("PJRT C API\nrocm 60443", "rocm")]
)
def test_a_gpu_gets_its_vendors_kernels_or_a_clear_error(version, vendor):
    device = fake_device("gpu", version)
    assert devices.kernels_for("auto", device) == vendor
    with pytest.raises(ValueError, match="needs a mesh of"):
        devices.kernels_for("simt", device)
    built = devices.library(vendor).exists()
    message = "cannot (use GPU 4095|load the GPU kernels)" if built else f"has no {vendor} kernels"
    with pytest.raises((RuntimeError, ValueError), match=message):
        devices.open_device(vendor, device, 1.0)


def test_other_platforms_are_sent_to_xla():
    with pytest.raises(ValueError, match="no kernels for tpu devices: pass backend='xla'"):
        devices.kernels_for("auto", fake_device("tpu", "libtpu"))
