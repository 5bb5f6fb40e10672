"""Checkpoints at URLs: on an S3 server that the test starts on loopback, and in fsspec's own file systems."""

import errno
import logging
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import devshim

needs_s3 = pytest.mark.needs("moto", "s3fs")


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An S3 file system with the bucket "runs". Every s3:// URL goes to the local server, with made-up keys."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = {"endpoint_url": s3_server, "key": "test", "secret": "test", "use_listings_cache": False}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    file_system = fsspec.filesystem("s3")
    file_system.makedirs("runs", exist_ok=True)
    return file_system


@needs_s3
@pytest.mark.parametrize("wrapper", ["", "simplecache::"])
def test_a_save_to_s3_is_one_upload(s3, caplog, wrapper):
    url = f"{wrapper}s3://runs/{len(wrapper)}/run[lr=0.1]/last.pt"
    assert devshim.load(url, missing_ok=True) is None
    devshim.save({"step": 1}, url)
    with caplog.at_level(logging.DEBUG, "s3fs"):
        devshim.save({"step": 2}, url)
    assert [message.split()[1] for message in caplog.messages if message.startswith("CALL:")] == ["put_object"]
    assert devshim.load(url) == {"step": 2}
    assert s3.find(f"runs/{len(wrapper)}") == [url.partition("//")[2]]


@needs_s3
def test_a_mistyped_bucket_is_an_error_and_is_not_created(s3):
    with pytest.raises(devshim.CheckpointError, match=r"s3://rnus/last\.pt.*bucket does not exist"):
        devshim.save(1, "s3://rnus/last.pt")
    assert s3.ls("") == ["runs"]


class DriverError(Exception):
    """Like botocore's errors, this is no OSError."""


def fail(*args, **kwargs):
    raise DriverError("Unable to locate credentials")


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("_strip_protocol", devshim.load),
        ("get_file", devshim.load),
        ("put_file", lambda url: devshim.save(2, url)),
    ],
    ids=["connecting", "load", "save"],
)
def test_any_error_of_a_driver_is_a_checkpoint_error(monkeypatch, method, call):
    devshim.save(1, "memory://errors/x.pt")
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, method, fail)
        with pytest.raises(devshim.CheckpointError, match=r"memory://errors/x\.pt.*Unable to locate credentials"):
            call("memory://errors/x.pt")
    assert devshim.load("memory://errors/x.pt") == 1


@pytest.mark.parametrize("protocol", ["memory", "local"], ids=["without a rename", "with a rename"])
def test_a_bracket_is_no_pattern_and_a_broken_upload_harms_nothing(tmp_path, monkeypatch, protocol):
    def break_halfway(file_system, local_path, remote_path):
        file_system.pipe_file(remote_path, b"PK")
        fail()

    file_system = fsspec.filesystem(protocol)
    folder = f"{protocol}://{tmp_path}"
    devshim.save("neighbour", f"{folder}/run1/x.pt")
    devshim.save(1, f"{folder}/run[lr=0.1]/x.pt")
    with monkeypatch.context() as patch:
        patch.setattr(type(file_system), "put_file", break_halfway)
        with pytest.raises(devshim.CheckpointError, match="earlier file there is whole"):
            devshim.save(2, f"{folder}/run[lr=0.1]/x.pt")
    assert devshim.load(f"{folder}/run[lr=0.1]/x.pt") == 1
    monkeypatch.setattr(LocalFileSystem, "rm_file", fail)  # A rename needs no permission to delete.
    devshim.save(3, f"{folder}/run[lr=0.1]/x.pt")
    assert {path: devshim.load(f"{protocol}://{path}") for path in file_system.find(str(tmp_path))} == {
        f"{tmp_path}/run1/x.pt": "neighbour",
        f"{tmp_path}/run[lr=0.1]/x.pt": 3,
    }


@pytest.mark.parametrize("path", [Path("memory://a/b.pt"), str(Path("S3://a/b.pt")), Path("simplecache::gs://a/b.pt")])
def test_a_url_that_went_through_pathlib_is_refused(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: devshim.save(1, path), lambda: devshim.load(path, missing_ok=True)):
        with pytest.raises(ValueError, match=r"Pass the string '.*://a/b\.pt'"):
            call()
    assert not list(tmp_path.iterdir())
    assert devshim.save(1, Path("trial:/b.pt"))


class ZonalBucket(MemoryFileSystem):
    """As gcsfs on a zonal bucket: an upload empties its object first, a move is atomic, and a copy is impossible."""

    protocol = ("gs", "gcs")
    is_connection_lost = False

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("gs://").lstrip("/")

    def put_file(self, local_path, remote_path):
        self.pipe_file(remote_path, b"")
        if self.is_connection_lost:
            fail()
        self.pipe_file(remote_path, Path(local_path).read_bytes())

    def mv_file(self, source, target):
        self.store[target] = self.store.pop(source)

    cp_file = makedirs = fail


def test_a_broken_upload_to_a_zonal_bucket_harms_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", ZonalBucket)
    devshim.save(1, "gs://zonal/run[1].pt")
    assert fsspec.filesystem("gs").find("zonal") == ["/zonal/run[1].pt"]
    monkeypatch.setattr(ZonalBucket, "is_connection_lost", True)
    with pytest.raises(devshim.CheckpointError, match="earlier file there is whole"):
        devshim.save(2, "gs://zonal/run[1].pt")
    assert devshim.load("gs://zonal/run[1].pt") == 1


def test_a_full_local_disk_is_not_blamed_on_credentials(monkeypatch):
    def run_out_of_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    devshim.save(1, "memory://full/x.pt")
    monkeypatch.setattr(MemoryFileSystem, "get_file", run_out_of_space)
    monkeypatch.setattr("torch.save", run_out_of_space)
    for call in (lambda: devshim.load("memory://full/x.pt"), lambda: devshim.save(2, "memory://full/x.pt")):
        with pytest.raises(devshim.CheckpointError, match="set TMPDIR"):
            call()
