"""One run of the code under test, on copies, with all that it produced by name."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _backends, _tree
from .._move import to_device
from ._devices import device


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@dataclasses.dataclass(frozen=True)
class Subject:
    """A call to compare. With `trace`, its results start with each submodule's, in the order they were computed."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool
    trace: bool = False
    random_state: Tensor = dataclasses.field(default_factory=torch.get_rng_state)

    def leaves(self, kind: type) -> dict[str, Any]:
        given = {"": getattr(self.fn, "__self__", self.fn), "args": self.args, "kwargs": self.kwargs}
        return {path: x for name in given for path, x in _tree.flatten(given[name], name) if isinstance(x, kind)}

    def run(self, backend: str, convert: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> dict[str, Any]:
        """`convert` is applied to each floating-point input, parameter, buffer and cotangent."""
        target, results = device(backend), dict[str, Any]()
        modules, arguments = self.leaves(nn.Module), self.leaves(Tensor)
        inputs = arguments | _state(modules)
        if not inputs:
            raise ValueError("No argument holds a tensor, so nothing would run on a device. Pass the inputs after fn.")

        copies: dict[int, Any] = {}  # deepcopy's memo, which keeps ties and accepts tensors that are not leaves
        roots: dict[str, Tensor] = {}
        for path, tensor in inputs.items():
            if id(tensor) not in copies:
                data = tensor.detach().to("cpu", copy=True)
                data = to_device(convert(data) if is_inexact(data) else data, target)
                if isinstance(tensor, nn.Parameter):
                    roots[path] = copies[id(tensor)] = nn.Parameter(data, tensor.requires_grad)
                    vars(roots[path]).update(vars(tensor))
                else:
                    roots[path] = data.requires_grad_(self.grad and is_inexact(data) and path in arguments)
                    copies[id(tensor)] = data.clone()  # autograd refuses to change a leaf in place
        fn, args, kwargs = copy.deepcopy((self.fn, self.args, self.kwargs), copies)
        modules = {path: copies[id(module)].to(target) for path, module in modules.items()}
        for path, module in modules.items():
            for name, part in module.named_modules(prefix=path) if self.trace else ():
                _watch(part, f"{name or 'the module itself'} ({type(part).__name__})", results)

        torch.set_rng_state(self.random_state)  # so that what is drawn on the CPU is the same in each run
        outputs = _tree.flatten(fn(*args, **kwargs), "the output")
        results.update(outputs)
        afterwards = {path: copies[id(tensor)] for path, tensor in arguments.items()} | _state(modules)
        results.update({f"{path} after the call": tensor for path, tensor in afterwards.items()})
        if ends := [leaf for _, leaf in outputs if self.grad and isinstance(leaf, Tensor) and leaf.requires_grad]:
            torch.autograd.backward(ends, _cotangents(ends, convert))
        results.update({f"the gradient of {path}": root.grad for path, root in roots.items() if root.requires_grad})
        found = {name: value for name, value in results.items() if isinstance(value, Tensor)}
        return results | dict(zip(found, _backends.named(backend).download(list(found.values()))))


def _state(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    named = (pair for path, own in modules.items() for pair in (*own.named_parameters(path), *own.named_buffers(path)))
    return dict(named)


def _cotangents(ends: list[Tensor], convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Random, since a plain sum hides errors (softmax's gradient is then zero), and exact in every dtype."""
    generator = torch.Generator().manual_seed(0)
    sizes = [torch.randint(32, 128, end.shape, generator=generator) / 64 for end in ends]
    signed = [size * (torch.randint(2, size.shape, generator=generator) * 2 - 1) for size in sizes]
    return [convert(values).to(end.dtype).to(end.device) for values, end in zip(signed, ends)]


def _watch(module: nn.Module, name: str, results: dict[str, Any]) -> None:
    """Records what each call of `module` returns, and the gradients that it sends back."""

    def record(what: str, nest: Any) -> None:
        label = f"{name}, in {what}"
        while any(key.startswith(label) for key in results):
            label += " on a later call"
        for path, leaf in _tree.flatten(nest, label):
            if isinstance(leaf, Tensor):
                results[path] = leaf.detach().clone()

    def tapped(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            leaf = leaf.clone()  # or the hook would see the gradient from the tensor's other users too
            leaf.register_hook(functools.partial(record, "the gradient of its input"))
        return leaf

    def after(module: nn.Module, args: Any, output: Any) -> None:
        record("its output", output)
        record("its buffers", dict(module.named_buffers(recurse=False)))

    if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
        module.register_forward_pre_hook(lambda _, *given: _tree.map_leaves(tapped, given), with_kwargs=True)
        module.register_forward_hook(after)
        for key, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(record, f"the gradient of its {key}"))
