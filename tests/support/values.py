"""Generated tensors for the collectives' properties."""

import math

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]

shapes = st.lists(st.integers(0, 3), max_size=3).map(tuple)


def examples_for(world):
    """On XLA each example is a compile."""
    return settings.default.max_examples // (5 if world.backend == "xla" else 2)


@st.composite
def tensors(draw, shape, dtype):
    if dtype.is_floating_point:
        # Quarters add exactly, so the order of the ranks can't matter.
        elements = st.integers(-12, 12).map(lambda n: n / 4) | st.sampled_from([math.inf, -math.inf, math.nan, -0.0])
    elif dtype.is_complex:
        elements = st.builds(complex, st.integers(-9, 9), st.integers(-9, 9))
    elif dtype is torch.bool:
        elements = st.booleans()
    else:
        elements = st.integers(max(torch.iinfo(dtype).min, -(2**40)), min(torch.iinfo(dtype).max, 2**40))
    count = math.prod(shape)
    flat = torch.tensor(draw(st.lists(elements, min_size=count, max_size=count)), dtype=dtype)
    if draw(st.booleans()):  # not contiguous
        return flat.repeat_interleave(2).view(*shape, 2)[..., 0]
    return flat.view(shape)


def as_array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def as_tensor(array):
    return torch.from_numpy(np.array(array))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected or repr(actual) == repr(expected)
