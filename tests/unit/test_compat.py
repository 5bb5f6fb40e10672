"""The private names of other projects still do what devshim expects. A new release that changes one fails here."""

import functools
import multiprocessing
import random
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import devshim.testing
from devshim._backends import xla_compat
from devshim._utils import compat

from support.worlds import python, script


def test_a_process_starts_and_ends_as_python_would(tmp_path):
    text = """
        import atexit, multiprocessing.util, os, sys, threading, time
        from devshim._utils import compat

        compat.set_multiprocessing_folder("chosen")
        print(compat.interpreter_flags(), multiprocessing.util.get_temp_dir(), flush=True)
        threading.Thread(target=lambda: (time.sleep(0.1), print("thread", flush=True))).start()
        atexit.register(print, "handler", flush=True)
        compat.run_exit_handlers()
        os._exit(0)
    """
    assert python("-bB", script(tmp_path, text)).stdout.splitlines() == ["['-B', '-b'] chosen", "thread", "handler"]


def test_a_module_that_is_being_imported(tmp_path, monkeypatch):
    text = "import sys; from devshim._utils import compat; during = compat.is_being_imported(sys.modules[__name__])"
    script(tmp_path, text, "asks_about_itself.py")
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("asks_about_itself")
    assert module.during and not compat.is_being_imported(module)


def test_formatters_and_caches():
    assert compat.is_lru_cached(functools.cache(len)) and not compat.is_lru_cached(len)


def test_the_global_generators():
    expected = [random.shuffle.__self__, torch.default_generator, np.random.rand.__self__]  # This imports np.random.
    assert [getattr(module, name) for module, name in compat.global_generator_locations()] == expected


def test_numpys_spare_normal_number():
    first, second = np.random.RandomState(3).randn(2)
    np.random.seed(3)
    original = np.random.get_bit_generator()
    assert np.random.randn() == first
    assert compat.numpy_cached_gaussian(np.random, np.random.SFC64(0)) == second
    np.random.set_bit_generator(original)


def test_the_pytree_registry():
    assert compat.registered_pytree_node(OrderedDict).flatten_fn(OrderedDict(a=1))[0] == [1]
    assert compat.registered_pytree_node(int) is None


def test_replacing_a_parameters_data_keeps_its_hooks():
    parameter = nn.Parameter(torch.ones(2))
    seen = []
    parameter.register_hook(lambda grad: seen.append(grad.device.type))
    compat.replace_data(parameter, torch.ones(2, device="meta"))
    parameter.sum().backward()
    assert parameter.is_meta and seen == ["meta"]


def test_tensors_and_storages():
    base = torch.zeros(4)
    compat.copy_all(base.split(2), [torch.ones(2), torch.full((2,), 2.0)])
    assert base.tolist() == [1, 1, 2, 2]
    assert compat.view_base(base[1:]) is base
    assert compat.storage_id(base[1:]) == compat.storage_id(base) != compat.storage_id(base.clone())
    typed = compat.make_typed_storage(base.untyped_storage(), base.dtype)
    assert compat.untyped_storage_of(typed).data_ptr() == base.data_ptr()
    assert compat.sparse_values(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=True)).tolist() == [1, 2]


def test_function_modes_can_be_switched_off():
    with torch.device("meta"):  # This context is a TorchFunctionMode.
        assert compat.is_torch_function_mode_enabled()
        with compat.disable_torch_function():
            assert torch.ones(1).is_cpu


def test_modules():
    norm = nn.BatchNorm1d(1)
    assert list(compat.own_buffers(norm)) == ["running_mean", "running_var", "num_batches_tracked"]
    assert compat.customizes_loading(norm) and not compat.customizes_loading(nn.Linear(1, 1))
    assert getattr(norm.state_dict(), compat.STATE_DICT_METADATA_ATTRIBUTE) == {"": {"version": 2}}
    assert compat.child_module(torch.compile(norm, backend="eager"), compat.COMPILED_MODULE_ATTRIBUTE) is norm


def test_a_global_hook_leaves_no_trace():
    handle = nn.modules.module.register_module_forward_hook(print, with_kwargs=True)
    compat.remove_global_forward_hook(handle)
    assert not nn.modules.module._has_any_global_hook()


def test_a_data_loaders_workers():
    data = DataLoader(range(9), num_workers=1, persistent_workers=True)
    iterator = iter(data)
    assert compat.has_persistent_iterator(data, iterator) and multiprocessing.active_children()
    compat.shut_down_workers(iterator)
    compat.forget_persistent_iterator(data)
    assert not compat.has_persistent_iterator(data, iterator) and not multiprocessing.active_children()


def test_the_default_groups_store(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert compat.default_group_store().add("count", 2) == 2
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.xla
def test_torch_xlas_runtime_and_transfers():
    device = devshim.testing.device("xla")
    assert xla_compat.is_runtime_started() and not xla_compat.is_replication_set_up()
    copies = xla_compat.copy_to_cpu([torch.ones(1, device=device), torch.arange(2, device=device)])
    assert [(copy.is_cpu, copy.tolist()) for copy in copies] == [(True, [1]), (True, [0, 1])]
