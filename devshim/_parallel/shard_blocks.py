"""Chooses the blocks of a sharded model: the submodules whose parameters are gathered together."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

Blocks = type[nn.Module] | str | Iterable[type[nn.Module] | str] | None


def find_blocks(model: nn.Module, blocks: Blocks) -> dict[str, nn.Module]:
    """Return the blocks by path, without the model itself. `blocks` is the argument of `shard`."""
    candidates = set(_repeated_children(model)) if blocks is None else _instances(model, blocks)
    every_use = list(model.named_parameters(remove_duplicate=False))
    num_uses = Counter(id(parameter) for _, parameter in every_use)
    num_paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def owns_its_parameters(block: nn.Module) -> bool:
        # A tied weight must be there whenever any of its users runs, so it is left to the module around them all.
        own_uses = Counter(id(parameter) for _, parameter in block.named_parameters(remove_duplicate=False))
        return bool(own_uses) and all(num_uses[key] == count * num_paths[block] for key, count in own_uses.items())

    return {
        path: module
        for path, module in model.named_modules()
        if module in candidates and module is not model and owns_its_parameters(module)
    }


def _has_forward(module: nn.Module) -> bool:
    """Containers such as `ModuleList` are never called, so nothing would gather their parameters."""
    return type(module).forward is not nn.Module.forward and not isinstance(module, nn.ParameterList | nn.ParameterDict)


def _repeated_children(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost children of `ModuleList`s and `Sequential`s that have a sibling of the same class."""
    is_sequence = isinstance(module, nn.ModuleList | nn.Sequential)
    num_siblings = Counter(map(type, module.children()))
    for child in module.children():
        if is_sequence and num_siblings[type(child)] > 1:
            yield from _callable_modules(child)
        else:
            yield from _repeated_children(child)


def _callable_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module, or the members of a container, as in `ModuleList([ModuleList([attention, mlp]), ...])`."""
    if _has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_modules(child)


def _instances(model: nn.Module, blocks: Blocks) -> set[nn.Module]:
    wanted = list(blocks) if isinstance(blocks, Iterable) and not isinstance(blocks, str | nn.Module) else [blocks]
    found: set[nn.Module] = set()
    for entry in wanted:
        if isinstance(entry, str):
            name = entry.strip()
            instances = {module for module in model.modules() if type(module).__name__ == name}
        elif isinstance(entry, type) and issubclass(entry, nn.Module):
            name = entry.__name__
            instances = {module for module in model.modules() if isinstance(module, entry)}
        else:
            raise TypeError(f"blocks holds a {type(entry).__name__}. Pass module classes, or their names.")
        if not instances:
            present = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
            raise ValueError(f"blocks names {name}, but the model has no such module. It has: {present}.")
        if not all(map(_has_forward, instances)):
            raise ValueError(f"blocks names {name}, which has no forward(). Name the class of the modules inside it.")
        found |= instances
    return found
