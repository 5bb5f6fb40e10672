"""What people keep in checkpoints, and the ways in which `load` could skip or mix up a value."""

import argparse
import collections
import copy
import dataclasses
import enum
import gc
import pickle
import random
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import devshim
from devshim._checkpoint import storage

from support.values import assert_same

pytestmark = pytest.mark.filterwarnings("error::devshim.DevshimWarning")

Point = collections.namedtuple("Point", "x y")
Phase = enum.Enum("Phase", {"WARM_UP": "warm", "MAIN": "main"})


@dataclasses.dataclass
class Config:
    rate: float
    folder: Path


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    config: Config


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.pt"


def round_trip(saved, into, path):
    devshim.save(saved, path)
    return devshim.load(path, into=into)


KINDS = [  # What is saved, its plain form, and what `into` holds.
    (np.float32(0.1), float(np.float32(0.1)), np.float32(0)),
    (np.float64(0.5), 0.5, np.int64(0)),
    (np.bool_(True), True, np.bool_(False)),
    (np.arange(3)[::-1], torch.tensor([2, 1, 0]), np.zeros(3, int)),
    (np.broadcast_to(np.float32(2), 2), torch.tensor([2.0, 2.0]), np.zeros(0)),
    (np.array([1.5], ">f8").astype(float), torch.tensor([1.5], dtype=torch.float64), np.zeros(1, int)),
    (np.array(7), torch.tensor(7), np.array(0)),
    (np.array(["cat", "dog"]), ["cat", "dog"], np.array(["x"])),
    (Path("a/b"), "a/b", Path()),
    (Phase.MAIN, "main", Phase.WARM_UP),
    (Point(1, Path("a")), {"x": 1, "y": "a"}, Point(0, Path())),
    (Config(0.5, Path("a")), {"rate": 0.5, "folder": "a"}, Config(0, Path())),
    (Frozen(Config(1, Path("a"))), {"config": {"rate": 1, "folder": "a"}}, Frozen(Config(0, Path()))),
    (argparse.Namespace(out=Path("a")), {"out": "a"}, argparse.Namespace(out=Path())),
    (argparse.Namespace(rate=1), {"rate": 1}, argparse.Namespace()),
    ([Point(1, 2), Point(3, 4)], [{"x": 1, "y": 2}, {"x": 3, "y": 4}], [Point(0, 0)]),
    (collections.deque([1, 2], 5), [1, 2], collections.deque([9], 5)),
    (collections.defaultdict(list, a=[1]), {"a": [1]}, collections.defaultdict(list, b=[2])),
    (collections.Counter(a=2), collections.Counter(a=2), collections.Counter(a=5)),
    (types.MappingProxyType({"a": 1}), {"a": 1}, types.MappingProxyType({"a": 0})),
    ({Phase.MAIN: 1}, {"main": 1}, {Phase.MAIN: 0}),
    (frozenset({1}), {1}, frozenset()),
    ((Path("a"), 1), ("a", 1), (Path(), 0)),
]


@pytest.mark.parametrize(("value", "plain", "live"), KINDS, ids=[type(row[0]).__name__ for row in KINDS])
def test_a_value_is_stored_plain_and_comes_back_as_the_kind_in_into(path, value, plain, live):
    loaded = round_trip({"v": value}, {"v": live}, path)["v"]
    assert_same(torch.load(path, weights_only=True), {"v": plain})
    assert repr(loaded) == repr(value)


def test_what_the_program_refers_to_is_restored_in_place(path):
    def build(n):
        records = argparse.Namespace(step=n), Config(n, Path(f"{n}"))
        return [*records, np.full(2, n, ">i4" if n else "i8"), {n}, collections.deque([n]), collections.Counter([n])]

    live = build(0)
    round_trip(build(1), list(live), path)
    assert live.pop(2).tolist() == [1, 1]
    assert live == [item for item in build(1) if not isinstance(item, np.ndarray)]


