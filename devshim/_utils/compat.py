"""Every private name of Python, NumPy and torch that devshim uses, each with the reason.

torch_xla's are in `_backends/xla_compat.py`. The test suite runs each one, most of them in
`tests/unit/test_compat.py`, so run it on every new release of these projects.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import ctypes
import datetime
import functools
import multiprocessing
import multiprocessing.util
import random
import subprocess
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader

# Python


def interpreter_flags() -> list[str]:
    """Return the flags, such as `-O`, that start another Python like this one. multiprocessing does the same."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return flags


def run_exit_handlers() -> None:
    """Join the threads and run the `atexit` functions. A forked process ends with `os._exit`, which skips both."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def call_before_threads_shut_down(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough that thread pools, which file systems' drivers use, still take work."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def set_multiprocessing_folder(folder: str) -> None:
    """Make multiprocessing put its sockets in `folder`. Setting TMPDIR would move the user's temporary files too."""
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]


def make_start_method_the_default() -> None:
    """Keep multiprocessing's start method until `set_start_method` is called. Python 3.14's default doesn't fork."""
    context: Any = multiprocessing.context._default_context
    context._default_context = multiprocessing.get_context()
    multiprocessing.set_start_method(None, force=True)


def caller_frame() -> types.FrameType:
    """Return the frame that called this function's caller. `inspect.currentframe` is several times slower."""
    return sys._getframe(1).f_back or sys._getframe(1)


def signal_handler(number: int) -> object:
    """Like `signal.getsignal`, which takes twenty times as long to convert its result to an enum."""
    return _signal.getsignal(number)


def is_being_imported(module: types.ModuleType) -> bool:
    """Whether the module's top-level code is still running. importlib has no public way to ask."""
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def call_before_daemon_children_are_ended(callback: Callable[[], None]) -> None:
    """Call this at exit, before multiprocessing ends its children. A process that it started skips `atexit`."""
    multiprocessing.util.Finalize(None, callback, exitpriority=0)


def is_lru_cached(obj: object) -> bool:
    """Whether `obj` came from `functools.lru_cache`, whose type has no public name."""
    return isinstance(obj, functools._lru_cache_wrapper)


def global_generator_locations() -> list[tuple[Any, str]]:
    """Return the module and attribute of each global generator. `random.shuffle` is a method of the first."""
    locations: list[tuple[Any, str]] = [(random, "_inst"), (torch, "default_generator")]
    if "numpy.random.mtrand" in sys.modules:
        locations.append((sys.modules["numpy.random.mtrand"], "_rand"))
    return locations


def memory_of(obj: object) -> Any:
    """Return a view of the fields of an object that is written in C. Its `raw` copies them, and `obj` must outlive it.

    Asking Python's or NumPy's generator for its state takes a hundred times as long.
    """
    num_bytes = type(obj).__basicsize__ - object.__basicsize__
    return (ctypes.c_char * num_bytes).from_address(id(obj) + object.__basicsize__)


# NumPy


def bit_generator_of(generator: Any) -> Any:
    """Return the source of a NumPy generator's bits. A `RandomState` has no public name for it."""
    return generator._bit_generator


def numpy_cached_gaussian(numpy_random: Any, stand_in: Any) -> float | None:
    """Return the second of the last pair of normal numbers, if it is unused, and leave `stand_in` as the generator.

    Only `get_state()` shows that number, and it is slow unless the bit generator's state is as small as
    `stand_in`'s. The public `set_bit_generator()` would drop the number.
    """
    numpy_random.mtrand._rand._bit_generator = stand_in
    state = numpy_random.get_state(legacy=False)
    return state["gauss"] if state["has_gauss"] else None


# torch: tensors


def registered_pytree_node(cls: type) -> Any:
    """Return the `flatten_fn` and `unflatten_fn` registered for `cls`, or None. The registry has no public form."""
    return _pytree.SUPPORTED_NODES.get(cls)


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give `tensor` other data, on any device, and keep it the same Python object with the same hooks.

    Assigning `.data` can't cross from the CPU to XLA. There, `Module.to` makes a new parameter, and
    `torch.utils.swap_tensors` refuses while an autograd graph is alive.
    """
    if torch._has_compatible_shallow_copy_type(tensor.data, data):
        tensor.data = data
        return
    torch._C._swap_tensor_impl(tensor, data.requires_grad_(tensor.requires_grad))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, name):
            setattr(tensor, name, hooks)  # Assigning registers them with the new data.


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy each source into its target. One call is much faster than a Python loop, and one kernel on CUDA."""
    torch._foreach_copy_(list(targets), list(sources))


