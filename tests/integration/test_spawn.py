import dataclasses
import importlib.util
import os
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import devshim
from devshim._launch import supervisor

from support.worlds import World, each_kind, everywhere, on, python, script

CPU1, CPU2 = World("cpu", 1), World("cpu", 2)


@everywhere
def test_each_rank_knows_its_world(world, ranks):
    def work(rank):
        found = devshim.world()
        assert (found.rank, devshim.rank(), devshim.is_main()) == (rank, rank, rank == 0)
        assert (found.size, found.device) == (devshim.world_size(), devshim.device())
        return found, os.getpid()

    found, pids = zip(*ranks.run(work))
    assert [(w.local_rank, w.size, w.backend, w.device.type) for w in found] == [
        (rank, world.size, world.backend, world.backend) for rank in range(world.size)
    ]
    assert len(set(pids) - {os.getpid()}) == (1 if world.threads else world.size)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found[0].rank = 1


@each_kind
def test_results_come_in_order_on_the_cpu_and_one_line_says_what_ran(world, capsys):
    def work(rank, base):
        devshim.print("é from rank", rank)
        return {"value": devshim.to_device(torch.tensor(base)).requires_grad_() * rank}

    torch.ones(1, requires_grad=True).sum().backward()
    results = world.spawn(work, 2.0)
    assert [(r["value"].item(), r["value"].device.type) for r in results] == [(2 * n, "cpu") for n in range(world.size)]
    out, err = capsys.readouterr()
    (line,) = [line for line in err.splitlines() if line.startswith("devshim")]
    label = "xla (CPU platform, not a TPU)" if world.backend == "xla" else world.backend
    assert out == "é from rank 0\n"
    assert line.startswith(f"devshim: {world.size} rank{'s' * (world.size > 1)} on {label}")


def test_each_rank_has_its_own_copy_of_args():
    def work(rank, tensor, view, array):
        tensor += rank + 1
        array += rank + 1
        devshim.barrier()
        return view.item(), array[0]

    tensor, array = torch.zeros(100_000), np.zeros(100_000)
    assert CPU2.spawn(work, tensor, tensor[5], array) == [(1, 1), (2, 2)]
    assert not tensor.any() and not array.any()


def test_a_gibibyte_of_args_is_shared_and_needs_no_dev_shm():
    def work(_, tensor, array):
        assert tensor.sum().item() + array.sum() == tensor.numel() + array.size
        devshim.barrier()
        memory = psutil.Process().memory_full_info().pss, [m.path for m in psutil.Process().memory_maps()]
        devshim.barrier()
        return memory

    small = World("cpu", 6).spawn(work, torch.ones(1), np.ones(1))
    large = World("cpu", 6).spawn(work, torch.ones(2**26, dtype=torch.float64), np.ones(2**26))
    assert sum(pss for pss, _ in large) - sum(pss for pss, _ in small) < 1.3 * 2**30
    assert not [path for _, paths in large for path in paths if path.startswith("/dev/shm")]


def test_a_seeded_caller_repeats_and_two_calls_differ():
    def draws():
        return CPU2.spawn(lambda _: (random.random(), np.random.rand(), torch.rand(()).item()))

    torch.manual_seed(0)
    first, second = draws(), draws()
    torch.manual_seed(0)
    assert draws() == first != second
    assert first[0][:2] == first[1][:2] and first[0][2] != first[1][2]


