import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import devshim

from support.devices import device_fixture, here  # noqa: F401


def filler(x, index):
    return x.new_ones(len(x), len(index))


def rows_of(x, index):
    return index.expand(len(x), -1)


def assign(x, key):
    x[key] = 1.0


# Each takes a (rows, columns) tensor and a flat index, and is well formed whatever the index holds.
CALLS = {
    "F.embedding": lambda x, i: F.embedding(i, x),
    "F.embedding keywords": lambda x, i: F.embedding(weight=x, input=i.int(), padding_idx=0),
    "torch.embedding": lambda x, i: torch.embedding(x, i),
    "aten.embedding": lambda x, i: torch.ops.aten.embedding.default(x, i),
    "nn.Embedding": lambda x, i: nn.Embedding.from_pretrained(x)(i[None]),
    "nn.EmbeddingBag": lambda x, i: nn.EmbeddingBag.from_pretrained(x, mode="sum")(i, i.new_zeros(1)),
    "F.cross_entropy": lambda x, i: F.cross_entropy(x[:1].expand(len(i), -1), i),
    "nn.CrossEntropyLoss": lambda x, i: nn.CrossEntropyLoss(ignore_index=-1)(x[:1].expand(len(i), -1), i),
    "cross_entropy smoothed": lambda x, i: F.cross_entropy(x[:1].expand(len(i), -1), i, label_smoothing=0.1),
    "cross_entropy unbatched": lambda x, i: F.cross_entropy(x[0], i.sum()),
    "nll_loss over positions": lambda x, i: F.nll_loss(
        x[:, :, None].expand(-1, -1, len(i)), rows_of(x, i), None, None, 4
    ),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:1].expand(len(i), -1), i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x, i.sum().expand(x.shape).contiguous()),
    "one_hot": lambda x, i: F.one_hot(i, len(x)),
    "one_hot unsized": lambda x, i: F.one_hot(i.sum()),
    "gather": lambda x, i: x.gather(1, rows_of(x, i)),
    "torch.gather keywords": lambda x, i: torch.gather(input=x, index=i[:, None], dim=-2),
    "scatter": lambda x, i: x.scatter(1, rows_of(x, i), filler(x, i)),
    "scatter_": lambda x, i: x.scatter_(-1, rows_of(x, i), 1.0),
    "scatter_add": lambda x, i: torch.scatter_add(x, 1, rows_of(x, i), filler(x, i)),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, rows_of(x, i), filler(x, i), "amax"),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: torch.index_select(x, 1, i),
    "index_add_": lambda x, i: x.index_add_(1, i, filler(x, i)),
    "index_copy": lambda x, i: x.index_copy(1, i, filler(x, i)),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "index_reduce": lambda x, i: x.index_reduce(1, i, filler(x, i), "prod"),
    "index_put": lambda x, i: x.index_put((i, i), x.new_ones(())),
    "take": lambda x, i: x.take(i),
    "put_": lambda x, i: x.put_(i, x.new_ones(len(i))),
    "take_along_dim": lambda x, i: x.take_along_dim(rows_of(x, i), dim=1),
    "x[i]": lambda x, i: x[i],
    "x[None, ..., i]": lambda x, i: x[None, ..., i],
    "x[mask, i]": lambda x, i: x[torch.arange(len(x), device=x.device) == 0, i],
    "x[list]": lambda x, i: x[:, i.tolist()],
    "x[array]": lambda x, i: x[np.array(i.tolist(), dtype=np.int64)],
    "x[int]": lambda x, i: x[0, sum(i.tolist())],
    "x[i] = 1": lambda x, i: assign(x, (slice(None), i)),
    "binary_cross_entropy input": lambda x, i: F.binary_cross_entropy(i / 4, torch.zeros_like(i / 4)),
    "nn.BCELoss target": lambda x, i: nn.BCELoss()(torch.full_like(i / 4, 0.5), i / 4),
}