class Buffer:
    def __init__(self, size):
        self.state = {"items": np.arange(size), "folder": Path(f"{size}"), "recent": collections.deque(range(size), 4)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_stateful_object_gets_the_kinds_that_it_gives(path):
    assert repr(round_trip(Buffer(3), Buffer(0), path).state) == repr(Buffer(3).state)


def test_numpys_generator_state_can_be_set_again(path):
    state = np.random.RandomState(1).get_state()
    generator = np.random.RandomState(2)
    generator.set_state(round_trip({"s": state}, {"s": generator.get_state()}, path)["s"])
    assert generator.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize("make", [lambda *items: items, Point, lambda *items: Frozen(items)])
def test_plain_values_beside_a_model_in_an_immutable_container(path, make):
    saved, live = nn.Linear(1, 1), nn.Linear(1, 1)
    assert round_trip(make(saved, 7), make(live, 0), path) == make(live, 7)
    assert round_trip({"pair": make(saved, 8)}, {"pair": make(live, 0)}, path) == {"pair": make(live, 8)}
    assert torch.equal(live.weight, saved.weight)


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


def model_and_best():
    model = nn.Linear(2, 2)
    return {"m": model, "best": model.state_dict()}


def whole_and_row():
    whole = torch.rand(2, 2)
    return [whole, whole[1]]


@pytest.mark.parametrize(
    ("saved", "build"),
    [
        ({"m": nn.Linear(2, 2), "best": nn.Linear(2, 2)}, model_and_best),
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), tied),
        ([torch.ones(2, 2), torch.zeros(2)], whole_and_row),
        ({"train": [1], "test": [2]}, lambda: {"train": (history := []), "test": history}),
        ({"a": np.ones(2), "b": np.zeros(2)}, lambda: {"a": (array := np.full(2, 5.0)), "b": array}),
    ],
)
def test_targets_that_share_memory_need_equal_values(path, saved, build):
    into = build()
    devshim.save(into, path.with_name("before.pt"))
    with pytest.raises(devshim.CheckpointError, match=r"into.* and into.* share memory.*deepcopy"):
        round_trip(saved, into, path)
    devshim.save(into, path)
    assert_same(devshim.load(path), devshim.load(path.with_name("before.pt")))
    devshim.save(round_trip(build(), into, path), path.with_name("after.pt"))
    assert_same(devshim.load(path.with_name("after.pt")), devshim.load(path))


def test_views_that_interleave_or_agree_are_no_conflict(path):
    matrix, nans = torch.zeros(2, 2), torch.zeros(1)
    saved = [torch.ones(2), torch.full((2,), 2.0), torch.tensor([torch.nan]), torch.tensor([torch.nan])]
    round_trip(saved, [matrix[:, 0], matrix[:, 1], nans, nans[:]], path)
    assert matrix.tolist() == [[1, 2], [1, 2]] and nans.isnan()


@pytest.mark.parametrize("key", ["optimizer", "scheduler", "loader", "generators"])
def test_a_state_dict_in_place_of_its_object_is_refused(path, key):
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    live = {
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": devshim.loader([1]),
        "generators": devshim.seed(0),
    }
    with pytest.raises(devshim.CheckpointError, match=f"Pass the {key} itself"):
        round_trip({"o": live[key]}, {"o": live[key].state_dict()}, path)
    assert round_trip({"o": live[key]}, {"o": None}, path)["o"].keys() == live[key].state_dict().keys()


def test_a_stream_that_is_saved_beside_its_loader(path):
    class Counting(torch.utils.data.IterableDataset):
        def __init__(self):
            self.last = 0

        def __iter__(self):
            while self.last < 1000:
                self.last += 1
                yield self.last

        def state_dict(self):
            return {"last": self.last}

        def load_state_dict(self, state):
            self.last = state["last"]

    def build():
        stream = Counting()
        return {"stream": stream, "batches": devshim.loader(torch.utils.data.DataLoader(stream, batch_size=100))}

    state = build()
    for batch in state["batches"]:
        if batch[-1] == 300:
            devshim.save(state, path)
            break
    with pytest.raises(devshim.CheckpointError, match=r"into\['stream'\] and its loader.*Keep just one"):
        devshim.load(path, into=build())
    batches = build()["batches"]
    devshim.load(path, into={"batches": batches})
    assert torch.cat(list(batches)).tolist() == list(range(301, 1001))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
@pytest.mark.parametrize("is_traced", [False, True])
def test_torchscript_modules(path, is_traced):
    def part():
        module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        return torch.jit.trace(module, torch.ones(2, 2)) if is_traced else torch.jit.script(module)

    saved, live = ({"outer": nn.Sequential(part()), "alone": part()} for _ in range(2))
    round_trip(saved, live, path)
    for key in saved:
        assert_same(live[key].state_dict(), saved[key].state_dict())


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_holds_a_function(path):
    def build():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        return [optimizer, torch.optim.swa_utils.SWALR(optimizer, 0.1, anneal_epochs=4)]

    unbroken = build()
    unbroken[1].step()
    resumed = round_trip(unbroken, build(), path)
    for _, scheduler in (unbroken, resumed):
        scheduler.step()
    assert resumed[0].param_groups[0]["lr"] == unbroken[0].param_groups[0]["lr"] == pytest.approx(0.55)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel])
