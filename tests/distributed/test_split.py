import collections

import numpy as np
import pytest
import torch

import devshim

from support.worlds import each_kind, on

Pair = collections.namedtuple("Pair", "x y")


@each_kind
def test_gather_undoes_it(ranks):
    def work(_):
        whole = {"pair": Pair(devshim.to_device(torch.arange(14).view(7, 2)), np.arange(7)), "names": list("abcdefg")}
        share = devshim.split(whole)
        assert share["pair"].x.device == devshim.device()
        gathered = devshim.gather(share)
        assert torch.equal(gathered["pair"].x.cpu(), whole["pair"].x.cpu())
        assert (gathered["pair"].y.tolist(), gathered["names"]) == (list(range(7)), whole["names"])
        return share["pair"].y.tolist()

    assert ranks.run(work) == [part.tolist() for part in np.array_split(np.arange(7), ranks.size)]


@on("cpu3")
@pytest.mark.parametrize("dim", [1, -1])
def test_another_dimension_and_empty_shares(ranks, dim):
    whole = torch.arange(6).view(3, 2)
    shares = ranks.run(lambda _: devshim.split((whole, torch.tensor(5), None), dim))
    assert [share.tolist() for share, _, _ in shares] == [part.tolist() for part in whole.tensor_split(3, dim)]
    assert all(scalar == 5 and nothing is None for _, scalar, nothing in shares)


@on("cpu2")
def test_a_list_is_shared_out_and_its_samples_stay_whole(ranks):
    images = [torch.zeros(2, size) for size in (1, 2, 3)]
    targets = [{"boxes": torch.zeros(size, 4)} for size in (4, 5, 6)]
    (first_images, first_targets), (last_images, last_targets) = ranks.run(lambda _: devshim.split((images, targets)))
    torch.testing.assert_close((first_images, first_targets), (images[:2], targets[:2]))
    torch.testing.assert_close((last_images, last_targets), (images[2:], targets[2:]))


@on("cpu2")
def test_it_is_whole_inside_solo_and_waits_for_nobody(ranks):
    def work(rank):
        with devshim.solo():
            return devshim.split([1, 2, 3]) if rank == 0 else None

    assert ranks.run(work) == [[1, 2, 3], None]


@on("cpu2 xla2 cuda2")
def test_batches_that_differ_are_refused(ranks):
    def work(_):
        devshim.seed(0)
        devshim.split(torch.arange(8))
        devshim.split({"order": devshim.to_device(torch.randperm(8))})

    assert "value['order'] differs" in ranks.errors(devshim.MismatchError, work)


@pytest.mark.parametrize(
    ("value", "dim", "words"),
    [
        ((torch.zeros(3), torch.zeros(4)), 0, r"lengths.*3.*4"),
        ((torch.zeros(3, 2), torch.zeros(3)), 1, r"shape \(3,\)"),
        (5, 0, "one entry a sample"),
    ],
)
def test_refusals(value, dim, words):
    with pytest.raises(ValueError, match=words):
        devshim.split(value, dim)
