"""`check()`. `mode.py` sees every torch call and every module's forward pass, and hands them to the other files."""

from .api import Report, check

__all__ = ["Report", "check"]
