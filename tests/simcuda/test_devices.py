"""Device tensors are not the host's: the rules on mixing them, waiting for them and seeding them."""

import contextlib
import copy
import io
import pickle

import pytest
import torch

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("combine", [torch.add, torch.dot, lambda *tensors: torch.cat(tensors)])
def test_an_operator_refuses_mixed_devices(combine, other):
    ones = torch.ones(2, device="cuda:0")
    stranger = torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        combine(ones, stranger)
    assert combine(ones, stranger.to(ones.device)).device == ones.device


def test_scalars_and_subscripts_may_stay_on_the_host():
    values = torch.arange(3, device="cuda")
    assert (values + torch.tensor(1))[torch.tensor([2])].tolist() == [3]
    with pytest.raises(RuntimeError, match="same device"):
        torch.arange(3)[values]


def test_numpy_needs_a_copy_on_the_host():
    ones = torch.ones(2, device="cuda")
    with pytest.raises(TypeError, match="cuda:0"):
        ones.numpy()
    assert ones.cpu().numpy().tolist() == [1, 1]


def test_a_device_that_is_not_there_is_refused():
    count = torch.cuda.device_count()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"cuda:{count}")
    assert torch.ones(1, device=f"cuda:{count - 1}").item() == 1


def test_memory_that_was_never_written_is_nan():
    assert torch.empty(3, device="cuda").isnan().all()


def test_a_tensor_whose_storage_was_freed_is_refused():
    ones = torch.ones(4, device="cuda")
    ones.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        ones.fill_(2)
    ones.untyped_storage().resize_(16)
    assert ones.fill_(2).sum() == 8


def test_views_and_out_arguments_share_memory():
    table = torch.zeros(2, 3, device="cuda")
    table.t()[1].add_(1)
    result = torch.empty(0, device="cuda")
    assert torch.sum(table, 0, out=result) is result
    assert result.tolist() == [0, 2, 0]


def test_the_default_and_the_current_device_place_new_tensors():
    with torch.device("cuda"), torch.cuda.device(1):
        assert torch.nn.Linear(1, 1).weight.device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "duplicate", [saved_and_loaded, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_duplicate_keeps_its_device(duplicate):
    result = duplicate(torch.arange(4, device="cuda:1")[1:])
    assert result.device == torch.device("cuda:1")
    assert result.tolist() == [1, 2, 3]


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


WAITING_AND_NOT = {
    "item": (lambda x: x.sum().item(), lambda x: x.sum()),
    "mask": (lambda x: x[x > 0], lambda x: x[x.long()]),
    "assignment": (lambda x: x.index_put_([x > 0], x), lambda x: x.index_put_([x > 0], torch.tensor(1.0))),
    "shape": (lambda x: x.nonzero(), lambda x: x.where(x > 0, 0)),
    "download": (lambda x: x.cpu(), lambda x: x.to("cpu", non_blocking=True)),
    "upload": (lambda x: x.copy_(torch.ones(2)), lambda x: x.copy_(torch.ones(2), non_blocking=True)),
    "stream": (lambda _: torch.cuda.current_stream().synchronize(), lambda _: torch.cuda.current_stream().query()),
}


@pytest.mark.parametrize(("waiting", "not_waiting"), WAITING_AND_NOT.values(), ids=WAITING_AND_NOT)
def test_sync_debug_mode_catches_a_waiting_host(waiting, not_waiting):
    ones = torch.ones(2, device="cuda")
    with sync_debug_mode("error"):
        not_waiting(ones)
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            waiting(ones)


def test_sync_debug_mode_can_warn():
    with sync_debug_mode("warn"), pytest.warns(UserWarning, match="synchronizing CUDA operation"):
        torch.ones(1, device="cuda").item()


def test_a_device_draws_apart_from_the_host_and_other_devices():
    torch.manual_seed(0)
    host_state = torch.get_rng_state()
    drawn = torch.rand(8, device="cuda:0")
    torch.dropout(drawn, 0.5, train=True)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert drawn.tolist() != torch.rand(8).tolist()
    assert drawn.tolist() == torch.rand(8, device="cuda:1").tolist()


def test_only_the_devices_own_state_repeats_its_draws():
    host_state = torch.get_rng_state()
    device_state = torch.cuda.get_rng_state()
    drawn = torch.randperm(20, device="cuda")
    torch.set_rng_state(host_state)
    assert not torch.equal(torch.randperm(20, device="cuda"), drawn)
    torch.cuda.set_rng_state(device_state)
    assert torch.equal(torch.randperm(20, device="cuda"), drawn)


@pytest.mark.parametrize(("device", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_generator_serves_its_own_kind_of_device(device, other):
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, device=device, generator=torch.Generator(other))
    torch.rand(2, device=device, generator=torch.Generator(device))
