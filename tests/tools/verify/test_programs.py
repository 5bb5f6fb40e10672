"""`verify` says nothing about correct programs, and names each fault. benchmarks/verify_table.py runs more cases."""

import re

import pytest
import torch

import devshim

from . import programs
from .cases import CORRECT, CORRECT_IN_SUITE, FAULTY, FAULTY_IN_SUITE, verify_case

pytestmark = pytest.mark.needs("numpy")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", CORRECT_IN_SUITE)
def test_a_correct_program_has_no_finding(name):
    report = verify_case(CORRECT[name], steps=6, nprocs=CORRECT_IN_SUITE[name])
    assert report.findings == []
    assert report.ok
    assert any(re.match("On 2 cpu ranks: 6 steps", sentence) for sentence in report.compared)
    was_resumed = any(sentence.startswith("Resumed") for sentence in report.compared)
    assert was_resumed == (name == "results")


@pytest.mark.parametrize("name", FAULTY_IN_SUITE)
def test_a_fault_has_one_finding_with_its_cause(name):
    case, pattern = FAULTY[name]
    report = verify_case(case, steps=6, nprocs=FAULTY_IN_SUITE[name])
    assert not report.ok
    [finding] = report.findings
    assert re.search(pattern, finding)


def test_a_hang_is_a_finding_with_its_line():
    report = devshim.verify(programs.classifier, ("hang",), steps=4, nprocs=2, backends=["cpu"], timeout=3)
    [finding] = report.findings
    assert re.search(r"After step 3 on 2 cpu ranks, the program hangs.*ranks 0, 1 at \S*programs.py:\d+", finding)


def test_the_report_is_printed_and_the_caller_is_left_alone(capfd):
    state = torch.get_rng_state()
    report = devshim.verify(programs.by_hand, steps=2, nprocs=2, backends=["CPU"])
    output, progress = capfd.readouterr()
    assert output == f"{report}\n"
    assert all(line.startswith("devshim verify: run ") for line in progress.splitlines())
    assert any("hand-written" in sentence for sentence in report.not_compared)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.xla
def test_a_program_with_noise_agrees_on_xla():
    report = devshim.verify(programs.noisy, steps=3, nprocs=2)
    assert report.findings == []
    assert "On 2 xla ranks: 3 steps, 3 printed numbers and 0 files." in report.compared


@pytest.mark.xla
@pytest.mark.parametrize(
    ("program", "cause"),
    [(programs.with_elu, "an operator gives another answer on xla"), (programs.moved_late, "may make new parameters")],
)
def test_a_fault_that_only_xla_has_is_found(program, cause):
    [finding] = devshim.verify(program, steps=1, nprocs=1, backends=["xla"]).findings
    assert re.search(f"Step 1 on 1 xla rank .*{cause}", finding)


def test_an_epoch_that_is_cut_keeps_its_short_last_batch():
    """Three ranks get equal shares of 18 samples, but not of the last 10."""
    [finding] = devshim.verify(programs.arithmetic, ("short last batch",), steps=4, nprocs=3, backends="cpu").findings
    assert "after step 2," in finding and "wrong weights" in finding


def test_a_sum_in_every_fourth_step_is_not_taken_for_rounding():
    case, pattern = FAULTY["an occasional sum"]
    [finding] = verify_case(case, steps=12, nprocs=2).findings
    assert re.search(pattern, finding)


def test_a_metric_that_looks_like_a_time_is_listed():
    report = devshim.verify(programs.arithmetic, ("metric with a unit",), steps=2, nprocs=2, backends="cpu")
    assert any(re.search('in "error .* m" differs, but looks like a time', each) for each in report.not_compared)
