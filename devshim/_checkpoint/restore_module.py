"""Plans how a module gets its saved state."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._backends.sharding import is_spread
from .._utils import compat
from .changes import Changes, RiskyLoad, Undo
from .fit import DoesNotFit, check_keys, check_writable, list_keys
from .plain import as_kind_of
from .state_dicts import add_wrappers, get_metadata, rename_keys, strip_wrappers


def plan_module(changes: Changes, module: nn.Module, saved: Any, path: str) -> None:
    live = module.state_dict(keep_vars=True)
    state = _with_live_keys(module, live, saved, path)
    # What doesn't fit may still load, if the module's own code renames the keys or resizes itself.
    misfit = _check_entries(changes, module, live, state, path)
    _plan_allocation(changes, module, live, path)

    # Spread tensors are filled one at a time, at the end. Until then each stands in for its own saved value, so that
    # `load_state_dict()` still runs the module's hooks and loads the rest.
    own_tensors = {id(tensor) for tensor in itertools.chain(module.parameters(), module.buffers())}
    spread = {key: value for key, value in live.items() if key in state and _is_spread_tensor(value)}
    filled_later = {key: tensor for key, tensor in spread.items() if id(tensor) in own_tensors}

    def get_state() -> Any:
        fetched = copy.copy(state)  # This keeps its metadata.
        for key, value in state.items():
            if key in filled_later:
                fetched[key] = filled_later[key]
            elif key in spread:
                fetched[key] = changes.spread_now(spread[key], value)
            else:
                fetched[key] = as_kind_of(live.get(key), changes.file.fetch_all(value))
        return fetched

    if misfit or _may_refuse(module, live):
        load = RiskyLoad(path, get_state, lambda: _back_up(module), lambda state: _load(module, state, misfit))
        changes.risky_loads.append(load)
    else:  # That spares a backup, which would be a second copy of the model.
        changes.safe_changes.append(lambda: module.load_state_dict(get_state()))
    for key in {id(tensor): key for key, tensor in filled_later.items()}.values():  # A tied weight is filled once.
        changes.fill_later(filled_later[key], state[key])


def _is_spread_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_spread(value)


def _with_live_keys(module: nn.Module, live: Mapping[str, Any], saved: Any, path: str) -> Any:
    """Return the saved state with the prefixes of the module's wrappers, which the file usually lacks."""
    check_keys((), saved, path)
    if live.keys() == saved.keys():
        return saved
    live_keys = {strip_wrappers(module, key): key for key in (*(get_metadata(live) or ()), *live)}
    return rename_keys(saved, lambda key: live_keys.get(key, add_wrappers(module, str(key))))


def _check_entries(
    changes: Changes, module: nn.Module, live: Mapping[str, Any], state: Any, path: str
) -> DoesNotFit | None:
    """Raise for an entry that can't load. Return the first misfit that the module's own code may mend."""
    misfits = []
    if different_keys := live.keys() ^ state.keys():
        misfits.append(_key_misfit(module, live, state, path))
        if not all(_has_own_loading_code(module, key) for key in different_keys):
            raise misfits[0]
    for key, value in live.items():
        if not isinstance(value, torch.Tensor):  # It is a submodule's extra state, which only that can judge.
            continue
        entry_path = f"{path}.{strip_wrappers(module, key)}"
        check_writable(value, entry_path)
        if key not in state:
            if value.is_meta:  # It might be left with whatever its new memory held.
                raise misfits[0]
            continue
        try:
            changes.check_tensor(value, state[key], entry_path)
        except DoesNotFit as error:
            if is_spread(value) or not _has_own_loading_code(module, key):
                raise
            misfits.append(error)
    return misfits[0] if misfits else None


def _key_misfit(module: nn.Module, live: Mapping[str, Any], state: Any, path: str) -> DoesNotFit:
    wanted, found = ({strip_wrappers(module, key) for key in keys} for keys in (live, state))
    if missing := wanted - found:
        return DoesNotFit(f"{path} needs {list_keys(missing)}, and the file has {list_keys(found)}")
    return DoesNotFit(f"the file has {list_keys(found - wanted)}, for which {path} has no place")


def _has_own_loading_code(module: nn.Module, key: str) -> bool:
    """Whether a module on the way to this key runs code of its own when a state dict is loaded."""
    if _overrides_load_state_dict(module):
        return True
    owner: nn.Module | None = module
    for name in key.split("."):
        if owner is None:
            break
        if compat.customizes_loading(owner):
            return True
        owner = compat.child_module(owner, name)
    return False


def _overrides_load_state_dict(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict


def _may_refuse(module: nn.Module, live: Mapping[str, Any]) -> bool:
    """Whether loading runs code that isn't torch's own, and so may raise even though every tensor fits."""
    if _overrides_load_state_dict(module) or not all(isinstance(value, torch.Tensor) for value in live.values()):
        return True
    return any(compat.loads_with_foreign_code(submodule) for submodule in module.modules())


def _plan_allocation(changes: Changes, module: nn.Module, live: Mapping[str, Any], path: str) -> None:
    tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    on_meta = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
    if not on_meta:
        return
    in_state_dict = {id(value) for value in live.values()}
    if unsaved := [strip_wrappers(module, name) for name, tensor in on_meta.items() if id(tensor) not in in_state_dict]:
        raise DoesNotFit(
            f"{path} has {list_keys(unsaved)} on the meta device, and a state dict doesn't hold non-persistent buffers",
            hint="Create those on a real device before load()",
        )
    is_on_device = any(is_spread(tensor) or not (tensor.is_meta or tensor.is_cpu) for tensor in tensors.values())
    for tensor in on_meta.values():
        changes.meta_tensors[id(tensor)] = (tensor, changes.context.device if is_on_device else torch.device("cpu"))


def _back_up(module: nn.Module) -> Undo:
    def copy_of(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return copy.deepcopy(value)
        if nn.parameter.is_lazy(value) or is_spread(value):  # Spread ones only change once nothing can fail.
            return value
        return value.detach().to("cpu", copy=True)

    backup = module.state_dict(keep_vars=True)
    backup.update({key: copy_of(value) for key, value in backup.items()})
    return lambda: module.load_state_dict(backup)


def _load(module: nn.Module, state: Any, misfit: DoesNotFit | None) -> None:
    try:
        result = module.load_state_dict(state)
    except RuntimeError as error:
        if misfit is None:
            raise
        raise misfit from error
    # A module's own `load_state_dict()` may not be strict.
    if misfit is not None and getattr(result, "missing_keys", None):
        raise misfit
