"""What the supervisor, the reaper and the workers send each other. A worker also sends `failure.Failure`."""

import signal
from pathlib import Path
from typing import NamedTuple

from .._backends import LaunchPlan, RankInfo
from .._runtime.control import Address
from .job import ByteRange
from .logs import LogSettings
from .settings import CallerSettings, Sandbox

# Makes a worker write its threads' stacks to its stack file. It is ignored by default, and programs hardly use it.
DUMP_STACKS_SIGNAL = signal.SIGURG


class LaunchFolder(NamedTuple):
    """The files through which one launch's processes reach each other when they can't send a message."""

    path: Path

    @property
    def setup(self) -> Path:
        """The pickled `WorkerSetup`, which is there before the workers start."""
        return self.path / "setup"

    def stacks(self, process_index: int) -> Path:
        """Where a worker writes its stacks, when it is asked to or when it crashes."""
        return self.path / f"stacks-{process_index}"

    def background_marker(self, rank: int) -> Path:
        """The file that exists while this rank writes a checkpoint in the background."""
        return self.path / f"writing-{rank}"


class StartWorkers(NamedTuple):
    """From the supervisor to the reaper."""

    pickled_setup: bytes
    environments: list[dict[str, str]]  # One for each worker.
    temporary_folder: str
    use_new_interpreters: bool
    sandbox: Sandbox | None


class WorkersStarted(NamedTuple):
    """From the reaper to the supervisor."""

    folder: LaunchFolder
    pids: list[int]


class WorkerExited(NamedTuple):
    """From the reaper to the supervisor."""

    process_index: int
    exit_code: int  # For a signal, it is minus the signal's number.
    peak_memory_bytes: int


class WorkerSetup(NamedTuple):
    """From the supervisor to each worker."""

    plan: LaunchPlan
    backend_name: str
    seed: int
    timeout: float
    job_layout: list[ByteRange]
    settings: CallerSettings
    log_settings: LogSettings
    request_address: Address


class RankStarted(NamedTuple):
    """From a rank to the supervisor, which answers with the coordinator's address, or None if it runs none."""

    rank_info: RankInfo
    process_index: int
    thread_id: int


class RankFinished(NamedTuple):
    """From a rank to the supervisor, which answers once all ranks have finished."""

    rank: int
    pickled_result: bytes
    imported_dynamo: bool


class RankExited(NamedTuple):
    """From a rank to the supervisor, in place of `RankFinished`: the whole program is to exit with this code."""

    rank: int
    code: int | str  # As for `sys.exit`.
    was_stopped_by_signal: bool
