"""Runs devshim beside plain torch, DDP, Accelerate and Fabric, and prints a table of ratios."""

import argparse
import importlib.util
import os

import agreements
import deep_models
import growth
import large_models
import launches
import loaders
import migration
import peers
import sharding
import steps

import checkpoints

BENCHMARKS = [
    *(steps.one_rank, steps.two_ranks, deep_models.deep_models, large_models.slow_link, large_models.peak_memory),
    *(steps.metrics, steps.moving, loaders.loading, loaders.first_batch, steps.xla),
    *(launches.importing, launches.spawning, checkpoints.files, growth.sizes, growth.worlds),
    agreements.agreements,
    *(checkpoints.background_saves, checkpoints.sharded_files),
    migration.migration,
    *(sharding.sharded_memory, sharding.sharded_memory_xla, sharding.sharded_step, sharding.sharded_step_xla),
    peers.peers,  # It prints a table of its own, so it comes last.
]

if __name__ == "__main__":
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_name)} (default: all that can run)")
    names = parser.parse_args().names or [
        name for name in by_name if "xla" not in name or importlib.util.find_spec("torch_xla")
    ]
    if unknown := set(names) - set(by_name):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    os.environ.update(DEVSHIM_BACKEND="cpu", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
    if names != ["peers"]:
        print("| work | baseline | at most | median ratio (quartiles) |\n|---|---|---|---|")
    for name in names:
        by_name[name]()
