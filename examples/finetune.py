"""Fine-tunes a causal language model on a text file, one sample a line. Run it again and it carries on."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import devshim

IGNORED = -100


def text_batches(lines, tokenizer, batch_size, max_length):
    def collate(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        return batch

    # XLA compiles a graph for each shape, so lengths are padded on to the next power of two.
    pad = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": IGNORED}
    return devshim.loader(DataLoader(lines, batch_size, shuffle=True, collate_fn=collate), pad=pad)


def train(rank, lines, options):
    rng = devshim.seed(0)
    with devshim.main_first():  # one download a host
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
        # With its hub kernels on, transformers refuses to call .train() on an XLA device.
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = devshim.replicate(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    # An end mark gives even a line of one token something to predict.
    lines = [line + tokenizer.eos_token for line in lines]
    batches = text_batches(lines, tokenizer, options.batch_size, options.max_length)
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load(options.checkpoint, into=state, missing_ok=True)

    for epoch in range(batches.epoch, options.epochs):
        bar = devshim.progress(batches, desc=f"epoch {epoch + 1}")
        for batch in bar:
            optimizer.zero_grad()
            with devshim.autocast(enabled=not options.full_precision):
                logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
            targets = batch["labels"][:, 1:].flatten()
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, ignore_index=IGNORED)
            devshim.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            devshim.mark_step()
            bar.set_postfix(loss=loss)
            devshim.save(state, options.checkpoint, every=options.save_every)
        devshim.save(state, options.checkpoint)
    devshim.print(f"{options.checkpoint} holds the model after epoch {batches.epoch}")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--backend", help="cpu, cuda, xla, ... (default: the best one here)")
    parser.add_argument("--nprocs", type=int, help="the number of ranks (default: one a device)")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="lines in a step, over all ranks")
    parser.add_argument("--max-length", type=int, default=128, help="tokens kept of each line")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--full-precision", action="store_true", help="turn mixed precision off")
    parser.add_argument("--checkpoint", default="finetune.pt", help="the file to save to and resume from")
    parser.add_argument("--save-every", type=float, default=600, help="seconds between saves")
    return parser.parse_args(arguments)


def main():
    options = parse()
    lines = [line for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    devshim.spawn(train, (lines, options), nprocs=options.nprocs, backend=options.backend)


if __name__ == "__main__":
    main()
