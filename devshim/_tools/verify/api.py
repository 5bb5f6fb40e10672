"""`verify`: checks its arguments, and gives the procedure a sandbox."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..._backends import available_backends, get_backend
from ..._launch.job import Job
from ..._launch.spawn import check_function_and_args
from ..._runtime import current_context
from ..._utils.arguments import check_int, check_seconds
from ..._utils.errors import DevshimError
from ..._utils.platforms import refuse_windows
from .plan import RunPlan
from .procedure import Procedure
from .report import Verification, with_relative_paths
from .runs import Runner
from .sandbox import Sandbox


def verify(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    steps: int = 20,
    nprocs: int | None = None,
    backends: Sequence[str] | None = None,
    sharded: bool = False,
    timeout: float | None = None,
) -> Verification:
    """Check that a training function gives the same answer on several ranks, on each backend, and after a resume.

    It runs `fn(rank, *args)` several times: on one CPU rank, then on several ranks and on each other backend, and then
    from its own checkpoints. Each run ends after `steps` steps, and long passes over a loader are cut short. What a run
    writes to files is discarded, but its calls over a network do happen. It shows its progress on stderr, and prints
    the report.

    Args:
        fn: The function, as for `spawn`.
        args: Its arguments after the rank.
        steps: The most optimizer steps to compare.
        nprocs: The number of ranks to compare with one. By default it is one that the batches allow, and if
            possible one that gives unequal shares.
        backends: The backends to run on, besides the CPU. The default is all that are here.
        sharded: Whether `fn` calls `shard`, as for `spawn`.
        timeout: After this many seconds without a batch or a step, a run counts as hanging. By default that follows
            from the first run's speed.

    Returns:
        A `Verification`, with `ok`, `findings` and `not_compared`.

    Raises:
        BackendError: One of `backends` can't run here.
        DevshimError: This system can't keep the runs away from your files.

    Example:
        >>> def train(rank):
        ...     model = devshim.replicate(torch.nn.Linear(1, 1))
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        ...     model(devshim.split(torch.arange(8.0).view(8, 1))).mean().backward()
        ...     optimizer.step()
        >>> report = devshim.verify(train, backends=["cpu"])  # doctest: +SKIP
        devshim verify: 1 finding
    """
    refuse_windows("verify()")
    check_function_and_args(fn, args)
    plan = RunPlan(steps=check_int(steps, "steps", 1), sharded=sharded)
    if not isinstance(sharded, bool):
        raise TypeError(f"sharded is {sharded!r}. Pass True or False.")
    if nprocs is not None:
        nprocs = check_int(nprocs, "nprocs", 1)
        get_backend("cpu").plan_launch(nprocs)
    if timeout is not None and check_seconds(timeout, "timeout") == 0:
        raise ValueError("timeout is 0, so every run would count as hanging. Pass a number of seconds.")
    names = available_backends() if backends is None else [backends] if isinstance(backends, str) else backends
    other_backends = [name for name in dict.fromkeys(get_backend(name).name for name in names) if name != "cpu"]
    if current_context().was_launched:
        raise DevshimError(
            "verify() starts ranks of its own, and this process is a rank already. Call it from a plain Python "
            "process, not under spawn, `devshim run` or torchrun."
        )
    with Job(fn, args):  # What can't be pickled is the caller's mistake, and no finding.
        pass
    # The ranks' sockets go into this folder, and macOS's usual one leaves no room for their names.
    with tempfile.TemporaryDirectory(prefix="devshim-", dir="/tmp" if sys.platform == "darwin" else None) as folder:
        sandbox = Sandbox.choose(Path(folder))
        report = Procedure(Runner(fn, args, sandbox), plan, timeout).verify(nprocs, other_backends)
    for sentences in (report.findings, report.compared, report.not_compared, report.notes):
        sentences[:] = [with_relative_paths(sandbox.with_users_paths(sentence)) for sentence in sentences]
    print(report, flush=True)
    return report