def test_ranks_take_over_the_callers_surroundings_on_every_launch(tmp_path, monkeypatch):
    def surroundings(_):
        return os.environ.get("COLOUR"), os.getcwd(), torch.get_default_dtype(), torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert CPU1.spawn(surroundings) == [surroundings(0)]
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float64)
    try:
        assert CPU2.spawn(surroundings)[1] == (
            "red",
            str(tmp_path),
            torch.float64,
            max(torch.get_num_threads() // 2, 1),
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_imported_random_functions_follow_the_seed():
    shuffle, draw, rand, generator = random.shuffle, random.random, np.random.rand, torch.default_generator

    def work(_):
        devshim.seed(3)
        shuffle(order := list(range(9)))
        return order, draw(), rand(), torch.rand((), generator=generator).item()

    assert CPU1.spawn(work) == [work(0)]


def test_decorated_definitions_in_the_main_script(tmp_path):
    text = """
        import functools, torch, devshim

        @functools.cache
        def factorial(n): return n * factorial(n - 1) if n else 1

        @functools.singledispatch
        def total(value): return value
        total.register(list, lambda values: sum(map(total, values)))

        class Config:
            @functools.cached_property
            def width(self): return factorial(3)

        print(devshim.spawn(lambda rank: total([1, [Config().width]]), backend="cpu"))

        @torch.compile
        def compiled(x): return x

        def step(): compiled(0)

        functions = [lambda rank: step()]
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript.
            @torch.jit.script
            def scripted(x): return x

            functions.append(lambda rank: scripted(0))

        for fn in functions:
            try:
                devshim.spawn(fn, backend="cpu")
            except TypeError as error:
                print(error)
    """
    result, compiled, *scripted = python(script(tmp_path, text)).stdout.splitlines()
    assert result == "[7]"
    assert compiled.startswith("compiled, a function that step() uses") and "call torch.compile" in compiled
    if hasattr(torch.jit, "script"):
        assert scripted[0].startswith("scripted, a ScriptFunction")


def test_results_are_of_the_callers_own_classes_and_leave_them_alone():
    @dataclasses.dataclass
    class Sample:
        value: int

        def doubled(self):
            return 2 * self.value

    method = Sample.doubled
    data = DataLoader([Sample(1), Sample(2)], 2, collate_fn=lambda samples: samples[0], num_workers=1, timeout=20)
    assert CPU2.spawn(lambda _: next(iter(devshim.loader(data)))) == [Sample(1), Sample(2)]
    assert Sample.doubled is method


def test_a_function_from_a_module_that_ranks_cannot_import(tmp_path, monkeypatch):
    path = script(tmp_path, "BASE = 10\ndef work(rank): return BASE + rank")
    spec = importlib.util.spec_from_file_location("loaded_from_a_path", path)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    assert CPU2.spawn(sys.modules[spec.name].work) == [10, 11]


def test_launches_at_once_and_inside_a_rank():
    def work(rank, base):
        total = torch.tensor(base + rank)
        dist.all_reduce(total)
        return total.item(), devshim.spawn(lambda inner: (inner, os.getpid()))[rank] == (rank, os.getpid())

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda base: devshim.spawn(work, (base,), nprocs=2, backend="cpu"), range(4)))
    assert results == [[(2 * base + 1, True)] * 2 for base in range(4)]


@on("cpu3 xla2")
def test_ranks_listen_on_loopback_only(ranks):
    def work(_):
        devshim.reduce(torch.ones(500_000))
        return [each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]

    addresses = {address for own in ranks.run(work) for address in own}
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def test_a_ranks_exit_functions_run(tmp_path):
    CPU1.spawn(lambda _: __import__("atexit").register((tmp_path / "ran").touch) and None)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"backend": "gpu"}, ValueError, "'gpu'.*cpu, cuda, xla"),
        ({"backend": "mps"}, devshim.BackendError, "'mps' was asked for, but torch"),
        ({"nprocs": 0}, ValueError, "nprocs is 0.*at least 1"),
        ({"nprocs": "2"}, TypeError, "whole number"),
        ({"nprocs": 1000}, ValueError, "nprocs is 1000.*at most"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"args": torch.ones(2)}, TypeError, r"\(dataset,\)"),
        ({"fn": lambda: None}, TypeError, "first parameter takes the rank"),
        ({"fn": None}, TypeError, "the function itself"),
    ],
)
def test_bad_input_is_refused_before_any_rank_starts(capsys, options, kind, words):
    with pytest.raises(kind, match=words):
        devshim.spawn(**{"fn": lambda rank, *_: rank} | options)
    assert capsys.readouterr().err == ""


def test_what_cannot_be_pickled_is_named():
    with socket.socket() as unpicklable:
        with pytest.raises(TypeError, match=r"args\[1\], a socket, can't be pickled"):
            CPU1.spawn(lambda *_: None, 0, unpicklable)
        with pytest.raises(TypeError, match=r"unpicklable, a socket that <lambda>\(\) uses, can't"):
            CPU1.spawn(lambda _: unpicklable)
    with pytest.raises(TypeError, match="result can't be pickled"):
        CPU1.spawn(lambda _: (n for n in ()))


@pytest.mark.xla
def test_a_count_that_the_launcher_does_not_allow(monkeypatch):
    monkeypatch.setenv("CPU_NUM_DEVICES", "8")
    with pytest.raises(ValueError, match=r"nprocs is 3.*1 or 8"):
        devshim.spawn(print, nprocs=3, backend="xla")


def test_ranks_that_are_new_interpreters_have_torchruns_variables_before_torch_is_imported(monkeypatch):
    def work(rank, base):
        with open("/proc/self/environ") as at_start:
            assert {f"RANK={rank}", f"LOCAL_RANK={rank}", "WORLD_SIZE=2"} <= set(at_start.read().split("\0"))
        return devshim.reduce(base + rank, "sum")

    monkeypatch.setattr(supervisor, "FORK_IS_SAFE", False)  # As on macOS. TorchTPU's launch asks for the same.
    assert CPU2.spawn(work, 10) == [21, 21]


def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert devshim.spawn(lambda rank, x: x.sum().item(), (torch.ones(3),), nprocs=2, backend="cpu") == [3, 3]
