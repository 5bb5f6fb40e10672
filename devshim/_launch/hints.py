"""Adds the cure to errors that don't say what they have to do with several ranks, a resume or XLA."""

from collections.abc import Callable
from typing import NamedTuple

from .._runtime import RankContext
from .._runtime.loaders import ResumeNotes
from .._utils.errors import EXPORT_CURE


class _Hint(NamedTuple):
    words: str  # What the error's message contains.
    applies: Callable[[RankContext], bool]
    cure: str


def _has_several_ranks(context: RankContext) -> bool:
    return context.world_size > 1


def _is_lazy(context: RankContext) -> bool:
    return context.backend.is_lazy


def _has_resumed_empty_pass(context: RankContext) -> bool:
    return context.state(ResumeNotes).had_empty_pass


_EMPTY_PASS_CURE = (
    "The checkpoint was saved in an epoch's last batch, so this run's first pass had no batches. If only the inner "
    "loop sets this variable, give it a value before that loop, or keep it in the checkpoint."
)

_HINTS = (
    _Hint(
        "Expected more than 1 value per channel when training",
        _has_several_ranks,
        "Each batch is split over the ranks, and this rank's share has one sample, too few for batch normalisation. "
        "Pass the model to devshim.replicate() without sync_batchnorm=False, or give the DataLoader drop_last=True "
        "and a batch_size of at least 2 for each rank.",
    ),
    _Hint(
        "trying to initialize the default process group twice",
        _has_several_ranks,
        "The ranks have their process group already. Remove the call of init_process_group(), or start the script "
        "with torchrun.",
    ),
    _Hint(
        "got mixed torch.Tensor and DTensor",
        _has_several_ranks,
        "A sharded model's parameters are whole only while the model, or their block, is being called. Use them inside "
        "forward(), and keep replicated parameters out of a sharded model's optimizer and clipping.",
    ),
    _Hint("invalid python storage", _has_several_ranks, EXPORT_CURE),
    _Hint(
        "FSDP does not support deepcopy",
        _has_several_ranks,
        "Copy the model before shard(), and shard both. To keep the best weights, copy model.state_dict().",
    ),
    *(
        _Hint(words, _has_resumed_empty_pass, _EMPTY_PASS_CURE)
        for words in ("not associated with a value", "referenced before assignment", "' is not defined")
    ),
    _Hint(
        "KeyError: 'xla'",
        _is_lazy,
        "torch.compile's default backend has no code for XLA. Leave torch.compile out, since "
        'XLA compiles each step anyway, or pass backend="openxla".',
    ),
    _Hint(
        "`fused=True` requires all the params",
        _is_lazy,
        "Leave fused=True out on XLA, which fuses the optimizer's step by itself.",
    ),
    _Hint(
        "Unsupported device type 'xla'. Supported device types",
        _is_lazy,
        "Hugging Face's kernels have no version for XLA. Pass use_kernels=False to from_pretrained().",
    ),
    _Hint(
        "XLA device type not an accelerator",
        _is_lazy,
        "XLA has no torch.Generator. Draw with a generator on the CPU, and move the result with devshim.to_device().",
    ),
)


def add_hint(error: Exception, context: RankContext) -> None:
    """If the error is a known one, end its message with the cure. Its type stays as it is."""
    if len(error.args) != 1 or not isinstance(error.args[0], str):
        return
    message = error.args[0]
    for hint in _HINTS:
        if hint.words in message and hint.applies(context) and hint.cure not in message:
            error.args = (f"{message.rstrip()}\ndevshim: {hint.cure}",)
