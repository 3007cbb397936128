"""`Group`, the public face of the connected ranks that exchange tokens."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any, Literal, Self

import jax

from jax_uccl_ep._src.core import checks, compat, environment
from jax_uccl_ep._src.hlo import sites
from jax_uccl_ep._src.runtime import backends, lifetime
from jax_uccl_ep._src.runtime.barrier import marker_program
from jax_uccl_ep._src.runtime.connection import Connection
from jax_uccl_ep._src.runtime.rendezvous import AllGather, Rendezvous
from jax_uccl_ep._src.runtime.settings import Settings
from jax_uccl_ep._src.topology.fabric.options import RdmaOptions
from jax_uccl_ep._src.topology.ranks import Ranks

_logger = logging.getLogger("jax_uccl_ep")


class Group:
    """The ranks along one axis of a mesh, with their buffers, threads and connections.

    Making a group is collective, and is done outside `jit`. Each slice of the mesh along `axis` is
    an independent set of R ranks. Of E experts, rank r owns `r * E/R` up to `(r + 1) * E/R`. A
    group is hashable, so it can be a static argument or a module attribute. It stays open until
    `close()`. Code that has only a mesh, or runs while tracing, can use `shared_group` instead.

    An error that `check()` has not raised is raised by `close()`, or on leaving the `with` block.
    If the process ends first, its exit status is nonzero.

    Args:
      mesh: The devices.
      axis: The name of the expert axis, or a tuple of names from major to minor.
      backend: "auto" for this library's kernels for the mesh's CPUs or GPUs; "simt" to run its GPU
        kernels on a CPU mesh, slowly, for debugging; or "xla" for the same meaning from XLA's own
        collectives, on any platform.
      transport: "auto" for direct memory inside a host and RDMA between hosts, or TCP with a
        warning if no host has a NIC for it. "tcp", "verbs" (InfiniBand and RoCE) and "efa" send all
        traffic between ranks that way, even inside a host, unless `ranks_per_host` is given.
      buffer_bytes: The memory per rank that calls of any size stream through. By default 2 MiB for
        each peer, or 8 MiB if the group uses the network, and at most 256 MiB. On GPUs, 32 MiB for
        each peer and at most 512 MiB.
      timeout: The seconds that a call may wait for another rank without progress.
      name: Tells apart groups that are open on one mesh and axis.
      ranks_per_host: Treats each run of so many ranks as a host of its own: direct inside, and by
        `transport` between. Ranks on different real hosts stay apart.
      lanes: The number of rings that share the tokens between two ranks.
      proxy_threads: The threads per rank that serve the network.
      max_blocks: The most blocks in a GPU kernel that may wait for other ranks. By default 32, or
        two thirds of the GPU in a short call. Work that never waits may fill the GPU.
      graph_capture: Lets XLA capture the GPU kernels in CUDA or HIP graphs.
      tuned: Uses the kernels that `jax-uccl-ep tune` has installed for this processor.
      interface: The network interface or IP address to listen on. By default loopback on one host,
        and otherwise the address that leads to `jax.distributed`'s coordinator, among those that
        `JAX_UCCL_EP_INTERFACE` or `NCCL_SOCKET_IFNAME` allows.
      rdma: Overrides the choice of NICs, and how they are used.
      allgather: Replaces `jax.distributed` for the set-up. It takes this process's bytes and
        returns those of all the mesh's processes.
      connect: If False, nothing is allocated or connected: programs trace and compile, but cannot
        run. The mesh may then be an `AbstractMesh`, and `describe()` says what a rank would need.

    Example:
      >>> mesh = jax.make_mesh((2, 4), ("data", "expert"))
      >>> with Group(mesh, "expert") as group:
      ...     group.size
      4
    """

    def __init__(
        self,
        mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
        axis: str | tuple[str, ...],
        *,
        backend: Literal["auto", "simt", "xla"] = "auto",
        transport: Literal["auto", "tcp", "verbs", "efa"] = "auto",
        buffer_bytes: int | None = None,
        timeout: float = 600.0,
        name: str = "",
        ranks_per_host: int | None = None,
        lanes: int = 1,
        proxy_threads: int = 1,
        max_blocks: int | None = None,
        graph_capture: bool = False,
        tuned: bool = True,
        interface: str | None = None,
        rdma: RdmaOptions | None = None,
        allgather: AllGather | None = None,
        connect: bool = True,
    ) -> None:
        if connect and compat.is_tracing():
            raise ValueError(
                "Group: make the group outside jit and other transforms, or use shared_group"
            )
        self._ranks = Ranks.of(mesh, axis)
        if connect and self._ranks.is_abstract:
            raise TypeError(
                "Group: an AbstractMesh has no devices to connect: pass a Mesh or connect=False, "
                "or use shared_group"
            )
        self._settings = Settings(
            ranks=self._ranks,
            name=name,
            transport=transport,
            buffer_bytes=buffer_bytes,
            timeout=timeout,
            ranks_per_host=ranks_per_host,
            lanes=lanes,
            proxy_threads=proxy_threads,
            max_blocks=max_blocks,
            graph_capture=graph_capture,
            tuned=tuned,
            interface=interface,
            rdma=RdmaOptions() if rdma is None else rdma,
        )
        self._key = self._settings.key
        self._backend = backends.choose(backend, self._settings)
        if not self._ranks.is_abstract:  # This starts JAX's backends, which a plan must not.
            sites.register_pass(self._ranks.device)
        self._was_closed = False
        # Jitted functions that refer to this group. A global cache would keep it alive for ever.
        self._jit_cache: dict[Any, Any] = {}
        self._connection: Connection | None = None  # These two stay None with connect=False.
        self._lifetime: lifetime.Lifetime | None = None
        if not connect:
            environment.validate()
            self._layout = self._scratch_layout = self._backend.planned_layout()
            return
        if self._key in lifetime.open_groups:
            raise ValueError(
                f"Group: a group named {name!r} is already open on this mesh and axis: close it, "
                f"or pass another name="
            )
        rendezvous = Rendezvous(self._settings, allgather)
        marker_program(self.mesh)  # It is compiled first, so that an interrupt leaves nothing open.
        self._connection = self._backend.connect(rendezvous)
        # `_scratch_layout` sizes a program's arrays. Only a shared group has a different one.
        self._layout = self._scratch_layout = self._connection.layout
        self._lifetime = lifetime.Lifetime(self._connection.runtime, self._settings)
        if _logger.isEnabledFor(logging.INFO):
            _logger.info("Opened %s", self.describe())

    @property
    def mesh(self) -> Any:
        """The `Mesh` or `AbstractMesh` that the group was made on."""
        return self._ranks.mesh

    @property
    def platform(self) -> str:
        """The platform of the mesh's devices, such as "cpu" or "gpu"."""
        return self._ranks.platform

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the mesh axes that the experts are spread over."""
        return self._ranks.axes

    @property
    def size(self) -> int:
        """R, the number of ranks in each slice."""
        return self._ranks.size

    @property
    def buffer_bytes(self) -> int:
        """The memory per rank that calls stream through."""
        return self._layout.buffer_bytes

    @property
    def _closed(self) -> bool:
        return self._lifetime.closed if self._lifetime else self._was_closed

    def _as_traced(self) -> "Group":
        """Returns the group that a traced call would find here, so that both give equal pytrees."""
        return self

    def describe(self) -> str:
        """Returns text that lists the backend, tuned kernels, paths, NICs, threads and memory."""
        title = f"{self!r}: {self._ranks.slices} slice(s) on {self._ranks.platform}"
        return "\n".join([title, *self._backend.describe(self._connection)])

    def stats(self) -> dict[str, int]:
        """Returns totals over this process's ranks so far. They stay zero with `backend="xla"`.

        The keys are `calls` finished, `commands` pushed to proxies, `bytes_direct` and
        `bytes_network` sent, and `bytes_held` in buffers. For each rank N there are also
        `bytes_to_rank_N`, and `wait_ns_for_rank_N`, which is greatest for a straggler.
        """
        live = self._require_connected("stats")
        return live.runtime.stats() | live.recorder.peer_stats()

    def flight_record(self) -> str:
        """Returns the last calls and the lane counters of this process's ranks, as text.

        It waits for no call, so another thread can ask while the job hangs. It also works after
        `close()`.
        """
        return self._require_connected("flight_record").recorder.text()

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes a Perfetto trace of what this process's ranks and proxies do in a `with` block.

        The block waits for this thread's programs as it begins and as it ends.
        """
        live = require_open("Group.trace", self)._require_connected("trace")
        live.wait_for_programs()
        with live.tracer.trace(path):
            yield
            live.wait_for_programs()

    def _note_fault(self, fault: list[int]) -> None:
        if self._lifetime is not None:
            self._lifetime.faults.note(fault)

    def _require_connected(self, method: str) -> lifetime.Lifetime:
        if self._lifetime is None:
            raise ValueError(f"Group.{method}: the group was made with connect=False")
        return self._lifetime

    def check(self) -> None:
        """Waits for the programs that this thread launched on the mesh, and raises any error.

        Raises:
          CommunicationError: Each time, once the group has ended.
          RoutingError: Once, if a call has overflowed or met a bad id or slice since the last one.
          TimeoutError: If a program neither ends nor finishes a call for well over `timeout`.
        """
        if compat.is_tracing():
            raise ValueError("Group.check: call it outside jit; inside, read routing.status")
        if self._lifetime is None:
            return
        if not self._lifetime.wait_for_programs():
            raise TimeoutError("Group.check: a program is still running, but makes no progress")
        if error := self._lifetime.faults.take(repeat_failure=True):
            raise error

    def close(self) -> None:
        """Lets the programs launched on the mesh finish, and frees everything.

        Closing is not collective.

        Raises:
          CommunicationError: Once, if the group has ended and `check()` has not said so.
          RoutingError: Once, for a routing fault that `check()` has not raised.
          TimeoutError: As from `check()`. The group is closed whatever is raised.
        """
        self._was_closed = True
        try:
            if self._lifetime is None:
                return
            finished = self._lifetime.close()
        finally:
            self._jit_cache.clear()
        self._lifetime.faults.acknowledge(sys.exception())
        if error := self._lifetime.faults.take():
            raise error
        if not finished:
            raise TimeoutError("Group.close: a program was still running, but made no progress")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or self._lifetime is None:
            self.close()
            return
        # An error of ours must not replace this one, so it waits for check(), close() or the exit.
        lifetime.close_in_a_hurry([self._lifetime])
        self._jit_cache.clear()
        self._lifetime.faults.acknowledge(error)

    def __repr__(self) -> str:
        return self._settings.title(closed=self._closed)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a Group holds connections and cannot be pickled: make one in each process")


def require_open(where: str, group: Any) -> Group:
    """Returns `group` if it is an open `Group`, or raises an error that starts with `where`."""
    if not isinstance(group, Group):
        raise TypeError(f"{where}: group must be a Group, got {type(group).__name__}")
    if group._closed:
        raise ValueError(f"{where}: the group is closed")
    return group


def require_experts(where: str, num_experts: Any, group: Group) -> int:
    if (count := checks.integer(f"{where}: num_experts", num_experts)) % group.size:
        raise ValueError(
            f"{where}: num_experts must be a multiple of the group's {group.size} ranks, "
            f"got {count}"
        )
    return count