class Reached(torch.overrides.TorchFunctionMode):
    """Beneath check(), it stands for the device: it counts the calls that get there and fail."""

    failures = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            self.failures += 1
            raise


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=settings().max_examples // 3)
@given(
    st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(-5, 5) | st.sampled_from([0, -100, 1 << 20]), max_size=3)
)
def test_it_raises_exactly_when_the_cpu_refuses(device, name, rows, columns, values):
    x, index = torch.rand(rows, columns), torch.tensor(values, dtype=torch.int64)
    if name == "one_hot unsized":
        index = index.clamp(max=9)
    try:
        CALLS[name](x.clone(), index)
        refused = False
    except (IndexError, RuntimeError):
        refused = True
    if not refused and (device.type, name) == ("xla", "cross_entropy unbatched"):
        device = torch.device("cpu")  # torch_xla crashes on this call, with any label
    raised, beneath = False, Reached()
    try:
        with beneath, devshim.check():
            CALLS[name](x.to(device), index.to(device))
    except devshim.BadIndexError:
        raised = True
    except RuntimeError:
        assert device.type == "xla" and not refused  # XLA's own limits
    assert raised == refused
    assert not (raised and beneath.failures)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide_linear = nn.Embedding(449, 1)

    def forward(self, ids):
        return self.wide_linear(ids).sum(1)


class WideDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = Wide()

    def forward(self, ids):
        return self.wide(ids)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.forward, torch.compile])
def test_an_embedding_deep_in_a_model_is_named_and_the_device_survives(device, entry):
    model = devshim.to_device(WideDeep())
    with pytest.raises(devshim.BadIndexError) as caught, devshim.check():
        entry(model)(torch.tensor([[1, 2], [448, 3]], device=device) + torch.tensor([1, 0], device=device))
    for words in ("wide.wide_linear (Embedding(449, 1) in WideDeep)", "id 449", "[1, 0]", "0 to 448", "largest id + 1"):
        assert words in str(caught.value)
    assert isinstance(caught.value, IndexError)
    assert model(torch.tensor([[448]], device=device)).item() == model.wide.wide_linear.weight[448].item()


def test_raw_ids_as_labels(device):
    scores = torch.zeros(2, 3, device=device)
    with devshim.check():
        assert F.cross_entropy(scores, torch.tensor([0, -100], device=device)).item() == pytest.approx(np.log(3))
        with pytest.raises(devshim.BadIndexError, match=r"label 3 at position \[1\].*0 to 2.*classes from 0") as caught:
            F.cross_entropy(scores, torch.tensor([0, 3], device=device))
    assert f"cross_entropy() at {here(-1)}" in str(caught.value)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, x.softmax(1) * 9),
        lambda x: x[x > 0.5],
        lambda x: x[True, -1, None],
        lambda x: x[[[0, 1], [2, 2]], 0],
        lambda x: x[torch.tensor([-3, 2])],
        lambda x: x[:, 7:99],
        lambda x: torch.stack(list(x)),
        lambda x: x[:0].index_select(1, x.new_zeros(1, dtype=torch.int64)),
        lambda x: torch.vmap(lambda row, i: row[i[None]])(x, x.argmax(1)),
        lambda x: torch.func.grad(lambda y: F.cross_entropy(nn.Tanh()(y), y.argmax(1)))(x),
    ],
)
def test_what_the_cpu_accepts_stays_accepted(device, call):
    x = torch.rand(3, 3)
    with devshim.check():
        result = call(x.to(device))
    torch.testing.assert_close(result.cpu(), call(x))


def test_a_nan_is_no_probability(device):
    with pytest.raises(devshim.BadIndexError, match=r"probability nan.*with_logits"), devshim.check():
        F.binary_cross_entropy(torch.tensor([0.5, torch.nan], device=device), torch.zeros(2, device=device))


def test_a_malformed_call_keeps_torchs_own_error():
    with pytest.raises(IndexError, match="Dimension out of range"), devshim.check():
        torch.ones(2).gather(3, torch.tensor([9]))
