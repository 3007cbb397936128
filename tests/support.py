"""Meshes, subprocesses, and the small exact problem F that many tests share.

F has 8 experts, 8 tokens and top-2. Expert e multiplies by e + 1, and the loss is the sum of
column 0 of y.
"""

import collections
import contextlib
import gc
import linecache
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import distributed
from jax.sharding import AxisType, Mesh
from numpy.testing import assert_array_equal

import jax_uccl_ep as ep

gc.set_threshold(100_000)  # Most objects stay in JAX's caches, so collections find little.

ROOT = Path(__file__).parent.parent

# These variables choose what is tested. Subprocesses inherit them.
BACKEND = os.environ.get("TEST_BACKEND", "auto")
TRANSPORT = os.environ.get("TEST_TRANSPORT", "auto")
PLATFORM = os.environ.get("TEST_PLATFORM", "cpu")
GPU_BACKEND = "simt" if PLATFORM == "cpu" else "auto"

X = np.tile(np.arange(1, 9, dtype=np.float32)[:, None], (1, 4))
IDS = np.array([[t, (t + 3) % 8] for t in range(8)], np.int32)
HOT_IDS = np.tile(np.array([0, 1], np.int32), (8, 1))
WEIGHTS = np.tile(np.array([0.75, 0.25], np.float32), (8, 1))
SCALES = np.arange(1, 9, dtype=np.float32)

Y = [1.75, 5.5, 11.25, 19, 28.75, 28.5, 40.25, 54]
DX = [1.75, 2.75, 3.75, 4.75, 5.75, 4.75, 5.75, 6.75]
DW = [[1, 4], [4, 10], [9, 18], [16, 28], [25, 40], [36, 6], [49, 14], [64, 24]]
DS = [2.25, 3.25, 4.25, 3.25, 4.25, 5.25, 6.25, 7.25]


def make_mesh(kind=AxisType.Auto, shuffle=None, **sizes):
    devices = np.array(jax.devices()[: np.prod(list(sizes.values()))])
    if shuffle is not None:
        np.random.default_rng(shuffle).shuffle(devices)
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def make_group(mesh, axis="expert", backend="auto", **options):
    """Opens a group on the backend and the transport under test, unless the caller names others."""
    if backend != "xla":
        options.setdefault("transport", TRANSPORT)
    return ep.Group(mesh, axis, backend=BACKEND if backend == "auto" else backend, **options)


def configure_shared_groups():
    """Gives shared groups the backend and the transport under test."""
    ep.configure_shared_groups(backend=BACKEND, transport=TRANSPORT, timeout=60)


def barrier(name):
    """Waits for all processes. It uses no collective, since NCCL refuses two ranks on one GPU."""
    distributed.global_state.client.wait_at_barrier(name, 120_000)


def wait_until(condition, seconds=60):
    """Polls until `condition()` holds. A fixed sleep would be too short on a busy machine."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def layer(group, x, ids, weights, scales, capacity="worst_case", **options):
    """Runs F's layer, on global arrays or on one rank's part of them."""
    rows, routing = ep.dispatch(
        x, ids, weights, group=group, num_experts=8, capacity=capacity, **options
    )
    matrices = scales[:, None, None] * jnp.eye(x.shape[-1], dtype=scales.dtype)[None]
    return ep.combine(ep.grouped_matmul(rows, matrices, routing), routing)


def per_rank(group, function, **options):
    """Maps `function` over the ranks, giving it each rank's part of every argument."""
    spec = jax.P(group.axes)
    return jax.shard_map(function, mesh=group.mesh, in_specs=spec, out_specs=spec, **options)


def with_gradients(function):
    """Wraps `function(x, ids, weights, scales)` to return y and the loss's gradients."""

    def run(x=X, ids=IDS, weights=WEIGHTS, scales=SCALES):
        def loss(x, weights, scales):
            y = function(x, ids, weights, scales)
            return jnp.where(lax.broadcasted_iota("int32", y.shape, y.ndim - 1) == 0, y, 0).sum(), y

        gradients, y = jax.grad(loss, (0, 1, 2), has_aux=True)(x, weights, scales)
        return y, *gradients

    return run


