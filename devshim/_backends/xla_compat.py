"""Every private name of torch_xla that devshim uses, each with the reason.

The XLA tests run each one. All but `is_runtime_started` need torch_xla to be imported already.
"""

import importlib
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch


def is_runtime_started() -> bool:
    """Whether this process has started XLA's runtime. Every public question would start it."""
    native = getattr(sys.modules.get("torch_xla"), "_XLAC", None)
    return native is not None and bool(native._xla_runtime_is_initialized())


def is_replication_set_up() -> bool:
    """Whether a launcher has set up the replicas. Asked too early, `runtime.world_size()` says 1 for good."""
    return bool(sys.modules["torch_xla"]._XLAC._xla_get_replication_devices_count() > 0)


def copy_to_cpu(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy XLA tensors to the CPU in one transfer. For ten tensors that is five times faster than `.cpu()` on each."""
    copies: list[torch.Tensor] = sys.modules["torch_xla"]._XLAC._xla_get_cpu_tensors(tensors)
    return copies


def register_device_module(module: types.ModuleType) -> None:
    """Make `module` `torch.xla`. `torch.utils.checkpoint` restores a generator only if its module is `_initialized`."""
    module._initialized = True  # type: ignore[attr-defined]
    torch._register_device_module("xla", module)


def call_autograd_kernel(operator: Any, *args: Any) -> Any:
    """Call the kernel that all devices share, past one that was registered for XLA. Only torch 2.9 has a public way."""
    return operator._op_dk(torch._C.DispatchKey.Autograd, *args)


def has_autocast_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastXLA")


def without_autocast() -> Any:
    """Like `torch.autocast("xla", enabled=False)`, which takes ten times as long."""
    key: Any = torch._C._parse_dispatch_key("AutocastXLA")
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def call_before_checkpoint_recomputes(hook: Callable[[object], None]) -> None:
    """Pass `hook` the inputs of each block that `torch.utils.checkpoint` runs again. Neither form has such a hook."""
    checkpoint: Any = importlib.import_module("torch.utils.checkpoint")
    detach_inputs = checkpoint.detach_variable
    init_frame = checkpoint._CheckpointFrame.__init__

    def detach_for_reentrant_form(inputs: Any) -> Any:
        hook(inputs)
        return detach_inputs(inputs)

    def init_for_other_form(frame: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        def recompute_after_hook(*inputs: Any) -> Any:
            hook(inputs)
            return recompute(*inputs)

        init_frame(frame, recompute_after_hook, *args, **kwargs)

    checkpoint.detach_variable = detach_for_reentrant_form
    checkpoint._CheckpointFrame.__init__ = init_for_other_form


def skip_inductor_for_xla_graphs() -> None:
    """Make `torch.compile`'s default backend run a graph of XLA tensors as it is, since XLA compiles it anyway.

    Inductor lets a device register a code generator, but has no way for one to opt out.
    """
    backend: Any = torch._TorchCompileInductorWrapper
    compile_with_inductor = backend.__call__

    def compile_unless_on_xla(self: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
        if any(isinstance(value, torch.Tensor) and value.device.type == "xla" for value in inputs):
            return graph.forward
        return compile_with_inductor(self, graph, inputs, **options)

    backend.__call__ = compile_unless_on_xla


# `torch_xla.launch` starts a pool of processes and calls the functions below in them. That pool loses results,
# signals and functions from a notebook, so devshim starts the processes itself and calls the same functions.


def init_single_process() -> None:
    """Start the runtime on one device, with no replicas."""
    sys.modules["torch_xla"]._internal.pjrt.initialize_singleprocess()


def init_multiprocess(local_rank: int, local_world_size: int) -> None:
    """Start the runtime on this process's chip, as one of several replicas."""
    sys.modules["torch_xla"]._internal.pjrt.initialize_multiprocess(local_rank, local_world_size)


def run_replica_threads(process_index: int, num_processes: int, replica_main: Callable[[], None]) -> None:
    """After `init_multiprocess`, run `replica_main` in one thread for each device."""
    pjrt = sys.modules["torch_xla"]._internal.pjrt
    pjrt._run_thread_per_device(process_index, num_processes, replica_main, lambda *_: None)


# SPMD. torch_xla has a public way to annotate a tensor, but none to read the annotation.


def is_tiled(tensor: torch.Tensor) -> bool:
    """Whether an XLA tensor's annotation gives each device only a part of it."""
    return bool(sys.modules["torch_xla"]._XLAC._get_xla_sharding_spec(tensor).startswith("{devices="))


def copy_sharding(source: torch.Tensor, target: torch.Tensor) -> None:
    """Give `target` the annotation of `source`, whatever mesh that was made for."""
    native = sys.modules["torch_xla"]._XLAC
    native._xla_mark_sharding(target, native._get_xla_op_sharding(source))
