"""NumPy, where it is installed. devshim doesn't depend on it, and torch has imported it wherever it exists."""

import sys
from typing import Any


def get_numpy() -> Any:
    """Return the `numpy` module, or None."""
    return sys.modules.get("numpy")


def is_array(value: object) -> bool:
    numpy = get_numpy()
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_numpy_scalar(value: object) -> bool:
    numpy = get_numpy()
    return numpy is not None and isinstance(value, numpy.generic)
