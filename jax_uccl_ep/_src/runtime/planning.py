"""Works out what each rank of a group would need, for `describe()` with `connect=False`."""

import collections
from collections.abc import Iterator

from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.runtime.description import runs
from jax_uccl_ep._src.runtime.settings import Settings
from jax_uccl_ep._src.topology.fabric import options
from jax_uccl_ep._src.topology.fabric.inventory import QUEUE_PAIRS


def lines(settings: Settings, layout: native.BufferLayout, *, on_device: bool) -> Iterator[str]:
    size, per_node = settings.ranks.size, settings.ranks_per_node
    hosts = -(-size // per_node)
    hint = ": pass ranks_per_host= to plan for several" if hosts == 1 else ""
    yield f"not connected; planned for {hosts} host(s) in a slice{hint}"
    lanes = f"{layout.lanes} lane(s) of {layout.lane_bytes} bytes to each peer"
    by_local_ranks = collections.defaultdict(list)  # The last host may have fewer than the others.
    for rank in range(size):
        by_local_ranks[min(per_node, size - rank // per_node * per_node)].append(rank)
    for local_ranks, ranks in by_local_ranks.items():
        remote = size - local_ranks
        memory = f"{layout.registered_bytes} bytes"
        if on_device:
            memory = _gpu_memory(settings, layout, local_ranks)
        yield f"each of ranks {runs(ranks)}:"
        yield f"  memory: {memory}; {lanes}"
        yield f"  sockets: {settings.proxy_threads * remote} to other hosts"
        yield f"  queue pairs: {_queue_pairs(settings, remote)}"


def _gpu_memory(settings: Settings, layout: native.BufferLayout, local_ranks: int) -> str:
    """Counts as `PeerBuffers::bytes_held` does, for GPUs that can write their local peers'."""
    size = settings.ranks.size
    own = layout.loopback_bytes if size > 1 else 0
    own += layout.device_buffer_bytes(local_ranks) if local_ranks > 1 else 0
    if local_ranks == size:
        return f"{own} bytes on the GPU"
    pinned = f"{own} bytes on the GPU and {layout.registered_bytes} pinned on the host"
    if settings.transport == "tcp":
        return pinned
    return f"{own + layout.regions_bytes} bytes on the GPU with GPUDirect, or else {pinned}"


def _queue_pairs(settings: Settings, remote: int) -> str:
    if settings.transport == "tcp" or not remote:
        return "0"
    chosen = options.completed(settings.rdma, "EFA").queue_pairs  # NCCL has no such setting.
    peers = {"verbs": remote, "efa": 1}  # One SRD queue pair serves every peer.
    counts = [
        f"{settings.proxy_threads * (chosen or QUEUE_PAIRS[transport]) * each} with {transport}"
        for transport, each in peers.items()
        if settings.transport in ("auto", transport)
    ]
    return f"{' or '.join(counts)}, on each of its NICs"
