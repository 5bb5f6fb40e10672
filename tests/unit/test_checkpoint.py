import collections
import copy
import inspect
import os
import pickletools
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import devshim
from devshim._runtime.hooks import TOOL_HOOKS

from support.values import DTYPES, assert_same, shapes, tensors

plain_values = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.complex_numbers(), st.text(), st.binary(min_size=1)),
    st.sampled_from([torch.bfloat16, torch.Size([2]), torch.device("cpu"), bytearray(), bytearray(b"a"), 2**2000]),
    st.sets(st.integers()),
    st.tuples(shapes, st.sampled_from(DTYPES)).flatmap(lambda pair: tensors(*pair)),
)
nests = st.recursive(
    plain_values,
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(st.text() | st.integers(), inner),
        st.dictionaries(st.text(), inner).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


def trained(seed, width=2, optimizer=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    optimizer = optimizer(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1 + seed])
    model(torch.randn(3, 2)).pow(3).sum().backward()
    optimizer.step()
    scheduler.step()
    return {"step": seed, "ema": torch.randn(2), "model": model, "optimizer": optimizer, "scheduler": scheduler}


def snapshot(state):
    return copy.deepcopy({key: getattr(value, "state_dict", lambda v=value: v)() for key, value in state.items()})


@given(nests)
def test_load_of_save_is_the_value(tmp_path, value):
    assert devshim.save(value, tmp_path / "x.pt") is True
    assert_same(devshim.load(tmp_path / "x.pt"), value)
    assert_same(torch.load(tmp_path / "x.pt", weights_only=True), value)


def test_a_file_needs_no_devshim(tmp_path):
    devshim.save({**trained(0), "rng": devshim.seed(0), "batches": devshim.loader([1])}, tmp_path / "x.pt")
    with zipfile.ZipFile(tmp_path / "x.pt") as archive:
        [pickled] = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    modules = {argument.split()[0] for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert "torch._utils" in modules and not [module for module in modules if "devshim" in module]


def test_numpy_scalars_paths_and_versions_become_plain(tmp_path):
    devshim.save({np.int64(1): np.float32(0.5), "p": Path("a/b"), "v": torch.__version__}, tmp_path / "x.pt")
    assert_same(devshim.load(tmp_path / "x.pt"), {1: 0.5, "p": "a/b", "v": f"{torch.__version__}"[:]})


@pytest.mark.parametrize(
    "value",
    [np.array([None]), np.ma.array([1]), np.zeros(1, "M8[s]"), print, object(), b"", 2**3000],
    ids=lambda value: type(value).__name__,
)
def test_what_plain_torch_could_not_open_is_named_and_nothing_is_written(tmp_path, value):
    with pytest.raises(devshim.CheckpointError, match=r"obj\['config'\]\[1\] is"):
        devshim.save({"config": [0, value]}, tmp_path / "new" / "x.pt")
    assert not os.listdir(tmp_path)


def test_a_cycle_is_refused(tmp_path):
    cycle, holder = [], Picky()
    cycle.append(cycle)
    holder.value = cycle
    for value in (cycle, holder):
        with pytest.raises(devshim.CheckpointError, match="cycle"):
            devshim.save(value, tmp_path / "x.pt")


def test_into_restores_in_place(tmp_path):
    saved, live, history = trained(0), trained(1), []
    devshim.save({**saved, "history": [1, 2], "best": {"loss": 0.5, "more": 1}, "unasked": 0}, tmp_path / "x.pt")
    into = {**live, "history": history, "best": {"loss": None}}
    assert devshim.load(tmp_path / "x.pt", into=into) is into
    assert (into.pop("history"), history, into.pop("best")) == ([1, 2], [1, 2], {"loss": 0.5})
    assert into["ema"] is live["ema"]
    assert_same(snapshot(into), snapshot(saved))


class Picky:
    value = 1

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = 2
        self.value = state["value"]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda: trained(0, width=3), r"into\['model'\].0.weight is a tensor of shape \(2, 2\).*\(3, 2\)"),
        (lambda: trained(0) | {"optimizer": trained(0, 3)["optimizer"]}, r"into\['optimizer'\].*exp_avg"),
        (lambda: trained(0, optimizer=torch.optim.SGD), r"into\['optimizer'\].*'betas'"),
        (lambda: trained(0) | {"model": nn.Linear(2, 2)}, r"into\['model'\] needs '0.bias'"),
        (lambda: trained(0) | {"scheduler": {}}, r"into\['scheduler'\] needs"),
        (lambda: trained(0) | {"ema": 3}, r"into\['ema'\]"),
        (lambda: trained(0) | {"last": {}}, r"into\['last'\].*KeyError"),
        (lambda: {"step": 1}, "needs 'ema'"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, saved, words):
    devshim.save({"last": {"value": 5}} | saved(), tmp_path / "x.pt")
    into = trained(1) | {"last": Picky()}
    before = snapshot(into)
    with pytest.raises(devshim.CheckpointError, match=rf"x.pt does not fit.*{words}"):
        devshim.load(tmp_path / "x.pt", into=into)
    assert_same(snapshot(into), before)


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    path, into = tmp_path / "x.pt", {"t": torch.zeros(4)}
    devshim.save({"t": torch.ones(4)}, path)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(devshim.CheckpointError, match=r"x\.pt"):
                devshim.load(path, into=into, missing_ok=True)
    assert not into["t"].any()


def test_plain_torch_files_open_and_are_checked(tmp_path):
    torch.save({"t": torch.full((4,), 65, dtype=torch.uint8)}, tmp_path / "x.pt")
    assert devshim.load(tmp_path / "x.pt")["t"].tolist() == [65] * 4
    (tmp_path / "x.pt").write_bytes((tmp_path / "x.pt").read_bytes().replace(b"AAAA", b"AAAC"))
    with pytest.raises(devshim.CheckpointError, match="damaged"):
        devshim.load(tmp_path / "x.pt")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_the_format_from_before_torch_1_6_opens_where_torch_can_read_it(tmp_path):
    torch.save({"t": torch.ones(2)}, tmp_path / "x.pt", _use_new_zipfile_serialization=False)
    if torch.__version__ < "2.16":
        assert devshim.load(tmp_path / "x.pt")["t"].tolist() == [1, 1]
    else:
        with pytest.raises(devshim.CheckpointError, match=r"from before 1\.6.*save it again"):
            devshim.load(tmp_path / "x.pt")


def test_a_file_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return Path.mkdir, (tmp_path / "ran",)

    torch.save(MakesAFolder(), tmp_path / "x.pt")
    with pytest.raises(devshim.CheckpointError, match="never runs code"):
        devshim.load(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


def test_a_file_written_from_a_gpu_loads_without_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        torch.save(torch.ones(2), tmp_path / "x.pt")
    assert b"cuda:7" in (tmp_path / "x.pt").read_bytes()
    assert_same(devshim.load(tmp_path / "x.pt"), torch.ones(2))


def test_missing_files(tmp_path):
    into = {"step": 0}
    assert devshim.load(tmp_path / "x.pt", into=into, missing_ok=True) is into
    with pytest.raises(FileNotFoundError, match=r"missing_ok.*x\.pt"):
        devshim.load(tmp_path / "x.pt")


def test_home_links_modes_and_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    devshim.save(1, "~/a [b].pt")
    (tmp_path / "a [b].pt").chmod(0o640)
    (tmp_path / "link.pt").symlink_to("a [b].pt")
    devshim.save(2, f"file://{tmp_path}/link.pt")
    assert (devshim.load("~/a [b].pt"), (tmp_path / "a [b].pt").stat().st_mode & 0o777) == (2, 0o640)
    assert devshim.load("memory://runs/x.pt", missing_ok=True) is None
    for value in (3, 4):
        devshim.save(value, "memory://runs/x.pt")
        assert devshim.load("memory://runs/x.pt") == value
    assert fsspec.filesystem("memory").ls("runs", detail=False) == ["/runs/x.pt"]
    for path, words in (("nowhere://x.pt", "driver"), (tmp_path, "folder")):
        with pytest.raises(devshim.CheckpointError, match=words):
            devshim.save(1, path)


@pytest.mark.parametrize("key", ["rng", "batches"])
def test_a_newer_version_is_a_clear_error(tmp_path, key):
    state = {"rng": devshim.seed(0), "batches": devshim.loader([1])}
    devshim.save(state | {key: state[key].state_dict() | {"version": 99}}, tmp_path / "x.pt")
    with pytest.raises(devshim.CheckpointError, match=r"version 99.*Upgrade devshim"):
        devshim.load(tmp_path / "x.pt", into=state)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.param_groups[0]["lr"] * parameter.grad.sign()


TORCH_OPTIMIZERS = [kind for name, kind in inspect.getmembers(torch.optim, inspect.isclass) if name != "Optimizer"]


@pytest.mark.parametrize("kind", [SignDescent, *TORCH_OPTIMIZERS])
def test_every_optimizer_carries_on(tmp_path, kind):
    def build():
        model = nn.Embedding(3, 2, sparse=kind is torch.optim.SparseAdam)
        return {"model": model, "optimizer": kind([model.weight])}

    def step(model, optimizer):
        def loss():
            optimizer.zero_grad()
            (value := model(torch.arange(3)).cosh().sum()).backward()
            return value

        optimizer.step(loss)
        return model.weight

    unbroken, resumed = build(), build()
    step(**unbroken)
    devshim.save(unbroken, tmp_path / "x.pt")
    for _ in range(2):
        devshim.load(tmp_path / "x.pt", into=resumed)
    assert torch.equal(step(**resumed), step(**unbroken))


def test_modules_that_take_their_shape_from_the_file(tmp_path):
    def build():
        model = nn.Sequential(nn.LazyLinear(3), torch.ao.quantization.PerChannelMinMaxObserver(1))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved = build()
    saved["model"](torch.randn(4, 2)).sum().backward()
    saved["optimizer"].step()
    devshim.save(saved, tmp_path / "x.pt")
    assert_same(snapshot(devshim.load(tmp_path / "x.pt", into=build())), snapshot(saved))


def test_an_expanded_tensor_is_refused_before_anything_changes(tmp_path):
    devshim.save({"first": torch.ones(2), "wide": torch.ones(2)}, tmp_path / "x.pt")
    into = {"first": torch.zeros(2), "wide": torch.zeros(1).expand(2)}
    with pytest.raises(devshim.CheckpointError, match=r"into\['wide'\] was made by expand"):
        devshim.load(tmp_path / "x.pt", into=into)
    assert not into["first"].any()


def test_a_tool_steers_where_and_when_it_saves(tmp_path, monkeypatch):
    answers, written = iter([False, True]), []
    for hook in ("redirect_save", "redirect_load"):
        monkeypatch.setattr(TOOL_HOOKS, hook, lambda path: str(tmp_path / path))
    monkeypatch.setattr(TOOL_HOOKS, "is_save_due", lambda _: next(answers))
    monkeypatch.setattr(TOOL_HOOKS, "after_save", written.append)
    assert [devshim.save(step, "steered.pt", every=600) for step in (1, 2)] == [False, True]
    assert (devshim.load("steered.pt"), os.listdir(tmp_path), written) == (2, ["steered.pt"], ["steered.pt"])
