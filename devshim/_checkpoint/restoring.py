"""Puts a checkpoint's contents into live objects: all of it, or nothing."""

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn

from .. import _tree
from .._collectives.cargo import expanded_dimensions, is_sharded
from .._errors import CheckpointError
from .._random import Generators
from .snapshot import is_stateful, plain_key, renamed

# Optimizer state that has its parameter's shape.
_MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
# These choose an optimizer's kernels for the device, and one device's choice fails on another.
_KERNEL_OPTIONS = ("capturable", "fused", "foreach")


class _Misfit(Exception):
    pass


def restore(into: Any, saved: Any, file: str) -> Any:
    if not is_stateful(into) and not isinstance(into, torch.Tensor | Mapping | MutableSequence) and not _is_live(into):
        raise TypeError(f"into is {into!r:.60}, which can't be changed in place. Pass a dict like the one saved.")
    plan = _Plan()
    try:
        plan.add(into, saved, "into")
        plan.carry_out()
    except _Misfit as misfit:
        raise CheckpointError(
            f"{file} does not fit: {misfit}. Nothing was changed. "
            "Build the objects as they were when saved, or leave that entry out of into."
        ) from misfit.__cause__
    return into


def _is_live(obj: Any) -> bool:
    return any(is_stateful(leaf) or torch.is_tensor(leaf) for _, leaf in _tree.flatten(obj, is_leaf=is_stateful))


def _listed(keys: Any) -> str:
    names = sorted(map(repr, keys))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "") or "nothing"


class _Plan:
    """What can be checked is checked first. What can only be tried is tried next, with a way back."""

    def __init__(self) -> None:
        self._tried: list[tuple[str, Any, Any]] = []
        self._checked: list[Callable[[], object]] = []

    def add(self, live: Any, saved: Any, path: str) -> None:
        if isinstance(live, torch.Tensor):
            _check_tensor(live, saved, path)
            self._checked.append(lambda: live.copy_(saved))
        elif is_stateful(live):
            self._add_stateful(live, saved, path)
        elif isinstance(live, Mapping):
            _check_keys(live.keys(), saved, path)
            for key, value in live.items():
                self._add_entry(live, key, value, saved[key], path)
        elif isinstance(live, MutableSequence) and isinstance(saved, list | tuple) and not _is_live(live):
            self._checked += [live.clear, lambda: live.extend(saved)]
        elif isinstance(live, list | tuple) and isinstance(saved, list | tuple) and len(live) == len(saved):
            for index, value in enumerate(live):
                self._add_entry(live, index, value, saved[index], path)
        else:
            raise _Misfit(f"{path} is {_described(live)}, and the file has {_described(saved)}")

    def _add_entry(self, parent: Any, key: Any, live: Any, saved: Any, path: str) -> None:
        is_same_container = type(live) in (dict, list) and isinstance(saved, type(live))
        if is_same_container and live == {}:  # a record that the run fills as it goes
            self._checked.append(lambda: live.update(saved))
        elif is_same_container or _is_live(live):
            self.add(live, saved, _tree.child_path(path, key))
        elif isinstance(parent, MutableMapping | MutableSequence):
            self._checked.append(lambda: parent.__setitem__(key, saved))

    def _add_stateful(self, live: Any, saved: Any, path: str) -> None:
        if not hasattr(live, "load_state_dict"):
            raise TypeError(f"{path} is a {type(live).__name__}, with no load_state_dict(). Add one, or leave it out.")
        if isinstance(live, nn.Module):
            saved, is_sure_to_fit = _module_state(live, saved, path)
            if is_sure_to_fit:  # so it needs no copy to go back to
                self._checked.append(functools.partial(live.load_state_dict, saved))
                return
        elif isinstance(live, torch.optim.Optimizer):
            saved = _optimizer_state(live, saved, path)
        elif isinstance(live, torch.optim.lr_scheduler.LRScheduler):  # which would take any dict
            _check_keys([key for key in live.state_dict() if not key.startswith("_")], saved, path)
        elif isinstance(live, torch.amp.GradScaler) and saved == {}:  # it was disabled on that backend
            return
        self._tried.append((path, live, saved))

    def carry_out(self) -> None:
        undo = []
        # Reading the generators needs every rank and the device, so they come last and need no way back.
        for path, live, saved in sorted(self._tried, key=lambda entry: isinstance(entry[1], Generators)):
            is_optimizer = isinstance(live, torch.optim.Optimizer)
            if not isinstance(live, Generators):  # an optimizer replaces its tensors, and never writes to them
                undo.append((live, live.state_dict() if is_optimizer else copy.deepcopy(live.state_dict())))
            options = [live.defaults.keys() & group for group in live.param_groups] if is_optimizer else []
            try:
                live.load_state_dict(saved)
                for index, wanted in enumerate(options):  # after loading, which fills in what older files lack
                    _check_keys(wanted, live.param_groups[index], f"the {type(live).__name__}'s parameter group")
            except Exception as error:
                for owner, state in reversed(undo):
                    owner.load_state_dict(state)
                reason = str(error) if isinstance(error, _Misfit | CheckpointError) else repr(error)
                raise _Misfit(f"{path} refused its state: {reason.rstrip('.')}") from error
        with torch.no_grad():
            for change in self._checked:
                change()


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if isinstance(value, list | tuple) else "")


