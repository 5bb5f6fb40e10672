"""examples/finetune_sharded.py trains the real distilgpt2, stops at a signal, and carries on with another backend."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .model_support import LANGUAGE_MODEL

pytestmark = pytest.mark.models

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune_sharded.py"
LINE = "Sharded models share their weights."


def start(tmp_path, backend):
    flags = f"--backend {backend} --nprocs 2 --batch-size 3 --length 8 --lr 2e-4"
    command = [sys.executable, EXAMPLE, tmp_path / "text.txt", "--folder", tmp_path, *flags.split()]
    environment = os.environ | {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


@pytest.mark.timeout(900)
def test_it_learns_and_resumes_after_a_signal(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    (tmp_path / "text.txt").write_text(f"{LINE}\n" * 12)
    with start(tmp_path, "cpu") as first:
        assert any("step 0" in line for line in first.stdout)
        first.send_signal(signal.SIGTERM)
        first.stdout.read()
    assert first.returncode == 143
    steps_done = int(torch.load(tmp_path / "run.pt", mmap=True)["optimizer"]["state"][0]["step"])
    assert 0 < steps_done < 4

    with start(tmp_path, "xla") as second:
        printed_steps = re.findall(r"step (\d)", second.stdout.read())
    assert second.returncode == 0
    assert list(map(int, printed_steps)) == list(range(steps_done, 4))

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, use_kernels=False)
    ids = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)(LINE, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        pretrained_loss = model(ids, labels=ids).loss
        model.load_state_dict(torch.load(tmp_path / "run.pt", mmap=True)["model"])
        assert model(ids, labels=ids).loss < 0.5 * pretrained_loss
