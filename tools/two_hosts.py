"""Runs the calling script on two hosts that are network namespaces, on a link that `tc` throttles.

It needs root, `ip`, `tc` and `unshare`. Each host is one process with several CPU devices.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax

_ADDRESSES = ("198.51.100.1", "198.51.100.2")
_MINUTES = 45


def _run(command: str, check: bool = True) -> None:
    subprocess.run(command.split(), check=check, timeout=30)


def _connect(names: list[str]) -> None:
    _run(f"ip link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for name, address in zip(names, _ADDRESSES, strict=True):
        _run(f"ip -n {name} address add {address}/24 dev cable")
        _run(f"ip -n {name} link set lo up")
        _run(f"ip -n {name} link set cable mtu 9000 up")


def start(*arguments: str) -> int:
    """Runs this command again on each host, with `--host I` added, and returns the exit status."""
    # The namespaces reach no proxy server.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    names = [f"uccl-ep-bench-{os.getpid()}-{i}" for i in range(2)]
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that it cleans up.
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(_run, f"ip netns delete {name}", check=False)
            _run(f"ip netns add {name}")
        _connect(names)
        processes = []
        for i, name in enumerate(names):
            command = ["ip", "netns", "exec", name, "unshare", "--uts", sys.executable, *sys.argv]
            command += [*arguments, "--host", str(i)]
            processes.append(subprocess.Popen(command, env=environment))
            stack.callback(processes[-1].kill)
        return next((s for process in processes if (s := process.wait(60 * _MINUTES))), 0)


def join(host: int, devices: int) -> None:
    # Gloo, which the baselines use, connects by host name. Never rename the real host.
    if os.readlink("/proc/self/ns/uts") == os.readlink(f"/proc/{os.getppid()}/ns/uts"):
        sys.exit("--host is for this tool's own processes")
    socket.sethostname(_ADDRESSES[host])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        f"{_ADDRESSES[0]}:7000", 2, host, cluster_detection_method="deactivate"
    )


def throttle(megabits: int) -> None:
    """Limits what this host sends."""
    # The queue drops nothing. The burst is small, or a short call would never be throttled.
    _run(f"tc qdisc replace dev cable root tbf rate {megabits}mbit burst 32kb limit 64mb")


def bytes_sent() -> int:
    return int(Path("/sys/class/net/cable/statistics/tx_bytes").read_text())
