"""Trains a small network on scikit-learn's handwritten digits, with the same result on any backend and world size."""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import devshim


def network():
    return nn.Sequential(
        nn.Conv2d(1, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32 * 4 * 4, 10)
    )


def train(rank, train_set, test_set, epochs, checkpoint):
    rng = devshim.seed(0)
    model = devshim.replicate(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    batches = devshim.loader(DataLoader(train_set, batch_size=64, shuffle=True))
    test_batches = devshim.loader(DataLoader(test_set, batch_size=128))
    state = {"model": model, "optimizer": optimizer, "batches": batches, "rng": rng}
    devshim.load(checkpoint, into=state, missing_ok=True)
    if batches.epoch:
        devshim.print(f"resuming from {checkpoint}, after epoch {batches.epoch}")

    for epoch in range(batches.epoch, epochs):
        for x, y in batches:
            optimizer.zero_grad()
            devshim.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            devshim.mark_step()
            devshim.save(state, checkpoint, every=60)
        devshim.save(state, checkpoint)
        if (epoch + 1) % 5 == 0:
            loss, correct = evaluate(model, test_batches)
            devshim.print(f"epoch {epoch + 1:2}: test loss {loss:.4f}, {correct} of {len(test_set)} right")
    return evaluate(model, test_batches)[1]


@torch.no_grad()
def evaluate(model, batches):
    gathered = [devshim.gather((model(x), y)) for x, y in batches]
    logits, labels = (torch.cat(parts) for parts in zip(*devshim.to_device(gathered, "cpu")))
    return F.cross_entropy(logits, labels).item(), int((logits.argmax(1) == labels).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", help="cpu, cuda, xla, ... (default: the best one here)")
    parser.add_argument("--nprocs", type=int, help="the number of ranks (default: one a device)")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", help="a file to save to and resume from (default: a temporary one)")
    options = parser.parse_args()

    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels))
    train_set, test_set = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        args = (train_set, test_set, options.epochs, options.checkpoint or f"{folder}/digits.pt")
        correct = devshim.spawn(train, args, nprocs=options.nprocs, backend=options.backend)[0]
    devshim.print(f"test accuracy: {correct / len(test_set):.2%}")


if __name__ == "__main__":
    main()
