"""`state_dict`."""

from typing import Any

from .._runtime import collective, current_context
from .._utils.errors import CheckpointError
from .host_copy import collect_on_rank_zero
from .save import take_snapshot


@collective
def state_dict(obj: object) -> Any:
    """Give rank 0 what `save` would write for `obj`, for another library's exporter. All ranks must call this.

    The tensors are whole and on the CPU, also from XLA or from a sharded model. Those that were on the CPU already are
    not copied.

    Args:
        obj: A model, an optimizer, or anything else that `save` takes.

    Returns:
        Plain containers and tensors on rank 0, and None on the other ranks.

    Raises:
        CheckpointError: `obj` holds a value that can't be stored, or one that differs between ranks.

    Example:
        >>> weights = devshim.state_dict(devshim.replicate(torch.nn.Linear(4, 1)))
        >>> if devshim.is_main():  # Here goes model.save_pretrained(folder, state_dict=weights), say.
        ...     print(list(weights), weights["bias"].device)
        ['weight', 'bias'] cpu
    """
    context = current_context()
    snapshot, fault = take_snapshot(context, obj, "state_dict()")
    if fault is not None:
        raise CheckpointError(fault)
    return collect_on_rank_zero(context, snapshot, must_copy=False)
