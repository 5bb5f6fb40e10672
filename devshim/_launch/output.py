"""Passes the workers' output on to the caller."""

import codecs
import os
from typing import TextIO

from .._utils.log import log_and_ignore


class OutputRelay:
    """Copies what the workers write to `write_descriptor` into one of the caller's streams.

    A notebook and pytest see only what is written to `sys.stdout` in Python, and not its file descriptor. A terminal
    is handed to the workers as it is, so that their progress bars can tell that it is one.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._read_descriptor, self.write_descriptor = os.pipe()
        os.set_blocking(self._read_descriptor, False)
        # A pipe with no writer is always readable, which would make the supervisor spin.
        self._spare_write_descriptor = os.dup(self.write_descriptor)
        if stream is not None:
            with log_and_ignore("look for a terminal behind a stream", AttributeError, OSError, ValueError):
                stream.flush()
                if stream.isatty():
                    os.dup2(stream.fileno(), self.write_descriptor)

    def fileno(self) -> int:
        """Return the descriptor that is readable when there is output to forward."""
        return self._read_descriptor

    def forward(self) -> None:
        try:
            text = self._decoder.decode(os.read(self._read_descriptor, 1 << 20))
            if self._stream is not None:
                self._stream.write(text)
                self._stream.flush()
        except BlockingIOError:  # There is no output.
            return

    def close(self) -> None:
        try:
            self.forward()
        finally:
            for descriptor in (self._read_descriptor, self.write_descriptor, self._spare_write_descriptor):
                os.close(descriptor)
