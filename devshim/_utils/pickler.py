"""Pickles what travels between processes: functions and classes from a notebook, and tensors from any device."""

import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from . import compat
from .tensors import as_pickle_buffer, tensor_from_buffer

# A storage at least this large keeps the buffer that it was unpickled from, so that ranks can share that memory.
_MIN_SHARED_BYTES = 1 << 16
# Every function that `functools.singledispatch` makes has this code.
_SINGLEDISPATCH_CODE = functools.singledispatch(id).__code__  # type: ignore[attr-defined]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, except that tensors arrive on the CPU and functions keep their file names.

    Args:
        file: Where the pickle goes.
        same_program: Whether the reader has the writer's `__main__`, as another rank does. Its functions and classes
            are then sent by name, and otherwise by value.
        buffer_callback: As for `pickle.Pickler`. It gets the memory of tensors and arrays.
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
        self.pickled_by_value: list[Any] = []  # The functions and classes that the reader gets copies of.
        self.source_files: set[str] = set()  # The files that those were defined in.
        self._global_generators = {
            id(getattr(module, name)): (module, name) for module, name in compat.global_generator_locations()
        }

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            return _reduce_tensor(obj)
        if isinstance(obj, torch.TypedStorage):
            return compat.make_typed_storage, (compat.untyped_storage_of(obj), obj.dtype)
        if isinstance(obj, torch.UntypedStorage) and obj.device.type != "meta":
            return _rebuild_storage, (as_pickle_buffer(obj.cpu()),)
        if isinstance(obj, types.CodeType):
            # cloudpickle's own reducer drops the file name, and with it the user's line in tracebacks.
            self.source_files.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        if location := self._global_generators.get(id(obj)):
            # `from random import shuffle` is a method of a global generator. No seed would reach a copy of that.
            return getattr, location
        if type(obj) is functools.cached_property:  # Before Python 3.12 it holds a lock.
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        if isinstance(obj, type | types.FunctionType) or compat.is_lru_cached(obj):
            return self._reduce_definition(obj)
        return _reduce_by_name(obj)

    def _reduce_definition(self, definition: Any) -> Any:
        """Reduce a function or a class. `NotImplemented` makes pickle send its name."""
        if compat.is_rebuilder_for_newer_dtypes(definition):
            return functools.partial, (compat.rebuild_tensor_of_newer_dtype,)
        if self._same_program and is_found_by_name(definition):
            return NotImplemented
        if compat.is_lru_cached(definition) or getattr(definition, "__code__", None) is _SINGLEDISPATCH_CODE:
            reduced = _reduce_functools_wrapper(definition)
        else:
            reduced = super().reducer_override(definition)
        if reduced is not NotImplemented:
            self.pickled_by_value.append(definition)
        return reduced


class TensorExtractingPickler(Pickler):
    """Pickles a value for another rank, with an index into `tensors` in place of each tensor."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, same_program=True)
        self.tensors: list[torch.Tensor] = []
        self._index_by_id: dict[int, int] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) not in (torch.Tensor, torch.nn.Parameter) or obj.is_meta or obj.is_quantized:
            return None
        if id(obj) not in self._index_by_id:
            self._index_by_id[id(obj)] = len(self.tensors)
            self.tensors.append(obj)
        return self._index_by_id[id(obj)]


def is_module_pickled_by_value(module_name: str) -> bool:
    return module_name == "__main__" or module_name in cloudpickle.list_registry_pickle_by_value()


def is_found_by_name(definition: Any) -> bool:
    owner: Any = sys.modules.get(definition.__module__)
    for name in getattr(definition, "__qualname__", "").split("."):
        owner = getattr(owner, name, None)
    return owner is definition


def _reduce_by_name(obj: Any) -> Any:
    """Reduce a module of a class of its own, such as `torch.backends.cudnn`, or one of `torch.ops`' operators."""
    if compat.is_operator(obj):
        return pkgutil.resolve_name, (f"torch:ops.{obj}",)
    if type(obj) is types.ModuleType or not isinstance(obj, types.ModuleType):  # cloudpickle knows plain modules.
        return NotImplemented
    if sys.modules.get(obj.__name__) is obj:
        return importlib.import_module, (obj.__name__,)
    parent_name, _, attribute = obj.__name__.rpartition(".")
    if getattr(sys.modules.get(parent_name), attribute, None) is obj or parent_name == "torch.ops":
        return pkgutil.resolve_name, (obj.__name__,)
    return NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.device.type in ("cpu", "meta") and tensor.is_leaf:
        return NotImplemented
    cpu_copy = tensor.detach().cpu()
    if isinstance(tensor, torch.nn.Parameter):
        cpu_copy = torch.nn.Parameter(cpu_copy, tensor.requires_grad)
    vars(cpu_copy).update(vars(tensor))
    return cpu_copy.__reduce_ex__(5)


def _rebuild_storage(buffer: Any) -> torch.UntypedStorage:
    data = tensor_from_buffer(buffer, torch.uint8)
    if isinstance(buffer, memoryview) and len(buffer) >= _MIN_SHARED_BYTES:
        return data.untyped_storage()
    return data.clone().untyped_storage()


def _reduce_functools_wrapper(wrapper: Any) -> Any:
    """Reduce the result of `lru_cache` or `singledispatch`. A reader that can't import it wraps the function anew."""
    if is_found_by_name(wrapper) and not is_module_pickled_by_value(wrapper.__module__):
        return NotImplemented
    if compat.is_lru_cached(wrapper):
        return _rebuild_lru_cache, (wrapper.__wrapped__, wrapper.cache_parameters())
    return _rebuild_singledispatch, (dict(wrapper.registry),)


def _rebuild_lru_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _rebuild_singledispatch(registry: dict[type, Any]) -> Any:
    dispatcher = functools.singledispatch(registry[object])
    for cls, function in registry.items():
        dispatcher.register(cls, function)
    return dispatcher
