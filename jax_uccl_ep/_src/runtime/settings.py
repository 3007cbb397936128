"""Checks a group's options, and works out the defaults that depend on its size."""

import dataclasses
import functools
from typing import Any

from jax_uccl_ep._src.core import checks
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.topology.fabric.options import RdmaOptions
from jax_uccl_ep._src.topology.ranks import Ranks

TRANSPORTS = ("auto", "tcp", "verbs", "efa")
SHARED_NAME = "(shared)"  # Shared groups have this name.

# Direct rings are fastest while they stay in the cache. Network rings must cover a round trip.
_DEFAULT_BYTES_PER_DIRECT_PEER = 2 << 20
_DEFAULT_BYTES_PER_NETWORK_PEER = 8 << 20
_DEFAULT_BYTES_AT_MOST = 256 << 20
# A GPU's rings must hold a row for every warp, and cover the time that credit takes to return.
_DEFAULT_BYTES_PER_GPU_PEER = 32 << 20
_DEFAULT_BYTES_ON_A_GPU_AT_MOST = 512 << 20
_LONGEST_TIMEOUT = 1e9  # Seconds. Deadlines are kept in 64-bit nanoseconds.


@dataclasses.dataclass
class Settings:
    """The arguments of `Group`, which documents them."""

    ranks: Ranks
    name: str
    transport: str
    buffer_bytes: int | None
    timeout: float
    ranks_per_host: int | None
    lanes: int
    proxy_threads: int
    max_blocks: int | None
    graph_capture: bool
    tuned: bool
    interface: str | None
    rdma: RdmaOptions

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"Group: name must be a str, got {self.name!r}")
        if not isinstance(self.interface, str | None):
            raise TypeError(f"Group: interface must be a str or None, got {self.interface!r}")
        if not isinstance(self.rdma, RdmaOptions):
            raise TypeError(f"Group: rdma must be an RdmaOptions or None, got {self.rdma!r}")
        checks.one_of("Group: transport", self.transport, TRANSPORTS)
        checks.integer("Group: the number of ranks", self.ranks.size, high=native.MAX_RANKS)
        self.lanes = checks.integer("Group: lanes", self.lanes, high=native.MAX_LANES)
        self.proxy_threads = checks.integer("Group: proxy_threads", self.proxy_threads, high=64)
        self.timeout = min(checks.positive_number("Group: timeout", self.timeout), _LONGEST_TIMEOUT)
        self.buffer_bytes = self._optional("buffer_bytes", high=native.MAX_BUFFER_BYTES)
        self.ranks_per_host = self._optional("ranks_per_host")
        self.max_blocks = self._optional("max_blocks")
        self.graph_capture = checks.flag("Group: graph_capture", self.graph_capture)
        self.tuned = checks.flag("Group: tuned", self.tuned)

    def _optional(self, field: str, **limits: int) -> int | None:
        value = getattr(self, field)
        return None if value is None else checks.integer(f"Group: {field}", value, **limits)

    @functools.cached_property
    def key(self) -> str:
        return self.ranks.key(self.name)

    def title(self, *, closed: bool) -> str:
        name = f", name={self.name!r}" if self.name else ""
        return f"Group(axes={self.ranks.axes}, size={self.ranks.size}{name}{', closed' * closed})"

    @property
    def ranks_per_node(self) -> int:
        """The most ranks that may exchange through direct memory, if they share a host."""
        return self.ranks_per_host or (self.ranks.size if self.transport == "auto" else 1)

    def layout(
        self, uses_network: bool, *, nodes: list[list[int]], on_gpus: bool
    ) -> native.BufferLayout:
        """Returns the layout of a rank's registered buffer. `nodes` is as from `Paths.nodes`."""
        peers = self.ranks.size - 1
        each = _DEFAULT_BYTES_PER_NETWORK_PEER if uses_network else _DEFAULT_BYTES_PER_DIRECT_PEER
        default = min(each * peers, _DEFAULT_BYTES_AT_MOST)
        if on_gpus:
            default = min(_DEFAULT_BYTES_PER_GPU_PEER * peers, _DEFAULT_BYTES_ON_A_GPU_AT_MOST)
        size = self.buffer_bytes or default
        return native.BufferLayout(self.ranks.size, self.lanes, uses_network, size, nodes)

    def shared(self) -> dict[str, Any]:
        """Returns the options on which every process of the group must agree."""
        fields = ("transport", "buffer_bytes", "lanes", "proxy_threads", "ranks_per_host")
        return {"ranks": self.ranks.size, **{field: getattr(self, field) for field in fields}}
