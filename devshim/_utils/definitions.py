"""Lets a rank and its DataLoader workers pickle the functions and classes that the rank got copies of.

multiprocessing pickles a class by its importable name, which a copy may not have. So each copy is registered under a
key. A forked worker inherits the registry. A worker that is a new interpreter gets the copy along with its key.
"""

import io
import pickle
from collections.abc import Iterable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

_definition_by_key: dict[int, Any] = {}
_key_by_id: dict[int, int] = {}


def share_with_data_loader_workers(definitions: Iterable[Any]) -> None:
    for definition in definitions:
        _register(id(definition), definition)


def _register(key: int, definition: Any) -> None:
    _definition_by_key[key] = definition
    _key_by_id[id(definition)] = key
    ForkingPickler.reducer_override = reduce_by_key  # type: ignore[method-assign]


def reduce_by_key(_: object, obj: Any, /) -> Any:
    """A pickler's `reducer_override`, for the registered definitions."""
    if id(obj) not in _key_by_id:
        return NotImplemented
    is_starting_new_interpreter = get_spawning_popen() is not None
    if not is_starting_new_interpreter:
        return _look_up, (_key_by_id[id(obj)], None)
    from .pickler import Pickler  # It imports cloudpickle.

    file = io.BytesIO()
    Pickler(file, same_program=False).dump(obj)
    return _look_up, (_key_by_id[id(obj)], file.getvalue())


def _look_up(key: int, pickled_copy: bytes | None) -> Any:
    if key not in _definition_by_key and pickled_copy is not None:
        _register(key, pickle.loads(pickled_copy))
    return _definition_by_key[key]
