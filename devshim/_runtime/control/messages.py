"""What the ranks and the coordinator send each other."""

from typing import NamedTuple

from ..._utils.errors import DevshimError

# The recipient of a payload that every rank gets.
ALL_RANKS = -1
# The name of the call that a rank is in once its work is over. It waits there without a time limit.
FINISHED = "finished"
START_OF_PASS = "the start of a loader's pass"
# How these lines of `Call.details` begin. A mismatch in one of them has a hint of its own.
FROM_THREAD = "called from a thread"
FROM_SIGNAL_HANDLER = "called from a signal handler"
AFTER_FAILED_BACKWARD = "after a backward() that raised an exception"
LEFT_OUT = "after leaving out"
FOR_BATCH = "the gradients of"


class Call(NamedTuple):
    """What every rank must be doing."""

    name: str  # As error messages show it, such as "reduce()".
    details: tuple[str, ...] = ()  # One line for each fact that must match, such as a tensor's dtype and shape.


class Request(NamedTuple):
    """A rank's message that it has reached a call. It travels as a plain tuple, which pickles faster."""

    sequence_number: int  # Each rank counts its calls. The coordinator pairs those with the same number.
    name: str
    details: tuple[str, ...]
    user_line: str
    timeout: float
    payloads: dict[int, bytes]  # Pickles, by recipient.

    @property
    def call(self) -> Call:
        return Call(self.name, self.details)


# The coordinator's answer, sent with the sequence number: a rank's payloads by sender, or the error for it to raise.
Response = dict[int, bytes] | DevshimError
