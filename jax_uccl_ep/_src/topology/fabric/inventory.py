"""Decides which of the host's RDMA ports a process may use, and what is wrong with the others."""

import dataclasses
from typing import Self

from jax_uccl_ep._src.core.errors import CommunicationError
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.topology.fabric import nccl, sysfs
from jax_uccl_ep._src.topology.fabric.options import RdmaOptions, completed, own_nics

SERVICES = {"efa": native.Service.SRD, "verbs": native.Service.RC}  # In order of preference.
GPUDIRECT_REMEDY = (
    "dmabuf needs Linux 5.12 and, on NVIDIA, the open kernel modules; peermem needs the NIC "
    "vendor's driver and, on NVIDIA, `modprobe nvidia-peermem` (on AWS, efa_nv_peermem)"
)

_MELLANOX, _BROADCOM, _PENSANDO = 0x15B3, 0x14E4, 0x1DD8
# With more than this in flight, these NICs lose most of their speed and then run out of retries.
_BYTES_IN_FLIGHT = {_BROADCOM: 3 << 19, _PENSANDO: 2 << 20}
_ACK_TIMEOUT = 18
QUEUE_PAIRS = {"efa": 1, "verbs": 2}  # An SRD queue pair uses many routes, an RC one only one.


def transport_of(port: sysfs.Port) -> str:
    return "efa" if port.kind == "EFA" else "verbs"


