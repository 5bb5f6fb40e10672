"""Explains mistakes whose errors don't say what they have to do with several ranks, a resume or the device."""

import torch
from torch import nn

from .._runtime import RankContext
from .._runtime.loaders import ResumeNotes
from .._utils.step_hooks import call_before_steps

# Each table has the cures by what the error's message contains.
_ON_ANY_RANK = {
    "trying to initialize the default process group twice": (
        "A launched rank has its process group already. Remove the call of init_process_group(), or start the script "
        "with torchrun."
    ),
}
_ON_SEVERAL_RANKS = {
    "Expected more than 1 value per channel when training": (
        "Each batch is split over the ranks, and this rank's share has one sample, too few for batch normalisation. "
        "Pass the model to devshim.replicate() without sync_batchnorm=False, or give the DataLoader drop_last=True "
        "and a batch_size of at least 2 for each rank."
    ),
    "got mixed torch.Tensor and DTensor": (
        "A sharded model's parameters are whole only while the model, or their block, is being called. Use them inside "
        "forward(), and keep replicated parameters out of a sharded model's optimizer and clipping."
    ),
}
_ON_XLA = {
    "KeyError: 'xla'": (
        "torch.compile's default backend has no code for XLA. Leave torch.compile out, since XLA compiles each step "
        'anyway, or pass backend="openxla".'
    ),
    "`fused=True` requires all the params": "Leave fused=True out on XLA, which fuses the optimizer's step by itself.",
    "Unsupported device type 'xla'. Supported device types": (
        "Hugging Face's kernels have no version for XLA. Pass use_kernels=False to from_pretrained()."
    ),
    "XLA device type not an accelerator": (
        "XLA has no torch.Generator. Draw with a generator on the CPU, and move the result with devshim.to_device()."
    ),
}
_EMPTY_PASS_CURE = (
    "The checkpoint was saved in an epoch's last batch, so this run's first pass had no batches. If only the inner "
    "loop sets this variable, give it a value before that loop, or keep it in the checkpoint."
)


def add_hint(error: Exception, context: RankContext) -> None:
    """If the error is a known one, end its message with the cure. Its type stays as it is."""
    if len(error.args) != 1 or not isinstance(message := error.args[0], str):
        return
    known = _ON_ANY_RANK | (_ON_SEVERAL_RANKS if context.world_size > 1 else {})
    known |= _ON_XLA if context.backend.is_lazy else {}
    cure = next((cure for words, cure in known.items() if words in message), None)
    if isinstance(error, NameError) and context.state(ResumeNotes).had_empty_pass:
        cure = _EMPTY_PASS_CURE
    if cure is not None and cure not in message:
        error.args = (f"{message.rstrip()}\ndevshim: {cure}",)


def warn_if_trained_on_cpu(context: RankContext, parameters: list[nn.Parameter]) -> None:
    """Watch the parameters that came from `spawn`'s caller, which arrive on the CPU, for the rest of this process."""
    if context.device.type == "cpu" or not parameters:
        return
    ids = set(map(id, parameters))

    def check_step(optimizer: torch.optim.Optimizer) -> None:
        first = next((parameter for group in optimizer.param_groups for parameter in group["params"]), None)
        if first is not None and first.is_cpu and id(first) in ids:
            context.warn_once(
                "model left on the CPU",
                f"An optimizer is training a model on the CPU that was made outside the spawned function, so "
                f"{context.device} is idle. Make the model and ask for devshim.device() inside the function. Or leave "
                f"out spawn(), and start the script with `devshim run --backend {context.backend.name} script.py`.",
            )

    call_before_steps(check_step)
