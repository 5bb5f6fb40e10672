"""Runs the code under test on one backend, on copies of its inputs, and names everything that it produced."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._backends import get_backend
from .._ops.to_device import to_device
from .._utils import pytree
from ._devices import device
from ._one_device import OneDeviceMode
from ._outputs import flatten_outputs

# Each result, by a name that completes the phrase "xla differs from cpu in ...".
Results = dict[str, Any]
Convert = Callable[[Tensor], Tensor]


def is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


@dataclasses.dataclass(frozen=True)
class CallUnderTest:
    """`fn(*args, **kwargs)`. With `trace_submodules`, the results start with each submodule's, in the order run."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad: bool
    trace_submodules: bool = False
    rng_state: Tensor = dataclasses.field(default_factory=torch.get_rng_state)

    def find(self, cls: type) -> dict[str, Any]:
        """Return the instances of `cls` among the arguments, and `fn` itself or its owner, by path."""
        roots = {"": getattr(self.fn, "__self__", self.fn), "args": self.args, "kwargs": self.kwargs}
        return {
            path: leaf
            for root_name, root in roots.items()
            for path, leaf in pytree.flatten(root, root_name)
            if isinstance(leaf, cls)
        }

    def run(self, backend: str, convert: Convert = lambda tensor: tensor) -> Results:
        """Run the call, and return its results on the CPU.

        `convert` is applied to each floating-point input, parameter, buffer and cotangent.
        """
        target_device = device(backend)
        modules = self.find(nn.Module)
        arguments = self.find(Tensor)
        memo, autograd_leaves = self._copy_tensors(arguments, _parameters_and_buffers(modules), target_device, convert)
        fn, args, kwargs = copy.deepcopy((self.fn, self.args, self.kwargs), memo)
        copied_modules = {path: memo[id(module)].to(target_device) for path, module in modules.items()}
        copied_arguments = {path: memo[id(tensor)] for path, tensor in arguments.items()}

        results: Results = {}
        if self.trace_submodules:
            for path, module in copied_modules.items():
                for name, submodule in module.named_modules(prefix=path):
                    _record_calls(submodule, f"{name or 'the module itself'} ({type(submodule).__name__})", results)
        torch.set_rng_state(self.rng_state)  # What is drawn on the CPU is then the same in each run.
        with OneDeviceMode(copied_modules) if get_backend(backend).is_lazy else contextlib.nullcontext():
            output = fn(*args, **kwargs)
        outputs = flatten_outputs(output, "the output")
        results.update(outputs)
        for path, tensor in (copied_arguments | _parameters_and_buffers(copied_modules)).items():
            results[f"{path} after the call"] = tensor
        differentiable = [output for output in outputs.values() if isinstance(output, Tensor) and output.requires_grad]
        if self.grad and differentiable:
            torch.autograd.backward(differentiable, random_cotangents(differentiable, convert))
        for path, leaf in autograd_leaves.items():
            if leaf.requires_grad:
                results[f"the gradient of {path}"] = leaf.grad

        tensors = {name: value for name, value in results.items() if isinstance(value, Tensor)}
        return results | dict(zip(tensors, get_backend(backend).download(list(tensors.values()))))

    def _copy_tensors(
        self, arguments: dict[str, Tensor], state: dict[str, Tensor], target_device: torch.device, convert: Convert
    ) -> tuple[dict[int, Any], dict[str, Tensor]]:
        """Copy every tensor to the device. Return the copies as a memo for `deepcopy`, and the leaves for autograd.

        The memo keeps tied tensors tied, and lets `deepcopy` pass tensors that are not leaves.
        """
        if not arguments and not state:
            raise ValueError("No argument holds a tensor, so nothing would run on a device. Pass the inputs after fn.")
        memo: dict[int, Any] = {}
        autograd_leaves: dict[str, Tensor] = {}
        for path, tensor in (arguments | state).items():
            if id(tensor) in memo:
                continue
            data = tensor.detach().to("cpu", copy=True)
            data = to_device(convert(data) if is_inexact(data) else data, target_device)
            if isinstance(tensor, nn.Parameter):
                parameter = nn.Parameter(data, tensor.requires_grad)
                vars(parameter).update(vars(tensor))
                autograd_leaves[path] = parameter
                memo[id(tensor)] = parameter
            else:
                autograd_leaves[path] = data.requires_grad_(self.grad and is_inexact(data) and path in arguments)
                memo[id(tensor)] = data.clone()  # Autograd would refuse to change the leaf itself in place.
        return memo, autograd_leaves


def _parameters_and_buffers(modules: dict[str, nn.Module]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path, module in modules.items():
        tensors.update(module.named_parameters(path))
        tensors.update(module.named_buffers(path))
    return tensors


def random_cotangents(outputs: list[Tensor], convert: Convert) -> list[Tensor]:
    """Return values that are exact in every dtype. A plain sum would hide errors: softmax's gradient is then zero."""
    generator = torch.Generator().manual_seed(0)
    magnitudes = [torch.randint(32, 128, output.shape, generator=generator) / 64 for output in outputs]
    signs = [torch.randint(2, output.shape, generator=generator) * 2 - 1 for output in outputs]
    return [
        convert(magnitude * sign).to(output.dtype).to(output.device)
        for magnitude, sign, output in zip(magnitudes, signs, outputs)
    ]


def _record_calls(module: nn.Module, name: str, results: Results) -> None:
    """Add to `results` what each call of `module` returns, and the gradients that it sends back."""
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
        return

    def record(what: str, tree: Any) -> None:
        label = f"{name}, in {what}"
        while any(key.startswith(label) for key in results):
            label += " on a later call"
        for path, leaf in pytree.flatten(tree, label):
            if isinstance(leaf, Tensor):
                results[path] = leaf.detach().clone()

    def record_gradient_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            leaf = leaf.clone()  # Otherwise the hook would see the gradient from the tensor's other users too.
            leaf.register_hook(functools.partial(record, "the gradient of its input"))
        return leaf

    def before_forward(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return pytree.map_leaves(record_gradient_of, (args, kwargs))

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        record("its output", output)
        record("its buffers", dict(module.named_buffers(recurse=False)))

    module.register_forward_pre_hook(before_forward, with_kwargs=True)
    module.register_forward_hook(after_forward)
    for parameter_name, parameter in module.named_parameters(recurse=False):
        if parameter.requires_grad:
            parameter.register_hook(functools.partial(record, f"the gradient of its {parameter_name}"))
