"""Mistakes with streams and pinned memory, which a GPU punishes only sometimes, fail every time."""

import pytest
import torch
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.cuda, pytest.mark.simulated]


@pytest.fixture(params=[torch.cuda.Stream, lambda: torch.Stream("cuda")], ids=["torch.cuda.Stream", "torch.Stream"])
def side(request):
    return request.param()


def upload_on(stream):
    with stream:
        return torch.ones(2).pin_memory().to("cuda", non_blocking=True)


def test_reading_needs_wait_event(side):
    batch = upload_on(side)
    with pytest.raises(RuntimeError, match="uses a tensor without waiting"):
        batch.sum()
    torch.cuda.current_stream().wait_event(side.record_event())
    assert batch.sum() == 2


def test_an_event_covers_only_what_came_before_it(side):
    too_early = side.record_event()
    batch = upload_on(side)
    torch.cuda.current_stream().wait_event(too_early)
    with pytest.raises(RuntimeError, match="without waiting"):
        batch.sum()
    side.synchronize()
    assert batch.sum() == 2


def test_overwriting_needs_a_wait_for_the_reader(side):
    ones = torch.ones(2, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with side:
        ones.sum()
    with pytest.raises(RuntimeError, match="overwrites a tensor without waiting"):
        ones.zero_()
    torch.cuda.current_stream().wait_stream(side)
    ones.zero_()


def use_a_batch_from(side, record):
    batch = upload_on(side)
    torch.cuda.current_stream().wait_stream(side)
    if record:
        batch.record_stream(torch.cuda.current_stream())
    batch.sum()


def test_freeing_needs_record_stream(side):
    use_a_batch_from(side, record=False)
    with pytest.raises(RuntimeError, match="record_stream"):
        upload_on(side)
    use_a_batch_from(side, record=True)
    upload_on(side)


def test_a_wait_can_replace_record_stream(side):
    use_a_batch_from(side, record=False)
    side.wait_stream(torch.cuda.current_stream())
    upload_on(side)


@pytest.mark.parametrize(("waits", "expected"), [(False, [2, 2, 2]), (True, [0, 1, 2])])
def test_refilling_a_pinned_buffer_needs_a_wait(waits, expected):
    buffer = torch.empty(1, pin_memory=True)
    batches = []
    for step in range(3):
        batches.append(buffer.fill_(step).to("cuda", non_blocking=True))
        if waits:
            torch.cuda.current_stream().synchronize()
    assert torch.cat(batches).tolist() == expected


def test_waiting_for_another_stream_does_not_land_a_copy(side):
    buffer = torch.zeros(1, pin_memory=True)
    with side:
        batch = buffer.to("cuda", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    buffer.fill_(1)
    side.synchronize()
    assert batch.item() == 1


def test_reading_a_non_blocking_download_needs_a_wait():
    ones = torch.ones(1, device="cuda")
    downloaded = ones.to("cpu", non_blocking=True)
    ones.zero_()
    assert downloaded.isnan()
    torch.cuda.synchronize()
    assert downloaded == 1


def test_a_stream_keeps_its_copies_in_order():
    downloaded = torch.ones(1, device="cuda").to("cpu", non_blocking=True)
    assert downloaded.to("cuda", non_blocking=True).item() == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_pins(workers):
    batches = list(DataLoader(range(4), batch_size=2, pin_memory=True, num_workers=workers))
    assert all(batch.is_pinned() for batch in batches)
    assert not torch.cat(batches).is_pinned()
