import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devshim
from devshim._ops.mark_step import RecompileTracker
from devshim._runtime import context, current_context

from support.devices import XLA, device_fixture, here, on  # noqa: F401

pytestmark = on(XLA)


class Tagger(nn.Module):
    """Each test takes its own width, so that no graph is in the cache already."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(10, width)

    def forward(self, input_ids):
        return self.embed(input_ids)


def counter(name):
    import torch_xla.debug.metrics

    return torch_xla.debug.metrics.counter_value(name) or 0


def run(width, lengths, loss_of=lambda scores, step: scores.mean(), end=devshim.mark_step):
    model = devshim.to_device(Tagger(width))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, length in enumerate(lengths):
        optimizer.zero_grad()
        ids = devshim.to_device(torch.ones(2, length, dtype=torch.int64))
        loss_of(model(input_ids=ids + 1), step).backward()
        optimizer.step()
        end()


def test_a_changing_length_is_named_with_its_cure(device):
    with devshim.check() as report:
        run(11, range(5, 15))
    [finding] = report.findings
    assert "Tagger's input_ids" in finding and "(2, 5) -> (2, 6)" in finding and "pad=" in finding
    assert (report.steps, report.compiles) == (10, 10)


def test_the_checks_own_reads_are_not_counted(device):
    before = counter("UncachedCompile")
    run(12, [16] * 10)
    unchecked = counter("UncachedCompile") - before
    with devshim.check() as report:
        run(13, [16] * 10)
    assert (report.findings, report.syncs, report.fallbacks, report.compiles) == ([], {}, {}, unchecked)


@pytest.mark.parametrize(
    ("width", "loss_of", "words"),
    [
        (14, lambda scores, step: (scores * (step + 2) / (step + 0.5)).roll(step, 1).mean(), "number in roll()"),
        (15, lambda scores, step: (scores.abs() ** (2.5 + step)).mean(), "2.5 -> 3.5 -> 4.5"),
        (16, lambda scores, step: scores[:, step].mean(), "number in __getitem__()"),
    ],
)
def test_a_baked_number_is_named(device, width, loss_of, words):
    with devshim.check() as report:
        run(width, [16] * 8, loss_of)
    [finding] = report.findings
    assert words in finding and __file__ in finding and "baked" in finding


def test_a_changing_shape_is_named_without_a_module(device):
    with devshim.check() as report:
        for length in range(5, 15):
            total = torch.ones(17, length).to(device).sum()
            devshim.mark_step()
    [finding] = report.findings
    assert "(17, 5) -> (17, 6)" in finding and here(-3) in finding and total.item() == 17 * 14


def test_a_fallback_is_named_with_its_line(device):
    with devshim.check() as report:
        run(18, [4] * 3, lambda scores, _: scores.mean() * scores.detach().nonzero().sum())
    [finding] = report.findings
    assert report.fallbacks == {"aten::nonzero": 3} and f"aten::nonzero at {here(-2)}" in finding


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, bool, str, "{:.2f}".format])
def test_a_read_in_mid_step_is_named_with_its_line(device, read):
    def loss_of(scores, _):
        read(scores.mean())
        return scores.mean()

    with devshim.check() as report:
        run(19, [4] * 3, loss_of)
    [finding] = report.findings
    assert report.syncs == {here(-6): 3} and report.fallbacks == {} and "after devshim.mark_step()" in finding


def test_a_graph_that_no_step_ends(device):
    import torch_xla

    with devshim.check() as endless:
        run(20, [4] * 4, end=lambda: None)
    with devshim.check() as ended_by_the_host:
        run(20, [4] * 12, end=torch_xla.sync)
    [finding] = endless.findings
    assert "4 backward passes" in finding and "devshim.mark_step()" in finding
    assert ended_by_the_host.findings == []


def test_an_operator_known_to_differ(device):
    with devshim.check() as training:
        run(21, [4], lambda scores, _: F.elu(scores).mean())
    with devshim.check() as on_the_host:
        F.elu(torch.ones(1, requires_grad=True))
    [finding] = training.findings
    assert "known to differ on xla" in finding and here(-4) in finding and on_the_host.findings == []


def test_steady_recompiling_warns_once_without_check(device, monkeypatch):
    monkeypatch.setattr(context, "_warned_topics", set())
    monkeypatch.setitem(current_context().states, RecompileTracker, RecompileTracker())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", devshim.DevshimWarning)
        run(22, [4, 5, 6, 7] * 6)
        assert caught == []
        run(22, range(8, 24))
    [warning] = caught
    assert "devshim.check()" in str(warning.message) and warning.filename == __file__


def test_padding_cures_the_recompiles_and_keeps_the_masked_loss(device):
    lengths = torch.randperm(200).remainder(196).add(5).tolist()
    batches = [{"ids": torch.randint(10, (2, n)), "labels": torch.randint(23, (2, n))} for n in lengths]

    def losses(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())
            loss.backward()
            optimizer.step()
            devshim.mark_step()
            yield loss.item()

    model = Tagger(23)
    unpadded = list(losses(copy.deepcopy(model), batches))
    padded, before = devshim.loader(batches, pad={"ids": 0, "labels": -100}), counter("UncachedCompile")
    assert list(losses(devshim.to_device(model), padded)) == pytest.approx(unpadded, rel=1e-5)
    assert counter("UncachedCompile") - before <= 16
    with devshim.check() as report:
        list(losses(model, itertools.islice(padded, 30)))
    assert report.findings == []
