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
    averages = devshim.Averages()
    state = {"model": model, "optimizer": optimizer, "batches": batches, "averages": averages, "rng": rng}
    devshim.load(checkpoint, into=state, missing_ok=True)
    if batches.epoch:
        devshim.print(f"resuming from {checkpoint}, after epoch {batches.epoch}")

    for epoch in range(batches.epoch, epochs):
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            devshim.backward(loss)
            optimizer.step()
            averages.add(loss=loss)
            devshim.save(state, checkpoint, every=60)
        if (epoch + 1) % 5 == 0:
            train_loss, test_loss = averages.result()["loss"], evaluate(model, test_batches)["loss"]
            devshim.print(f"epoch {epoch + 1:2}: training loss {train_loss:.4f}, test loss {test_loss:.4f}")
        averages.reset()
        devshim.save(state, checkpoint)
    return evaluate(model, test_batches)["accuracy"]


@torch.no_grad()
def evaluate(model, batches):
    averages = devshim.Averages()
    for x, y in batches:
        logits = model(x)
        averages.add(loss=F.cross_entropy(logits, y), accuracy=logits.argmax(1) == y)
    return averages.result()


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
        accuracy = devshim.spawn(train, args, nprocs=options.nprocs, backend=options.backend)[0]
    devshim.print(f"test accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
