"""Wrote `loader_version_3.pt`, for the loaders of `loader_version_2.py`. Like that file, it is never written again."""

from pathlib import Path

import torch

import devshim

from checkpoints import loader_version_2

PATH = Path(__file__).with_suffix(".pt")

if __name__ == "__main__":
    torch.save(devshim.spawn(loader_version_2.record, nprocs=2, backend="cpu")[0], PATH)
