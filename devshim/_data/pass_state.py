"""What is known of one pass: who makes it, how far it has got, and whether the loop trains on it."""

import dataclasses

from .._runtime.training_calls import count_training_calls
from .call_site import CallSite, Consumer
from .position import Position


@dataclasses.dataclass(eq=False)
class PassState:
    site: CallSite
    consumer: Consumer
    position: Position
    position_before: Position  # The loader's, before this pass began.
    training_calls_at_start: int = dataclasses.field(default_factory=count_training_calls)
    is_resumed: bool = False
    is_open: bool = True
    has_finished: bool = False
    num_batches: int = 0  # Those that it gave in this run.
    is_trained_on: bool = False
    was_taken_for_a_look: bool = False

    @property
    def is_side_pass(self) -> bool:
        return self.position.sweeps_started < 0

    @property
    def is_in_use(self) -> bool:
        """Whether it is open, and more than an iterator that a look at one batch left in a variable."""
        return self.is_open and (self.consumer.is_for_loop or self.consumer.expects_stop or self.num_batches > 1)

    def note_training(self) -> None:
        if self.is_open and not self.is_trained_on and count_training_calls() > self.training_calls_at_start:
            self.is_trained_on = True
            self.position = self.position._replace(is_trained_on=True)

    def position_if_undone(self) -> Position:
        has_drawn = self.position_before.has_drawn or self.position.sweeps_started > self.position_before.sweeps_started
        return self.position_before._replace(has_drawn=has_drawn)
