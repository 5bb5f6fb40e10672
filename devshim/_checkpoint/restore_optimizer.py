"""Plans how an optimizer gets its saved state."""

import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._backends.sharding import is_spread
from .changes import Changes, RiskyLoad, Undo
from .fit import DoesNotFit, check_keys, describe
from .state_dicts import is_partitioned_optimizer

# The entries of an optimizer's state that have their parameter's shape.
_PARAMETER_SHAPED_STATE = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg", "sum"}
# These choose an optimizer's kernels, and one device's choice fails on another. The live optimizer keeps its own.
_KERNEL_OPTIONS = ("capturable", "fused", "foreach")


def plan_optimizer(changes: Changes, optimizer: Optimizer, saved: Any, path: str) -> None:
    fitted = _fit(optimizer, saved, path)
    parameters = {
        number: parameter
        for live_group, saved_group in zip(optimizer.param_groups, fitted["param_groups"])
        for parameter, number in zip(live_group["params"], saved_group["params"])
    }

    def get_state() -> Any:
        state = changes.file.fetch_all({key: value for key, value in fitted.items() if key != "state"})
        state["state"] = {}
        for number, entries in fitted["state"].items():
            if number in parameters and is_spread(parameters[number]):
                spread = functools.partial(_spread_entry, changes, optimizer, parameters[number])
                state["state"][number] = {key: spread(key, value) for key, value in entries.items()}
            else:
                state["state"][number] = changes.file.fetch_all(entries)
        return state

    def load(state: Any) -> None:
        if any(parameter.is_meta for parameter in parameters.values()):  # torch would move the state there too.
            raise DoesNotFit(f"{path} has parameters on the meta device", hint="Put their model in into as well")
        _load(optimizer, state, path)

    changes.risky_loads.append(RiskyLoad(path, get_state, lambda: _back_up(optimizer), load))


def _fit(optimizer: torch.optim.Optimizer, saved: Any, path: str) -> Any:
    """Return the state dict to load. torch itself would accept state of any shape, and fail at the next step."""
    check_keys(("state", "param_groups"), saved, path)
    check_keys((), saved["state"], f"{path}.state")
    for group in saved["param_groups"]:
        check_keys(["params"], group, f"a parameter group of {path}")
    live_sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if live_sizes != saved_sizes:
        raise DoesNotFit(f"{path} has groups of {live_sizes} parameters, and the file has {saved_sizes}")
    groups = []
    for live_group, saved_group in zip(optimizer.param_groups, saved["param_groups"]):
        groups.append(saved_group | {key: live_group[key] for key in _KERNEL_OPTIONS if key in live_group})
        for parameter, number in zip(live_group["params"], saved_group["params"]):
            _check_parameter_state(parameter, saved["state"].get(number, {}), f"parameter {number} of {path}")
    return {**saved, "state": dict(saved["state"]), "param_groups": groups}


def _check_parameter_state(parameter: torch.Tensor, state: dict[str, Any], name: str) -> None:
    check_keys((), state, name)
    if nn.parameter.is_lazy(parameter):
        return
    for key, value in state.items():
        if key in _PARAMETER_SHAPED_STATE and torch.is_tensor(value) and value.ndim and value.shape != parameter.shape:
            raise DoesNotFit(f"{name} is {describe(parameter)}, and its {key} in the file is {describe(value)}")


def _spread_entry(changes: Changes, optimizer: Optimizer, parameter: torch.Tensor, key: str, saved: Any) -> Any:
    """Return one entry of a sharded parameter's state, spread as the optimizer itself would have made it."""
    if not isinstance(saved, torch.Tensor) or saved.ndim == 0:
        return changes.file.fetch_all(saved)
    current = optimizer.state.get(parameter, {}).get(key)
    if isinstance(current, torch.Tensor) and is_spread(current) and current.shape == saved.shape:
        # torch's own loading keeps such a tensor. Filling it at the end avoids holding the state twice.
        if type(optimizer).load_state_dict is Optimizer.load_state_dict and current.dtype == parameter.dtype:
            changes.fill_later(current, saved)
            return current
        return changes.spread_now(current, saved)
    like = parameter.detach() if saved.shape == parameter.shape else parameter.new_empty(saved.shape)
    return changes.spread_now(like.to(saved.dtype), saved)


def _back_up(optimizer: Any) -> Undo:
    """Loading replaces an optimizer's tensors and never writes to them, so they need no copy."""
    if not is_partitioned_optimizer(optimizer):
        return functools.partial(optimizer.load_state_dict, optimizer.state_dict())
    groups, local_state = [dict(group) for group in optimizer.param_groups], optimizer.optim.state_dict()

    def undo() -> None:  # Its own `state_dict()` would need every rank.
        optimizer.param_groups = groups
        optimizer.optim.load_state_dict(local_state)

    return undo


def _load(optimizer: Optimizer, state: Any, path: str) -> None:
    # Another kind of optimizer's state loads without an error, but lacks some options, such as Adam's `betas`.
    options_by_group = [optimizer.defaults.keys() & group for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    # This is checked afterwards, because loading fills in the options that files from an older torch lack.
    for options, group in zip(options_by_group, optimizer.param_groups):
        check_keys(options, group, f"the parameter group of {path}, of type {type(optimizer).__name__},")
