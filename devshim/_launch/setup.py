"""What a rank takes over from its caller, whose top-level code it never runs."""

import contextlib
import dataclasses
import importlib
import logging
import os
import sys
import warnings
from typing import Any

import torch

from .._backends import Plan
from .job import Spans


def _matmul_precision() -> str:
    # torch 2.9 warns when it is asked, and any torch refuses to say once this was set backend by backend.
    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        return torch.get_float32_matmul_precision()
    return "highest"


def _log_settings() -> dict[str, Any]:
    """Without the caller's `logging.basicConfig`, the ranks' info messages would vanish."""
    formats = [
        handler.formatter._fmt for handler in logging.root.handlers if type(handler.formatter) is logging.Formatter
    ]
    return {"level": logging.root.level, "format": formats[0]} if formats else {}


@dataclasses.dataclass
class Setup:
    plan: Plan
    backend: str
    seed: int
    timeout: float
    spans: Spans
    threads: int
    folder: str = dataclasses.field(default_factory=os.getcwd)
    path: list[str] = dataclasses.field(default_factory=lambda: sys.path)
    argv: list[str] = dataclasses.field(default_factory=lambda: sys.argv)
    dtype: torch.dtype = dataclasses.field(default_factory=torch.get_default_dtype)
    determinism: int = dataclasses.field(default_factory=torch.get_deterministic_debug_mode)
    cudnn: tuple[bool, bool] = dataclasses.field(
        default_factory=lambda: (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic)
    )

    precision: str = dataclasses.field(default_factory=_matmul_precision)
    log: dict[str, Any] = dataclasses.field(default_factory=_log_settings)

    def apply(self) -> None:
        os.chdir(self.folder)
        importlib.invalidate_caches()
        if self.log:
            logging.basicConfig(**self.log, force=True)
        if self.precision != "highest":
            torch.set_float32_matmul_precision(self.precision)
        sys.path[:], sys.argv = self.path, self.argv
        os.environ.setdefault("OMP_NUM_THREADS", str(self.threads))
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        torch.set_deterministic_debug_mode(self.determinism)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = self.cudnn
