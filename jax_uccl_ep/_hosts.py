"""Which host this process is on, and the address by which other hosts can reach it."""

import fcntl
import ipaddress
import os
import socket
from pathlib import Path

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def host_id() -> str:
    """Equal for the processes that can hand each other memory over an abstract Unix socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/net')}"


def interface_address(interface: str) -> str:
    """An IP address as it is, or the IPv4 address of the named interface."""
    try:
        address = ipaddress.ip_address(interface)
    except ValueError:
        pass
    else:
        if address.is_unspecified:
            raise ValueError(f"Group: interface must be one address, got the wildcard {interface}")
        return str(address)
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            request = interface.encode()[:16].ljust(256, b"\0")
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    except OSError:
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise ValueError(
            f"Group: interface must be an IP address or an interface that has an IPv4 address "
            f"(this host has {names}), got {interface!r}"
        ) from None


def address_towards(host: str) -> str | None:
    """The address that the kernel would send from to reach `host`, unless that is loopback."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Only looks up the route: nothing is sent.
            address: str = probe.getsockname()[0]
    except OSError:
        return None
    return None if ipaddress.ip_address(address).is_loopback else address
