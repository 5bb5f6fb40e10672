"""devshim inside other people's programs, and other people's libraries inside `spawn`."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import devshim

from support.loaders import trained
from support.worlds import free_port, on, python, script, torchrun

LIBRARY = """
import torch, devshim

def library(rank, path="saved.pt"):
    value = devshim.to_device(torch.full((300_000,), rank + 1.0))
    answer = devshim.reduce(value)[-1].item(), devshim.gather(value[:1]).tolist(), devshim.rank()
    devshim.save(answer[:2], path)
    assert answer == (1.5, [1, 2], rank) and devshim.load(path) == (1.5, [1, 2]), answer
"""
HOSTS = {
    "a group made before": """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        library(dist.get_rank())
        total = torch.tensor(1)
        dist.all_reduce(total)
        dist.destroy_process_group()
    """,
    "a group made after": """
        import os, torch.distributed as dist
        library(int(os.environ["RANK"]))
        dist.init_process_group("gloo")
        library(dist.get_rank())
        total = torch.tensor(1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        library(int(os.environ["RANK"]))
    """,
    "accelerate": """
        import accelerate
        host = accelerate.Accelerator(cpu=True)
        library(host.process_index)
        total = host.reduce(torch.tensor(1), "sum")
        host.end_training()
    """,
    "fabric": """
        import lightning_fabric
        host = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        host.launch()
        library(host.global_rank)
        total = host.all_reduce(torch.tensor(1), reduce_op="sum")
    """,
}


PACKAGES = {"accelerate": ["accelerate"], "fabric": ["lightning_fabric"]}


@pytest.mark.parametrize(
    "host", [pytest.param(host, marks=pytest.mark.needs(*PACKAGES.get(host, []))) for host in HOSTS]
)
def test_a_library_call_is_right_and_the_host_still_works(tmp_path, host):
    script(tmp_path, LIBRARY.replace("saved.pt", str(tmp_path / "saved.pt")), "library.py")
    path = script(tmp_path, f"        from library import *{HOSTS[host]}    print(f'total {{int(total)}}\\n', end='')")
    agent = torchrun("--nproc-per-node=2", path, env={"DEVSHIM_BACKEND": ""})
    output = agent.communicate()[0]
    assert (agent.returncode, output.count("total 2")) == (0, 2), output


def test_a_world_of_one_gives_way_to_a_group_made_by_hand(tmp_path):
    text = f"""
        import torch.distributed as dist
        from library import *

        def main(rank):
            assert devshim.reduce(rank) == rank
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            library(rank)
            assert devshim.spawn(lambda rank: 10 + rank) == [10, 11] and dist.is_initialized()
            dist.barrier()
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    script(tmp_path, LIBRARY, "library.py")
    result = python(script(tmp_path, text), cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0, result.stderr


@pytest.mark.xla
@pytest.mark.parametrize(("own_collectives", "late"), [(True, 0), (False, 1)])
def test_inside_torch_xlas_launcher(tmp_path, own_collectives, late):
    text = """
        import time, torch_xla
        from library import *

        def main(rank):
            time.sleep(LATE * (rank == 0))
            library(rank)
            assert devshim.device() == torch_xla.device()
            print(f"total {int(torch.ones(2, device=torch_xla.device()).sum())}\\n", end="", flush=True)

        if __name__ == "__main__":
            torch_xla.launch(main)
    """.replace("LATE", str(late))
    settings = {"XLA_THREAD_POOL_SIZE": "4", "PJRT_CPU_ASYNC_CLIENT": "0", "DISABLE_NUMERIC_CC_TOKEN": "1"}
    script(tmp_path, LIBRARY, "library.py")
    result = python(
        script(tmp_path, text), cwd=tmp_path, env={"CPU_NUM_DEVICES": "2"} | (settings if own_collectives else {})
    )
    assert (result.returncode, result.stdout.count("total 2")) == (0, 2), result.stderr


def descend(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()


def shard(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))


@on("cpu2")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.parallel.DistributedDataParallel,
        pytest.param(
            shard,
            marks=pytest.mark.xfail(
                torch.__version__ < "2.9", reason="gloo sums where FSDP2 asks for a mean", strict=True
            ),
        ),
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager"),
    ],
    ids=["ddp", "fsdp2", "compile"],
)
def test_torchs_own_wrappers_train_like_the_plain_loop(ranks, wrap):
    def work(_, model):
        descend(wrap(model), devshim.loader(data))
        return getattr(model.weight, "full_tensor", model.weight.detach)()

    plain, data = nn.Linear(3, 2), DataLoader(torch.randn(12, 3), 4)
    results = ranks.run(work, copy.deepcopy(plain))
    descend(plain, data)
    torch.testing.assert_close(results, [plain.weight] * 2)


@on("cpu2")
def test_reduce_gradients_refuses_a_sharded_model(ranks):
    assert "sharded" in ranks.errors(TypeError, lambda _: devshim.reduce_gradients(shard(nn.Linear(2, 2))))


