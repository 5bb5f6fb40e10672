"""Whom the coordinator and the ranks refuse. Every socket here is one that the test has opened."""

import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from devshim._runtime.control import Call, Coordinator, CoordinatorChannel, sockets

NOBODY = 65534


@pytest.fixture
def coordinator():
    coordinator = Coordinator(world_size=2)
    yield coordinator
    coordinator.close()


def assert_ranks_can_still_agree(coordinator):
    def gather(rank):
        return CoordinatorChannel(coordinator.address, rank, 2).all_gather(Call("a test"), 10 + rank)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(gather, range(2))) == [[10, 11], [10, 11]]


def test_a_peer_from_another_run_is_refused(coordinator):
    with pytest.raises(ConnectionRefusedError, match="another run"):
        sockets.connect(coordinator.address._replace(token="00" * 16), 0)
    assert_ranks_can_still_agree(coordinator)


def test_nothing_is_unpickled_before_the_greeting(coordinator, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(coordinator.address.unix_path)
        message = pickle.dumps(MakesAFolder())
        peer.sendall(len(message).to_bytes(4, "big") + message)
        assert_ranks_can_still_agree(coordinator)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_refused_even_with_the_token(coordinator):
    with socket.socket(socket.AF_UNIX) as peer:
        os.seteuid(NOBODY)  # The kernel records the user at the time of connecting.
        try:
            peer.connect(coordinator.address.unix_path)
        finally:
            os.seteuid(0)
        peer.sendall(bytes.fromhex(coordinator.address.token) + bytes(4))
        with pytest.raises(ConnectionResetError):
            peer.recv(1)
    assert_ranks_can_still_agree(coordinator)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_a_rank_refuses_another_users_coordinator():
    os.seteuid(NOBODY)
    try:
        listener, address = sockets.listen_on_unix_socket(backlog=1)
    finally:
        os.seteuid(0)
    with listener, pytest.raises(PermissionError, match="another user"):
        sockets.connect(address, 0)


def test_tcp_from_this_node_is_refused_by_both_sides():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = sockets.Address("00" * 16, "\0devshim-nobody-listens", listener.getsockname()[1], "127.0.0.1")
        with pytest.raises(PermissionError, match="on this node"):
            sockets.connect(address, 1)
        with listener.accept()[0] as peer, pytest.raises(PermissionError, match="on this node"):
            sockets.read_greeting(peer, address)
