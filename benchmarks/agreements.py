"""How one agreement on the control channel grows with the world, beside the same exchange through a `TCPStore`.

Light processes stand in for the ranks. They are forked from this one, and do nothing but agree.
"""

import multiprocessing
import pickle
import socket

import torch.distributed as dist
from timing import interleaved, report

from devshim._runtime.control import Call, Coordinator, CoordinatorChannel

CALL = Call("reduce()", ("op='mean', no weight", "value: torch.float32 ()"))


class StoreChannel:
    """The cheapest agreement through a store: each rank tells rank 0 its call, and waits for the answer."""

    def __init__(self, store, rank, world_size):
        self.store = store
        self.rank = rank
        self.world_size = world_size
        self.sequence_number = 0

    def barrier(self, call):
        self.sequence_number += 1
        if self.rank != 0:
            self.store.set(f"{self.sequence_number}/{self.rank}", pickle.dumps(call))
            self.store.get(f"{self.sequence_number}/answer")
            return
        requests = self.store.multi_get([f"{self.sequence_number}/{rank}" for rank in range(1, self.world_size)])
        assert all(pickle.loads(request) == call for request in requests)
        self.store.set(f"{self.sequence_number}/answer", "agreed")


def time_rank(rank, world_size, addresses):
    coordinator_address, port = addresses.get()
    channel = CoordinatorChannel(coordinator_address, rank, world_size)
    store_channel = StoreChannel(dist.TCPStore("127.0.0.1", port), rank, world_size)
    contenders = {"TCPStore": lambda: store_channel.barrier(CALL), "devshim": lambda: channel.barrier(CALL)}
    times = interleaved(contenders, calls=max(5, 400 // world_size), rounds=9, between=lambda: channel.barrier(CALL))
    if rank == 0:
        report(f"one agreement on {world_size} ranks", times)


def agreements():
    context = multiprocessing.get_context("fork")
    for world_size in (2, 4, 16, 64, 256):
        addresses = context.SimpleQueue()
        ranks = [context.Process(target=time_rank, args=(rank, world_size, addresses)) for rank in range(world_size)]
        for rank in ranks:  # They are forked before this process has the servers' threads.
            rank.start()
        coordinator = Coordinator(world_size)
        listener = socket.create_server(("127.0.0.1", 0), backlog=world_size)
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        for _ in ranks:
            addresses.put((coordinator.address, port))
        for rank in ranks:
            rank.join()
        coordinator.close()
        del store