@on("cpu1 cpu2 xla1 xla2 cuda1 cuda2")
def test_other_libraries_see_the_same_world_on_every_backend(ranks):
    def work(_):
        variables = [int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
        dist.barrier()
        return variables, dist.get_rank(), dist.get_world_size(), list(DistributedSampler(range(4), shuffle=False))

    size = ranks.size
    assert ranks.run(work) == [([rank, rank, size], rank, size, [*range(rank, 4, size)]) for rank in range(size)]


@on("cpu2 xla2")
def test_torchs_collectives_take_the_devices_tensors(ranks):
    def work(rank):
        def own():
            return devshim.to_device(torch.tensor([1.0, 2.0])) * (rank + 1)

        total, sent, rows, joined = own(), own(), [own(), own()], own().repeat(2)
        dist.all_reduce(total)
        dist.broadcast(sent, 1, async_op=True).wait()
        dist.all_gather(rows, own())
        dist.all_gather_into_tensor(joined, own())
        return [(each + 0).tolist() for each in (total, sent, torch.cat(rows), joined)]

    assert ranks.run(work) == [[[3, 6], [2, 4], [1, 2, 2, 4], [1, 2, 2, 4]]] * 2


@on("cpu2 xla2")
@pytest.mark.needs("torchmetrics")
def test_torchmetrics(ranks):
    def work(rank):
        import torchmetrics

        metrics = [torchmetrics.SumMetric(), torchmetrics.MeanMetric(), torchmetrics.CatMetric()]
        for metric in metrics:
            devshim.to_device(metric).update(devshim.to_device(torch.full((1 + 2 * rank,), 4.0 * rank)))
        return [metric.compute().tolist() for metric in metrics]

    assert ranks.run(work) == [[12, 3, [0, 4, 4, 4]]] * 2


@on("cpu2 xla2")
@pytest.mark.needs("webdataset")
def test_webdataset_gives_each_rank_its_own_shards(ranks, tmp_path):
    import webdataset

    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            writer.write({"__key__": "sample", "cls": shard})

    def work(_):
        stream = webdataset.WebDataset(
            f"{tmp_path}/{{0..3}}.tar", nodesplitter=webdataset.split_by_node, shardshuffle=0
        )
        batches = devshim.loader(DataLoader(stream.decode().to_tuple("cls"), 1), shard=False)
        return [labels.item() for (labels,) in batches]

    assert ranks.run(work) == [[0, 2], [1, 3]]


@on("cpu2")
@pytest.mark.needs("datasets")
def test_hugging_face_datasets(ranks):
    def work(_):
        import datasets

        table = datasets.Dataset.from_dict({"n": range(21)})
        stream = table.to_iterable_dataset(3).shuffle(seed=0, buffer_size=5)
        loaders = [devshim.loader(DataLoader(table.with_format("torch"), 4, shuffle=True))]
        loaders.append(devshim.loader(DataLoader(stream, 4), shard=True))
        return [
            [[n for batch in trained(each) for n in devshim.gather(batch["n"]).tolist()] for _ in range(2)]
            for each in loaders
        ]

    for first, second in ranks.run(work)[0]:
        assert sorted(first) == sorted(second) == list(range(21)) and first != second


@on("cpu2")
@pytest.mark.needs("torchdata")
def test_torchdatas_stateful_loader(ranks):
    def work(_, shard):
        from torchdata.stateful_dataloader import StatefulDataLoader

        def build():
            devshim.seed(0)
            return devshim.loader(StatefulDataLoader(range(21), 4, shuffle=True), shard=shard)

        def read(batches, stop=99):
            return [n for _, batch in zip(range(stop), trained(batches)) for n in devshim.gather(batch).tolist()]

        unbroken = build()
        expected = read(unbroken) + read(unbroken)
        broken = build()
        seen = read(broken) + read(broken, 2)
        saved = broken.state_dict()
        resumed = build()
        resumed.load_state_dict(saved)
        return expected, seen + read(resumed)

    assert "shard=True" in ranks.errors(ValueError, work, None)
    unbroken, resumed = ranks.run(work, True)[0]
    assert unbroken == resumed and sorted(unbroken) == sorted([*range(21)] * 2) and unbroken[:21] != unbroken[21:]


GUEST = """
    import atexit, gc, logging, os, signal, sys, threading, warnings
    import torch
    from torch.nn.modules import module
    from torch.optim import optimizer as optimizers

    def hooks():
        tables = (table for owner in (module, optimizers) for name, table in vars(owner).items() if "_global_" in name)
        return [len(table) for table in tables if isinstance(table, dict)]

    def process():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        root = logging.getLogger()
        return hooks(), handlers, dict(os.environ), sys.excepthook, threading.active_count(), root.handlers[:]

    at_fork = []
    register_at_fork, os.register_at_fork = os.register_at_fork, lambda **callbacks: at_fork.extend(callbacks.values())
    before, num_at_exit, filters, state = process(), atexit._ncallbacks(), warnings.filters[:], torch.get_rng_state()
    from devshim import spawn  # This imports the core too.
    import devshim

    assert (process(), atexit._ncallbacks(), warnings.filters) == (before, num_at_exit, filters)
    assert torch.equal(state, torch.get_rng_state()) and not [each for each in at_fork if "devshim" in each.__module__]
    os.register_at_fork = register_at_fork

    torch.optim.SGD([torch.ones(1)])  # torch sets variables when it makes its first optimizer.
    before = process()
    model = torch.nn.Linear(2, 2)
    early = torch.optim.Adagrad(model.parameters())
    devshim.replicate(model)
    for optimizer in (early, torch.optim.Adam(model.parameters())):
        batches = devshim.loader(torch.utils.data.DataLoader(torch.ones(4, 2), 2, shuffle=True))
        devshim.load("run.pt", into={"model": model}, missing_ok=True)
        for x in batches:
            devshim.backward(model(x).mean())
            optimizer.step()
            devshim.save({"model": model, "optimizer": optimizer, "batches": batches}, "run.pt")
        del batches
        assert process() == before
    devshim.backward(model(x).mean())
    optimizer.step()
    devshim.replicate(torch.nn.Linear(2, 2))
    assert process() == before
"""


@on("cpu1 cuda1")
def test_importing_changes_nothing_and_on_one_rank_no_hook_is_left(world, tmp_path):
    result = python(script(tmp_path, GUEST), cwd=tmp_path, env={"DEVSHIM_BACKEND": world.backend})
    assert result.returncode == 0, result.stderr
