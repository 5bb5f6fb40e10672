"""Gets the lambdas and classes that were made in a rank to DataLoader workers that are not forked, as on macOS."""

import io
import pickle
import types
from typing import Any

import torch

from .._utils.arrays import is_array
from .._utils.definitions import reduce_by_key
from .._utils.log import log_and_ignore
from .._utils.pickler import Pickler, is_found_by_name


def stand_ins_for(data_loader: Any) -> dict[str, Any]:
    """Return stand-ins for the DataLoader's attributes that a new interpreter could not import by name."""
    values = {name: getattr(data_loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    return {name: _PickledByValue(value) for name, value in values.items() if _holds_local_definition(value)}


class _PickledByValue:
    """Unpickles as `value` itself."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> Any:
        file = io.BytesIO()
        _WorkerPickler(file, same_program=True).dump(self._value)
        return pickle.loads, (file.getvalue(),)


class _WorkerPickler(Pickler):
    """Copies only what has neither a key nor a name. A worker couldn't send back an instance of a copied class."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = reduce_by_key(self, obj)
        return super().reducer_override(obj) if reduced is NotImplemented else reduced


class _DefinitionFinder(pickle.Pickler):
    found_local_definition = False

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, type | types.FunctionType) and not is_found_by_name(obj):
            self.found_local_definition = True
            return 0
        return 0 if torch.is_tensor(obj) or is_array(obj) else None  # Their data needn't be copied for this.


def _holds_local_definition(value: Any) -> bool:
    finder = _DefinitionFinder(io.BytesIO())
    with log_and_ignore("look through a DataLoader's attribute", Exception):  # The DataLoader will report it.
        finder.dump(value)
    return finder.found_local_definition
