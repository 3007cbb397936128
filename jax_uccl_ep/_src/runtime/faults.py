"""Carries errors from the kernels, which cannot raise, to the log and to the program."""

import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from jax_uccl_ep._src.core.errors import CommunicationError, RoutingError
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.runtime.cpu_client import Starvation
from jax_uccl_ep._src.runtime.flight import FlightRecorder
from jax_uccl_ep._src.runtime.settings import Settings

OVERFLOW, BAD_EXPERT_ID = 1, 2  # These values of `Routing.status` match xla_ffi/protocol/plan.h.
# A ragged all-to-all has these. `ops/slices.py` finds them.
OUTSIDE_OPERAND, OUTSIDE_OUTPUT, UNEQUAL_SIZES, OUTPUTS_OVERLAP, INPUTS_OVERLAP = range(4, 9)
FIELDS = 5  # A fault has this many words, the first of which is its status.

_logger = logging.getLogger("jax_uccl_ep")
_POLL_SECONDS = 0.2
_INTERRUPT_SECONDS = 0.5  # A Ctrl-C is stuck once neither it nor any call has moved for this long.
_JOIN_SECONDS = 30.0  # The watchdog runs the program's log handlers, which may block.
_HANDLER_PREFIX = "INTERNAL: jax_uccl_ep: "  # It matches to_xla() in xla_ffi/ffi/handlers.cc.
# The exit checks these: every open group, and every closed one that still has an error to raise.
_unsettled: dict["Faults", None] = {}  # It is an ordered set.
_capturing_keys: set[str] = set()  # XLA may have captured these groups' kernels in graphs.


def _explain_slice(status: int, rank: int, offset: int, size: int, index: int) -> str:
    sent, rows = f"slice {index} of rank {rank}", f"rows {offset}:{offset + size}"
    return {
        OUTSIDE_OPERAND: f"{sent} takes {rows}, which are not all in its operand",
        OUTSIDE_OUTPUT: (
            f"{sent} goes to {rows}, which are not all in its receiver's output: give output room "
            f"for the most rows that any rank can receive"
        ),
        UNEQUAL_SIZES: f"{sent} has a send size of {size}, but its receiver expects {offset}",
        OUTPUTS_OVERLAP: f"a slice to or from rank {rank} goes to {rows}, and overlaps another",
        INPUTS_OVERLAP: (
            f"rank {rank} sends some of its {rows} more than once, so its operand has no gradient: "
            f"give each copy rows of its own"
        ),
    }[status]


def _explain(status: int, rank: int, found: int, limit: int, token: int) -> str:
    if status >= OUTSIDE_OPERAND:
        return f"ragged_all_to_all: {_explain_slice(status, rank, found, limit, token)}"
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


def _late_replay(key: str) -> CommunicationError | None:
    """Reports a graph replayed after close. It runs no host code, so a GPU counter has to tell."""
    if not native.take_late_calls(key):
        return None
    return CommunicationError(
        f"a captured graph was replayed while its group {key} was closed, and gave NaN: keep the "
        f"group open for as long as its programs run"
    )


