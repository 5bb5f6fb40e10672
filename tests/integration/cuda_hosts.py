"""Programs that start two ranks by themselves and then call devshim. test_cuda_hosts.py reads what each rank prints.

Importing torch is most of the time, so one interpreter forks them all.
"""

import json
import os
import socket
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import devshim

from support.devices import gpus_with_a_context


def use_devshim(rank):
    model = devshim.replicate(torch.nn.Linear(1, 1))
    total = sum(devshim.reduce(batch.sum(), "sum") for batch in devshim.loader(DataLoader(range(5), 2)))
    devshim.backward(model(torch.full((1,), float(rank), device=devshim.device())).mean(), weight=1)
    assert model.weight.grad.item() == 0.5
    assert total.item() == 10 and total.device == model.weight.device
    return {"device": devshim.device().index, "current": torch.cuda.current_device(), "contexts": gpus_with_a_context()}


def with_a_group(choose_device, **options):
    def host(rank):
        dist.init_process_group("nccl", **{name: value(rank) for name, value in options.items()})
        held = choose_device(rank)
        answer = use_devshim(rank)
        assert dist.is_initialized() and (held is None or held.device == devshim.device())
        return answer

    return host


def with_launchers_variables(host):
    def launched(rank):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
        return host(rank)

    return launched


def seeing(gpus, host):
    def with_hidden_gpus(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank]
        return host(rank)

    return with_hidden_gpus


def group_made_later(rank):
    use_devshim(rank)
    dist.init_process_group("nccl")
    total = torch.ones(1).cuda()
    dist.all_reduce(total)
    assert total.item() == 2
    return use_devshim(rank)


def only_asks_for_its_rank(rank):
    assert (devshim.rank(), devshim.world_size()) == (rank, 2)
    devshim.seed(0)
    return {"started": torch.cuda.is_initialized(), "contexts": gpus_with_a_context()}


HOSTS = {
    # As `mp.spawn` on two nodes: rank 1 is the first on its node, and has no LOCAL_RANK.
    "chose cuda:0 on each node": seeing(["0,1", "2,1"], with_a_group(lambda rank: torch.cuda.set_device(0))),
    "only moved its tensors": with_a_group(lambda rank: torch.ones(1, device=f"cuda:{2 - 2 * rank}")),
    "chose nothing": with_a_group(lambda rank: None),
    "chose other devices": with_launchers_variables(with_a_group(lambda rank: torch.cuda.set_device(rank + 1))),
    "bound its group": with_a_group(lambda rank: None, device_id=lambda rank: torch.device("cuda", 1 - rank)),
    "shows each rank one GPU": seeing(["0", "1"], with_launchers_variables(use_devshim)),
    "makes its group later": with_launchers_variables(group_made_later),
    "only asks for its rank": with_launchers_variables(only_asks_for_its_rank),
    "has one GPU": seeing(["1", "1"], with_launchers_variables(use_devshim)),
    "has one GPU and a group": seeing(["1", "1"], with_a_group(lambda rank: None)),
}


def run_rank(rank, name, port, barrier):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        answer = HOSTS[name](rank)
    except Exception as error:
        answer = {"error": f"{type(error).__name__}: {error}"}
    sys.stdout.write(json.dumps([name, rank, answer]) + "\n")
    sys.stdout.flush()
    barrier.wait(60)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TORCHELASTIC_USE_AGENT_STORE="True")
    forks = torch.multiprocessing.get_context("fork")
    for name in HOSTS:
        # Rank 0's own store would listen on every interface, so this process serves one, as torchrun's agent does.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        barrier = forks.Barrier(2)
        processes = [forks.Process(target=run_rank, args=(rank, name, port, barrier)) for rank in range(2)]
        for process in processes:
            process.start()
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        for process in processes:
            process.join()
        del store
