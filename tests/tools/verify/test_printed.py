"""Which differences between two printed lines count."""

import pytest

from devshim._tools.verify.printed import Line, NumberComparison


def differs(alone, on_three, in_control=None):
    actual, expected, control = ([Line("train.py:9", 1, text or "")] for text in (on_three, alone, in_control))
    return bool(NumberComparison(actual, expected, control, tolerance=2e-5, nprocs=3).mismatches)


@pytest.mark.parametrize(
    ("alone", "on_three"),
    [
        ("loss 0.1234", "loss 0.1235"),
        ("loss 0.12345678", "loss 0.12345699"),
        ("loss 1.23e-04", "loss 1.24e-04"),
        ("loss nan", "loss nan"),
        ("loss 0.5 in 1.2s", "loss 0.5 in 13.9s"),
        ("time: 3.1, loss 0.5", "time: 7.7, loss 0.5"),
        ("| ms/batch  5.12 | loss 0.5", "| ms/batch 15.80 | loss 0.5"),
        ("epoch_time=3.1", "epoch_time=4.5"),
        ("1,200 tokens/sec", "900 tokens/sec"),
        ("[2026-01-02 10:11:12,345] done", "[2026-01-03 10:12:59,001] done"),
        ("saved in runs/Dec27_06-46-26_vm.", "saved in runs/Dec27_06-47-55_vm."),
        ("saved in out/run-1234", "saved in out/run-1299"),
        ("run 20260102-101112", "run 20260102-101259"),
        ("peak 120 MiB", "peak 340 MiB"),
        ("running on 1", "running on 3"),
        ("[rank 0] loss 0.5", "[rank 0] loss 0.7"),
        ("torch.Size([16, 6])", "torch.Size([6, 6])"),
    ],
)
def test_rounding_times_and_facts_about_the_machine_do_not_count(alone, on_three):
    assert not differs(alone, on_three)


@pytest.mark.parametrize(
    ("alone", "on_three"),
    [
        ("loss 0.1234", "loss 0.1237"),
        ("accuracy: 97/100", "accuracy: 96/100"),
        ("loss 0.5", "loss nan"),
        ("took 1.2 s, loss 0.51", "took 3.4 s, loss 0.62"),
        ("time 1.2 loss 0.51", "time 3.4 loss 0.62"),
        ("loss  9.51", "loss 10.62"),
        ("loss 0.51 mse 0.2", "loss 0.62 mse 0.2"),
        ("tensor(0.51, grad_fn=<MeanBackward0>)", "tensor(0.62, device='xla:0')"),
        ("{'loss': 0.51, 'seen': 1,024}", "{'loss': 0.51, 'seen': 342}"),
        ("acc/top1=0.51", "acc/top1=0.62"),
        ("the model's loss 0.51", "the model's loss 0.62"),
        ("samples 64", "samples 22"),
    ],
)
def test_a_metric_counts(alone, on_three):
    assert differs(alone, on_three)


def test_a_number_without_a_label_is_a_time_if_a_slower_run_changes_it():
    assert differs("[0.02]", "[0.31]", in_control="[0.02]")
    assert not differs("[0.02]", "[0.31]", in_control="[0.40]")
    assert not differs("[0.00]", "[0.31]", in_control="[0.04]")


def test_before_training_a_count_may_be_a_shares_size_but_a_loss_is_compared():
    def mismatches(alone, on_three):
        return NumberComparison([Line("a", 0, on_three)], [Line("a", 0, alone)], [], 2e-5, 3).mismatches

    assert not mismatches("batch: (16, 4)", "batch: (6, 4)")
    assert mismatches("loss 2.31", "loss 2.35")
