"""Real kills, real write errors and real rivals during `save`."""

import contextlib
import errno
import os
import resource
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import devshim

from support.worlds import World, on, pairs, python, script


@pairs
def test_running_out_of_room_raises_on_every_rank(ranks, tmp_path):
    def work(rank):
        devshim.save({"step": 1}, tmp_path / "x.pt")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with contextlib.ExitStack() as stack:
            if rank == 0:  # the kernel then refuses a write halfway, as it does on a full disk
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
                stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            devshim.save({"step": 2, "payload": torch.ones(100_000)}, tmp_path / "x.pt")

    assert "Free some space" in ranks.errors(devshim.CheckpointError, work)
    assert (devshim.load(tmp_path / "x.pt"), os.listdir(tmp_path)) == ({"step": 1}, ["x.pt"])


@pairs
@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o555, 0o666), (0o777, 0o444)])
def test_a_missing_permission_raises_on_every_rank(ranks, folder_mode, file_mode):
    def work(rank, path):
        with contextlib.ExitStack() as stack:
            if rank == 0 and os.getuid() == 0:  # root may write anywhere
                os.setresuid(65534, 65534, 0)
                stack.callback(os.setresuid, 0, 0, 0)
            devshim.save(2, path)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.pt")
        devshim.save(1, path)
        path.chmod(file_mode)
        path.parent.chmod(folder_mode)
        assert "that you may write to" in ranks.errors(devshim.CheckpointError, work, path)
        assert devshim.load(path) == 1


@on("cpu2")
def test_a_refused_value_raises_on_every_rank(ranks, tmp_path):
    assert "obj['f']" in ranks.errors(devshim.CheckpointError, lambda _: devshim.save({"f": len}, tmp_path / "x.pt"))


def without_locks():
    return mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))


@pytest.mark.parametrize("file_system", [contextlib.nullcontext, without_locks])
def test_jobs_in_one_folder_do_not_disturb_each_other(tmp_path, file_system):
    def job(_, name):
        contextlib.ExitStack().enter_context(file_system())
        for step in range(40):
            for file in (name, "both.pt"):
                devshim.save(torch.full((100_000,), step), tmp_path / file)
            assert len(devshim.load(tmp_path / "both.pt").unique()) == 1
        return devshim.load(tmp_path / name)[0].item()

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: devshim.spawn(job, (name,), backend="cpu"), ["a.pt", "b.pt"])
    assert list(results) == [[39], [39]]
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt", "both.pt"]


@pytest.mark.parametrize("file_system", [contextlib.nullcontext, without_locks])
def test_a_kill_in_a_write_leaves_the_old_file_and_the_next_save_cleans_up(tmp_path, file_system):
    def save_until_killed(_):
        # The kernel sends this signal when the file reaches its limit, which is halfway through the write.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        devshim.save({"step": 2, "payload": torch.ones(100_000)}, tmp_path / "x.pt")

    devshim.save({"step": 1}, tmp_path / "x.pt")
    with pytest.raises(devshim.RankError, match="SIGXFSZ"):
        World("cpu", 1).spawn(save_until_killed)
    assert (devshim.load(tmp_path / "x.pt"), len(os.listdir(tmp_path))) == ({"step": 1}, 2)
    with file_system():
        devshim.save(0, tmp_path / "x.pt")
    assert os.listdir(tmp_path) == ["x.pt"]


@pytest.mark.parametrize(("call", "number"), [("pathlib.Path.replace", errno.ENOSYS), ("zipfile.ZipFile", errno.EBADF)])
def test_a_mounted_bucket_that_cannot_rename_or_read_back_names_its_url(tmp_path, call, number):
    devshim.save(1, tmp_path / "x.pt")
    failing = mock.patch(call, side_effect=OSError(number, os.strerror(number)))
    with failing, pytest.raises(devshim.CheckpointError, match="pass the bucket's URL"):
        devshim.save(2, tmp_path / "x.pt")
    assert (devshim.load(tmp_path / "x.pt"), os.listdir(tmp_path)) == (1, ["x.pt"])


