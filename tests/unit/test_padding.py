import collections
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import devshim
from devshim._data.padding import Padding

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


def ones(*shape, dtype=torch.int64):
    return torch.ones(shape, dtype=dtype)


@given(st.integers(0, 600), st.integers(-100, 100))
def test_values_are_kept_and_the_rest_is_filled(length, fill):
    rows = torch.arange(2 * length).view(2, length)
    size = min(size for size in (8, 16, 32, 64, 128, 256, 512, 1024) if size >= length)
    assert Padding(fill)(rows).tolist() == [row + [fill] * (size - length) for row in rows.tolist()]


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_each_named_field_gets_its_own_fill(kind):
    batch = kind(ids=ones(1, 7), mask=ones(1, 7, dtype=torch.bool), labels=ones(1, 7), extra=ones(1, 3), text=["a"])
    padded = Padding({"ids": 0, "mask": 0, "labels": -100})(batch)
    assert type(padded) is kind
    assert [padded[name][0, 6:].tolist() for name in ("ids", "mask", "labels")] == [[1, 0], [True, False], [1, -100]]
    assert padded["mask"].dtype == torch.bool
    assert padded["extra"] is batch["extra"] and padded["text"] == ["a"]
    assert batch["ids"].shape == (1, 7)


@pytest.mark.parametrize(("kind", "fills"), [(Pair, (0, None)), (Pair, {"x": 0}), (Record, {"x": 0})])
def test_records_are_padded_by_name_or_position(kind, fills):
    padded = Padding(fills)(kind(ones(2, 9, 3), ones(2)))
    assert (type(padded), padded.x.shape, padded.y.shape) == (kind, (2, 16, 3), (2,))


def test_nested_fields_and_other_dimensions():
    inputs, labels = Padding(({"image": (0.5, 2, -1)}, None))([{"image": torch.zeros(2, 3, 9, 5)}, ones(2)])
    assert inputs["image"].shape == (2, 3, 16, 8)
    assert inputs["image"].sum() == 0.5 * 2 * 3 * (16 * 8 - 9 * 5)
    assert labels.shape == (2,)


def test_chosen_buckets():
    padding = Padding(0, buckets=(200, 50))
    assert [padding(ones(1, length)).shape[1] for length in (1, 50, 51, 200)] == [50, 50, 200, 200]
    with pytest.raises(ValueError, match="length 201, but buckets ends at 200"):
        padding(ones(1, 201))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((True,), TypeError, "pad is True"),
        (({"ids": "zero"},), TypeError, r"pad\['ids'\] is 'zero'"),
        (({},), ValueError, "pads nothing"),
        ((0, 8), TypeError, "buckets is 8"),
        ((0, [8, 0]), ValueError, "at least 1"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        Padding(*arguments)


@pytest.mark.parametrize(
    ("fills", "batch", "words"),
    [
        ({"idz": 0}, {"ids": ones(2, 3)}, r"with the fields \['ids'\]"),
        (0, {"ids": ones(2, 3), "labels": ones(2, 3)}, "its own fill value"),
        ((0,), [ones(2, 3), ones(2)], r"with the fields \[0, 1\]"),
        ((0, -100), [ones(2, 3), ones(2)], r"batch\[1\], a tensor of shape \(2,\)"),
        ({"text": 0}, {"text": "words"}, "Only tensors are padded"),
        (-100, ones(2, 3, dtype=torch.uint8), "torch.uint8 can't hold"),
        (0.5, ones(2, 3), "torch.int64 can't hold"),
    ],
)
def test_fills_that_do_not_fit_the_batch_are_refused(fills, batch, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Padding(fills)(batch)


def test_pad_left_keeps_each_prompts_end_at_the_end():
    batch = {"ids": torch.tensor([[0, 5, 6], [7, 8, 9]]), "mask": torch.tensor([[0, 1, 1], [1, 1, 1]])}
    (padded,) = devshim.loader([batch], pad={"ids": 0, "mask": 0}, buckets=[5], pad_left=True)
    assert padded["ids"].tolist() == [[0, 0, 0, 5, 6], [0, 0, 7, 8, 9]]
    assert padded["mask"].tolist() == [[0, 0, 0, 1, 1], [0, 0, 1, 1, 1]]
    with pytest.raises(ValueError, match="pad_left= needs pad="):
        devshim.loader([batch], pad_left=True)
