import copy
import dataclasses
import gc
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree

import devshim
from devshim._backends import eager

# The meta device makes a move visible where there is only a CPU.
real_devices = [pytest.param("xla", marks=pytest.mark.xla), pytest.param("cuda", marks=pytest.mark.cuda)]
any_device = pytest.mark.parametrize("device", ["meta", *real_devices])
computing_device = pytest.mark.parametrize("device", ["cpu", *real_devices])

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object = dataclasses.field(init=False)

    @staticmethod
    def of(first, second):
        made = Frozen(first)
        object.__setattr__(made, "second", second)
        return made


class Registered:
    def __init__(self, *items):
        self.items = items


_pytree.register_pytree_node(Registered, lambda obj: (list(obj.items), None), lambda items, _: Registered(*items))


class Encoding(UserDict):
    """Like a tokenizer's output, whose own `.to` changes it in place."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.data.items()}
        return self


BUILDERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: deque([a, b], maxlen=5),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: types.SimpleNamespace(first=a, second=b),
    lambda a, b: types.MappingProxyType({"a": a, "b": b}),
    *(lambda a, b, kind=kind: kind({"b": a, 1: b}) for kind in (dict, OrderedDict, UserDict, Encoding)),
    *(Pair, Frozen.of, Registered),
]
leaves = st.one_of(
    st.builds(torch.full, st.sampled_from([(), (0,), (2, 1)]), st.integers(0, 9) | st.sampled_from([0.5, True])),
    st.sampled_from([None, "text", b"bytes", 3, 2.5, np.arange(2)]),
)
nests = st.recursive(leaves, lambda inner: st.builds(lambda f, a, b: f(a, b), st.sampled_from(BUILDERS), inner, inner))


def children(nest):
    if hasattr(nest, "keys"):
        return [part for item in nest.items() for part in item] + [getattr(nest, "default_factory", None)]
    if isinstance(nest, Frozen | types.SimpleNamespace):
        return [nest.first, nest.second]
    return (
        list(nest.items)
        if isinstance(nest, Registered)
        else list(nest)
        if isinstance(nest, list | tuple | deque)
        else None
    )


def outline(nest):
    parts = children(nest)
    return id(nest) if parts is None else (type(nest), list(map(outline, parts)))


def assert_moved(moved, original, device):
    assert type(moved) is type(original)
    if isinstance(original, torch.Tensor):
        assert (moved.device.type, moved.dtype, moved.shape) == (device, original.dtype, original.shape)
        assert moved.is_meta or torch.equal(moved.cpu(), original)
    elif (parts := children(original)) is None:
        assert moved is original
    else:
        for pair in zip(children(moved), parts, strict=True):
            assert_moved(*pair, device)


@any_device
@given(nest=nests)
def test_keeps_types_structure_and_values_and_leaves_its_input_alone(device, nest):
    before = outline(nest)
    assert_moved(devshim.to_device(nest, device), nest, device)
    assert outline(nest) == before


@any_device
def test_packed_sequences_sets_and_repeated_tensors(device):
    tensor = torch.ones(1)
    packed = pack_sequence([torch.ones(3), torch.ones(1)])
    packed, members, again = devshim.to_device([packed, {tensor, "a"}, tensor], f" {device.upper()} ")
    assert (packed.data.device.type, packed.batch_sizes.device.type) == (device, "cpu")
    assert members == {again, "a"} and again.device.type == device


def test_an_object_with_its_own_to():
    class Box:
        def __init__(self):
            self.values, self.ids = torch.ones(1), torch.ones(1, dtype=torch.int64)

        def to(self, device):
            self.values, self.ids = self.values.to(device), self.ids.to(device)
            return self

    box = Box()
    moved = devshim.to_device(box, "meta", dtype=torch.float16)
    assert (moved.values.is_meta, moved.values.dtype, moved.ids.dtype) == (True, torch.float16, torch.int64)
    assert box.values.is_cpu


def test_a_to_that_is_written_with_to_device():
    class Moving:
        def to(self, device):
            return devshim.to_device(self, device)

    record = dataclasses.make_dataclass("Record", ["values"], bases=(Moving,))(torch.ones(1))
    layer = type("Layer", (Moving, nn.Linear), {})(1, 1)
    assert record.to("meta").values.is_meta and record.values.is_cpu and layer.to("meta").weight.is_meta


def test_dtype_converts_floats_only():
    moved = devshim.to_device([torch.ones(1), torch.tensor(1), torch.tensor(True)], dtype=torch.bfloat16)
    assert [tensor.dtype for tensor in moved] == [torch.bfloat16, torch.int64, torch.bool]


def test_cycles_and_deep_nests():
    cycle, deep = [], torch.ones(1)
    cycle.append({"again": cycle})
    for _ in range(200):
        deep = [deep]
    assert isinstance(devshim.to_device(deep), list)
    for nest in (cycle, [deep]):
        with pytest.raises(ValueError, match=r"cycle.*200"):
            devshim.to_device(nest)


@computing_device
def test_an_optimizer_built_before_the_move_trains_tied_weights(device):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert devshim.to_device(model, device) is model
    model[0].weight.sum().backward()
    optimizer.step()
    assert model[0].weight is model[1].weight and model[1].weight.device.type == device
    assert model[1].weight.item() == pytest.approx(0.9)


@computing_device
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("is_named", [True, False])
def test_an_optimizer_carries_on_with_its_state(device, kind, is_named):
    def two_steps(model, move):
        optimizer, x = kind(model.parameters(), lr=0.1), torch.tensor([1.0, -2.0])
        for step in range(2):
            if step and move:
                x, _ = devshim.to_device((x, optimizer if is_named else model), device)
            optimizer.zero_grad()
            (model(x) ** 2).backward()
            optimizer.step()
        return model.weight.cpu()

    model = nn.Linear(2, 1)
    torch.testing.assert_close(two_steps(copy.deepcopy(model), True), two_steps(model, False))


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"device": "gpu"}, ValueError), ({"device": torch.float16}, TypeError), ({"dtype": torch.int8}, ValueError)],
)
def test_bad_arguments(options, kind):
    with pytest.raises(kind, match=r"(device|backend|dtype) is"):
        devshim.to_device(torch.ones(1), **options)


@any_device
def test_a_device_without_float64_gets_float32(device, monkeypatch):
    monkeypatch.setattr(eager, "DEVICES_WITHOUT_FLOAT64", {device})  # In place of MPS.
    batch = torch.utils.data.default_collate([(0.5, 1), (1.5, 2)])
    things = [batch, batch[0], torch.ones(1, dtype=torch.complex128), nn.Linear(1, 1).double()]
    (floats, integers), lone, complex_one, model = (devshim.to_device(thing, device) for thing in things)
    assert [tensor.dtype for tensor in (floats, lone, model.weight)] == [torch.float32] * 3
    assert (integers.dtype, complex_one.dtype) == (torch.int64, torch.complex64)
    assert devshim.to_device(batch, "cpu")[0].dtype == torch.float64


@computing_device
def test_a_replicated_model_converts_with_torchs_swap_flag(device, monkeypatch):
    monkeypatch.setenv("DEVSHIM_BACKEND", device)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    model = nn.Linear(2, 2)
    weight = model.weight
    assert devshim.replicate(model).double().weight is weight
    assert (weight.dtype, weight.device.type) == (torch.float64, device)


@any_device
def test_adagrads_state_follows_after_gc_freeze(device):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adagrad(model.parameters())
    gc.freeze()
    try:
        devshim.to_device(model, device)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step()
    finally:
        gc.unfreeze()
    assert optimizer.state[model.weight]["sum"].device.type == device
