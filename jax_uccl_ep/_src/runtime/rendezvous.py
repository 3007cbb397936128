"""Carries the set-up's messages among a group's processes, before the group itself can."""

import collections
import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_uccl_ep._src.core import compat
from jax_uccl_ep._src.core.errors import CommunicationError
from jax_uccl_ep._src.runtime.settings import SHARED_NAME, Settings

AllGather = Callable[[bytes], Sequence[bytes]]

# Processes reach `Group` at different times, however short a timeout is chosen for calls.
_LEAST_TIMEOUT = 60.0
_REMINDER_SECONDS = 20.0
_logger = logging.getLogger("jax_uccl_ep")
_phases_done: collections.Counter[str] = collections.Counter()  # By `Rendezvous._topic`.


class Rendezvous:
    """Runs phases of the set-up in step with the other processes that have a device in the mesh."""

    def __init__(self, settings: Settings, allgather: AllGather | None) -> None:
        self._processes = tuple(sorted({device.process_index for device in settings.ranks.devices}))
        if jax.process_index() not in self._processes:
            raise ValueError(f"Group: process {jax.process_index()} has no device in the mesh")
        self._timeout = max(settings.timeout, _LEAST_TIMEOUT)
        # Processes make their own groups in one order, so a group that differs is an error at once.
        # Threads may launch the first programs of shared groups in any order.
        self._topic, self._task = f"{hash(self._processes):x}", "make a Group"
        self.may_race = False  # Whether another set-up may run beside this one.
        if settings.name == SHARED_NAME:
            self.may_race = threading.current_thread() is not threading.main_thread()
            self._topic = settings.key
            self._task = f"launch a program that uses {settings.title(closed=False)}"
        self._allgather = self._over_coordinator if allgather is None else allgather

    def run_phase(self, step: Callable[..., Any], *arguments: Any) -> dict[int, Any]:
        """Runs `step` here and returns every process's result. If one process fails, all raise."""
        message: dict[str, Any] = {"process": jax.process_index(), "step": step.__name__}
        try:
            message["result"] = step(*arguments)
        except Exception as error:
            message["error"], replies = str(error), {jax.process_index(): message}
            with contextlib.suppress(CommunicationError):
                replies |= self._exchange(message)
            # An error of the compiled module may only be the effect of another process's.
            if type(error) is RuntimeError:
                _raise_errors(replies)
            raise
        replies = self._exchange(message)
        _raise_errors(replies)
        for process in self._processes:
            if process not in replies:
                raise ValueError(f"Group: allgather returned no message from process {process}")
            if replies[process]["step"] != message["step"]:
                raise CommunicationError(f"process {process} is at another step of making a Group")
        return {process: replies[process]["result"] for process in self._processes}

    def _exchange(self, message: dict[str, Any]) -> dict[int, Any]:
        replies = map(_parse, self._allgather(json.dumps(message).encode()))
        return {reply["process"]: reply for reply in replies}

    def _over_coordinator(self, message: bytes) -> list[bytes]:
        """Gathers the messages through `jax.distributed`'s key-value store.

        Unlike an XLA collective, the store waits as long as it is told to, can name the process
        that is missing, and leaves out the processes that have no device in the mesh.
        """
        if len(self._processes) == 1:
            return [message]
        if (store := compat.key_value_store()) is None:
            raise ValueError(
                "Group: the mesh spans processes, so call jax.distributed.initialize() first, "
                "or pass allgather="
            )
        phase, me = _phases_done[self._topic], jax.process_index()
        store.key_value_set_bytes(self._key(phase, me), message)
        deadline = time.monotonic() + self._timeout
        try:
            messages = [self._fetch(store, phase, other, deadline) for other in self._processes]
        except BaseException:  # Take the message back, so that another attempt can start afresh.
            with contextlib.suppress(RuntimeError):
                store.key_value_delete(self._key(phase, me))
            raise
        _phases_done[self._topic] += 1
        if phase > 0:  # Every process has begun this phase, so all have read the previous message.
            store.key_value_delete(self._key(phase - 1, me))
        return messages

    def _key(self, phase: int, process: int) -> str:
        return f"jax_uccl_ep/{self._topic}/{phase}/{process}"

    def _fetch(self, store: Any, phase: int, process: int, deadline: float) -> bytes:
        remind_at = time.monotonic() + _REMINDER_SECONDS
        while True:
            try:  # Each wait is short, so that Ctrl-C gets through.
                return store.blocking_key_value_get_bytes(self._key(phase, process), 500)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise CommunicationError(f"lost JAX's coordinator: {error}") from None
            if time.monotonic() > remind_at:
                _logger.warning("Group is waiting for process %d to %s", process, self._task)
                remind_at = float("inf")
            if time.monotonic() > deadline:
                raise CommunicationError(
                    f"timed out after {self._timeout:g} s waiting for process {process} to "
                    f"{self._task}"
                )


def _parse(message: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        match reply := json.loads(message):
            case {"process": int(), "step": str()} if reply.keys() & {"result", "error"}:
                return reply
    raise ValueError(f"Group: allgather returned what no process sent: {message!r:.80}")


def _raise_errors(replies: dict[int, Any]) -> None:
    errors = [f"process {p}: {reply['error']}" for p, reply in replies.items() if "error" in reply]
    if errors:
        raise CommunicationError(f"cannot set up the group: {'; '.join(errors)}") from None
