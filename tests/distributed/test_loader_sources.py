"""Samplers, datasets and streams with habits of their own."""

import itertools
import resource

import numpy as np
import pytest
import torch
from torch.utils import data as td
from torch.utils.data import DataLoader

import devshim

from support.loaders import samples, trained
from support.worlds import World, each_kind, on


class Rows(td.IterableDataset):
    """Each worker yields every n-th row of one table."""

    def __init__(self, length):
        self.table = torch.arange(length)

    def __iter__(self):
        worker = td.get_worker_info()
        return iter(self.table[worker.id :: worker.num_workers])


class Refilled:
    def __iter__(self):
        batch = {"tensor": torch.zeros(3), "array": np.zeros(3)}
        for step in range(3):
            batch["tensor"][:] = batch["array"][:] = step
            batch["new"] = torch.full((3,), step)
            yield batch


@on("cpu2")
def test_a_split_stream_with_more_samples_in_a_batch_than_open_files(ranks):
    def work(_):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            data = DataLoader(Rows(2000), 1000, num_workers=1, timeout=30)
            return samples(map(devshim.gather, devshim.loader(data, shard=True)))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    assert ranks.run(work) == [list(range(2000))] * 2


def test_a_split_stream_with_workers_carries_on_in_another_world(ranks_of):
    def work(_, state):
        batches = devshim.loader(DataLoader(Rows(41), 2, num_workers=2), shard=True, per_rank=True)
        if state:
            batches.load_state_dict(state)
        seen = samples(map(devshim.gather, itertools.islice(trained(batches), None if state else 3)))
        return seen, batches.state_dict()

    seen, state = ranks_of(World("cpu", 3)).run(work, None)[0]
    assert sorted(seen + ranks_of(World("cpu", 2)).run(work, state)[0][0]) == list(range(41))


@each_kind
@pytest.mark.parametrize("shard", [False, True])
def test_a_stream_may_refill_its_batch(ranks, shard):
    def work(_):
        return [{field[0].item() for field in batch.values()} for batch in devshim.loader(Refilled(), shard=shard)]

    assert ranks.run(work) == [[{0}, {1}, {2}]] * ranks.size


@on("xla1 cuda1")
def test_lazy_views_are_uploaded_by_value(ranks):
    batch = [torch.tensor([1 + 2j]).conj(), torch.arange(2).expand(2, 2)]
    (uploaded,) = ranks.run(lambda _: [[field.cpu().tolist() for field in each] for each in devshim.loader([batch])])
    assert uploaded == [[[1 - 2j], [[0, 1], [0, 1]]]]


@on("cpu2")
def test_ranks_with_data_of_their_own_resume_their_own_order(ranks, tmp_path):
    def work(_, is_only_rank_0s):
        first, second = (devshim.loader(DataLoader(range(20), 4, shuffle=True), shard=False) for _ in range(2))
        seen = samples(itertools.islice(trained(first), 2))
        devshim.save({"data": first.state_dict() if is_only_rank_0s else first}, tmp_path / "run.pt")
        devshim.load(tmp_path / "run.pt", into={"data": second})
        return sorted(seen + samples(trained(second)))

    assert ranks.run(work, False) == [list(range(20))] * 2
    assert "Pass the loader itself" in ranks.errors(devshim.CheckpointError, work, True)


@on("cpu2")
def test_a_subset_by_name(ranks):
    def work(rank, names):
        data = DataLoader(td.Subset({"a": 1, "b": 2, "c": 3}, list(names[rank])), 2)
        return samples(devshim.loader(data))

    assert ranks.run(work, ["ca", "ca"]) == [[3], [1]]
    assert "['c', 'b']" in ranks.errors(devshim.MismatchError, work, ["ca", "cb"])
