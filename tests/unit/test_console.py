import io
import threading

import pytest
import torch

import devshim
from devshim._ops import progress_bar
from devshim._runtime import current_context


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """The time that tqdm and the throttle see, so that hours pass at once."""
    clock = Clock()
    monkeypatch.setattr(progress_bar, "monotonic", clock)
    monkeypatch.setattr("tqdm.std.time", clock)
    monkeypatch.setitem(current_context().states, progress_bar.Throttles, progress_bar.Throttles())
    return clock


@pytest.mark.parametrize("epochs", [1, 40, 2000])
@pytest.mark.parametrize("hours", [0.01, 12])
def test_a_long_run_leaves_a_small_log(clock, epochs, hours):
    log, steps = io.StringIO(), 100_000 // epochs
    for epoch in range(epochs):
        bar = devshim.progress(range(steps), desc=f"epoch {epoch}", file=log)
        for _ in bar:
            clock.now += hours * 3600 / 100_000
            bar.set_postfix(loss=0.25)
    assert len(log.getvalue().encode()) < 20_000
    assert log.getvalue().count("\r") > 20
    assert all(f"epoch {epoch}: 100%" in log.getvalue() for epoch in range(min(epochs, 50)))


def test_a_terminal_is_redrawn_often(clock):
    terminal = Terminal()
    for _ in devshim.progress(range(500), file=terminal):
        clock.now += 0.2
    assert terminal.getvalue().count("\r") >= 500


@pytest.mark.parametrize("stream", [io.StringIO, Terminal])
@pytest.mark.parametrize(
    "backend", ["cpu", pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def test_postfix_tensors_are_read_only_now_and_then(monkeypatch, clock, backend, stream):
    monkeypatch.setenv("DEVSHIM_BACKEND", backend)
    own = current_context().backend
    reads = []
    download = own.download
    monkeypatch.setattr(own, "download", lambda tensors: reads.append(len(tensors)) or download(tensors))
    output = stream()
    bar = devshim.progress(range(100), file=output, ncols=100, dynamic_ncols=False)
    for step in bar:
        clock.now += 0.05
        bar.set_postfix({"phase": "train"}, loss=devshim.to_device(torch.tensor(step)) / 4, lr=0.5)
        bar.set_description(f"step {step}")
        devshim.mark_step()
    assert 1 <= len(reads) <= 7  # five seconds, and the last line
    assert "phase=train, loss=24.8, lr=0.5" in output.getvalue().split("\r")[-1]


def test_print_does_not_share_a_line_with_the_bar(clock):
    log = io.StringIO()
    for step in devshim.progress(range(1000), file=log):
        devshim.print("step", step, sep="=", file=log)
    shown = [line.split("\r")[-1] for line in log.getvalue().split("\n")]
    assert shown[:1000] == [f"step={step}" for step in range(1000)]
    assert log.getvalue().count("\r") < 10


def test_a_bar_takes_any_iterable_and_starts_no_thread(capsys):
    threads = threading.active_count()
    assert list(devshim.progress(letter for letter in "abc")) == ["a", "b", "c"]
    with devshim.progress(total=4, unit="batch") as bar:
        bar.update(4)
        assert threading.active_count() == threads
    assert "4/4" in capsys.readouterr().err
