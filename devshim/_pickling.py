"""Pickles what travels between processes: notebook functions, and tensors from any device."""

import contextlib
import ctypes
import functools
import io
import marshal
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch

# Storages at least this large keep the memory that they arrive in, so that ranks can share it.
SHARED_BYTES = 1 << 16
_DISPATCHER = functools.singledispatch(id).__code__  # type: ignore[attr-defined]


def memory_of(data: torch.Tensor | torch.UntypedStorage) -> memoryview:
    """The bytes of a contiguous CPU tensor or a storage, without a copy and without NumPy."""
    size = data.nbytes if isinstance(data, torch.Tensor) else data.nbytes()
    window = (ctypes.c_char * size).from_address(data.data_ptr())
    window.owner = data  # type: ignore[attr-defined]
    return memoryview(window).cast("B") if size else memoryview(bytearray())


def tensor_from(memory: Any, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor over a writable buffer."""
    return torch.frombuffer(memory, dtype=dtype) if len(memory) else torch.empty(0, dtype=dtype)


def _rebuild_storage(memory: Any) -> torch.UntypedStorage:
    data = tensor_from(memory, torch.uint8)
    shared = isinstance(memory, memoryview) and len(memory) >= SHARED_BYTES
    return (data if shared else data.clone()).untyped_storage()


def _rebuild_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _is_found_by_name(obj: Any) -> bool:
    found: Any = sys.modules.get(obj.__module__)
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is obj


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with tensors on the CPU and functions that keep their file names.

    `same_program` says that the reader has the writer's `__main__`, so names there mean the same.
    """

    def __init__(
        self,
        file: io.BytesIO,
        *,
        same_program: bool,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._same_program = same_program
        self.copied_definitions: list[Any] = []
        self.source_files: set[str] = set()
        # `from random import shuffle` is a method of one of these. A copy would be out of reach of every seed.
        homes = (random, "_inst"), (sys.modules.get("numpy.random.mtrand"), "_rand"), (torch, "default_generator")
        self._global_generators = {id(getattr(*home)): home for home in homes if home[0]}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return _reduce_tensor(obj)
        if isinstance(obj, torch.TypedStorage):
            return _rebuild_typed_storage, (obj._untyped_storage, obj.dtype)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type != "meta":
            return _rebuild_storage, (pickle.PickleBuffer(memory_of(obj.cpu())),)
        if isinstance(obj, types.CodeType):
            # cloudpickle's own reducer drops the file name, and with it the user's line in tracebacks.
            self.source_files.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if reference := self._global_generators.get(id(obj)):
            return getattr, reference
        if type(obj) is functools.cached_property:  # before Python 3.12 it holds a lock
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if not isinstance(obj, type | types.FunctionType | functools._lru_cache_wrapper):
            return NotImplemented
        if self._same_program and _is_found_by_name(obj):
            return NotImplemented
        reduced = _reduce_decorated(obj) if _is_decorated(obj) else super().reducer_override(obj)
        if reduced is not NotImplemented:
            self.copied_definitions.append(obj)
        return reduced


def _is_decorated(obj: Any) -> bool:
    return isinstance(obj, functools._lru_cache_wrapper) or getattr(obj, "__code__", None) is _DISPATCHER


def _reduce_decorated(obj: Any) -> Any:
    """What `functools` wrapped is wrapped anew by a reader that can't import it."""
    if _is_found_by_name(obj) and obj.__module__ not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return NotImplemented
    if isinstance(obj, functools._lru_cache_wrapper):
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    return _dispatching, (dict(obj.registry),)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatching(registry: dict[type, Any]) -> Any:
    dispatcher = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatcher.register(kind, function)
    return dispatcher


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.device.type in ("cpu", "meta") and tensor.is_leaf:
        return NotImplemented
    copy = tensor.detach().cpu()
    if isinstance(tensor, torch.nn.Parameter):
        copy = torch.nn.Parameter(copy, tensor.requires_grad)
    vars(copy).update(vars(tensor))
    return copy.__reduce_ex__(5)


@contextlib.contextmanager
def explained(name: str | Callable[[], str]) -> Iterator[None]:
    """Names the value in a failure to pickle it."""
    try:
        yield
    except (TypeError, AttributeError, ValueError, RuntimeError, pickle.PickleError) as error:
        raise TypeError(
            f"{name() if callable(name) else name} can't be pickled, so it can't reach another process: "
            f"{error.__cause__ or error}. Pass plain data. Open files, sockets and locks, and call torch.compile "
            "and torch.jit, in the rank that uses them."
        ) from None


def dumps(obj: object, name: str = "The value") -> bytes:
    """Pickles `obj` for another rank."""
    file = io.BytesIO()
    with explained(name):
        Pickler(file, same_program=True).dump(obj)
    return file.getvalue()


def loads_with(data: bytes, known: Sequence[Any]) -> Any:
    """Reads a pickle whose persistent ids are places in `known`."""
    reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(known.__getitem__)})
    return reader(io.BytesIO(data)).load()
