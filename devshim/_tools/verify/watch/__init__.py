"""Runs inside each rank of a `verify` run. The process ends with the run, so nothing that is patched here is undone."""

from .program import watch_program

__all__ = ["watch_program"]
