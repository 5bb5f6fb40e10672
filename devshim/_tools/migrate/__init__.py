"""`devshim migrate`: ports a program's source to devshim. It needs the extra `migrate`."""

from .files import Outcome, migrate

__all__ = ["Outcome", "migrate"]
