"""Keeps the ranks of an FSDP2 model in the same collectives, and refuses what FSDP2 can't do.

FSDP2 all-gathers a block when it runs, and reduce-scatters the gradients that this rank has for it. It checks nothing,
so ranks that run different blocks would hang, or mix up two blocks of one size. So the ranks agree on each block
before it runs, and on what the backward pass will reach before that starts.

The patches at the end of this file mend what a sharded model or tensor would get wrong without a word.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._runtime import Call, RankContext, current_context
from .._runtime.current_batch import current_batches
from .._utils import compat, pytree
from .._utils.errors import EXPORT_CURE, DevshimError, MismatchError
from .graph import Graph
from .replicas import REPLACED_BY_SHARD

_SAME_BLOCKS_HINT = (
    "Every rank must run the same blocks of a sharded model in the same order, for evaluation too. If the data "
    "chooses a block, as with experts, pass the class of the module around it: shard(model, blocks=...)."
)


class ShardedModelGuard:
    """Watches one sharded model. `blocks` holds its blocks by path, with the model itself under ""."""

    def __init__(self, context: RankContext, blocks: dict[str, nn.Module]) -> None:
        self._context = context
        self._names = [path or type(block).__name__.removeprefix("FSDP") for path, block in blocks.items()]
        # For each block that has run, the whole parameters that autograd sees. FSDP2 keeps these objects for good.
        self._whole_parameters: dict[int, list[nn.Parameter]] = {}
        self._is_in_devshim_backward = False
        self._metadata_key = f"devshim block of {id(self)}"
        for index, block in enumerate(blocks.values()):
            block.register_forward_pre_hook(_block_hook(self._agree_on_block, index), prepend=True)
            block.register_forward_pre_hook(_block_hook(self._note_whole_parameters, index))
            block.register_forward_hook(_block_hook(self._mark_outputs, index))

    def _agree_on_block(self, index: int, block: nn.Module, args: Any) -> None:
        if compat.is_in_backward_pass():  # Activation checkpointing repeats a block that was agreed on.
            return
        if current_context().parent is not None:
            raise DevshimError(
                "A sharded model can't run inside solo(), since the other ranks hold parts of it. Run it on all ranks."
            )
        try:
            self._context.channel.barrier(Call(f"the forward pass of the sharded module {self._names[index]}"))
        except MismatchError as error:
            raise MismatchError(f"{error}\n{_SAME_BLOCKS_HINT}") from None

    def _note_whole_parameters(self, index: int, block: nn.Module, args: Any) -> None:
        if index not in self._whole_parameters:
            # Those of inner blocks are still sharded, and those of outer blocks are not in this one.
            self._whole_parameters[index] = [p for p in block.parameters() if type(p) is nn.Parameter]
            if trainable := [p for p in self._whole_parameters[index] if p.requires_grad]:
                trainable[0].register_post_accumulate_grad_hook(self._refuse_plain_backward)

    def _refuse_plain_backward(self, parameter: torch.Tensor) -> None:
        if not self._is_in_devshim_backward and current_batches(self._context).latest is not None:
            raise DevshimError(
                "loss.backward() on a sharded model gives the ranks' gradients equal weights, which is wrong for "
                "unequal shares and for a mean over tokens. Call devshim.backward(loss) in its place."
            )

    def _mark_outputs(self, index: int, block: nn.Module, args: Any, output: Any) -> None:
        for leaf in pytree.leaves(output):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                node: Any = leaf.grad_fn
                node.metadata.setdefault(self._metadata_key, set()).add(index)
                leaf.register_hook(_refuse_create_graph)

    @contextlib.contextmanager
    def around_backward(self, graph: Graph) -> Iterator[list[nn.Parameter]]:
        """Prepare the backward pass through `graph`, which runs in the block. All ranks must enter it."""
        parameters = [p for index in sorted(self._whole_parameters) for p in self._whole_parameters[index]]
        for leaf in graph.leaves.values():
            _refuse_use_outside_forward(leaf)
        leaf_ids = set(map(id, graph.leaves.values()))
        block_indices = {index for node in graph.nodes for index in node.metadata.get(self._metadata_key, ())}
        details = tuple(f"the loss depends on {self._names[index]}" for index in sorted(block_indices))
        is_used_here = [id(parameter) in leaf_ids for parameter in parameters]
        try:
            call = Call("backward() through a sharded model", details)
            is_used_anywhere = self._context.channel.all_reduce(call, is_used_here, _any_of_each)
        except MismatchError as error:
            raise MismatchError(
                f"{error}\n{_SAME_BLOCKS_HINT} A rank with nothing to add computes its loss too, and passes weight=0."
            ) from None

        for parameter, here, anywhere in zip(parameters, is_used_here, is_used_anywhere):
            if anywhere and not here:
                parameter.grad = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        self._is_in_devshim_backward = True
        try:
            yield parameters
        finally:
            self._is_in_devshim_backward = False


def _block_hook(method: Callable[..., None], index: int) -> Callable[..., None]:
    """Keep a hook out of `torch.compile`'s graph. As a decorator, this would make `import devshim` seconds slower."""
    return functools.partial(torch.compiler.disable(method), index)


