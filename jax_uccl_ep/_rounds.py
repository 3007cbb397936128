"""Rounds of messages among a group's processes, before the group itself can carry any."""

import collections
import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_uccl_ep import _compat
from jax_uccl_ep._errors import CommunicationError

AllGather = Callable[[bytes], Sequence[bytes]]

_rounds_held: collections.Counter[tuple[int, ...]] = collections.Counter()


def allgather_over_coordinator(processes: Sequence[int], patience: float) -> AllGather:
    """Uses `jax.distributed`'s key-value store.

    Unlike an XLA collective, it waits as long as it is told to, can name the process that is
    missing, and leaves out the processes that have no device in the mesh.
    """
    store, members, me = _compat.key_value_store(), tuple(processes), jax.process_index()
    if store is None:
        raise ValueError(
            "Group: the mesh spans processes, so call jax.distributed.initialize() first, "
            "or pass allgather="
        )

    def key(number: int, process: int) -> str:
        return f"jax_uccl_ep/{hash(members):x}/{number}/{process}"

    def fetch(number: int, process: int, deadline: float) -> bytes:
        while True:
            try:  # In short waits, so that Ctrl-C gets through.
                return store.blocking_key_value_get_bytes(key(number, process), 500)
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise CommunicationError(f"lost JAX's coordinator: {error}") from None
            if time.monotonic() > deadline:
                raise CommunicationError(
                    f"timed out after {patience:g} s waiting for process {process} to make a Group"
                )

    def allgather(message: bytes) -> list[bytes]:
        number = _rounds_held[members]
        _rounds_held[members] += 1
        store.key_value_set_bytes(key(number, me), message)
        deadline = time.monotonic() + patience
        messages = [fetch(number, process, deadline) for process in members]
        if number > 0:  # Everyone has begun this round, so they have all read the last.
            store.key_value_delete(key(number - 1, me))
        return messages

    return allgather


def all_or_none(
    allgather: AllGather, processes: Sequence[int], step: Callable[[], Any]
) -> dict[int, Any]:
    """Runs `step` here and returns every process's result. If one fails, all raise."""
    me = jax.process_index()
    try:
        result = step()
    except Exception as error:
        with contextlib.suppress(CommunicationError):
            allgather(json.dumps({"process": me, "error": str(error)}).encode())
        if type(error) is RuntimeError:  # From the compiled module.
            raise CommunicationError(f"cannot set up the group: {error}") from None
        raise
    replies = allgather(json.dumps({"process": me, "result": result}).encode())
    by_process = {reply["process"]: reply for reply in map(json.loads, replies)}
    for process in processes:
        if process not in by_process:
            raise ValueError(f"Group: allgather returned no message from process {process}")
        if "error" in by_process[process]:
            raise CommunicationError(
                f"process {process} cannot set up the group: {by_process[process]['error']}"
            )
    return {process: by_process[process]["result"] for process in processes}
