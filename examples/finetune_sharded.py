"""Fine-tunes a pretrained language model that is sharded over the devices, on a text file with one sample a line.

The model is built on the `meta` device, so no device ever holds all of it. On SIGTERM the run saves and exits, and the
same command carries on, on any backend and any number of devices.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import devshim

IGNORED = -100


def convert_pretrained(name, path):
    """Write the pretrained weights as a plain checkpoint. Only this rank's host holds them all, and only here."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    with devshim.solo():
        devshim.save(model, path)


def text_batches(lines, tokenizer, options):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def collate(texts):
        # One length means one graph on XLA. The end mark gives even a line of one token something to predict.
        texts = [text + tokenizer.eos_token for text in texts]
        batch = tokenizer(texts, padding="max_length", truncation=True, max_length=options.length, return_tensors="pt")
        return batch["input_ids"], batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)

    return devshim.loader(DataLoader(lines, options.batch_size, shuffle=True, collate_fn=collate))


def train(rank, lines, options):
    rng = devshim.seed(0)
    pretrained, checkpoint = options.folder / "pretrained.pt", options.folder / "run.pt"
    with devshim.main_first():  # One download for each host.
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
        config = AutoConfig.from_pretrained(options.model, use_cache=False)
        if not pretrained.exists():
            convert_pretrained(options.model, pretrained)

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model = devshim.shard(model)
    devshim.load(pretrained, into=model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    batches = text_batches(lines, tokenizer, options)
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load(checkpoint, into=state, missing_ok=True)

    for epoch in range(batches.epoch, options.epochs):
        for ids, labels in batches:
            optimizer.zero_grad()
            targets = labels[:, 1:].flatten()
            num_tokens = (targets != IGNORED).sum()
            # The padding is on the right, where no real token can attend to it, so the model needs no mask.
            loss = F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), targets, ignore_index=IGNORED)
            devshim.backward(loss)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            mean_loss = devshim.reduce(loss, weight=num_tokens)
            devshim.mark_step()
            devshim.save(state, checkpoint, every=options.save_every, on_signal=True)
            devshim.print(f"epoch {epoch}, step {batches.step}: loss {mean_loss.item():.4f}", flush=True)
    devshim.save(state, checkpoint)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name, or a folder")
    parser.add_argument("--folder", type=Path, default="finetune_sharded", help="where to save, and to resume from")
    parser.add_argument("--backend", help="cpu, cuda, xla, ... (default: the best one here)")
    parser.add_argument("--nprocs", type=int, help="the number of devices (default: all)")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=8, help="lines in a step, over all devices")
    parser.add_argument("--length", type=int, default=128, help="tokens that each line is cut or padded to")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--save-every", type=float, default=600, help="seconds between saves")
    options = parser.parse_args()
    lines = [line for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    devshim.spawn(train, (lines, options), nprocs=options.nprocs, backend=options.backend, sharded=True)


if __name__ == "__main__":
    main()
