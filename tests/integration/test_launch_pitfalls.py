"""What a script may hold or do that a launch must carry to the ranks, or explain."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import devshim

from support.worlds import World, on

CPU2 = World("cpu", 2)
NEWER_DTYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32]


def test_modules_of_a_class_of_their_own_and_operators_reach_the_ranks():
    cudnn, aten, add, overload = torch.backends.cudnn, torch.ops.aten, torch.ops.aten.add, torch.ops.aten.neg.default

    def work(_):
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = False
        one = torch.ones(())
        return cudnn.benchmark, torch.ops.aten.mul(add(one, one), aten.abs(overload(one))).item()

    assert CPU2.spawn(work) == [(True, 2.0)] * 2


def bytes_of(tensors):
    return [(tensor.dtype, tensor.contiguous().view(torch.uint8).tolist()) for tensor in tensors]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_newer_dtypes_travel():
    def work(rank, tensors):
        module = nn.Linear(1, 1)
        for index, tensor in enumerate(tensors):
            module.register_buffer(f"buffer{index}", tensor.clone() if rank == 0 else torch.empty_like(tensor))
        devshim.replicate(module)
        return tensors, devshim.broadcast(tensors if rank == 0 else None), list(module.buffers())

    tensors = [torch.arange(48, dtype=torch.uint8).view(dtype)[1::2] for dtype in NEWER_DTYPES]
    tensors.append(torch.arange(1 << 20).to(torch.uint16))
    tensors[0].note = "kept"
    for copies in CPU2.spawn(work, tensors):
        assert [bytes_of(copy) for copy in copies] == [bytes_of(tensors)] * 3 and copies[0][0].note == "kept"


def test_a_share_of_one_sample_in_batch_normalisation_names_the_cures():
    def work(_):
        model = devshim.replicate(nn.BatchNorm1d(2), sync_batchnorm=False)
        for x in devshim.loader(DataLoader(torch.ones(67, 2), 32)):
            model(x)

    with pytest.raises(ValueError, match=r"(?s)^Expected more than 1.*split over the ranks.*sync_batchnorm.*drop_last"):
        CPU2.spawn(work)


def test_a_variable_that_an_empty_resumed_pass_left_unset_is_explained(tmp_path):
    def work(_):
        batches = devshim.loader(DataLoader(torch.ones(4), 2))
        devshim.load(tmp_path / "run.pt", into=batches, missing_ok=True)
        for x in batches:
            loss = x.sum()
            devshim.save(batches, tmp_path / "run.pt")
        return loss

    CPU2.spawn(work)
    with pytest.raises(UnboundLocalError, match=r"(?s)'loss'.*give it a value before that loop"):
        CPU2.spawn(work)


def test_a_second_process_group_is_explained():
    with pytest.raises(ValueError, match="Remove the call of init_process_group"):
        CPU2.spawn(lambda _: torch.distributed.init_process_group("gloo"))


@on("xla1")
@pytest.mark.parametrize(
    ("use", "cure"),
    [
        (
            lambda model, x: (model(x).sum().backward(), torch.optim.Adam(model.parameters(), fused=True).step()),
            "Leave fused=True out",
        ),
        (lambda model, x: torch.Generator(x.device), "generator on the CPU"),
    ],
    ids=["fused", "generator"],
)
def test_xlas_errors_gain_the_cure(world, use, cure):
    with pytest.raises(RuntimeError) as caught:
        world.spawn(lambda _: use(devshim.replicate(nn.Linear(2, 2)), devshim.to_device(torch.ones(3, 2))))
    assert cure in str(caught.value)


@on("xla1 cuda1")
def test_training_a_model_from_outside_the_function_on_the_cpu_warns(world):
    left, moved = nn.Linear(2, 1), nn.Linear(2, 1)

    def warnings_of_a_step(model):
        model(torch.ones(2, device=model.weight.device)).sum().backward()
        with warnings.catch_warnings(record=True) as caught:
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [str(each.message) for each in caught]

    def work(_):
        return [warnings_of_a_step(model) for model in (devshim.to_device(moved), nn.Linear(2, 1), left)]

    [[for_moved, for_own, [for_left]]] = world.spawn(work)
    assert for_moved == for_own == [] and f"`devshim run --backend {world.backend} script.py`" in for_left