def _check_keys(wanted: Any, saved: Any, path: str) -> None:
    if not isinstance(saved, Mapping):
        raise _Misfit(f"{path} needs a dict, and the file has {_described(saved)}")
    if missing := [key for key in wanted if key not in saved]:
        raise _Misfit(f"{path} needs {_listed(missing)}, and the file has {_listed(saved)}")


def _check_tensor(live: torch.Tensor, saved: Any, path: str) -> None:
    if is_sharded(live):
        raise _Misfit(f"{path} is sharded over the ranks. Load before sharding, or use torch.distributed.checkpoint")
    if not isinstance(saved, torch.Tensor) or not (nn.parameter.is_lazy(live) or live.shape == saved.shape):
        raise _Misfit(f"{path} is {_described(live)}, and the file has {_described(saved)}")
    if saved.is_meta or saved.layout != live.layout or not torch.can_cast(saved.dtype, live.dtype):
        kinds = [f"{tensor.dtype} ({tensor.layout}, on {tensor.device.type})" for tensor in (live, saved)]
        raise _Misfit(f"{path} is {kinds[0]}, and the file has {kinds[1]}")
    if expanded_dimensions(live):
        raise _Misfit(f"{path} was made by expand(), so it can't be written to unless it is a .clone() of that")


def _module_state(module: nn.Module, saved: Any, path: str) -> tuple[Any, bool]:
    """`saved`, under the names that the module uses, wrappers included, and whether loading it can't fail."""
    live = module.state_dict(keep_vars=True)
    _check_keys((), saved, path)
    if live.keys() != saved.keys():
        wrapped = {plain_key(module, key): key for key in (*getattr(live, "_metadata", ()), *live)}
        _check_keys([plain_key(module, key) for key in live], saved, path)
        saved = renamed(saved, lambda key: wrapped.get(key, key))
    if extra := saved.keys() - live.keys():
        raise _Misfit(f"the file has {_listed(extra)}, for which {path} has no place")
    is_sure_to_fit = type(module).load_state_dict is nn.Module.load_state_dict
    owners = dict(module.named_modules(remove_duplicate=False))
    for key, value in live.items():
        if not isinstance(value, torch.Tensor):
            is_sure_to_fit = False
            continue
        try:
            _check_tensor(value, saved[key], f"{path}.{plain_key(module, key)}")
        except _Misfit:
            if is_sharded(value) or not _adapts(owners.get(key.rpartition(".")[0], module)):
                raise
            is_sure_to_fit = False
    return saved, is_sure_to_fit


def _adapts(module: nn.Module) -> bool:
    """Whether it may resize itself to fit what it loads, as a quantization observer does."""
    has_own_loading = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return has_own_loading or bool(module._load_state_dict_pre_hooks)


def _optimizer_state(optimizer: torch.optim.Optimizer, saved: Any, path: str) -> Any:
    _check_keys(("state", "param_groups"), saved, path)
    sizes = [[len(group["params"]) for group in groups] for groups in (optimizer.param_groups, saved["param_groups"])]
    if sizes[0] != sizes[1]:
        raise _Misfit(f"{path} has groups of {sizes[0]} parameters, and the file has {sizes[1]}")
    groups = []
    for live, group in zip(optimizer.param_groups, saved["param_groups"]):
        groups.append(group | {key: live[key] for key in _KERNEL_OPTIONS if key in live})
        for parameter, number in zip(live["params"], group["params"]):
            for key, value in ({} if nn.parameter.is_lazy(parameter) else saved["state"].get(number, {})).items():
                if key in _MOMENTS and torch.is_tensor(value) and value.ndim and value.shape != parameter.shape:
                    has = f"{_described(parameter)}, and its {key} in the file is {_described(value)}"
                    raise _Misfit(f"parameter {number} of {path} is {has}")
    return {**saved, "param_groups": groups}
