"""Errors on their way from a kernel, which cannot raise, to the log and to `check()`."""

import logging
import threading
from collections.abc import Sequence

from jax_uccl_ep._errors import RoutingError
from jax_uccl_ep._extension import native
from jax_uccl_ep._flight import FlightRecorder
from jax_uccl_ep._interrupts import Interrupts

OVERFLOW, BAD_EXPERT_ID = 1, 2  # Values of `Routing.status`, as in xla_ffi/layout.h.

_logger = logging.getLogger("jax_uccl_ep")
_POLL_SECONDS = 0.2


def _explain(status: int, rank: int, found: int, limit: int, token: int) -> str:
    if status == OVERFLOW:
        return (
            f"dispatch needs a capacity of {found} rows on rank {rank}, but has {limit}: raise "
            f"capacity, or pass on_overflow='drop'"
        )
    beyond = " or beyond" if found in (-(2**31), 2**31 - 1) else ""
    return (
        f"dispatch got expert id {found}{beyond} for token {token} of rank {rank}, but ids must be "
        f"in [-1, {limit})"
    )


class Faults:
    """Holds the first routing fault until it is raised. Those in between add nothing to it."""

    def __init__(self, runtime: native.Group, recorder: FlightRecorder) -> None:
        self._runtime, self._recorder = runtime, recorder
        self._lock = threading.Lock()
        self._pending: str | None = None
        self._stopped, self._interrupts = threading.Event(), Interrupts(runtime)
        # A program that never calls check() must still learn why its loss is NaN, and one
        # that XLA aborts in a later collective must have left the cause behind.
        self._watcher = threading.Thread(target=self._watch, name="jax_uccl_ep-faults", daemon=True)
        self._watcher.start()

    def note(self, fault: Sequence[int]) -> None:
        with self._lock:
            self._note(fault)

    def raise_pending(self) -> None:
        with self._lock:
            self._note(self._runtime.take_fault())
            message, self._pending = self._pending, None
        if message is not None:
            raise RoutingError(message)

    def stop(self) -> None:
        self._stopped.set()
        self._watcher.join()

    def _note(self, fault: Sequence[int] | None) -> None:
        if fault is not None and self._pending is None:
            self._pending = _explain(*fault)
            _logger.error("%s. Results that use this routing are NaN.", self._pending)

    def _watch(self) -> None:
        stopped, failure = False, None
        while not stopped:
            stopped = self._stopped.wait(_POLL_SECONDS)
            with self._lock:
                self._note(self._runtime.take_fault())
            if failure is None and self._interrupts.is_one_stuck() and self._recorder.is_waiting():
                self._runtime.fail(f"{self._recorder.title} was interrupted")
            if failure is None and (failure := self._runtime.failure()) is not None:
                record = self._recorder.text(brief=True)
                _logger.error("The group has ended: %s\n%s", failure, record)