@dataclasses.dataclass(frozen=True)
class Inventory:
    ports: list[sysfs.Port]
    options: dict[str, RdmaOptions]  # By kind of port.
    names: nccl.NameList | None  # The list of NICs that the user gave, if any.
    own_names: bool  # Whether that list was written for this library, and not for NCCL.
    access: dict[str, str]  # Why this process cannot open each device, or "" if it can.

    @classmethod
    def take(cls, options: RdmaOptions) -> Self:
        ports, own = sysfs.ports(), own_nics(options)
        theirs = None if own else nccl.setting("NCCL_IB_HCA")
        names = nccl.NameList.parse(*theirs) if theirs else own
        # NCCL does not apply its list to EFA, so images for AWS may have one for other NICs.
        efa = [port for port in ports if port.kind == "EFA"]
        if theirs and names and efa and not any(names.allows(p.device, p.number) for p in efa):
            names = None
        return cls(
            ports,
            {kind: completed(options, kind) for kind in sysfs.KINDS},
            names,
            own is not None,
            _access(ports),
        )

    @property
    def named(self) -> bool:
        """Whether the user has said exactly which ports to use."""
        return self.own_names and self.names is not None and not self.names.excludes

    def require_names(self, who: str) -> None:
        """Raises if a listed NIC is missing. NCCL's list is cluster-wide, and needs one match."""
        if self.names is None or self.names.excludes or not (self.own_names or self.ports):
            return
        entries = self.names.entries
        found = {e: [p for p in self.ports if e.matches(p.device, p.number)] for e in entries}
        if (unknown := [e for e in entries if not found[e]]) and (
            self.own_names or len(unknown) == len(entries)
        ):
            remedy = (
                f"has {', '.join(map(str, self.ports))}: name those in JAX_UCCL_EP_NICS"
                if self.ports
                else "has no RDMA device: remove that setting"
            )
            raise ValueError(
                f"{who} has no NIC that matches {unknown[0]} in {self.names.source}. Its host "
                f"{remedy}, or pass transport='tcp'"
            )
        for ports in found.values() if self.own_names else ():
            if all(map(self.trouble, ports)):
                raise CommunicationError(f"{who} cannot use {ports[0]}: {self.trouble(ports[0])}")

    def exclusion(self, port: sysfs.Port) -> str:
        """Returns the setting that leaves a port out, or "" if none does."""
        if self.names and not self.names.allows(port.device, port.number):
            return self.names.source
        value, where = nccl.setting("NCCL_IB_DISABLE") or ("0", "")
        return where if value != "0" and port.kind != "EFA" and not self.own_names else ""

    def trouble(self, port: sysfs.Port) -> str:
        """Returns why a port cannot be used, with the remedy, or "" if it can."""
        if port.kind == "unsupported":
            return "it is not an InfiniBand, RoCE or EFA device. Use transport='tcp' with it"
        if lack := native.why_not_built(SERVICES[transport_of(port)]) or self.access[port.device]:
            return lack
        if port.state in ("INIT", "ARMED"):
            return "its port is not yet active. Check that the fabric has a subnet manager"
        if port.state != "ACTIVE":
            return "its port is down. Check the cable, the switch and `ip link`"
        if self.gid(port) is not None:
            return ""
        if (index := self.options[port.kind].gid_index) is not None:
            listed = ", ".join(f"{gid.index} ({gid})" for gid in port.gids) or "none"
            return f"it has no GID at index {index}. Set JAX_UCCL_EP_GID_INDEX to one of: {listed}"
        return (
            "it has no RoCE v2 GID but link-local ones. Give its network interface an IP address "
            "in this network namespace, or set JAX_UCCL_EP_GID_INDEX"
        )

    def gid(self, port: sysfs.Port) -> sysfs.Gid | None:
        if port.kind not in self.options:
            return None
        if (index := self.options[port.kind].gid_index) is not None:
            return next((gid for gid in port.gids if gid.index == index), None)
        if port.kind != "RoCE":
            return next(iter(port.gids), None)
        routable = [gid for gid in port.gids if gid.roce_v2 and not gid.address.is_link_local]
        return min(routable, key=lambda gid: gid.address.ipv4_mapped is None, default=None)

    def allowed(self, transport: str) -> list[sysfs.Port]:
        return [p for p in self.ports if transport_of(p) == transport and not self.exclusion(p)]

    def usable(self, transport: str) -> list[sysfs.Port]:
        """Returns the like ports with the most total bandwidth. Others are often for storage."""
        sorts: dict[tuple[str, float], list[sysfs.Port]] = {}
        for port in self.allowed(transport):
            if not self.trouble(port):
                sort = ("", 0.0) if self.named else (port.kind, port.gigabits)
                sorts.setdefault(sort, []).append(port)
        best = max(sorts, key=lambda sort: (sort[1] * len(sorts[sort]), sort[1]), default=None)
        return sorts[best] if best else []

    def preferred(self) -> list[sysfs.Port]:
        """Returns the ports that transport="auto" would use if every host were like this one."""
        return next(filter(None, map(self.usable, SERVICES)), [])

    def lack(self, *transports: str) -> str:
        """Returns why no port is usable for these transports, with the remedy."""
        if not self.ports:
            return (
                "its host has no RDMA device. If it has such a NIC, load its driver; in a "
                "container, pass --device=/dev/infiniband"
            )
        for transport in transports:
            for port in self.allowed(transport):
                return f"{port} cannot be used: {self.trouble(port)}"
        for port in self.ports:
            if transport_of(port) in transports:
                return f"{self.exclusion(port)} leaves out {port}. Name it in JAX_UCCL_EP_NICS"
        port = self.ports[0]
        return f"{port} is for transport={transport_of(port)!r}. Pass that, or 'auto'"

    def rdma(self, ports: list[sysfs.Port]) -> native.Rdma:
        transport, options = transport_of(ports[0]), self.options[ports[0].kind]
        queue_pairs = options.queue_pairs or QUEUE_PAIRS[transport]
        nics = [self._nic(port) for port in ports]
        return native.Rdma(SERVICES[transport], nics, queue_pairs, options.dmabuf is not False)

    def gpudirect(self) -> native.Gpudirect:
        options = self.options["RoCE"]  # These two options are the same for every kind.
        if options.gpudirect is False:
            return native.Gpudirect.OFF
        return native.Gpudirect.ALWAYS_FLUSH if options.always_flush else native.Gpudirect.ON

    def _nic(self, port: sysfs.Port) -> native.Nic:
        options, gid = self.options[port.kind], self.gid(port)
        cap, ack_timeout = options.bytes_in_flight, options.ack_timeout
        return native.Nic(
            name=port.device,
            port=port.number,
            gid_index=gid.index if gid else 0,
            pkey_index=options.pkey_index or 0,
            mtu=options.mtu or 0,
            traffic_class=options.traffic_class or 0,
            service_level=options.service_level or 0,
            ack_timeout=_ACK_TIMEOUT if ack_timeout is None else ack_timeout,
            bytes_in_flight=_BYTES_IN_FLIGHT.get(port.vendor or 0, 0) if cap is None else cap,
            # Other drivers gained ibv_wr_*() late or never, and most of their users post lists.
            list_posting=port.vendor not in (_MELLANOX, None),
        )


def _access(ports: list[sysfs.Port]) -> dict[str, str]:
    try:
        known = native.rdma_devices() if ports else {}
    except RuntimeError as error:
        return {port.device: str(error) for port in ports}
    unknown = (
        "libibverbs does not find it. Install its provider (ibverbs-providers, or the vendor's); "
        "in a container, pass --device=/dev/infiniband"
    )
    return {
        port.device: known.get(port.device, unknown)
        or (native.why_not_efa(port.device) if port.kind == "EFA" else "")
        for port in ports
    }
