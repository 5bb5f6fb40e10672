"""The settings that a rank takes over from `spawn`'s caller, whose top-level code it never runs."""

import dataclasses
import importlib
import os
import sys
from typing import Protocol

import torch

from .._backends import TorchSettings


class Sandbox(Protocol):
    """Keeps a launch away from the caller's files. `verify` has one."""

    @property
    def working_folder(self) -> str:
        """Where the ranks start, in place of the caller's folder."""

    @property
    def shared_folder(self) -> str:
        """A folder in which the caller sees what the ranks write."""

    @property
    def variables(self) -> dict[str, str]:
        """Environment variables to set in the ranks."""

    def enter(self) -> None:
        """Confine this process and its descendants. The ranks' parent calls it, while it has one thread."""


@dataclasses.dataclass(frozen=True)
class CallerSettings:
    working_folder: str
    sys_path: list[str]
    argv: list[str]
    num_threads: int
    torch_settings: TorchSettings

    @staticmethod
    def capture(num_processes: int) -> "CallerSettings":
        """Read the settings, in the caller."""
        num_threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:  # Unless the user chose a number, the workers share the cores.
            num_threads = max(num_threads // num_processes, 1)
        return CallerSettings(
            working_folder=os.getcwd(),
            sys_path=sys.path,
            argv=sys.argv,
            num_threads=num_threads,
            torch_settings=TorchSettings.capture(),
        )

    def apply(self) -> None:
        """Make the settings, in a worker."""
        os.chdir(self.working_folder)
        sys.path[:] = self.sys_path
        sys.argv = self.argv
        importlib.invalidate_caches()  # The fork server's are from when it started.
        os.environ.setdefault("OMP_NUM_THREADS", str(self.num_threads))
        torch.set_num_threads(self.num_threads)
        self.torch_settings.apply()
