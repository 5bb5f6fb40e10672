"""`print` and `progress`: output from rank 0 alone. tqdm is imported on first use."""

import builtins
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._runtime import current_context

if TYPE_CHECKING:
    from .progress_bar import ProgressBar


def print(*values: object, **options: Any) -> None:
    """Print on rank 0 alone, without breaking a progress bar's line.

    Args:
        *values: As for the built-in `print`.
        **options: As for the built-in `print`, such as `sep` and `file`.

    Example:
        >>> devshim.print("epoch", 1)
        epoch 1
    """
    from .progress_bar import ProgressBar

    if current_context().rank == 0:
        with ProgressBar.external_write_mode(options.get("file")):
            builtins.print(*values, **options)


def progress(iterable: Iterable[Any] | None = None, *args: Any, **options: Any) -> "ProgressBar":
    """Show one tqdm bar, from rank 0. In a notebook or a log it is redrawn less and less often.

    Args:
        iterable: What to iterate over, as for `tqdm`.
        *args: As for `tqdm`.
        **options: As for `tqdm`, such as `desc` and `total`.

    Returns:
        A tqdm bar. Its `set_postfix` takes device tensors, and reads them at most once a second.

    Example:
        >>> bar = devshim.progress(range(3), desc="train")
        >>> for step in bar:
        ...     bar.set_postfix(loss=torch.tensor(0.5))
    """
    from .progress_bar import ProgressBar

    return ProgressBar(iterable, *args, **options)
