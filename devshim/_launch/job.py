"""Carries the function and its arguments to the ranks, and their results back."""

import contextlib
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
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from .._pickling import Pickler, explained, loads_with

_ALIGNMENT = 64

Spans = list[tuple[int, int]]


class Job(contextlib.AbstractContextManager["Job"]):
    """One file in memory that every rank maps privately, so large tensors and arrays are shared until written."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        pickler = Pickler(stream, same_program=False, buffer_callback=buffers.append)
        pickler.dump(len(args))
        with _copying_module_if_needed(getattr(fn, "func", fn)):
            with explained(lambda: _blame(fn, pickler) or "fn, or a variable that it uses,"):
                pickler.dump(fn)
            for index, argument in enumerate(args):
                with explained(f"args[{index}], a {type(argument).__name__},"):
                    pickler.dump(argument)
        self.mentions_optimizers = b"optim" in bytes(stream.getbuffer()[: 1 << 20])
        self.definitions = list(pickler.copied_definitions)
        pickler.dump(self.definitions)
        # A notebook's cells are in no file, and `inspect` and TorchScript need their text.
        pickler.dump({name: linecache.getlines(name) for name in pickler.source_files if not os.path.exists(name)})
        # Unlike /dev/shm, which containers keep small, a memfd is limited by memory alone.
        self.file = open(os.memfd_create("devshim"), "w+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
        self.spans: Spans = []
        for buffer in (stream.getbuffer(), *(buffer.raw() for buffer in buffers)):
            start = self.file.tell()
            self.spans.append((start, start + self.file.write(buffer)))
            self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
        self.file.flush()

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def loads(self, data: bytes) -> Any:
        """Reads what `dumps_for_caller` wrote."""
        return loads_with(data, self.definitions)


def _blame(fn: Any, pickler: Pickler) -> str | None:
    """Names the innermost of the user's variables that `fn` reaches and that can't be pickled."""
    modules = "__main__", getattr(fn, "__module__", None)
    for function in reversed(pickler.copied_definitions):
        if not isinstance(function, types.FunctionType) or function.__globals__.get("__name__") not in modules:
            continue
        with contextlib.suppress(ValueError):  # a closure's variable with no value yet
            used = inspect.getclosurevars(function)
            for name, value in {**used.globals, **used.nonlocals}.items():
                try:
                    Pickler(io.BytesIO(), same_program=False, buffer_callback=lambda _: None).dump(value)
                except Exception:
                    return f"{name}, a {type(value).__name__} that {function.__name__}() uses,"
    return None


@contextlib.contextmanager
def _copying_module_if_needed(fn: Any) -> Iterator[None]:
    """Ranks import what they can. They can't import a module loaded from a path, nor one that spawns on import."""
    module = sys.modules.get(getattr(fn, "__module__", ""))
    spec = getattr(module, "__spec__", None)
    if module is None or module.__name__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        yield
        return
    top = module.__name__.partition(".")[0]
    is_found = any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    with contextlib.ExitStack() as stack:
        if not is_found or getattr(spec, "_initializing", False):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class Task:
    """One rank's copy of a job."""

    def __init__(self, descriptor: int, spans: Spans) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
        stream, *buffers = (memory[start:end] for start, end in spans)
        reader = pickle.Unpickler(io.BytesIO(stream), buffers=buffers)
        self.fn, *self.args = (reader.load() for _ in range(reader.load() + 1))
        self.definitions = reader.load()
        for name, lines in reader.load().items():
            linecache.cache[name] = (0, None, lines, name)
        for definition in self.definitions:  # so that plain pickle finds them, as it would in the caller
            if definition.__module__ == "__main__" and definition.__qualname__.isidentifier():
                setattr(sys.modules["__main__"], definition.__qualname__, definition)
            _known_to_workers(id(definition), definition)


# What came as a copy has no importable name. Between a rank and its loader workers, it goes by a key.
_by_key: dict[int, Any] = {}
_keys: dict[int, int] = {}


def _known_to_workers(key: int, definition: Any = None) -> Any:
    if key not in _by_key:
        _by_key[key] = pickle.loads(definition) if isinstance(definition, bytes) else definition
        _keys[id(_by_key[key])] = key
        ForkingPickler.reducer_override = _reduce_for_worker  # type: ignore[method-assign]
    return _by_key[key]


def _reduce_for_worker(_: object, obj: Any, /) -> Any:
    if id(obj) not in _keys:
        return NotImplemented
    is_for_new_interpreter = get_spawning_popen() is not None
    return _known_to_workers, (_keys[id(obj)], dumps_for_caller(obj, []) if is_for_new_interpreter else None)


def dumps_for_caller(obj: object, definitions: list[Any]) -> bytes:
    """The caller's own classes go back by number. A copy would overwrite their methods there."""
    numbers = {id(definition): number for number, definition in enumerate(definitions)}
    writer = type("Writer", (Pickler,), {"persistent_id": staticmethod(lambda item: numbers.get(id(item)))})
    stream = io.BytesIO()
    (writer if numbers else Pickler)(stream, same_program=False).dump(obj)
    return stream.getvalue()
