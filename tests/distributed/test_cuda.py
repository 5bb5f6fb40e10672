"""CUDA's own rules: copies that land late, host syncs, and one context for each rank."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import devshim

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


BACKWARDS = {
    "reduce_gradients": lambda model, loss, y: reduce_afterwards(model, loss, len(y)),
    "reduce_gradients, weight on the device": lambda model, loss, y: reduce_afterwards(model, loss, (y > 0).sum()),
}


@each_size
@pytest.mark.parametrize("backward", BACKWARDS.values(), ids=BACKWARDS)
def test_a_steady_step_never_waits_for_the_gpu(ranks, backward, tmp_path):
    def work(_):
        model = devshim.replicate(make_model())
        optimizer = torch.optim.Adam(model.parameters())
        batches = devshim.loader(make_data(7 * 18, shuffle=True))
        state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0)}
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
                    devshim.gather(y)
                    devshim.mark_step()
                    devshim.save(state, tmp_path / "run.pt", every=600)
                    syncs_so_far.append(sum("synchronizing" in str(warning.message) for warning in caught))
                loss.item()
                syncs_so_far.append(sum("synchronizing" in str(warning.message) for warning in caught))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [after > before for before, after in itertools.pairwise(syncs_so_far[7:])]

    for *steps, item in ranks.run(work):
        assert item, "torch reports no sync at all"
        # The ranks compare their weights at every reduction whose number is a power of two. At most one is among these.
        assert sum(steps[:8]) <= min(ranks.size - 1, 1)


@on("cuda2")
def test_after_the_caller_used_cuda_each_rank_touches_only_its_own_gpu(world, tmp_path):
    def train(rank, model, inputs):
        devshim.load(tmp_path / "from the caller.pt", into=model)
        model = devshim.replicate(model)
        optimizer = torch.optim.Adam(model.parameters())
        batches = devshim.loader(make_data(13, num_workers=1, pin_memory=True))
        state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": devshim.seed(0)}
        for x, y in batches:
            with devshim.autocast():
                loss = (model(x) - y).pow(2).mean()
            reduce_afterwards(model, loss, len(y))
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


@pytest.mark.cuda
def test_more_ranks_than_gpus_points_to_the_cpu():
    with pytest.raises(ValueError, match=r"nprocs is \d+, but cuda has.*backend 'cpu'"):
        devshim.spawn(print, nprocs=torch.cuda.device_count() + 1, backend="cuda")
