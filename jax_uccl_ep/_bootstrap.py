"""Sets a group up in three rounds: compare settings, swap addresses, confirm the connections."""

import dataclasses
import os
import secrets
import warnings
from typing import Any

import jax

from jax_uccl_ep import _compat, _hosts, _rounds, _settings
from jax_uccl_ep._errors import CommunicationError
from jax_uccl_ep._extension import native
from jax_uccl_ep._ranks import Ranks

# Processes reach `Group` at different times, however short a timeout is chosen for calls.
_LEAST_PATIENCE = 60.0
# Connecting follows a round that has brought everyone together.
_LINK_SECONDS = 45.0


@dataclasses.dataclass(frozen=True)
class Connection:
    runtime: native.Group
    layout: native.WindowLayout
    paths: dict[int, list[native.Path]]  # From each local position to each rank of its slice.
    cores: dict[int, list[int]]  # Where each local position's threads run. Empty for anywhere.
    tcp_host: str


def connect(
    ranks: Ranks,
    key: str,
    settings: _settings.Settings,
    interface: str | None,
    allgather: _rounds.AllGather | None,
) -> Connection:
    """Collective over the processes that have a device in the mesh."""
    positions = ranks.local_positions()
    if not positions:
        raise ValueError(f"Group: process {jax.process_index()} has no device in the mesh")
    if settings.backend == "xla":
        layout = settings.layout(uses_network=False)
        runtime = _make_runtime(ranks, {}, settings, layout, bytes(16), "")
        return Connection(runtime, layout, {}, {}, "")

    owners = [device.process_index for device in ranks.devices]
    processes, me = sorted(set(owners)), jax.process_index()
    patience = max(settings.timeout, _LEAST_PATIENCE)
    gather = allgather or (
        _rounds.allgather_over_coordinator(processes, patience)
        if len(processes) > 1
        else lambda message: [message]
    )

    def introduce() -> dict[str, Any]:
        return _introduce(key, settings, interface)

    peers = _rounds.all_or_none(gather, processes, introduce)
    _require_agreement(peers)

    def path(a: int, b: int) -> native.Path:
        if a != b and settings.transport == "tcp":
            return native.Path.TCP
        if peers[owners[a]]["host"] != peers[owners[b]]["host"]:
            return native.Path.TCP
        return native.Path.IN_PROCESS if owners[a] == owners[b] else native.Path.SHARED_MEMORY

    paths = {a: [path(a, b) for b in ranks.slice_of(a)] for a in positions}
    uses_network = any(path(a, ranks.slice_of(a)[0]) == native.Path.TCP for a in range(len(owners)))
    layout = settings.layout(uses_network)
    made: list[Connection] = []

    def listen() -> dict[int, dict[str, str]]:
        host = _listening_address(peers, me, interface) if uses_network else ""
        token = bytes.fromhex(peers[processes[0]]["token"])
        cores = {a: _share_of_cores(peers, owners, a) for a in positions}
        runtime = _make_runtime(ranks, cores, settings, layout, token, host)
        made.append(Connection(runtime, layout, paths, cores, host))
        return {a: {p.name: runtime.address(a, p) for p in native.Path} for a in positions}

    def link() -> None:
        links = {
            a: [
                native.Link(p, addresses[owners[b]][str(b)][p.name])
                for b, p in zip(ranks.slice_of(a), paths[a], strict=True)
            ]
            for a in positions
        }
        made[0].runtime.connect(links, _LINK_SECONDS)

    try:
        addresses = _rounds.all_or_none(gather, processes, listen)
        _rounds.all_or_none(gather, processes, link)
        if uses_network and settings.transport == "auto":
            warnings.warn(
                "jax_uccl_ep: this build has no RDMA transport, so tokens cross hosts by TCP. "
                "Pass transport='tcp' to choose that without a warning.",
                RuntimeWarning,
                stacklevel=3,
            )
    except BaseException:
        for connection in made:
            connection.runtime.close(0)
        raise
    return made[0]


def _introduce(key: str, settings: _settings.Settings, interface: str | None) -> dict[str, Any]:
    coordinator = _compat.coordinator_address()
    if interface is not None:
        address: str | None = _hosts.interface_address(interface)
    elif coordinator is not None:
        address = _hosts.address_towards(coordinator.rpartition(":")[0].strip("[]"))
    else:
        address = None
    return {
        "settings": {"mesh, axis and name": key, **settings.shared()},
        "host": _hosts.host_id(),
        "cores": sorted(os.sched_getaffinity(0)),
        "address": address,
        "token": secrets.token_hex(16),
    }


def _require_agreement(peers: dict[int, Any]) -> None:
    (first, ours), *others = ((process, peer["settings"]) for process, peer in peers.items())
    for process, theirs in others:
        for field, value in ours.items():
            if theirs.get(field) != value:
                raise CommunicationError(
                    f"processes disagree on the group's {field}: process {first} has {value!r}, "
                    f"but process {process} has {theirs.get(field)!r}"
                )


def _listening_address(peers: dict[int, Any], me: int, interface: str | None) -> str:
    elsewhere = [peer for peer in peers.values() if peer["host"] != peers[me]["host"]]
    if not elsewhere and interface is None:
        return _hosts.LOOPBACK
    if peers[me]["address"]:
        return peers[me]["address"]
    # On its own host the coordinator's name often means loopback, so aim at another host.
    for peer in elsewhere:
        if peer["address"] and (address := _hosts.address_towards(peer["address"])):
            return address
    raise CommunicationError(
        "cannot tell which address other hosts can reach this one by: pass interface= to Group"
    )


def _share_of_cores(peers: dict[int, Any], owners: list[int], position: int) -> list[int]:
    """Divides the cores among the ranks that compete for them, if there are enough to go round.

    Ranks wake each other, so left alone the scheduler tends to put them on one core, and a call
    is over before it spreads them out again.
    """
    places = [(peers[owner]["host"], peers[owner]["cores"]) for owner in owners]
    rivals = [at for at, place in enumerate(places) if place == places[position]]
    cores, i, n = places[position][1], rivals.index(position), len(rivals)
    return cores[i * len(cores) // n : (i + 1) * len(cores) // n] if n <= len(cores) else []


def _make_runtime(
    ranks: Ranks,
    positions: dict[int, list[int]],
    settings: _settings.Settings,
    layout: native.WindowLayout,
    token: bytes,
    tcp_host: str,
) -> native.Group:
    return native.make_group(
        layout=layout,
        slices=ranks.slices,
        positions=positions,
        token=token,
        tcp_host=tcp_host,
        proxy_threads=settings.proxy_threads,
        timeout=settings.timeout,
        first_count=_settings.first_count(),
        shuffle_seed=_settings.shuffle_seed(),
    )