def flatten_all(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Join tensors in one flat one, with no Python call for each. A single tensor may give a view of itself."""
    flat: torch.Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a sparse tensor's values. The public `values()` refuses one that isn't coalesced."""
    return tensor._values()


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """Return a count that grows with each change in place. An inference tensor keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Whether anything but Python refers to this tensor, such as an autograd graph that has saved it, or a view."""
    count: int = tensor._use_count()  # type: ignore[attr-defined]
    return count > 1


def owns_its_storage(tensor: torch.Tensor) -> bool:
    """Whether no other tensor shares this one's memory. The storage's Python object is its second user."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share a storage. XLA's tensors have no `data_ptr()`."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def untyped_storage_of(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Unwrap the storage that a tensor's `__reduce_ex__` gives. The public `untyped()` warns of a deprecation."""
    untyped: torch.UntypedStorage = storage._untyped_storage
    return untyped


def make_typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """Undo `untyped_storage_of`, without the same warning."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_rebuilder_for_newer_dtypes(obj: object) -> bool:
    """Whether this is the function that unpickles a tensor of uint16, float8 and the like."""
    return obj is torch._utils._rebuild_tensor_v3


def rebuild_tensor_of_newer_dtype(storage: torch.UntypedStorage, *arguments: Any) -> torch.Tensor:
    """Call that function with the typed storage that it expects. torch pickles it with an untyped one."""
    tensor: torch.Tensor = torch._utils._rebuild_tensor_v3(make_typed_storage(storage, torch.uint8), *arguments)
    return tensor


def is_operator(obj: object) -> bool:
    """Whether this is something like `torch.ops.aten.add` or one of its overloads, whose types have no public name."""
    return isinstance(obj, torch._ops.OpOverloadPacket | torch._ops.OpOverload)


def is_fsdp_flat_parameter(tensor: torch.Tensor) -> bool:
    """Whether the first version of FSDP manages this parameter. Its mark is the only sign of that."""
    return hasattr(tensor, "_fsdp_flattened")


def disable_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Return a context in which no `TorchFunctionMode` sees torch's calls. There is no public form."""
    context: contextlib.AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


def is_torch_function_mode_enabled() -> bool:
    """Whether a `TorchFunctionMode` sees torch's calls now. There is no public form."""
    return torch._C._is_torch_function_mode_enabled()


@functools.cache
def without_torch_function_dispatch(func: Any) -> Callable[..., Any]:
    """Return a copy of one of torch's Python functions that runs its body even while a mode is active.

    A mode can then see the calls inside it. torch has `redispatch_function` for this only in its newest releases.
    """
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(func.__code__, func.__globals__ | checks, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def is_compiler_at_work() -> bool:
    """Unlike `torch.compiler.is_compiling`, this is also true in the code that the compiler runs, and doesn't trace."""
    return torch._guards.CompileContext.try_get() is not None


def is_in_backward_pass() -> bool:
    """Whether autograd is running this thread's code, as in a hook. There is no public form."""
    return torch._C._current_graph_task_id() != -1


def saved_argument(node: Any, name: str) -> Any:
    """Return an operator's argument from its autograd node, or None if the node doesn't keep one of this name."""
    return getattr(node, f"_saved_{name}", None)


def output_shape(node: Any, number: int) -> tuple[int, ...]:
    """Return the shape of an operator's result, from its autograd node."""
    return tuple(node._input_metadata[number].shape)


def is_python_number(saved: Any) -> bool:
    """Whether an operand that autograd saved was a number. Its tensor then has no say in the dtype of a result."""
    if not isinstance(saved, torch.Tensor):
        return True
    return saved.dtype in (torch.int64, torch.float64) and torch.result_type(saved, _INT8) is not saved.dtype


_INT8 = torch.zeros((), dtype=torch.int8, device="cpu")


def is_in_func_transform() -> bool:
    """Whether `vmap`, `torch.func.grad` or the like is running. There is no public form."""
    return torch._C._are_functorch_transforms_active()


def frame_of_thread(thread_id: int) -> types.FrameType:
    """Return the frame that another thread is running."""
    return sys._current_frames()[thread_id]


def num_dynamo_graphs() -> int:
    """Return how many graphs `torch.compile` has captured in this process. Its counters have no public form."""
    if "torch._dynamo" not in sys.modules:
        return 0
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def get_fp32_precision(library: str, op: str) -> str | None:
    """Read one `fp32_precision` switch, or None before torch 2.9. Some have no public name that always works."""
    getter = getattr(torch._C, "_get_fp32_precision_getter", None)
    return None if getter is None else str(getter(library, op))


def set_fp32_precision(library: str, op: str, precision: str) -> None:
    """Write one `fp32_precision` switch. The public `mkldnn.fp32_precision` writes the generic one instead."""
    torch._C._set_fp32_precision_setter(library, op, precision)


# torch: modules

# Where a `torch.compile` wrapper keeps the module. This name also shows in the keys of its state dict.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"


def child_module(module: nn.Module, name: str) -> nn.Module | None:
    """Return the direct child of this name. `getattr` would also find what a wrapper forwards to."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401  TorchScript's has no `get`.


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's direct parameters. `named_parameters(recurse=False)` is too slow to call on every step."""
    return module._parameters


def is_batch_norm(module: nn.Module) -> bool:
    """Whether this is any of torch's batch normalisation layers, whose common base class has no public name."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def fsdp2_parameter_ids() -> set[int]:
    """Return the ids of the whole parameters that `fully_shard` has gathered, which bear no mark of it."""
    module = sys.modules.get("torch.distributed._composable_state")
    states = [] if module is None else [reference() for reference in module._module_state_mapping.values()]
    # A state has a list of groups in torch's newest releases, and one or none before.
    groups = [
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        if group is not None
    ]
    managed = [parameter for group in groups for parameter in group.fsdp_params]
    return {id(parameter._unsharded_param) for parameter in managed if hasattr(parameter, "_unsharded_param")}


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """Return the module's direct buffers. `named_buffers(recurse=False)` is too slow to call on every step."""
    return module._buffers


def customizes_loading(module: nn.Module) -> bool:
    """Whether the module runs code of its own when a state dict is loaded. Its hooks have no getter."""
    overrides_loading = type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides_loading or bool(module._load_state_dict_pre_hooks)


def loads_with_foreign_code(module: nn.Module) -> bool:
    """Whether loading a state dict runs a hook, or an override from outside `torch.nn`, in this module itself."""
    if not type(module)._load_from_state_dict.__module__.startswith("torch.nn."):
        return True
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):  # Its hook only gives its parameters a shape.
        return False
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


# The attribute in which a module's state dict holds each submodule's version, which `load_state_dict` reads.
STATE_DICT_METADATA_ATTRIBUTE = "_metadata"


def remove_global_forward_hook(handle: torch.utils.hooks.RemovableHandle) -> None:
    """Remove a global hook that was registered `with_kwargs`.

    `remove()` leaves that flag behind, and torch then believes for good that a global hook exists.
    """
    handle.remove()
    nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


# torch: data loading and process groups


def iterates_like_data_loader(data: object) -> bool:
    """Whether this is a DataLoader whose class leaves iterating to torch. `_get_iterator` is the other way not to."""
    if not isinstance(data, DataLoader):
        return False
    return type(data).__iter__ is DataLoader.__iter__ and type(data)._get_iterator is DataLoader._get_iterator


def set_worker_dataset(dataset: object) -> None:
    """In a DataLoader's worker, change what `get_worker_info().dataset` gives. That object is frozen."""
    object.__setattr__(torch.utils.data.get_worker_info(), "dataset", dataset)


def has_persistent_workers(data_loader: object) -> bool:
    """Whether a DataLoader with `persistent_workers` has started them."""
    return getattr(data_loader, "_iterator", None) is not None


def has_persistent_iterator(data_loader: object, iterator: object) -> bool:
    """Whether `iterator` is the one that a DataLoader with `persistent_workers` keeps for its next epoch."""
    return getattr(data_loader, "_iterator", None) is iterator


def forget_persistent_iterator(data_loader: Any) -> None:
    """Make a DataLoader with `persistent_workers` start new workers for its next epoch."""
    data_loader._iterator = None


def shut_down_workers(iterator: Any) -> None:
    """End a DataLoader iterator's workers, if it has any. torch only does so when the iterator is collected."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def is_starting_loader_worker() -> bool:
    """In a hook of `os.fork`, tell whether the child is a DataLoader's worker. torch has no hook for that."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("devshim.", "multiprocessing.")):
        frame = frame.f_back
    if frame.f_code.co_name != "__init__":
        return False
    return isinstance(frame.f_locals.get("self"), torch.utils.data.dataloader._BaseDataLoaderIter)


def call_after_worker_sets_signal_handlers(callback: Callable[[], None]) -> None:
    """In a DataLoader worker that was just forked, call this once torch has set its native handler for SIGTERM."""
    signal_handling: Any = torch.utils.data._utils.signal_handling
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_call() -> None:
        signal_handling._set_worker_signal_handlers = set_handlers
        set_handlers()
        callback()

    signal_handling._set_worker_signal_handlers = set_handlers_and_call


def default_group_store() -> "dist.Store":
    """Return the store behind `torch.distributed`'s default group."""
    store: dist.Store = dist.distributed_c10d._get_default_store()
    return store


def new_nccl_group(store: "dist.Store", rank: int, size: int, timeout: datetime.timedelta, device: torch.device) -> Any:
    """Make an NCCL group that torch doesn't register. From torch 2.16 on, only a private option takes the timeout."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    takes_device = nccl is getattr(dist, "ProcessGroupNCCL2", None)
    return nccl(store, rank, size, options, device) if takes_device else nccl(store, rank, size, options)