def test_keys_that_torch_upgrades(path, wrap):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2)).eval()
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2)).eval()
    state = {key: value for key, value in old.state_dict().items() if "num_batches" not in key}
    round_trip(state, wrap(new), path)
    assert torch.allclose(new(torch.ones(1, 2)), old(torch.ones(1, 2)))

    before = copy.deepcopy(new.state_dict())
    with pytest.raises(devshim.CheckpointError, match="needs"):
        round_trip({key: value + 1 for key, value in state.items() if key != "1.bias"}, wrap(new), path)
    assert_same(new.state_dict(), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("write", "words"),
    [
        pytest.param(
            lambda path: torch.jit.script(nn.Linear(1, 1)).save(str(path)),
            "TorchScript program.*torch.jit.load",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript"),
        ),
        (lambda path: torch.save({"a": 1}, path, pickle_protocol=4), "pickle protocol 4"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1}, 5)), "pickle protocol 5"),
        (lambda path: np.savez(path.with_suffix(".npz"), a=1) or path.with_suffix(".npz").rename(path), "NumPy"),
        (lambda path: path.write_bytes((8).to_bytes(8, "little") + b'{"a":{}}'), "safetensors"),
    ],
)
def test_a_healthy_file_of_another_kind_is_named(path, write, words):
    write(path)
    with pytest.raises(devshim.CheckpointError, match=words) as caught:
        devshim.load(path)
    assert "damaged" not in str(caught.value)


def in_inference_mode(build):
    with torch.inference_mode():
        return build()


def with_failing_hook():
    def hook(module, _):
        if module.weight.item() == 5:
            raise ValueError("not this one")

    model = nn.Linear(1, 1)
    model.register_load_state_dict_post_hook(hook)
    return model


FIVES = {"weight": torch.full((1, 1), 5.0), "bias": torch.full((1,), 5.0)}


@pytest.mark.parametrize(
    ("saved", "build", "words"),
    [
        (torch.ones(1), lambda: in_inference_mode(lambda: torch.zeros(1)), "inference mode"),
        (FIVES, lambda: in_inference_mode(lambda: nn.Linear(1, 1)), "inference mode"),
        (FIVES, with_failing_hook, "not this one"),
        ({"x": 1}, lambda: Point(0, 0), "needs 'y'"),
        ([1, 2], lambda: collections.deque(maxlen=1), "at most 1"),
        (devshim.per_rank({"a": 1}), dict, r"Put it in devshim.per_rank"),
        ({"a": 1}, lambda: devshim.per_rank({"a": 0}), "one value for all ranks"),
        ({"kind": "per_rank", "version": 2, "ranks": [{}]}, lambda: devshim.per_rank({}), "Upgrade devshim"),
    ],
)
def test_a_late_refusal_changes_nothing(path, saved, build, words):
    into = {"step": 0, "model": nn.Linear(1, 1), "buffer": Buffer(1), "last": build()}
    devshim.save(into, path.with_name("before.pt"))
    with pytest.raises(devshim.CheckpointError, match=words):
        round_trip({"step": 1, "model": FIVES, "buffer": Buffer(2), "last": saved}, into, path)
    devshim.save(into, path)
    assert_same(devshim.load(path), devshim.load(path.with_name("before.pt")))


def test_a_model_on_the_meta_device_is_filled_and_its_optimizer_still_trains_it(path):
    def build():
        model = tied()
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return model.state_dict()

    unbroken = build()
    step(**unbroken)
    with torch.device("meta"):
        resumed = build()
    with pytest.raises(devshim.CheckpointError, match="KeyError"):
        round_trip(unbroken | {"last": {}}, resumed | {"last": Picky()}, path)
    assert resumed["model"][0].weight.is_meta
    round_trip(unbroken, resumed, path)
    assert_same(step(**resumed), step(**unbroken))

    resumed["model"].register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    with pytest.raises(devshim.CheckpointError, match=r"'table' on the meta device"):
        devshim.load(path, into=resumed)


class Picky:
    def state_dict(self):
        return {"value": 1}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_per_rank_refuses_what_it_could_not_restore():
    with pytest.raises(TypeError, match="Put it in a dict"):
        devshim.per_rank(3)


def test_the_files_contents_are_freed_when_load_returns(path, monkeypatch):
    read, references = storage.read, []

    def watched_read(*paths):
        loaded = read(*paths)
        references.append(weakref.ref(loaded["model"]["weight"]))
        return loaded

    monkeypatch.setattr(storage, "read", watched_read)
    gc.disable()
    try:
        round_trip({"model": FIVES, "step": 1}, {"model": nn.Linear(1, 1), "step": 0}, path)
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("generator", "cure"),
    [(torch.Generator(), "get_state"), (random.Random(0), "getstate"), (np.random.default_rng(0), "bit_generator")],
)
def test_a_generator_is_refused_with_the_way_to_store_it(tmp_path, generator, cure):
    with pytest.raises(devshim.CheckpointError, match=cure):
        devshim.save({"rng": generator}, tmp_path / "x.pt")


def test_a_long_list_of_numbers_is_stored_whole_and_as_it_was_at_the_call(tmp_path):
    losses = [step / 7 for step in range(500)] + [3, True]
    expected = list(losses)
    devshim.save({"losses": losses}, tmp_path / "x.pt", wait=False)
    losses.append(0.0)
    assert devshim.load(tmp_path / "x.pt", into={"losses": [0.5]}) == {"losses": expected}
    with pytest.raises(devshim.CheckpointError, match=r"\[500\] is an integer of more than"):
        devshim.save([0] * 500 + [2**3000], tmp_path / "x.pt")
