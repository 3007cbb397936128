"""Run a script in several processes on this machine, joined by jax.distributed."""

import argparse
import dataclasses
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, TextIO

from jax_uccl_ep._cli.arguments import positive_int, seconds
from jax_uccl_ep._cli.run import Runner
from jax_uccl_ep._cli.run import add_arguments as add_script_arguments
from jax_uccl_ep._src.core import compat
from jax_uccl_ep._src.topology.hosts import LOOPBACK

_GRACE_SECONDS = 10.0  # After one process fails, the others get this long to report what they saw.
_DRAIN_SECONDS = 2.0  # After all have ended, pipes that their children hold are read for this long.
_INTERRUPT_SECONDS = 1.5  # After Ctrl-C, the processes get this long to print their tracebacks.
_LONGEST_LINE = 64 << 20  # Bytes. A longer line is cut, so that memory stays bounded.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=positive_int, required=True, help="the number of processes")
    parser.add_argument(
        "--devices", type=positive_int, default=1, help="CPU devices in each process (default: 1)"
    )
    parser.add_argument(
        "--gpus",
        type=positive_int,
        metavar="G",
        help="give process i GPU number i %% G. Processes may share one, though slowly",
    )
    parser.add_argument(
        "--grace",
        type=seconds,
        default=_GRACE_SECONDS,
        metavar="SECONDS",
        help="how long the others may go on after one process fails, or inf (default: %(default)g)",
    )
    add_script_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    runner = Runner.from_arguments(arguments)
    if arguments.gpus and (found := _count_gpus()) < arguments.gpus:
        arguments.parser.error(f"--gpus is {arguments.gpus}, but JAX finds {found} GPU(s)")
    command = [arguments.script, *arguments.args]
    options = {name: getattr(arguments, name) for name in ("devices", "gpus", "grace")}
    return launch(arguments.n, command, runner=runner, **options)


def _count_gpus() -> int:
    """Counts them in another process, so that the launcher never holds a GPU."""
    probe = subprocess.run(
        [sys.executable, "-c", "import jax; print(jax.device_count('gpu'))"],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        timeout=300,
    )
    return int(probe.stdout.split()[-1]) if probe.returncode == 0 else 0


class _Output:
    """Copies one stream of one process, with a prefix on each line. Progress bars still work."""

    def __init__(self, rank: int, target: TextIO | None) -> None:
        self._prefix, self._target, self._rest = f"[{rank}] ".encode(), target, bytearray()

    def feed(self, data: bytes) -> None:
        """Empty data means that the stream has ended."""
        if self._rest and (not data or len(self._rest) > _LONGEST_LINE):
            data += b"\n"
        if not (end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1):
            self._rest += data
            return
        lines = (self._rest + data[:end]).splitlines(keepends=True)
        self._rest = bytearray(data[end:])
        _write(self._target, b"".join(self._prefix + line for line in lines if line != b"\r"))


def _write(stream: TextIO | None, data: bytes) -> None:
    """Writes `data`. If the reader has gone, as in `launch ... | head`, the job ends."""
    if stream is None:  # The launcher was started with it closed.
        return
    try:
        stream.buffer.write(data)
        stream.buffer.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # Python flushes the stream again at its exit.
            os.dup2(nowhere.fileno(), stream.fileno())
        _exit_on_signal(signal.SIGPIPE, None)


def launch(
    processes: int,
    command: Sequence[str],
    *,
    devices: int = 1,
    gpus: int | None = None,
    grace: float = _GRACE_SECONDS,
    runner: Runner | None = None,
) -> int:
    """Runs `command`, a script and its arguments, and returns the first failure's exit status."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        coordinator = f"{LOOPBACK}:{probe.getsockname()[1]}"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "PYTHONUNBUFFERED": "1"}
    if gpus and processes > gpus:  # Each would otherwise take most of the memory.
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    worker = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    worker.append(json.dumps(dataclasses.asdict(runner or Runner())))
    # The coordinator runs here. In process 0, that process's end would abort the others.
    service = compat.start_coordinator(coordinator, processes)
    children: list[subprocess.Popen[bytes]] = []
    previous = signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        for rank in range(processes):
            child = subprocess.Popen(
                [*worker, str(os.getpid()), coordinator, str(processes), str(rank), *command],
                env=environment | ({"JAX_LOCAL_DEVICE_IDS": str(rank % gpus)} if gpus else {}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,  # Its own children can then be killed with it.
            )
            children.append(child)
        return _supervise(children, grace)
    except KeyboardInterrupt:
        for child in children:
            os.kill(child.pid, signal.SIGINT)
        _supervise(children, grace, time.monotonic() + _INTERRUPT_SECONDS)
        raise
    finally:
        for child in children:
            # jax.distributed would take SIGTERM for a notice of preemption, and carry on.
            os.killpg(child.pid, signal.SIGKILL)
        for child in children:
            with child:  # Leaving the block closes its pipes and reaps it.
                pass
        service.shutdown()
        signal.signal(signal.SIGTERM, previous)


def _exit_on_signal(number: int, _: FrameType | None) -> NoReturn:
    raise SystemExit(128 + number)


def _exit_status(child: subprocess.Popen[bytes]) -> int | None:
    """Leaves the child unreaped, so that its id cannot pass to another process before the kill."""
    info = os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if info is None:
        return None
    return info.si_status if info.si_code == os.CLD_EXITED else 128 + info.si_status


def _supervise(
    children: Sequence[subprocess.Popen[bytes]], grace: float, deadline: float = float("inf")
) -> int:
    failure: tuple[int, int] | None = None
    with selectors.DefaultSelector() as streams:
        for rank, child in enumerate(children):
            pipes: Any = ((child.stdout, sys.stdout), (child.stderr, sys.stderr))
            for pipe, target in pipes:
                streams.register(pipe, selectors.EVENT_READ, _Output(rank, target))
        while time.monotonic() < deadline:
            for key, _ in streams.select(timeout=0.02):
                data = os.read(key.fd, 1 << 16)
                key.data.feed(data)
                if not data:
                    streams.unregister(key.fileobj)
            statuses = [_exit_status(child) for child in children]
            failure = failure or next(((r, s) for r, s in enumerate(statuses) if s), None)
            if None not in statuses and not streams.get_map():
                break
            if failure or None not in statuses:
                left = grace if None in statuses else _DRAIN_SECONDS
                deadline = min(deadline, time.monotonic() + left)
        for key in streams.get_map().values():
            key.data.feed(b"")
    if failure is None:
        return 0
    ended = ", so the others were ended" if None in statuses else ""
    message = f"jax-uccl-ep: process {failure[0]} failed with status {failure[1]}{ended}\n"
    _write(sys.stderr, message.encode())
    return failure[1]