def _refuse_use_outside_forward(leaf: torch.Tensor) -> None:
    if is_spread(leaf):
        raise DevshimError(
            f"The loss uses a sharded parameter of shape {tuple(leaf.shape)} outside the forward pass of its block, "
            "where each rank has only a part of it. Compute that term inside the block's forward(). For an L2 "
            "penalty, use the optimizer's weight_decay."
        )


def _refuse_create_graph(grad: torch.Tensor) -> None:
    """The second backward pass would read parameters that FSDP2 has freed, and crash the process."""
    if torch.is_grad_enabled():  # In a backward pass, only `create_graph=True` enables it.
        raise DevshimError(
            "create_graph=True doesn't work through a sharded model, because each block's parameters are freed after "
            "the first backward pass. Use replicate() for the model that the gradient penalty goes through."
        )


def _any_of_each(flags_by_rank: list[list[bool]]) -> list[bool]:
    return [any(flags) for flags in zip(*flags_by_rank)]


def refuse_export_of_parts(model: nn.Module) -> None:
    """Hugging Face's exporter would fail on the sharded weights, or wait for good in a collective that compares two."""
    sharded_class: Any = type(model)  # FSDP2 has given the model a subclass of its own.
    export = getattr(sharded_class, "save_pretrained", None)
    if export is None or "save_pretrained" in vars(sharded_class):
        return

    @functools.wraps(export)
    def save_pretrained(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is None:
            raise DevshimError(f"Each rank holds only a part of a sharded model. {EXPORT_CURE}")
        return export(self, *args, **kwargs)

    sharded_class.save_pretrained = save_pretrained


def retire(parameters: list[nn.Parameter]) -> None:
    """Free the parameters that FSDP2 has replaced, and make an optimizer that still holds one fail at its step."""
    for parameter in parameters:
        parameter.grad = None
        compat.replace_data(parameter, torch.empty_like(parameter, device="meta"))
        setattr(parameter, REPLACED_BY_SHARD, True)


@functools.cache
def patch_sharded_tensors() -> None:
    """Make `.item()` and the like read a whole value, and refuse to assign to a parameter's `.data`.

    A reduction of a DTensor, such as `parameter.grad.norm()`, holds only this rank's term until something needs the
    rest, and torch's `.item()` returns that term.
    """
    from torch.distributed.tensor import DTensor  # It is slow to import.

    for name in ("item", "__float__", "__int__", "__bool__", "__format__"):
        setattr(DTensor, name, _on_whole_value(getattr(torch.Tensor, name)))
    DTensor.data = property(torch.Tensor.data.__get__, _assign_data)  # type: ignore[assignment,attr-defined]


def _assign_data(tensor: Any, value: Any) -> None:
    # `parameter.data *= 0.5` assigns what it has changed in place.
    is_same = hasattr(value, "to_local") and compat.storage_id(value.to_local()) == compat.storage_id(tensor.to_local())
    if isinstance(tensor, torch.nn.Parameter) and not is_same:
        raise DevshimError(
            "Assigning to the .data of a sharded parameter would change nothing. Write into it, with "
            "parameter.data.copy_(value)."
        )
    torch.Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]


def _on_whole_value(read: Callable[..., Any]) -> Callable[..., Any]:
    def read_whole_value(tensor: Any, *args: Any) -> Any:
        if tensor.numel() != 1:
            return read(tensor, *args)
        if not all(placement.is_replicate() for placement in tensor.placements):
            _agree_on_reading()
        return read(tensor.detach().full_tensor(), *args)

    return read_whole_value


def _agree_on_reading() -> None:
    try:
        current_context().outside_solo.channel.barrier(Call("reading a number from a sharded tensor"))
    except MismatchError as error:
        raise MismatchError(
            f"{error}\nEach rank has only a part of this number. Call .item() on every rank, and then use the result "
            "where you need it."
        ) from None