@on("cpu3")
def test_a_url_is_downloaded_once_on_a_node(ranks, tmp_path):
    def work(_):
        from fsspec.implementations.local import LocalFileSystem as Store

        assert devshim.load(f"local://{tmp_path}/none.pt", missing_ok=True) is None
        with mock.patch.object(Store, "get_file", autospec=True, side_effect=Store.get_file) as download:
            return devshim.load(f"local://{tmp_path}/x.pt"), download.call_count

    devshim.save(7, tmp_path / "x.pt")
    assert ranks.run(work) == [(7, 1), (7, 0), (7, 0)]


@on("cpu2")
@pytest.mark.parametrize("next_call", ["save", "save that is not due", "load"])
def test_a_full_disk_in_the_background_raises_on_every_rank(ranks, tmp_path, next_call):
    def work(rank, path):
        devshim.save({"step": 1}, path)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with contextlib.ExitStack() as stack:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            devshim.save({"step": 2, "payload": torch.ones(100_000)}, path, wait=False)
            if next_call == "load":
                devshim.load(path)
            while not devshim.save({"step": 3}, path, every=None if next_call == "save" else 1e9):
                pass

    message = ranks.errors(devshim.CheckpointError, work, tmp_path / "x.pt")
    assert "save(wait=False) failed" in message and "Free some space" in message
    assert ranks.run(lambda _: devshim.load(tmp_path / "x.pt")) == [{"step": 1}] * 2
    assert os.listdir(tmp_path) == ["x.pt"]


@pytest.mark.parametrize("fails", [False, True])
def test_the_end_of_a_program_waits_for_the_write_and_reports_it(tmp_path, fails):
    code = f"""
        import atexit, resource, time, torch, devshim
        from devshim._checkpoint import storage

        devshim.save(torch.zeros(1), "x.pt")
        write = storage.write
        storage.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
        if {fails}:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        atexit.register(print, "cleaned up")
        devshim.save(torch.zeros(100_000), "x.pt", wait=False)
    """
    result = python(script(tmp_path, code), cwd=tmp_path, env={"PYTHONPATH": str(Path(devshim.__file__).parents[1])})
    assert (result.returncode, "Free some space" in result.stderr, result.stdout) == (fails, fails, "cleaned up\n")
    assert len(devshim.load(tmp_path / "x.pt")) == (1 if fails else 100_000)


@pytest.mark.parametrize("fault", ["raises", "is killed"])
def test_a_background_write_is_finished_when_another_rank_fails(tmp_path, fault):
    def work(rank):
        from devshim._checkpoint import storage

        write = storage.write
        storage.write = lambda *arguments: time.sleep(0.3) or write(*arguments)
        devshim.save({"step": 1}, tmp_path / "x.pt", wait=False)
        if rank == 1 and fault == "is killed":
            os.kill(os.getpid(), signal.SIGKILL)
        assert rank == 0, "the loss is NaN"
        devshim.barrier()

    with pytest.raises(AssertionError if fault == "raises" else devshim.RankError):
        devshim.spawn(work, nprocs=2, backend="cpu")
    assert devshim.load(tmp_path / "x.pt") == {"step": 1}


@on("cpu2")
def test_a_save_that_follows_each_ranks_own_metric_names_the_cure(ranks, tmp_path):
    def save_if_better(loss):
        if loss < 1:
            devshim.save({}, tmp_path / "best.pt")
        devshim.barrier()

    def save_under_its_name(loss):
        devshim.save({}, tmp_path / f"loss-{loss}.pt")

    assert "devshim.reduce()" in ranks.errors(devshim.MismatchError, save_if_better)
    assert "devshim.broadcast()" in ranks.errors(devshim.MismatchError, save_under_its_name)
