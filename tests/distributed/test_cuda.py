"""CUDA's own rules: copies that land late, host syncs, and one context for each rank."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

import devshim
from devshim._backends import eager

from support.devices import gpus_with_a_context
from support.worlds import on

each_size = on("cuda1 cuda2 cuda3")


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def make_data(num_samples, **options):
    generator = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(*torch.rand(2, num_samples, 3, generator=generator)), 7, **options)


class OnePinnedBuffer(IterableDataset):
    def __iter__(self):
        buffer = torch.empty(3, pin_memory=True)
        for number in range(4):
            yield buffer.fill_(number)


@on("cuda1 cuda3")
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, None, pin_memory=True)])
def test_a_stream_may_refill_one_pinned_buffer(ranks, wrap, shard):
    def work(_):
        batches = list(devshim.loader(wrap(OnePinnedBuffer()), shard=shard))
        return [batch[0].item() for batch in batches]

    assert ranks.run(work) == [[0, 1, 2, 3]] * ranks.size


def reduce_afterwards(model, loss, weight):
    loss.backward()
    devshim.reduce_gradients(model, weight=weight)


def counted_on_the_device(loss, y):
    mask = y > 0
    labels = mask[:, 0].long() * 100 - 100
    return (loss * y * mask).sum() / mask.sum() + nn.functional.cross_entropy(loss * y, labels)


def accumulate(loss):
    devshim.backward(loss / 2, sync=False, retain_graph=True)
    devshim.backward(loss / 2)


BACKWARDS = {
    "backward": lambda model, loss, y: devshim.backward(loss),
    "backward, weight on the device": lambda model, loss, y: devshim.backward(loss, weight=(y > 0).sum()),
    "backward, several means": lambda model, loss, y: devshim.backward(loss + counted_on_the_device(loss, y)),
    "backward, put off": lambda model, loss, y: accumulate(loss),
    "reduce_gradients": lambda model, loss, y: reduce_afterwards(model, loss, len(y)),
    "reduce_gradients, weight on the device": lambda model, loss, y: reduce_afterwards(model, loss, (y > 0).sum()),
}


@each_size
@pytest.mark.parametrize(
    ("name", "sync_batchnorm"),
    [*((name, "reduce_gradients" not in name) for name in BACKWARDS), ("backward", False)],
    ids=str,
)
def test_a_steady_step_never_waits_for_the_gpu(ranks, name, sync_batchnorm, tmp_path):
    backward = BACKWARDS[name]

    def work(_):
        model = devshim.replicate(make_model(), sync_batchnorm=sync_batchnorm)
        optimizer = torch.optim.Adam(model.parameters())
        batches = devshim.loader(make_data(7 * 7, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0)}
        averages = devshim.Averages()
        syncs_so_far = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                for x, y in batches:
                    optimizer.zero_grad()
                    loss = (model(x) - y).pow(2).mean()
                    backward(model, loss, y)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    devshim.reduce({"loss": loss, "count": (y > 0).sum()}, weight=len(y))
                    devshim.reduce(loss, "max")
                    averages.add(loss=loss, large=y > 0)
                    devshim.Averages().add(loss=loss, number=0.5, weight=(y > 0).sum())
                    devshim.gather(y)
                    devshim.mark_step()
                    devshim.save(state, tmp_path / "run.pt", every=600)
                    syncs_so_far.append(sum("synchronizing" in str(warning.message) for warning in caught))
                loss.item()
                syncs_so_far.append(sum("synchronizing" in str(warning.message) for warning in caught))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [after > before for before, after in itertools.pairwise(syncs_so_far[3:])]

    for *steps, item in ranks.run(work):
        assert item, "torch reports no sync at all"
        assert steps == [False] * 3  # The 5th to the 7th. At the 4th and the 8th, the ranks compare their weights.


@on("cuda2")
def test_after_the_caller_used_cuda_each_rank_touches_only_its_own_gpu(world, tmp_path):
    def train(rank, model, inputs):
        devshim.load(tmp_path / "from the caller.pt", into=model)
        model = devshim.replicate(model)
        optimizer = torch.optim.Adam(model.parameters())
        batches = devshim.loader(make_data(13, num_workers=1, pin_memory=True))
        state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0)}
        for (name, backward), (x, y) in ((item, batch) for item in BACKWARDS.items() for batch in batches):
            devshim.replicate(model, sync_batchnorm="reduce_gradients" not in name)
            optimizer.zero_grad()
            with devshim.autocast():
                loss = (model(x) - y).pow(2).mean()
            backward(model, loss, y)
            optimizer.step()
            devshim.mark_step(wait=True)
            devshim.save(state, tmp_path / "run.pt")
        devshim.load(tmp_path / "run.pt", into=state)
        shared = devshim.broadcast({"tensor": devshim.to_device(inputs), "name": "x"})["tensor"]
        assert shared.device == devshim.gather(shared).device == torch.ones(1).cuda().device
        devshim.barrier()
        return shared, gpus_with_a_context()

    model = make_model().cuda()
    inputs = torch.rand(2, 3, device="cuda")
    model(inputs).sum().backward()
    torch.save(model.state_dict(), tmp_path / "from the caller.pt")
    results = world.spawn(train, model, inputs)
    assert [contexts for _, contexts in results] == [[0], [1]]
    assert all(torch.equal(shared, inputs.cpu()) for shared, _ in results)


@on("cuda3")
def test_the_default_group_is_bound_to_the_ranks_gpu(ranks):
    assert ranks.run(lambda rank: torch.distributed.group.WORLD.bound_device_id.index) == [0, 1, 2]


@pytest.mark.cuda
def test_more_ranks_than_gpus_points_to_the_cpu():
    with pytest.raises(ValueError, match=r"nprocs is \d+, but cuda has.*backend 'cpu'"):
        devshim.spawn(print, nprocs=torch.cuda.device_count() + 1, backend="cuda")


@on("cuda1")
@pytest.mark.parametrize(("num_workers", "pin_memory", "copies"), [(1, True, 0), (1, False, 4), (0, True, 4)])
def test_only_a_batch_that_workers_pinned_is_sent_without_another_copy(ranks, num_workers, pin_memory, copies):
    def work(_):
        data = DataLoader(range(8), 2, num_workers=num_workers, pin_memory=pin_memory)
        with mock.patch.object(eager, "_pinned_copy", wraps=eager._pinned_copy) as pinned_copy:
            return torch.cat(list(devshim.loader(data))).tolist(), pinned_copy.call_count

    assert ranks.run(work) == [(list(range(8)), copies)]


def train_save_and_load(path):
    model = devshim.replicate(make_model())
    optimizer = torch.optim.Adam(model.parameters())
    batches = devshim.loader(DataLoader(torch.arange(39.0, device="cpu").view(13, 3), 7))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0), "loss": np.float32(1)}
    for x in batches:
        reduce_afterwards(model, model(x).mean(), 1)
        devshim.backward(model(x).mean())
        optimizer.step()
    devshim.save(state, path)
    return devshim.load(path, into=state)["batches"].epoch


def samples_of(data, **options):
    return sorted(n for batch in devshim.loader(data, **options) for n in devshim.gather(batch).tolist())


def weighted():
    return WeightedRandomSampler(torch.ones(6, device="cpu"), 6, replacement=False)


# Each is what to do with a path, and its result on two ranks.
UNDER_A_DEFAULT_DEVICE = {
    "loader": (lambda _: samples_of(DataLoader(range(6), 4)), [*range(6)]),
    "shuffle": (lambda _: samples_of(DataLoader(range(6), 4, shuffle=True)), [*range(6)]),
    "workers": (lambda _: samples_of(DataLoader(range(6), 4, shuffle=True, num_workers=1)), [*range(6)]),
    "sampler": (lambda _: samples_of(DataLoader(range(6), 4, sampler=weighted())), [*range(6)]),
    "data on the GPU": (lambda _: samples_of(DataLoader(torch.arange(6), 4, shuffle=True)), [*range(6)]),
    "stream": (lambda _: samples_of([torch.arange(6, device="cpu")], shard=True), [*range(6)]),
    "split": (lambda _: devshim.gather(devshim.split(torch.arange(3))).tolist(), [0, 1, 2]),
    "empty gather": (lambda _: devshim.gather(torch.ones(devshim.rank(), device="cpu")).tolist(), [1]),
    "empty gather on the GPU": (lambda _: devshim.gather(torch.ones(devshim.rank())).tolist(), [1]),
    "gather of arrays": (lambda _: devshim.gather(np.ones(devshim.rank())).tolist(), [1]),
    "reduce": (lambda _: devshim.reduce([1, 0.5, np.float64(2), torch.ones(())], "sum"), [2, 1.0, 4, 2]),
    "reduce with a weight": (lambda _: devshim.reduce(4.0 * devshim.rank(), weight=1 + 2 * devshim.rank()), 3),
    "reduce on the CPU": (lambda _: devshim.reduce(torch.ones(0, device="cpu")).device.type, "cpu"),
    "broadcast": (lambda _: devshim.broadcast([torch.ones(n, device="cpu") for n in (0, 1)])[1].tolist(), [1]),
    "training": (train_save_and_load, 1),
}


@on("cuda2")
@pytest.mark.parametrize(("action", "expected"), UNDER_A_DEFAULT_DEVICE.values(), ids=UNDER_A_DEFAULT_DEVICE)
def test_the_default_device_may_be_the_gpu(ranks, tmp_path, action, expected):
    def work(_):
        with torch.device("cuda"):
            return action(tmp_path / "run.pt")

    assert ranks.run(work) == [expected] * 2


@on("cuda2")
def test_large_cpu_tensors_go_through_neither_the_coordinator_nor_the_gpu(ranks):
    def work(rank):
        channel = devshim._runtime.current_context().channel
        large = torch.full((1 << 20,), rank + 1.0)
        with mock.patch.object(channel._connection, "send_bytes", wraps=channel._connection.send_bytes) as send:
            results = [devshim.broadcast(large), devshim.reduce(large, "sum"), devshim.gather(large)]
        largest_message = max(len(call.args[0]) for call in send.call_args_list)
        return [(each.device.type, each.unique().tolist()) for each in results], largest_message < 10_000

    assert ranks.run(work) == [([("cpu", [1]), ("cpu", [3]), ("cpu", [1, 2])], True)] * 2