def assert_is_f(results):
    y, dx, dw, ds = map(np.asarray, results)
    assert_array_equal(y.reshape(8, -1), np.outer(Y, np.ones(4)))
    assert_array_equal(dx.reshape(8, -1), np.outer(DX, [1, 0, 0, 0]))
    assert_array_equal(dw.reshape(8, 2), DW)
    assert_array_equal(ds, DS)


def run_f(group, *arguments, **options):
    return jax.jit(with_gradients(lambda *a: layer(group, *a, **options)))(*arguments)


def count_equations(jaxpr, *primitives):
    """Counts the uses of the named primitives in a jaxpr and in all that it holds."""
    inner = (count_equations(held, *primitives) for held in jax.extend.core.subjaxprs(jaxpr))
    return sum(equation.primitive.name in primitives for equation in jaxpr.eqns) + sum(inner)


def python_command(*arguments):
    return [sys.executable, *map(str, arguments)]


def environment(**variables):
    """Returns the environment of a subprocess. A variable that is given as None is removed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    platforms = {"JAX_PLATFORMS": "cpu"} if PLATFORM == "cpu" else {}
    merged = {**os.environ, **platforms, "PYTHONPATH": path, "PYTHONFAULTHANDLER": "1", **variables}
    return {name: value for name, value in merged.items() if value is not None}


def failed_checks(output):
    """Returns each process's last error in `output`, with the lines of the tests that led to it."""
    texts, findings = collections.defaultdict(str), []
    for process, line in re.findall(r"^(?:\[(\d+)\] )?(.*\n?)", output, re.MULTILINE):
        texts[f"process {process}" if process else "the process"] += line
    for process, text in sorted(texts.items()):
        errors = re.findall(r"^Traceback .*\n((?: .*\n)+)(.*)", text, re.MULTILINE)
        if signalled := re.search(r"Fatal Python error: .*", text):
            errors.append((text[signalled.end() :], signalled[0]))
        for stack, error in errors[-1:]:
            findings.append(f"{process} failed with {error}")
            for file, number, function in re.findall(r'File "(.*)", line (\d+),? in (.*)', stack):
                if Path(file).is_relative_to(ROOT / "tests"):
                    source = linecache.getline(file, int(number)).strip()
                    findings.append(f"  {Path(file).name}:{number}, in {function}: {source}")
    return "\n".join(findings)


def _abort(process):
    """Ends a process that hangs. SIGABRT makes Python print the line at which each thread is."""
    for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):  # The thread or the child may have ended since.
            for child in children.read_text().split():
                os.kill(int(child), signal.SIGABRT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)  # A launcher needs a moment to copy its workers' output.
    process.send_signal(signal.SIGABRT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)


def run(command, *, status=0, timeout=240, done=(), **variables):
    """Runs a command and returns all that it printed. The helpers below all come through here.

    The test fails unless the command exits with `status` in time and prints each line in `done`.
    The failure names the process and the line that failed, and then gives the whole output.
    """
    command, problems = list(map(str, command)), []
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(command, env=environment(**variables), stdout=log, stderr=log)
        try:
            if process.wait(timeout) != status:
                problems.append(f"it exited with status {process.returncode}, not {status}")
        except subprocess.TimeoutExpired:
            problems.append(f"it was aborted after {timeout} s")
            _abort(process)
        finally:
            process.kill()
            process.wait(30)
        log.seek(0)
        output = log.read()
    problems += [f"it never printed {line!r}" for line in done if line not in output.splitlines()]
    if problems:
        report = [failed_checks(output), *problems, f"$ {shlex.join(command)}", output]
        pytest.fail("\n".join(filter(None, report)), pytrace=False)
    return output


def python(*arguments, **options):
    return run(python_command(*arguments), **options)


def launch(processes, *arguments, **options):
    gpus = [] if PLATFORM == "cpu" else ["--gpus", jax.device_count()]
    return python("-m", "jax_uccl_ep", "launch", "-n", processes, *gpus, *arguments, **options)


def run_script(*arguments, processes=1, lost=(), **options):
    """Runs a script of checks. Each process that is not `lost` must reach its `print("done")`."""
    if processes == 1:
        return python(*arguments, done=["done"], **options)
    done = [f"[{process}] done" for process in range(processes) if process not in lost]
    return launch(processes, *arguments, done=done, **options)


def require(condition, reason):
    """Skips a test whose tool is missing, except in CI, which must have it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_tool(name):
    require(shutil.which(name), f"needs `{name}`")
