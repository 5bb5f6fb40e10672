"""`shard`.

The model is walked from the inside out. Each block in turn gets values if it is on `meta`, gets rank 0's, and is handed
to the backend's sharder, so that only one block at a time is whole on a device. The model itself comes last, with the
parameters that belong to no block.
"""

from typing import TypeVar

import torch
from torch import nn

from .._backends import Sharder, make_sharder
from .._backends.sharding import is_spread
from .._ops.to_device import to_device
from .._runtime import Call, RankContext, collective, current_context
from .._utils import compat
from .batch_norm import set_synchronized
from .registry import Registry
from .replicate import describe_model, note_new_model, replicate
from .shard_blocks import Blocks, find_blocks
from .shard_guards import ShardedModelGuard, patch_sharded_tensors, refuse_export_of_parts, retire
from .shard_meta import MetaInitializer, UnfilledGuard, find_reset_method

Module = TypeVar("Module", bound=nn.Module)


@collective
def shard(model: Module, *, blocks: Blocks = None, sync_batchnorm: bool = True) -> Module:
    """Spread a model's weights, gradients and optimizer state over the devices. All ranks must call this.

    It takes the place of `replicate`, for a model that doesn't fit one device, in a run started with `sharded=True`.
    The eager backends use torch's FSDP2, and XLA uses torch_xla's SPMD. On one device it is `replicate`. Every rank
    gets rank 0's values, and tied weights stay tied. Create the optimizer afterwards.

    Args:
        model: The model, on the CPU or on the `meta` device. Tensors on `meta` are filled by their modules'
            `reset_parameters`. Any that this leaves out must be loaded before the model runs.
        blocks: The classes, or class names, of the submodules that are gathered one at a time. The default is the
            repeated children of the model's `ModuleList`s and `Sequential`s. The other parameters are gathered
            together, when the model itself is called.
        sync_batchnorm: As for `replicate`. On XLA, batch normalisation always uses all samples.

    Returns:
        The same module.

    Raises:
        BackendError: The backend is XLA with several devices, and the run was not started with `sharded=True`.

    Example:
        >>> with torch.device("meta"):
        ...     model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
        >>> model = devshim.shard(model)
        >>> optimizer = torch.optim.Adam(model.parameters())
    """
    _check_model(model)
    context = current_context()
    details = describe_model(model, sync_batchnorm)
    blocks_by_path = find_blocks(model, blocks)
    context.channel.barrier(Call("shard()", (*details, *(f"{path} is a block" for path in blocks_by_path))))
    if context.world_size > 1 and not context.backend.is_lazy:
        _check_fsdp_can_shard(context, model)
    sharder = make_sharder(context.backend, context.device, context.world_size, context.rendezvous_info)

    initializer = MetaInitializer(model)
    if sharder is None:
        initializer.fill(model, recurse=True)
        replicate(model, sync_batchnorm=sync_batchnorm)
    else:
        _BlockByBlock(context, sharder, initializer, {model, *blocks_by_path.values()}).visit(model)
    if context.world_size > 1:
        _register(context, model, blocks_by_path, sync_batchnorm)
    if unfilled_names := context.channel.broadcast(Call("shard()"), initializer.unfilled_names):
        UnfilledGuard(context, model, unfilled_names)
    return model


def _register(context: RankContext, model: nn.Module, blocks: dict[str, nn.Module], sync_batchnorm: bool) -> None:
    patch_sharded_tensors()
    context.state(Registry).add_sharded(model, ShardedModelGuard(context, {"": model, **blocks}).around_backward)
    refuse_export_of_parts(model)
    note_new_model(context)
    set_synchronized(context, model, sync_batchnorm)


class _BlockByBlock:
    """One walk over a model. `blocks` includes the model itself."""

    def __init__(
        self, context: RankContext, sharder: Sharder, initializer: MetaInitializer, blocks: set[nn.Module]
    ) -> None:
        self._context = context
        self._sharder = sharder
        self._initializer = initializer
        self._blocks = blocks
        self._visited: set[nn.Module] = set()

    def visit(self, module: nn.Module) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        if self._context.rank == 0:
            # A `reset_parameters` may write to the submodules, so they can't be sharded before it has run.
            self._initializer.fill(module, recurse=find_reset_method(module) is not None)
        for child in module.children():
            self.visit(child)
        if module in self._blocks:
            self._shard_block(module)

    def _shard_block(self, block: nn.Module) -> None:
        inner_blocks = [module for module in block.modules() if module in self._blocks and module is not block]
        done = {id(tensor) for inner in inner_blocks for tensor in (*inner.parameters(), *inner.buffers())}
        parameters = [parameter for parameter in block.parameters() if id(parameter) not in done]
        buffers = [buffer for buffer in block.buffers() if id(buffer) not in done]
        if self._context.world_size == 1:
            for buffer in buffers:
                compat.replace_data(buffer, to_device(buffer.data))
            self._sharder.shard_block(block, parameters)
        else:
            for tensor in (*parameters, *buffers):
                self._take_from_rank_0(tensor)
            self._sharder.shard_block(block, parameters)
            retire(parameters)

    def _take_from_rank_0(self, tensor: torch.Tensor) -> None:
        """Move a tensor to the device, with rank 0's values."""
        if self._context.rank == 0:
            data = to_device(tensor.data).contiguous()
        else:
            data = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._context.device)
        if data.numel() > 0:
            self._context.communicator.broadcast(data.view(-1), 0)
        tensor.grad = None
        compat.replace_data(tensor, data)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if spread := [name for name, parameter in model.named_parameters() if is_spread(parameter)]:
        raise ValueError(f"{spread[0]} is sharded already. Call shard() once, on the whole model.")


def _check_fsdp_can_shard(context: RankContext, model: nn.Module) -> None:
    """Refuse what FSDP2 can't do, before any of the model has changed."""
    if any(index is not None for index in context.state(Registry).indices_of(model.parameters())):
        raise ValueError("The model went through replicate(). shard() takes its place, so call only shard().")
    if type(model).forward is nn.Module.forward:
        raise ValueError(
            f"A {type(model).__name__} has no forward(), and a sharded model's parameters are gathered when it is "
            "called. Call shard() on each of the modules that you call."
        )
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ValueError(f"{name} has no dimensions, and FSDP2 can't shard it. Give it the shape (1,).")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise ValueError(f"{name or 'The model'} has sparse gradients, which FSDP2 refuses. Pass sparse=False.")
