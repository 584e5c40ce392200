"""The network interface on which the ranks of a gang should talk."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct

HOSTS_FILE = "/etc/hosts"
_SIOCGIFADDR = 0x8915  # on Linux
_ADDRESS_IN_ANSWER = slice(20, 24)


def gloo_variables(address: str) -> dict[str, str]:
    """PyTorch's Gloo offers the address of the machine's name, which Debian and Ubuntu make 127.0.1.1."""
    interface = _interface_with(address) if _is_own_name_loopback() else ""
    return {"GLOO_SOCKET_IFNAME": interface} if interface else {}


def _is_own_name_loopback() -> bool:
    """From the file alone, since asking a name server could block the agent."""
    name = socket.gethostname()
    with contextlib.suppress(OSError), open(HOSTS_FILE, errors="replace") as file:
        entries = (line.partition("#")[0].split() for line in file)
        return any(name in entry[1:] and entry[0].startswith("127.") for entry in entries)
    return False


def _interface_with(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(any_socket, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[_ADDRESS_IN_ANSWER]) == address:
                    return name
    return ""
