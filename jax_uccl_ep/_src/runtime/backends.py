"""The backends that can move a group's tokens: this library's kernels, or XLA's collectives.

This is the side of a backend that the group sees. `ops/backends/` lowers the exchanges for each.
"""

import abc
from collections.abc import Iterator

from jax_uccl_ep._src.core import checks, environment
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.kernels import devices
from jax_uccl_ep._src.runtime import bootstrap, description, gloo, planning
from jax_uccl_ep._src.runtime.connection import Connection, make_runtime
from jax_uccl_ep._src.runtime.rendezvous import Rendezvous
from jax_uccl_ep._src.runtime.settings import Settings

_LOCAL_RANKS_PLANNED = 8  # See `NativeBackend.scratch_layout_for_any_hosts`.


class Backend(abc.ABC):
    has_stages: bool  # Whether an exchange can be started now and finished later.
    on_device: bool  # Whether the GPU kernels run, on a GPU or on the SIMT executor.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def planned_layout(self) -> native.BufferLayout:
        """Returns the buffer layout that the options imply, without looking at the hosts."""

    @abc.abstractmethod
    def connect(self, rendezvous: Rendezvous) -> Connection:
        """Sets the group up. Every process that has a device in the mesh must call this."""

    @abc.abstractmethod
    def describe(self, connection: Connection | None) -> Iterator[str]:
        """Yields the lines of `Group.describe` that follow the title."""

    def scratch_layout_for_any_hosts(self) -> native.BufferLayout:
        """Returns a layout by which to size a program's arrays before the hosts are known."""
        return self.planned_layout()

    def scratch_suffices(self, layout: native.BufferLayout) -> bool:
        """Returns whether arrays of those sizes are enough for a group with this layout."""
        return True

    def require_fit(  # noqa: B027  # A backend with no limits has nothing to check.
        self, where: str, layout: native.BufferLayout, arrays: int, record_bytes: int
    ) -> None:
        """Raises if a call has too many arrays, or too many bytes per token, for this backend."""


class NativeBackend(Backend):
    """Runs this library's CPU or GPU kernels, which write to their peers' registered buffers."""

    def __init__(self, settings: Settings, kernels: str) -> None:
        super().__init__(settings)
        self.kernels = kernels  # One of the names that `devices.kernels_for` returns.
        self.has_stages = settings.ranks.size > 1
        self.on_device = devices.on_device(kernels)

    def planned_layout(self) -> native.BufferLayout:
        size, per_node = self.settings.ranks.size, self.settings.ranks_per_node
        nodes = [[rank // per_node for rank in range(size)]]
        return bootstrap.make_layout(self.settings, self.kernels, per_node < size, nodes)

    def scratch_layout_for_any_hosts(self) -> native.BufferLayout:
        """Only the GPU kernels' sizes depend on the hosts, through sources times local ranks.

        A node of two beside nodes of one has the most sources. With as many local ranks as planned
        here, that covers nodes of any sizes up to that number, and larger ones of similar sizes.
        """
        ranks = range(self.settings.ranks.size)
        most = min(self.settings.ranks_per_node, len(ranks) - 1, _LOCAL_RANKS_PLANNED)
        if most < 2:
            return self.planned_layout()
        nodes = [[max(rank + 1 - local_ranks, 0) for rank in ranks] for local_ranks in (2, most)]
        return self.settings.layout(True, nodes=nodes, on_gpus=self.kernels in devices.VENDORS)

    def scratch_suffices(self, layout: native.BufferLayout) -> bool:
        def scratch(layout: native.BufferLayout) -> int:
            experts, options = self.settings.ranks.size, {"forwarded": True, "dispatch": True}
            return layout.scratch_bytes(1, 1, experts, 1, on_device=self.on_device, **options)

        return scratch(layout) <= scratch(self.scratch_layout_for_any_hosts())

    def connect(self, rendezvous: Rendezvous) -> Connection:
        return bootstrap.Bootstrap(self.settings, self.kernels, rendezvous).run()

    def describe(self, connection: Connection | None) -> Iterator[str]:
        if self.on_device:
            device = f" on {connection.device_name}" if connection else ""
            yield f"backend: GPU kernels ({self.kernels}){device}"
        else:
            yield f"backend: CPU kernels ({native.cpu_kernels()})"
        if connection is None:
            layout = self.planned_layout()
            yield from planning.lines(self.settings, layout, on_device=self.on_device)
        else:
            yield from description.lines(self.settings, connection, on_device=self.on_device)

    def require_fit(
        self, where: str, layout: native.BufferLayout, arrays: int, record_bytes: int
    ) -> None:
        if self.on_device and arrays > native.MAX_DEVICE_ARRAYS:
            raise ValueError(
                f"{where}: the GPU kernels take at most {native.MAX_DEVICE_ARRAYS} arrays in a "
                f"call, got {arrays}: concatenate some, or send them with dispatch_like"
            )
        if self.on_device and record_bytes > native.MAX_DEVICE_RECORD_BYTES:
            raise ValueError(
                f"{where}: one token takes {record_bytes} bytes, but the GPU kernels take at most "
                f"{native.MAX_DEVICE_RECORD_BYTES}"
            )
        if self.settings.ranks.size > 1 and record_bytes > layout.lane_bytes:
            raise ValueError(
                f"{where}: one token takes {record_bytes} bytes, but a lane of this group holds "
                f"{layout.lane_bytes}: make the Group with at least "
                f"buffer_bytes={layout.buffer_bytes_for(record_bytes)}"
            )


class XlaBackend(Backend):
    """Runs XLA's collectives. Its native runtime has no ranks, and only collects routing faults."""

    has_stages = on_device = False

    def __init__(self, settings: Settings) -> None:
        if settings.transport != "auto":
            raise ValueError(
                f"Group: backend='xla' moves data by XLA's own collectives, so transport must be "
                f"'auto', got {settings.transport!r}"
            )
        super().__init__(settings)

    def planned_layout(self) -> native.BufferLayout:
        uses_network = self.settings.ranks_per_node < self.settings.ranks.size
        return self.settings.layout(uses_network, nodes=[], on_gpus=False)

    def connect(self, rendezvous: Rendezvous) -> Connection:
        environment.validate()
        gloo.connect(self.settings.ranks, rendezvous)
        layout = self.planned_layout()
        return Connection(make_runtime(self.settings, layout), layout)

    def describe(self, connection: Connection | None) -> Iterator[str]:
        yield "backend: XLA's collectives"


def choose(name: str, settings: Settings) -> Backend:
    if checks.one_of("Group: backend", name, ["auto", "simt", "xla"]) == "xla":
        return XlaBackend(settings)
    return NativeBackend(settings, devices.kernels_for(name, settings.ranks.device))
