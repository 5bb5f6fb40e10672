"""How a rank reaches the coordinator, and who is refused. Both sides unpickle what they receive, so both check.

On the coordinator's node, ranks use a Unix socket, and the kernel tells each side which user the other is. Only the
same user is accepted. The token alone would not do there: it is passed through torch's store, which anyone can read
and write.

Ranks on other nodes use TCP. That port is opened only if there are such ranks, and neither side accepts TCP from its
own node, where it can't tell users apart. Between nodes the network is trusted, as it is by torch's own store.
"""

import hmac
import ipaddress
import os
import socket
import struct
import sys
import tempfile
from multiprocessing.connection import Connection
from typing import NamedTuple

_TOKEN_BYTES = 16
# A rank opens with the token and its number. The coordinator answers with one byte, or hangs up.
_GREETING = struct.Struct(f"!{_TOKEN_BYTES}sI")
_WELCOME = b"k"
_CONNECT_SECONDS = 10.0


class Address(NamedTuple):
    """Where a coordinator listens."""

    token: str  # Tells this run's ranks from those of any other.
    unix_path: str
    tcp_port: int | None = None
    host: str | None = None  # The coordinator's node, as other nodes know it.


def listen_on_unix_socket(backlog: int) -> tuple[socket.socket, Address]:
    name = f"devshim-{os.urandom(8).hex()}"
    # Linux has abstract sockets, which leave no file behind.
    path = f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)
    listener = socket.create_server(path, family=socket.AF_UNIX, backlog=backlog)
    return listener, Address(os.urandom(_TOKEN_BYTES).hex(), path)


def remove_unix_socket(address: Address) -> None:
    if not address.unix_path.startswith("\0"):
        os.unlink(address.unix_path)


def listen_on_tcp(backlog: int) -> socket.socket:
    """Listen on every interface, on a port that the system chooses."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, backlog=backlog, dualstack_ipv6=True)
    return socket.create_server(("", 0), backlog=backlog)


def connect(address: Address, rank: int) -> Connection:
    """Connect to the coordinator as `rank`. Raise an `OSError` if it isn't there, or if either side refuses."""
    with _open_socket(address) as peer:
        _check_peer(peer)
        peer.sendall(_GREETING.pack(bytes.fromhex(address.token), rank))
        if peer.recv(1) != _WELCOME:
            raise ConnectionRefusedError("the coordinator belongs to another run")
        return _as_connection(peer)


def _open_socket(address: Address) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.setblocking(True)  # The program may have set a default timeout.
        peer.connect(address.unix_path)
    except OSError:
        peer.close()
        if address.host is None or address.tcp_port is None:
            raise
        peer = socket.create_connection((address.host, address.tcp_port), _CONNECT_SECONDS)
        peer.setblocking(True)
    return peer


def read_greeting(peer: socket.socket, address: Address) -> int:
    """Return the rank that a new peer says it is. Raise an `OSError` unless the peer belongs to this run."""
    _check_peer(peer)
    greeting = peer.recv(_GREETING.size)
    if len(greeting) != _GREETING.size:
        raise ConnectionRefusedError("the peer is not a rank")
    token, rank = _GREETING.unpack(greeting)
    if not hmac.compare_digest(token, bytes.fromhex(address.token)):
        raise ConnectionRefusedError("the peer belongs to another run")
    return int(rank)


def welcome(peer: socket.socket) -> Connection:
    """Accept a peer whose greeting was read."""
    peer.setblocking(True)
    peer.sendall(_WELCOME)
    return _as_connection(peer)


class Route(NamedTuple):
    """The two ends of a rank's TCP connection to the coordinator."""

    own_ip: str
    coordinator_ip: str


def route_of(connection: Connection) -> Route | None:
    """Return None for a rank on the coordinator's node."""
    with socket.socket(fileno=os.dup(connection.fileno())) as peer:
        peer.setblocking(True)  # A default timeout would have made the connection non-blocking too.
        if peer.family == socket.AF_UNIX:
            return None
        return Route(str(_parse_ip(peer.getsockname()[0])), str(_parse_ip(peer.getpeername()[0])))


def _as_connection(peer: socket.socket) -> Connection:
    if peer.family != socket.AF_UNIX:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _check_peer(peer: socket.socket) -> None:
    if peer.family == socket.AF_UNIX:
        if _peer_user_id(peer) != os.geteuid():
            raise PermissionError("the peer belongs to another user")
    elif _is_on_this_node(peer.getpeername()[0]):
        raise PermissionError("the peer is on this node, but uses TCP")


def _peer_user_id(peer: socket.socket) -> int:
    if sys.platform == "linux":
        # struct ucred starts with the process id and the user id.
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:
        # macOS and the BSDs: struct xucred starts with a version and the user id. The level SOL_LOCAL is 0.
        credentials = peer.getsockopt(0, socket.LOCAL_PEERCRED, 128)
    return int(struct.unpack_from("iI", credentials)[1])


def _is_on_this_node(ip: str) -> bool:
    import psutil  # It is slow to import, and only a run on several nodes gets here.

    own_ips = {
        _parse_ip(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    return _parse_ip(ip).is_loopback or _parse_ip(ip) in own_ips


def _parse_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an address without its `%interface`, and unwrap the IPv6 form that a dual-stack socket gives IPv4."""
    ip = ipaddress.ip_address(text.partition("%")[0])
    return getattr(ip, "ipv4_mapped", None) or ip
