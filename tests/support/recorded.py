"""Records devshim's warnings in a live rank that other tests have used."""

import contextlib
import warnings

import devshim
from devshim._runtime import context


@contextlib.contextmanager
def recorded_warnings():
    """Gives a list, which holds the messages once the block is over."""
    context._warned_topics.clear()
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is devshim.DevshimWarning]
