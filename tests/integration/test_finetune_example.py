"""examples/finetune.py against a plain loop on one device. The model is a tiny random Llama, made here."""

import contextlib
import io
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader

import devshim
from devshim.testing import max_compiles

from support.worlds import on, wait_until

pytestmark = pytest.mark.needs("transformers", "peft")

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
WORDS = ["one", "two", "three", "four", "five", "six"]
LINES = [" ".join(WORDS[start : start + 1 + length]) for length in range(6) for start in range(4)]
random.Random(0).shuffle(LINES)
TRAIN, VALIDATION = LINES[:19], LINES[19:]
FLAGS = "--epochs 2 --batch-size 5 --accumulate 2 --lr 0.05 --lora-rank 2 --prompt two --new-tokens 4"


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("llama")
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["</s>", *WORDS])}, "</s>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=7, num_key_value_heads=1, eos_token_id=0, initializer_range=0.5, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def plain(tiny_llama):
    """Each step is one large batch, with the model's own loss. Returns the losses, the text and the adapter."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

    def loss_and_tokens(lines):
        batch = tokenizer([line + "</s>" for line in lines], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(batch["input_ids"], labels=labels).loss, (labels[:, 1:] != -100).sum().item()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama, pad_token="</s>", padding_side="right")
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, use_kernels=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear"))
    adapter = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(adapter.values(), lr=0.05)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 4)
    batches = DataLoader(TRAIN, 10, shuffle=True, generator=torch.Generator().manual_seed(0))
    losses = []
    for _ in range(2):
        steps = []
        for lines in batches:
            loss, num_tokens = loss_and_tokens(lines)
            steps.append((loss.item() * num_tokens, num_tokens))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(adapter.values(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        total, num_tokens = map(sum, zip(*steps))
        losses += [total / num_tokens, loss_and_tokens(VALIDATION)[0].item()]
    prompt = tokenizer("two", return_tensors="pt")["input_ids"]
    text = tokenizer.decode(model.generate(input_ids=prompt, max_new_tokens=4)[0, 1:], skip_special_tokens=True)
    return losses, text, adapter


class Killed(Exception):
    pass


def run_example(rank, model, out, flags="", kill_at=None):
    """Returns what it printed."""
    example, save, calls = runpy.run_path(str(EXAMPLE)), devshim.save, []

    def save_then_die(*args, **options):
        calls.append(save(*args, **options))
        if len(calls) == kill_at:
            raise Killed

    options = example["parse"](f"text --model {model} --out {out} {FLAGS} {flags}".split())
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.suppress(Killed), mock.patch("devshim.save", save_then_die):
        example["train"](rank, TRAIN, VALIDATION, options)
    return printed.getvalue()


def losses_in(printed):
    return [float(number) for number in re.findall(r"loss ([\d.]+)", printed)]


def assert_is_the_plain_run(printed, out, plain):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    losses, text, adapter = plain
    assert losses_in(printed) == pytest.approx(losses, abs=2e-4)
    assert f"two -> {text}\n" in printed
    saved = torch.load(out / "checkpoint.pt")["adapter"]
    torch.testing.assert_close(saved, adapter, rtol=0, atol=1e-3)

    best = AutoModelForCausalLM.from_pretrained(out / "best", use_kernels=False)
    batch = AutoTokenizer.from_pretrained(out / "best")([line + "</s>" for line in VALIDATION], padding=True)
    ids, mask = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])
    assert best(ids, labels=ids.masked_fill(mask == 0, -100)).loss.item() == pytest.approx(min(losses[1::2]), abs=2e-4)


@on("cpu1 cpu2 cpu3 xla2 cuda2")
def test_a_run_that_is_killed_and_resumed_equals_the_plain_loop(ranks, tiny_llama, plain, tmp_path):
    flags = "--no-bfloat16 --save-every 0"
    assert ranks.run(run_example, tiny_llama, tmp_path, flags, 1)[0] == ""
    assert_is_the_plain_run(ranks.run(run_example, tiny_llama, tmp_path, flags)[0], tmp_path, plain)


@on("cpu2 spmd2 cuda2")
def test_sharded(ranks, tiny_llama, plain, tmp_path):
    printed = ranks.run(run_example, tiny_llama, tmp_path, "--no-bfloat16 --sharded")[0]
    assert_is_the_plain_run(printed, tmp_path, plain)


@on("cpu2 xla1 cuda2")
def test_in_bfloat16(ranks, tiny_llama, plain, tmp_path):
    printed = ranks.run(run_example, tiny_llama, tmp_path, "--bfloat16")[0]
    assert losses_in(printed) == pytest.approx(plain[0], rel=0.1)


@on("xla1")
def test_more_epochs_and_more_tokens_compile_no_more_graphs(ranks, tiny_llama, tmp_path):
    def work(rank):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        run_example(rank, tiny_llama, tmp_path / "first", "--epochs 3")
        with max_compiles(0):
            run_example(rank, tiny_llama, tmp_path / "second", "--epochs 4")
        model = devshim.to_device(AutoModelForCausalLM.from_pretrained(tiny_llama, use_kernels=False))
        tokenizer = AutoTokenizer.from_pretrained(tiny_llama, pad_token="</s>")
        with max_compiles(4):
            runpy.run_path(str(EXAMPLE))["generate"](model, tokenizer, "one two", 20)

    ranks.run(work)


@on("cpu2 xla1")
def test_save_pretrained_works_with_state_dict_and_otherwise_says_so(world, ranks, tiny_llama, tmp_path):
    from transformers import AutoModelForCausalLM

    def work(rank):
        model = AutoModelForCausalLM.from_pretrained(tiny_llama, use_kernels=False)
        model = devshim.shard(model) if world.size > 1 else devshim.replicate(model)
        weights = devshim.state_dict(model)
        if rank == 0:
            with pytest.raises((RuntimeError, devshim.DevshimError), match=r"devshim\.state_dict\(model\)"):
                model.save_pretrained(tmp_path)
            model.save_pretrained(tmp_path, state_dict=weights)

    ranks.run(work)
    exported, original = (
        AutoModelForCausalLM.from_pretrained(each, use_kernels=False) for each in (tmp_path, tiny_llama)
    )
    torch.testing.assert_close(exported.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.timeout(300)
def test_the_script_stops_at_a_signal_and_carries_on(tiny_llama, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES * 4))
    flags = f"--model {tiny_llama} --out {tmp_path} --backend cpu --save-every 0 {FLAGS} --epochs 20"
    command = [sys.executable, EXAMPLE, tmp_path / "text.txt", *flags.split()]
    with subprocess.Popen([*command, "--nprocs", "2"], stdout=subprocess.PIPE, text=True) as first:
        wait_until((tmp_path / "checkpoint.pt").exists, 200)
        os.kill(first.pid, signal.SIGTERM)
        printed = first.stdout.read()
    assert first.returncode == 143
    printed += subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"epoch (\d+): training", printed) == [str(epoch) for epoch in range(1, 21)]
    assert losses_in(printed)[-1] < 0.8 * losses_in(printed)[1]
