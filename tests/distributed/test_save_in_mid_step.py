"""A save between a backward pass and the optimizer's step waits for that step, or is refused."""

import copy
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import devshim

from support.worlds import World, on

DATA = torch.linspace(-1, 1, 48 * 3).view(48, 3)


def new_model():
    model = nn.Linear(3, 1)
    nn.init.constant_(model.weight, 0.5)
    nn.init.zeros_(model.bias)
    return model


def plain_weights():
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for step, x in enumerate(DATA.split(4), 1):
        model(x).square().mean().backward()
        if step % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.detach()


def accumulate(rank, path, after_batch, style="devshim"):
    """Take 3 steps of 4 micro-batches each, from `path` if it exists."""
    model = devshim.replicate(new_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = devshim.loader(DataLoader(DATA, 4))
    state = {"model": model, "optimizer": optimizer, "batches": batches}
    devshim.load(path, into=state, missing_ok=True)
    for x in batches:
        if style == "zeroes first" and batches.step % 4 == 0:
            optimizer.zero_grad()
        loss = model(x).square().mean()
        devshim.backward(loss) if style == "devshim" else loss.backward()
        if batches.step % 4 == 3:
            if style != "devshim":
                devshim.reduce_gradients(model)
            optimizer.step()
            if style != "zeroes first":
                optimizer.zero_grad(set_to_none=style != "keeps zeros")
        after_batch(state, batches.step + 1)
    return model.weight.detach().cpu()


@on("cpu1 cpu2 xla2 cuda2")
@pytest.mark.parametrize("style", ["devshim", "keeps zeros", "zeroes first"])
def test_a_timed_write_waits_for_the_step(ranks, tmp_path, style):
    def work(rank):
        written = []

        def save(state, number):
            if number <= 7 and devshim.save(state, tmp_path / "run.pt", every=0):
                written.append(number)

        accumulate(rank, tmp_path / "run.pt", save, style)
        return written, accumulate(rank, tmp_path / "run.pt", lambda *_: None, style)

    for written, resumed in ranks.run(work):
        assert written == [4]
        torch.testing.assert_close(resumed, plain_weights())


def test_a_signal_in_the_third_of_four_micro_batches(tmp_path):
    def save(state, number):
        if number == 3 and devshim.rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        devshim.save(state, tmp_path / "run.pt", every=1000, on_signal=True)

    with pytest.raises(SystemExit, match="143"):
        World("cpu", 2).spawn(accumulate, tmp_path / "run.pt", save)
    torch.testing.assert_close(World("cpu", 2).spawn(accumulate, tmp_path / "run.pt", save), [plain_weights()] * 2)


@on("cpu1 cpu2")
@pytest.mark.parametrize("style", ["devshim", "zeroes first"])
@pytest.mark.parametrize("keys", [("model", "optimizer"), ("model", "batches")])
def test_any_other_write_is_refused_and_nothing_is_lost(ranks, tmp_path, style, keys):
    def save(state, number):
        if number in (4, 6):
            devshim.save(state["model"], tmp_path / "best.pt")
            devshim.save({key: state[key] for key in keys} | {"number": number}, tmp_path / "run.pt")

    message = ranks.errors(devshim.CheckpointError, accumulate, tmp_path / "none.pt", save, style)
    assert "after optimizer.step()" in message and "run.pt.mid-step" in message
    assert [torch.load(tmp_path / name)["number"] for name in ("run.pt", "run.pt.mid-step")] == [4, 6]
    assert not (tmp_path / "best.pt.mid-step").exists()


@on("cpu1")
@pytest.mark.parametrize(("period", "offset", "expected"), [(3, 0, [12]), (4, 2, None)])
def test_calls_that_never_fall_at_a_steps_end_are_refused(ranks, tmp_path, period, offset, expected):
    def work(rank):
        written = []

        def save(state, number):
            if number % period == offset and devshim.save({"model": state["model"]}, tmp_path / "run.pt", every=0):
                written.append(number)

        accumulate(rank, tmp_path / "none.pt", save)
        return written

    if expected is None:
        assert "after optimizer.step()" in ranks.errors(devshim.CheckpointError, work)
    else:
        assert ranks.run(work) == [expected]


@pytest.mark.parametrize("backward", [torch.Tensor.backward, devshim.backward])
def test_gradients_that_no_step_will_use_are_no_fault(tmp_path, backward):
    generator = nn.Linear(3, 3)
    critic = new_model()
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    scaler = torch.amp.GradScaler("cpu")
    for overflow in (1.0, float("inf"), 1.0):
        for optimizer in optimizers:  # The generator's loss also leaves gradients in the critic.
            optimizer.zero_grad()
            backward(scaler.scale(critic(generator(DATA)).mean() * overflow))
            scaler.step(optimizer)
        scaler.update()
        assert devshim.save([critic, generator, *optimizers], tmp_path / "run.pt")


@pytest.mark.parametrize("backward", [torch.Tensor.backward, devshim.backward])
def test_a_compiled_step_counts_as_a_step(tmp_path, backward):
    model = new_model()
    before = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    devshim.load(tmp_path / "run.pt", into=[model, optimizer], missing_ok=True)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(3):
        optimizer.zero_grad()
        backward(model(DATA).square().mean())
        step()
        assert devshim.save([model, optimizer], tmp_path / "run.pt")
    assert not torch.equal(model.weight, before.weight)
