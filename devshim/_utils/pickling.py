"""Pickles and unpickles values for other ranks. `pickler.py` imports cloudpickle, so it is loaded on first use."""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def dumps(obj: object, name: str = "The value") -> bytes:
    """Pickle `obj` for another rank. `name` is what an error calls it."""
    from .pickler import Pickler

    file = io.BytesIO()
    with explain_pickling_errors(name):
        Pickler(file, same_program=True).dump(obj)
    return file.getvalue()


def dumps_without_tensors(obj: object, name: str) -> tuple[bytes, list[torch.Tensor]]:
    """Like `dumps`, but return the tensors apart. `loads_with_references` puts them back."""
    from .pickler import TensorExtractingPickler

    file = io.BytesIO()
    pickler = TensorExtractingPickler(file)
    with explain_pickling_errors(name):
        pickler.dump(obj)
    return file.getvalue(), pickler.tensors


def loads_with_references(data: bytes, referenced: Sequence[Any]) -> Any:
    """Unpickle `data`, whose persistent ids are indices into `referenced`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return referenced[index]

    return Unpickler(io.BytesIO(data)).load()


def loads_without_importing(data: bytes) -> Any:
    """Unpickle `data`, unless that could import a module and so run its code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module not in sys.modules or module.startswith(("cloudpickle", "importlib", "pkgutil")):
                raise pickle.UnpicklingError(f"{module}.{name} may need an import")
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(data)).load()


@contextlib.contextmanager
def explain_pickling_errors(name: str | Callable[[], str]) -> Iterator[None]:
    """Turn a failure to pickle into a `TypeError` that names the value. A function is asked only after a failure."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PickleError) as error:
        culprit = name() if callable(name) else name
        raise TypeError(
            f"{culprit} can't be pickled, so it can't reach another process: "
            f"{error.__cause__ or error}. Pass plain data. Open files, sockets and locks, and call torch.compile "
            "and torch.jit, in the rank that uses them."
        ) from None
