"""The pretrained distilgpt2, with tied weights and a loss over tokens, trains, saves and loads on two ranks."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader

import devshim

from .model_support import LANGUAGE_MODEL, assert_same_training, on_two_ranks, weights

pytestmark = pytest.mark.models

# In each batch one rank has several times the other's tokens, so a mean over ranks would be far off.
TEXTS = [
    "The river froze early that year, and the ferry stayed ashore.",
    "It rained.",
    "Go home.",
    "Nobody in the village could remember a colder or a longer night.",
]


def problem():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, use_cache=False, use_kernels=False)  # no dropout
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return model, torch.optim.SGD(model.parameters(), lr=1e-2), DataLoader(TEXTS, batch_size=2, collate_fn=collate)


@functools.cache
def plain_loop():
    model, optimizer, batches = problem()
    before, losses = weights(model), []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return before, weights(model), losses


def train_save_and_load(rank, path):
    model, optimizer, batches = problem()
    devshim.replicate(model)
    losses = []
    for batch in devshim.loader(batches, pad={"input_ids": 0, "attention_mask": 0, "labels": -100}, buckets=[16]):
        optimizer.zero_grad()
        loss, tokens = model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()
        devshim.backward(loss)
        optimizer.step()
        devshim.mark_step()
        losses.append(devshim.reduce(loss, weight=tokens).item())
    devshim.save({"model": model}, path)

    fresh = devshim.to_device(problem()[0])
    devshim.load(path, into={"model": fresh})
    return {
        "losses": losses,
        "batch": (type(batch).__name__, batch["input_ids"].device.type),
        "tied": [each.lm_head.weight is each.transformer.wte.weight for each in (model, fresh)],
        "restored": all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(model.parameters(), fresh.parameters())),
    }


@on_two_ranks
def test_distilgpt2(ranks, world, tmp_path):
    path = tmp_path / "model.pt"
    results, (before, expected, losses) = ranks.run(train_save_and_load, path), plain_loop()
    for result in results:
        assert result.pop("losses") == pytest.approx(losses, rel=1e-4)
        assert result == {"batch": ("BatchEncoding", world.backend), "tied": [True, True], "restored": True}
    saved = torch.load(path, weights_only=True)["model"]
    path.unlink()
    assert saved["lm_head.weight"].data_ptr() == saved["transformer.wte.weight"].data_ptr()
    # Unoptimised, XLA's tanh stops 2e-7 short of 1, and GELU's gradient magnifies that to 2e-3 of the movement.
    assert_same_training(before, expected, saved, share=1e-2)
