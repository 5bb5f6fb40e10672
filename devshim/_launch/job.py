"""Carries the user's function and its arguments to the ranks, and their results back.

The caller pickles them once, into a file in memory. Each rank maps that file copy-on-write, so the ranks share large
tensors and arrays until they write to them.

A *definition* here is a function or a class that the ranks can't import, such as one from a notebook, and so get a
copy of.
"""

import contextlib
import ctypes
import inspect
import io
import linecache
import mmap
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import cloudpickle
from torch import nn

from .._utils import compat
from .._utils.log import log_and_ignore
from .._utils.pickler import Pickler, is_module_pickled_by_value
from .._utils.pickling import explain_pickling_errors, loads_with_references

_BUFFER_ALIGNMENT = 64
_MFD_CLOEXEC = 1


class ByteRange(NamedTuple):
    start: int
    end: int


class _JobPickler(Pickler):
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, same_program=False, buffer_callback=buffers.append)
        self.parameters: list[nn.Parameter] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Parameter):
            self.parameters.append(obj)
        return super().reducer_override(obj)


class Job(contextlib.AbstractContextManager["Job"]):
    """The function and its arguments, in the caller.

    Attributes:
        file: Holds the pickles, and then the memory of each tensor and array.
        layout: Where each of those is in the file.
        may_use_optimizer: Whether the code seems to mention `torch.optim`.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        pickles = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = _JobPickler(pickles, buffers)
        # Each part is dumped by itself, so that an error can name it. `load_job` reads them in this order.
        pickler.dump(len(args))
        with _pickle_module_by_value_if_needed(getattr(fn, "func", fn)):
            with explain_pickling_errors(lambda: _name_unpicklable_variable(fn, pickler.pickled_by_value)):
                pickler.dump(fn)
            for index, argument in enumerate(args):
                with explain_pickling_errors(f"args[{index}], a {type(argument).__name__},"):
                    pickler.dump(argument)
        self.may_use_optimizer = b"optim" in bytes(pickles.getbuffer()[: 1 << 20])
        self._definitions = list(pickler.pickled_by_value)
        pickler.dump((self._definitions, pickler.parameters))
        # A notebook's cells are in no file, and `inspect` and TorchScript need their text.
        pickler.dump({name: linecache.getlines(name) for name in pickler.source_files if not os.path.exists(name)})

        self.file = _open_file_in_memory()
        self.layout = [self._append(buffer) for buffer in (pickles.getbuffer(), *(buffer.raw() for buffer in buffers))]
        self.file.flush()

    def _append(self, buffer: memoryview) -> ByteRange:
        start = self.file.tell()
        end = start + self.file.write(buffer)
        self.file.write(bytes(-end % _BUFFER_ALIGNMENT))
        return ByteRange(start, end)

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def loads_from_rank(self, data: bytes) -> Any:
        """Unpickle what `dumps_for_caller` wrote."""
        return loads_with_references(data, self._definitions)


class LoadedJob(NamedTuple):
    """One rank's copy of the function and its arguments."""

    fn: Callable[..., Any]
    args: list[Any]
    definitions: list[Any]
    parameters: list[nn.Parameter]  # Those of the models that came with `fn` and `args`.


def load_job(descriptor: int, layout: list[ByteRange]) -> LoadedJob:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    pickles, *buffers = (memory[start:end] for start, end in layout)
    unpickler = pickle.Unpickler(io.BytesIO(pickles), buffers=buffers)
    num_args = unpickler.load()
    fn = unpickler.load()
    args = [unpickler.load() for _ in range(num_args)]
    definitions, parameters = unpickler.load()
    for filename, lines in unpickler.load().items():
        linecache.cache[filename] = (0, None, lines, filename)
    for definition in definitions:  # Plain pickle must find them by name, as it would in the caller.
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
            setattr(sys.modules["__main__"], definition.__qualname__, definition)
    return LoadedJob(fn, args, definitions, parameters)


def dumps_for_caller(obj: object, definitions: Sequence[Any]) -> bytes:
    """Pickle a rank's result. The caller's definitions go back by index, since a copy would overwrite its classes."""
    index_by_id = {id(definition): index for index, definition in enumerate(definitions)}

    class PicklerWithReferences(Pickler):
        def persistent_id(self, item: object) -> int | None:
            return index_by_id.get(id(item))

    file = io.BytesIO()
    pickler_class = PicklerWithReferences if definitions else Pickler  # `persistent_id` slows down every object.
    pickler_class(file, same_program=False).dump(obj)
    return file.getvalue()


def _open_file_in_memory() -> IO[bytes]:
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # Unlike /dev/shm, which containers keep small, a memfd is limited by memory alone. conda's Pythons are built
    # without `os.memfd_create`, but every C library that torch runs on has the call.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"devshim", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def _name_unpicklable_variable(fn: Any, definitions: list[Any]) -> str:
    """Name the innermost of the user's variables that `fn` reaches and that can't be pickled."""
    user_modules = ("__main__", getattr(fn, "__module__", None))
    for function in reversed(definitions):
        if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__") not in user_modules:
            continue
        with log_and_ignore("read a closure, one of whose variables has no value yet", ValueError):
            variables = inspect.getclosurevars(function)
            for name, value in {**variables.globals, **variables.nonlocals}.items():
                if not _can_pickle(value):
                    return f"{name}, a {type(value).__name__} that {function.__name__}() uses,"
    return "fn, or a variable that it uses,"


def _can_pickle(value: object) -> bool:
    try:
        Pickler(io.BytesIO(), same_program=False, buffer_callback=lambda _: None).dump(value)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _pickle_module_by_value_if_needed(fn: Any) -> Iterator[None]:
    module = sys.modules.get(getattr(fn, "__module__", ""))
    if module is None or is_module_pickled_by_value(module.__name__) or _can_ranks_import(module):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _can_ranks_import(module: types.ModuleType) -> bool:
    """They can't if it was loaded from a path, or if importing it is what calls `spawn`."""
    package = module.__name__.partition(".")[0]
    is_on_path = any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return is_on_path and not compat.is_being_imported(module)
