import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import devshim

from support.resumable import EPOCHS, train
from support.worlds import World, on, worlds


def assert_same_run(results, expected):
    for (weights, counts, _), (expected_weights, expected_counts, _) in zip(results, expected, strict=True):
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
        assert counts == expected_counts and counts[0] == EPOCHS


@on("cpu1 cpu2 xla2 cuda1")
@pytest.mark.parametrize(
    ("workers", "save_at", "every"),
    [(0, 5, None), (2, 6, None), (0, 8, None), (2, None, 1e-9)],
    ids=["first batch", "middle batch", "last batch", "every"],
)
def test_a_killed_run_ends_bit_for_bit_equal(world, ranks, tmp_path, workers, save_at, every):
    unbroken = ranks.run(train, tmp_path / "never.pt")
    with pytest.raises(devshim.RankError, match="SIGKILL"):
        world.spawn(train, tmp_path / "run.pt", workers, save_at, 9, every)
    resumed = ranks.run(train, tmp_path / "run.pt", workers, save_at, None, every)
    assert resumed[0][2] == (save_at or 9)
    assert_same_run(resumed, unbroken)


@on("cpu2 cuda2")
def test_a_save_at_any_step_changes_nothing_and_resumes(ranks, tmp_path):
    unbroken = ranks.run(train, tmp_path / "never.pt")
    for step in range(1, 13):
        for began in (0, step):
            results = ranks.run(train, tmp_path / f"{step}.pt", 0, step)
            assert results[0][2] == began
            assert_same_run(results, unbroken)


def count_samples(rank, path, stop):
    """Plain SGD on a sum, so the weight of sample i says how often it was trained on."""
    rng = devshim.seed(0)
    model = devshim.replicate(torch.nn.Embedding.from_pretrained(torch.zeros(23, 1), freeze=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    batches = devshim.loader(DataLoader(range(23), 6, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load(path, into=state, missing_ok=True)
    for ids in itertools.islice((ids for _ in range(batches.epoch, 2) for ids in batches), stop):
        optimizer.zero_grad()
        (-model(ids).sum()).backward()
        devshim.reduce_gradients(model, "sum")
        optimizer.step()
    devshim.save(state, path)
    return model.weight.flatten().tolist()


@pytest.mark.parametrize("other", worlds("cpu1 cpu2 xla1 xla2 threads4 cuda1"))
def test_a_checkpoint_carries_on_in_another_world_and_back(ranks_of, tmp_path, other):
    for world, stop, total in [(World("cpu", 3), 2, 12), (other, 3, 29), (World("cpu", 3), None, 46)]:
        counts = ranks_of(world).run(count_samples, tmp_path / "run.pt", stop)[0]
        assert sum(counts) == total
    assert counts == [2] * 23