class Faults:
    """Holds a group's errors until they have been raised.

    Only the first routing fault is held. Those that follow before it is raised add nothing to it.
    """

    def __init__(self, runtime: native.Group, recorder: FlightRecorder, settings: Settings) -> None:
        self._runtime, self._recorder, self._key = runtime, recorder, settings.key
        self._starvation = Starvation(runtime, settings.ranks)
        # It is reentrant because a signal handler or a log handler may check or close the group.
        self._lock = threading.RLock()
        self._pending: str | None = None  # The message of a routing fault that is yet to be raised.
        self._failure_is_known = False  # Whether the program has been told why the group ended.
        if settings.graph_capture:
            _capturing_keys.add(self._key)
        _unsettled[self] = None
        self._stopped = threading.Event()
        self._calls, self._last_progress = 0, time.monotonic()
        # The watchdog logs errors at once. A program that never calls check() must still learn why
        # its loss is NaN, and one that XLA aborts in a later collective must log the cause first.
        self._watchdog = threading.Thread(None, self._watch, "jax_uccl_ep-faults", daemon=True)
        self._watchdog.start()

    def note(self, fault: Sequence[int]) -> None:
        with self._lock:
            self._note(fault)
            self._settle()

    def acknowledge(self, error: BaseException | None) -> None:
        """Counts the group's failure as raised if `error` is JAX's report of a failed call."""
        # Ranks may word one failure differently, so its text cannot be compared.
        if _HANDLER_PREFIX in str(error) and self._runtime.failure() is not None:
            with self._lock:
                self._failure_is_known = True
                self._settle()

    def take(self, *, repeat_failure: bool = False) -> Exception | None:
        """Returns the gravest error that has not been raised, with any others as its notes."""
        errors: list[Exception] = []
        with self._lock:
            self._note(self._runtime.take_fault())
            failure = self._runtime.failure()
            if failure is not None and (repeat_failure or not self._failure_is_known):
                errors.append(CommunicationError(failure))
                self._failure_is_known = True
            if self._key in _capturing_keys and (replay := _late_replay(self._key)):
                errors.append(replay)
            if self._pending is not None:
                errors.append(RoutingError(self._pending))
                self._pending = None
            self._settle()
        for other in errors[1:]:
            errors[0].add_note(f"Also: {other}")
        return errors[0] if errors else None

    def stop(self) -> None:
        self._stopped.set()
        self._watchdog.join(_JOIN_SECONDS)
        with self._lock:
            self._note(self._runtime.take_fault())
            self._settle()

    def _settle(self) -> None:
        """Keeps this object for the exit only while it has, or may yet get, an error to raise."""
        failed = self._runtime.failure() is not None and not self._failure_is_known
        if not self._stopped.is_set() or failed or self._pending is not None:
            _unsettled[self] = None
        else:
            _unsettled.pop(self, None)

    def _note(self, fault: Sequence[int] | None) -> None:
        if fault is not None and self._pending is None:
            self._pending = _explain(*fault)
            effect = (
                "Its result has every bit set, so floats are NaN. shared_group(mesh, axis).check() "
                "raises this, unless the call was given a group"
                if fault[0] >= OUTSIDE_OPERAND
                else "Results that use this routing are NaN"
            )
            _logger.error("%s. %s.", self._pending, effect)

    def _interrupt_is_stuck(self) -> bool:
        """Returns whether a Ctrl-C cannot reach the main thread, because a call has stalled.

        JAX does not look for signals while it waits for room in its queue of programs, or runs one
        inline. If that program waits for a peer, only ending the group lets the main thread go.
        """
        # A program with a handler of its own has its own idea of what Ctrl-C means.
        default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        unheard, calls = default and native.has_unheard_interrupt(), self._runtime.stats()["calls"]
        if not unheard or calls != self._calls:
            self._calls, self._last_progress = calls, time.monotonic()
        return unheard and time.monotonic() - self._last_progress > _INTERRUPT_SECONDS

    def _watch(self) -> None:
        stopped, failure = False, None
        while not stopped:
            stopped = self._stopped.wait(_POLL_SECONDS)
            with self._lock:
                self._note(self._runtime.take_fault())
            if failure is None and self._interrupt_is_stuck() and self._recorder.is_waiting():
                self._runtime.fail(f"{self._recorder.title} was interrupted")
            if failure is None and (cause := self._starvation.diagnosis()):
                self._runtime.fail(cause)
            if failure is None and (failure := self._runtime.failure()) is not None:
                record = self._recorder.text(brief=True)
                _logger.error("The group has ended: %s\n%s", failure, record)


def fail_exit_if_unchecked() -> None:
    """Prints each error that was never raised, and makes the process's exit status nonzero."""
    found = [faults.take() for faults in list(_unsettled)]
    found += map(_late_replay, sorted(_capturing_keys))
    if errors := [error for error in found if error is not None]:
        native.fail_at_exit()
        for error in errors:
            text = "".join(traceback.format_exception_only(error))
            print(f"jax_uccl_ep: this error was never checked: {text}", end="", file=sys.stderr)


def disown_all() -> None:
    """Forgets the parent's errors in a forked child."""
    for faults in _unsettled:  # The parent's watchdog may have held the lock during the fork.
        faults._lock = threading.RLock()
    _unsettled.clear()
    _capturing_keys.clear()
