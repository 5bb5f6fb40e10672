"""examples/finetune.py learns and resumes. The model is a tiny GPT-2 with distilgpt2's tokenizer."""

import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

import devshim
from devshim.testing import max_compiles

from .model_support import LANGUAGE_MODEL, QuickWorld, assert_same_training, on_two_ranks

pytestmark = pytest.mark.models

EXAMPLE = Path(__file__).parents[3] / "examples" / "finetune.py"
LINES = [" ".join(["one", "two", "three", "four"][: 1 + line % 4]) for line in range(12)]


class Killed(Exception):
    pass


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(LANGUAGE_MODEL).save_pretrained(folder)
    return folder


def unbroken_and_resumed(rank, model, folder):
    example, save = runpy.run_path(str(EXAMPLE)), devshim.save

    def train(name, lines):
        flags = f"text --epochs 2 --batch-size 4 --save-every 0 --model {model} --checkpoint {folder / name}"
        example["train"](rank, lines, example["parse"](flags.split()))

    def save_then_die(state, path, **options):
        save(state, path, **options)
        if state["batches"].epoch == 1 and options:
            raise Killed

    train("unbroken.pt", LINES)
    with mock.patch.object(devshim, "save", save_then_die), pytest.raises(Killed):
        train("resumed.pt", LINES)
    steps_at_kill = int(devshim.load(folder / "resumed.pt")["optimizer"]["state"][0]["step"])
    train("resumed.pt", LINES)
    with max_compiles(0):  # other lengths, in the same bucket
        train("longer.pt", ["a b c d e f"] * 12)
    return steps_at_kill


@on_two_ranks
def test_a_run_killed_in_mid_epoch_resumes_bit_for_bit(ranks, tiny_model, tmp_path):
    assert ranks.run(unbroken_and_resumed, tiny_model, tmp_path) == [4, 4]
    unbroken, resumed = (torch.load(tmp_path / name, weights_only=True) for name in ("unbroken.pt", "resumed.pt"))
    assert resumed["optimizer"]["state"][0]["step"] == 6
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


@pytest.mark.parametrize("world", [QuickWorld("cpu", 3), QuickWorld("xla", 2)], ids=["cpu3", "xla2"])
def test_several_ranks_give_one_ranks_weights(ranks, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    for part in (model, AutoTokenizer.from_pretrained(tiny_model)):
        part.save_pretrained(tmp_path / "model")

    def train(rank, name):
        example = runpy.run_path(str(EXAMPLE))
        flags = f"text --full-precision --lr 0.01 --batch-size 5 --model {tmp_path / 'model'}"
        flags += f" --checkpoint {tmp_path / name}"
        example["train"](rank, LINES + LINES[:3], example["parse"](flags.split()))

    QuickWorld("cpu", 1).spawn(train, "one.pt")
    ranks.run(train, "several.pt")
    one, several = (torch.load(tmp_path / name)["model"] for name in ("one.pt", "several.pt"))
    assert_same_training(model.state_dict(), one, several, share=1e-2)


def test_the_script_lowers_the_loss(tiny_model, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text, checkpoint = tmp_path / "text.txt", tmp_path / "run.pt"
    text.write_text("\n".join(LINES))
    flags = ["--backend", "cpu", "--epochs", 5, "--lr", 0.1, "--model", tiny_model, "--checkpoint", checkpoint]
    monkeypatch.setattr("sys.argv", [str(word) for word in (EXAMPLE, text, *flags)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    model = AutoModelForCausalLM.from_pretrained(tiny_model, use_kernels=False)
    ids = AutoTokenizer.from_pretrained(tiny_model)(LINES[3], return_tensors="pt")["input_ids"]
    before = model(ids, labels=ids).loss
    model.load_state_dict(torch.load(checkpoint, weights_only=True)["model"])
    assert model(ids, labels=ids).loss < 0.7 * before
