"""A group's options, checked."""

import dataclasses
import os
from typing import Any

from jax_uccl_ep import _checks
from jax_uccl_ep._extension import native

# Direct rings are fastest while they stay in the cache. Network rings must cover a round trip.
_DEFAULT_BYTES_PER_DIRECT_PEER = 2 << 20
_DEFAULT_BYTES_PER_NETWORK_PEER = 8 << 20
_DEFAULT_BYTES_AT_MOST = 256 << 20
_SMALLEST_RECORD = native.record_bytes(1, True, 4, [1])
_LONGEST_TIMEOUT = 1e9  # Seconds. Deadlines are kept in 64-bit nanoseconds.


@dataclasses.dataclass(frozen=True)
class Settings:
    backend: str
    transport: str
    buffer_bytes: int | None
    timeout: float
    lanes: int
    proxy_threads: int
    ranks: int

    def __post_init__(self) -> None:
        _checks.one_of("Group: backend", self.backend, ["auto", "xla"])
        _checks.one_of("Group: transport", self.transport, ["auto", "tcp", "verbs", "efa"])
        _checks.integer("Group: the number of ranks", self.ranks, high=native.MAX_RANKS)
        self._store("lanes", _checks.integer("Group: lanes", self.lanes, high=native.MAX_LANES))
        threads = _checks.integer("Group: proxy_threads", self.proxy_threads, high=64)
        self._store("proxy_threads", threads)
        timeout = _checks.positive_number("Group: timeout", self.timeout)
        self._store("timeout", min(timeout, _LONGEST_TIMEOUT))
        if self.buffer_bytes is not None:
            where, high = "Group: buffer_bytes", native.MAX_BUFFER_BYTES
            self._store("buffer_bytes", _checks.integer(where, self.buffer_bytes, high=high))
        if self.transport in ("verbs", "efa"):
            raise ValueError(
                f"Group: this build has no {self.transport!r} transport: use 'auto' or 'tcp'"
            )
        if self.backend == "xla" and self.transport != "auto":
            raise ValueError(
                f"Group: backend='xla' moves data by XLA's own collectives, so transport must be "
                f"'auto', got {self.transport!r}"
            )

    def _store(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def layout(self, uses_network: bool) -> native.WindowLayout:
        peers = self.ranks - 1
        each = _DEFAULT_BYTES_PER_NETWORK_PEER if uses_network else _DEFAULT_BYTES_PER_DIRECT_PEER
        size = self.buffer_bytes or min(each * peers, _DEFAULT_BYTES_AT_MOST)
        layout = native.WindowLayout(self.ranks, self.lanes, uses_network, size)
        if self.backend != "xla" and peers and layout.lane_bytes < _SMALLEST_RECORD:
            raise ValueError(
                f"Group: {self.ranks} ranks need at least "
                f"buffer_bytes={layout.buffer_bytes_for(_SMALLEST_RECORD)}, got {size}"
            )
        return layout

    def shared(self) -> dict[str, Any]:
        """What every process of a group must have in common."""
        fields = dataclasses.asdict(self)
        del fields["timeout"]
        return {
            "protocol": native.PROTOCOL_VERSION,
            "JAX_UCCL_EP_FIRST_COUNT": first_count(),
            **fields,
        }


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "")
    try:
        return int(text, 0) % 2**64 if text else None
    except ValueError:
        raise ValueError(f"{name} must be an integer, got {text!r}") from None


def first_count() -> int:
    """For tests: where counters and sequence numbers start."""
    return _from_environment("JAX_UCCL_EP_FIRST_COUNT") or 0


def shuffle_seed() -> int | None:
    """For tests: delay and reorder every network write."""
    return _from_environment("JAX_UCCL_EP_SHUFFLE_SEED")
