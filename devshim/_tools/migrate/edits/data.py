"""Edits DataLoaders, distributed samplers and torch_xla's loaders."""

from .. import messages
from ..analysis.batches import DATA_LOADERS, is_straight_from_loader
from ..analysis.program import Program
from ..analysis.ranks import DISTRIBUTED_SAMPLERS, is_distributed, runs_on_some_ranks
from ..analysis.syntax import argument, receiver, takes_only
from ..rewriter import Rewriter, call, expression, method

_XLA_LOADERS = (
    "torch_xla.distributed.parallel_loader.MpDeviceLoader",
    "torch_xla.distributed.parallel_loader.ParallelLoader",
)


def edit_loaders(program: Program, rewriter: Rewriter) -> None:
    wrapped = {
        origin for node in program.calls("devshim.loader") for origin in program.origins(argument(node, 0, "data"))
    }
    for loader in program.calls(*DATA_LOADERS):
        if loader in wrapped or runs_on_some_ranks(program, loader):
            continue
        has_sampler = program.comes_from(argument(loader, 3, "sampler"), *DISTRIBUTED_SAMPLERS)
        if is_distributed(program) and not has_sampler:
            # Every rank read all of it, or the program shards it in a way of its own.
            rewriter.replace(loader, call("devshim.loader", loader, shard=expression("False")))
            rewriter.notes.append((loader, messages.UNSHARDED_LOADER))
        else:
            rewriter.replace(loader, call("devshim.loader", loader))


def edit_batches_read_by_numpy(program: Program, rewriter: Rewriter) -> None:
    for node in program.method_calls("numpy"):
        if is_straight_from_loader(program, batch := receiver(node)):
            rewriter.replace(node, node.with_changes(func=method(call(method(batch, "cpu")), "numpy")))


def edit_samplers(program: Program, rewriter: Rewriter) -> None:
    """Tell a DistributedSampler the world, since torch.distributed has no group on one rank or on XLA."""
    for sampler in program.calls(*DISTRIBUTED_SAMPLERS):
        if takes_only(sampler, "dataset", "shuffle", "seed", "drop_last") and all(
            arg.keyword for arg in sampler.args[1:]
        ):
            world = call("_", num_replicas=expression("devshim.world_size()"), rank=expression("devshim.rank()"))
            rewriter.replace(sampler, sampler.with_changes(args=[*sampler.args[:1], *world.args, *sampler.args[1:]]))


def edit_xla_loaders(program: Program, rewriter: Rewriter) -> None:
    replaced = set()
    for loader in program.calls(*_XLA_LOADERS):
        data = argument(loader, 0, "loader")
        if data and takes_only(loader, "loader", "device", "devices") and len(loader.args) == 2:
            replaced.add(loader)
            is_wrapped = program.comes_from(data, "devshim.loader", *DATA_LOADERS)
            rewriter.replace(loader, data if is_wrapped else call("devshim.loader", data, shard=expression("False")))
    for node in program.method_calls("per_device_loader"):
        if replaced.intersection(program.origins(receiver(node))):
            rewriter.replace(node, receiver(node))
