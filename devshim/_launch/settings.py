"""The settings that a rank takes over from `spawn`'s caller, whose top-level code it never runs."""

import dataclasses
import importlib
import logging
import os
import sys
import warnings
from typing import Any

import torch

from .._utils import compat
from .._utils.log import log_and_ignore


@dataclasses.dataclass(frozen=True)
class CallerSettings:
    working_folder: str
    sys_path: list[str]
    argv: list[str]
    logging_config: dict[str, Any]  # The arguments of `logging.basicConfig`, if the caller has set up logging.
    num_threads: int
    default_dtype: torch.dtype
    deterministic_debug_mode: int
    matmul_precision: str
    cudnn_benchmark: bool
    cudnn_deterministic: bool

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
            default_dtype=torch.get_default_dtype(),
            deterministic_debug_mode=torch.get_deterministic_debug_mode(),
            matmul_precision=_get_matmul_precision(),
            cudnn_benchmark=torch.backends.cudnn.benchmark,
            cudnn_deterministic=torch.backends.cudnn.deterministic,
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
        torch.set_default_dtype(self.default_dtype)
        torch.set_deterministic_debug_mode(self.deterministic_debug_mode)
        if self.matmul_precision != "highest":
            torch.set_float32_matmul_precision(self.matmul_precision)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.backends.cudnn.deterministic = self.cudnn_deterministic


def _get_matmul_precision() -> str:
    # torch 2.9 warns when it is asked, and any torch refuses to say once this was set for a single backend.
    with warnings.catch_warnings(), log_and_ignore("read the matmul precision", RuntimeError):
        warnings.simplefilter("ignore")
        return torch.get_float32_matmul_precision()
    return "highest"


def _get_logging_config() -> dict[str, Any]:
    for handler in logging.root.handlers:
        if type(handler.formatter) is logging.Formatter:
            return {"level": logging.root.level, "format": compat.format_string_of(handler.formatter)}
    return {}
