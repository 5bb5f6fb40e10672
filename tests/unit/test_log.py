import gc
import logging
import weakref

import pytest

from devshim._utils.log import log_and_ignore


def test_an_ignored_error_is_logged_and_its_frames_are_freed_without_the_garbage_collector(caplog):
    references = []

    def fail():
        local = set()
        references.append(weakref.ref(local))
        raise BrokenPipeError

    def ignore():
        with log_and_ignore("send", OSError):
            fail()

    caplog.set_level(logging.DEBUG, "devshim")
    gc.disable()
    try:
        ignore()
        assert references[0]() is None
    finally:
        gc.enable()
    assert caplog.messages == ["Could not send: BrokenPipeError()"]


def test_other_errors_pass():
    with pytest.raises(KeyError), log_and_ignore("send", OSError):
        raise KeyError
