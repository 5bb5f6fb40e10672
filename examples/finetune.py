"""Fine-tunes a causal language model with LoRA, on a text file with one sample a line.

On SIGTERM it saves and exits, and the same command carries on, on any backend and any number of devices. The best epoch
is exported to a folder that `AutoModelForCausalLM.from_pretrained` opens. It needs transformers and peft.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import devshim

IGNORED = -100


def text_batches(lines, tokenizer, options, shuffle):
    def collate(texts):
        texts = [text + tokenizer.eos_token for text in texts]  # Now even a line of one token has one to predict.
        batch = tokenizer(texts, padding=True, truncation=True, max_length=options.max_length, return_tensors="pt")
        return batch["input_ids"], batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)

    # With a generator of its own, the order doesn't depend on dropout, and so not on the number of ranks.
    data = DataLoader(
        lines, options.batch_size, shuffle, collate_fn=collate, generator=torch.Generator().manual_seed(0)
    )
    # XLA compiles a graph for each shape, so lengths are padded on to the next power of two.
    return devshim.loader(data, pad=(tokenizer.pad_token_id, IGNORED))


def summed_loss(model, ids, labels, options):
    """Return the loss summed over this rank's tokens, and their number."""
    # A CPU with no instructions for bfloat16 is many times slower with it.
    uses_bfloat16 = ids.device.type != "cpu" if options.bfloat16 is None else options.bfloat16
    with devshim.autocast(enabled=uses_bfloat16):
        logits = model(ids, use_cache=False).logits  # No real token attends to the padding on its right.
    targets = labels[:, 1:].flatten()
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum")
    return loss, (targets != IGNORED).sum()


@torch.no_grad()
def evaluate(model, batches, options):
    model.eval()
    averages = devshim.Averages()
    for ids, labels in batches:
        loss, num_tokens = summed_loss(model, ids, labels, options)
        averages.add(loss=loss / num_tokens, weight=num_tokens)
    return averages.result()["loss"]


@torch.no_grad()
def generate(model, tokenizer, prompt, num_tokens):
    """Greedy decoding in a window of one size, since `model.generate` makes XLA compile a graph for each token."""
    model.eval()
    prompt_ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    window = F.pad(prompt_ids, (num_tokens, 0), value=tokenizer.pad_token_id)
    ids, mask = devshim.to_device((window, F.pad(torch.ones_like(prompt_ids), (num_tokens, 0))))
    for _ in range(num_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = model(ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
        ids = torch.cat([ids[:, 1:], logits[:, -1:].argmax(2)], 1)
        mask = F.pad(mask[:, 1:], (0, 1), value=1)
        devshim.mark_step()
    new_ids = ids.cpu()[0, -num_tokens:].tolist()
    return tokenizer.decode(new_ids[: [*new_ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id)])


def train(rank, train_lines, validation_lines, options):
    rng = devshim.seed(0)
    with devshim.main_first():  # One download for each host.
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
        # With its hub kernels on, transformers refuses to call .train() on an XLA device.
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=options.lora_rank, target_modules="all-linear"))
    model = devshim.shard(model) if options.sharded else devshim.replicate(model)

    batches = text_batches(train_lines, tokenizer, options, shuffle=True)
    validation_batches = text_batches(validation_lines, tokenizer, options, shuffle=False)
    adapter = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(adapter.values(), lr=options.lr)
    num_steps = options.epochs * math.ceil(len(batches) / options.accumulate)
    scheduler = get_linear_schedule_with_warmup(optimizer, num_steps // 10, num_steps)
    averages = devshim.Averages()
    # The frozen weights come from `from_pretrained` in every run, so the checkpoint needs only the adapter.
    state = {"adapter": adapter, "optimizer": optimizer, "scheduler": scheduler, "batches": batches, "rng": rng}
    state |= {"averages": averages, "best loss": math.inf}
    checkpoint = options.out / "checkpoint.pt"
    devshim.load(checkpoint, into=state, missing_ok=True)

    for epoch in range(batches.epoch, options.epochs):
        model.train()
        tokens_in_step = 0
        for ids, labels in devshim.progress(batches, desc=f"epoch {epoch + 1}"):
            ends_step = (batches.step + 1) % options.accumulate == 0 or batches.step + 1 == len(batches)
            # Summing first, and dividing by all the step's tokens, gives the gradient of one large batch.
            loss, num_tokens = summed_loss(model, ids, labels, options)
            devshim.backward(loss, "sum", sync=ends_step)
            averages.add(loss=loss / num_tokens, weight=num_tokens)
            tokens_in_step += num_tokens
            if ends_step:
                total_tokens = devshim.reduce(tokens_in_step, "sum")
                for parameter in adapter.values():
                    parameter.grad /= total_tokens
                torch.nn.utils.clip_grad_norm_(adapter.values(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                tokens_in_step = 0
                devshim.save(state, checkpoint, every=options.save_every, on_signal=True)

        train_loss, validation_loss = averages.result()["loss"], evaluate(model, validation_batches, options)
        averages.reset()
        devshim.print(f"epoch {epoch + 1}: training loss {train_loss:.4f}, validation loss {validation_loss:.4f}")
        if validation_loss < state["best loss"]:
            state["best loss"] = validation_loss
            weights = devshim.state_dict(adapter)
            if devshim.is_main():
                model.save_pretrained(options.out / "best", state_dict=weights, save_embedding_layers=False)
                tokenizer.save_pretrained(options.out / "best")
        devshim.save(state, checkpoint)

    continuation = generate(model, tokenizer, options.prompt, options.new_tokens)
    devshim.print(f"{options.prompt} -> {continuation}\nThe best epoch is in {options.out / 'best'}.")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file. Every tenth line is held out for validation")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--out", type=Path, default="finetuned", help="the folder to save to, and to resume from")
    parser.add_argument("--backend", help="cpu, cuda, xla, ... (default: the best one here)")
    parser.add_argument("--nprocs", type=int, help="the number of devices (default: all)")
    parser.add_argument("--sharded", action="store_true", help="give each device only a part of the model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="lines in a micro-batch, over all devices")
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches in a step")
    parser.add_argument("--max-length", type=int, default=128, help="tokens kept of each line")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--bfloat16", action=argparse.BooleanOptionalAction, help="(default: on, except on the CPU)")
    parser.add_argument("--save-every", type=float, default=600, help="seconds between saves")
    parser.add_argument("--prompt", default="The", help="the text to continue at the end")
    parser.add_argument("--new-tokens", type=int, default=24)
    return parser.parse_args(arguments)


def main():
    options = parse()
    lines = [line for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    train_lines = [line for number, line in enumerate(lines) if number % 10]
    arguments = train_lines, lines[::10], options
    devshim.spawn(train, arguments, nprocs=options.nprocs, backend=options.backend, sharded=options.sharded)


if __name__ == "__main__":
    main()
