"""The settings that a rank takes over from `spawn`'s caller, whose top-level code it never runs."""

import dataclasses
import importlib
import logging
import os
import sys
from typing import Any

import torch

from .._backends import TorchSettings
from .._utils import compat


@dataclasses.dataclass(frozen=True)
class CallerSettings:
    working_folder: str
    sys_path: list[str]
    argv: list[str]
    logging_config: dict[str, Any]  # The arguments of `logging.basicConfig`, if the caller has set up logging.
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
            logging_config=_get_logging_config(),
            num_threads=num_threads,
            torch_settings=TorchSettings.capture(),
        )

    def apply(self) -> None:
        """Make the settings, in a worker."""
        os.chdir(self.working_folder)
        sys.path[:] = self.sys_path
        sys.argv = self.argv
        importlib.invalidate_caches()  # The fork server's are from when it started.
        if self.logging_config:
            logging.basicConfig(**self.logging_config, force=True)
        os.environ.setdefault("OMP_NUM_THREADS", str(self.num_threads))
        torch.set_num_threads(self.num_threads)
        self.torch_settings.apply()


def _get_logging_config() -> dict[str, Any]:
    for handler in logging.root.handlers:
        if type(handler.formatter) is logging.Formatter:
            return {"level": logging.root.level, "format": compat.format_string_of(handler.formatter)}
    return {}
